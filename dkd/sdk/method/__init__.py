"""`Method`: a task that is written as a few plain functions, from which these modules make its four specs."""
