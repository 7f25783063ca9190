"""Reads users' text files and tables, and writes dkd's own files whole or not at all."""
