"""The frozen models, and the columns that they fill."""
