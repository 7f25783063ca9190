"""Provides parts that students share: attention, dropout, checkpointed layers, precision, and size estimates."""
