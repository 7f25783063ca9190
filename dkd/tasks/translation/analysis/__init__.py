"""What `dkd analyze` shows of a translator."""
