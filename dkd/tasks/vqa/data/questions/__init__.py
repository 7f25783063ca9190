"""Reads question files."""
