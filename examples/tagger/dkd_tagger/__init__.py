"""Distils a token classifier, such as a named-entity model, into a small tagger. Start with `task.py`."""
