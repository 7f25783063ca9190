"""Runs an exported student with only torch, transformers and Pillow. Every export has a copy of this package."""
