"""Trains many students from one cache, with Ray Tune. Start with `driver.py`."""
