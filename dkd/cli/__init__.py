"""The command line: arguments and output only. It names no task, because each task brings its own commands.

A command imports what it needs when it runs, so that `--help` is quick and imports no torch. The docstring of a command
is its `--help` text.
"""
