"""TEMPORARY: this goes as soon as api.py imports from `dkd.io.tables`."""

from dkd.io import tables

read_table = tables.read_table
tables_named = tables.tables_named
