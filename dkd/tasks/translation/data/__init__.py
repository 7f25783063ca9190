"""Parallel corpora, and their batches."""
