"""Questions, images and their batches."""
