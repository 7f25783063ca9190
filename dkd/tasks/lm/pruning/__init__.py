"""Cuts the student out of a larger causal model, as `student.prune.*` asks."""
