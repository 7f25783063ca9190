"""Runs an exported VQA student with only torch, transformers and Pillow. Its export has a copy of this package."""
