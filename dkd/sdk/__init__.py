"""What a task is made of: the four specs, `Method`, and the pieces that tasks share. Start with `task.py`."""
