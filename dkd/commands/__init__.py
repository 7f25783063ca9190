"""What every command is written with, whether it is dkd's own or a task's."""
