"""What a run's folder holds: its identity, metrics, checkpoints and export."""
