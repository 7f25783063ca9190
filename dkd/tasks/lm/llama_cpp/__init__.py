"""Writes a language model as a GGUF file for llama.cpp, and scores such a file. Start with `export.py`."""
