"""Tasks from other packages: the `Method` that they write, and the `Task` that the engine makes of it."""
