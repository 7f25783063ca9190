"""Reads a parallel corpus, and collates its batches."""
