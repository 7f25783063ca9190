"""Makes the sections that `dkd analyze` shows for a translator."""
