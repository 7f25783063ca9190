"""Finds, loads and saves Hugging Face models and tokenizers."""
