"""Produces what people read: messages, progress, tables and figures."""
