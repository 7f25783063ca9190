"""The text encoder, and the columns that it fills."""
