"""Defines the translation student: its vocabulary, its network, and how it is built and trained."""
