"""Runs a job on several ranks: lets them meet, work together, stop and fail. Start with `ranks.py`."""
