"""The pieces that a command is written with, whether it is dkd's own or a task's.

A task's command needs only these names, and importing them does not import torch:

- `plugin.Commands` holds the task's commands, and is what its `dkd.commands` entry point names.
- `options.JsonFlag` and `output.print_result` print a result for a person, or as JSON.
- `output.print_cache_summary` prints what a cache holds, for a command that has built one.
- `output.stdout_to_stderr` keeps what libraries print out of that result.
- `answers.print_answers` prints a model's answer to each line of a file or a pipe.
- `options.RanksOption` and `ranks.start_ranks` run the command in several processes.
"""
