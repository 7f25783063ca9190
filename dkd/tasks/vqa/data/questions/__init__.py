"""Reads question files: their layouts, columns, languages and gold answers."""
