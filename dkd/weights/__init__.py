"""Builds and runs models whose weights do not fit in one device's memory."""
