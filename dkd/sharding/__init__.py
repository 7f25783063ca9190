"""Trains the student under DeepSpeed ZeRO, which shards its state across ranks. Start with `zero.py`."""
