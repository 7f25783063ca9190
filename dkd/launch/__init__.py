"""Starts jobs on this machine, through Slurm or on Ray, and checks that they can run."""
