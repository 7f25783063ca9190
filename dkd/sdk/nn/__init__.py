"""Parts that students' networks share: dropout, checkpointed layers, precision, and estimates of size and work."""
