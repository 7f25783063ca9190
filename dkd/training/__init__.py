"""Trains and scores a student. Start with `job.py` for a whole run, or with `loop.py` for its steps."""
