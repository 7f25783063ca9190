"""Stores a teacher's next-token distributions sparsely, and fuses an output layer with its loss."""
