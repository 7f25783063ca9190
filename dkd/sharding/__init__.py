"""Runs the student under DeepSpeed ZeRO. Start with `zero.py`."""
