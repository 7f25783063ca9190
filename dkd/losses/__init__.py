"""Loss terms that tasks share."""
