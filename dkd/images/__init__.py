"""Reads photographs and stored region features."""
