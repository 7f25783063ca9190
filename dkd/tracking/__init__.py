"""Copies run folders into MLflow."""
