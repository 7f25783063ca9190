"""Packs sequences into rows, and pads batches to fixed shapes."""
