"""The shipped tasks. Each is written against `dkd.api` and is found by its entry points, as an outside task is."""
