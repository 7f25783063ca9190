"""Recipes: their typed keys, and the files and overrides that they are read from."""
