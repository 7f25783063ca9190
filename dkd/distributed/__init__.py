"""The ranks of a job: how they meet, work together, stop and fail."""
