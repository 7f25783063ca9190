"""TEMPORARY: this goes as soon as its users have moved to `dkd.io.tables`."""

from dkd.io import tables

Row = tuple[tables.TableRow, str]
TableRow = tables.TableRow
FORMATS = tables.TABLE_FORMATS[:-1]
GUARDED_COLUMNS = tables._GUARDED_COLUMNS
column_name = tables.normalize_column
suffix = tables.file_format
read_rows = read_table = tables.read_table
read_json = tables.read_json
tables_named = tables.tables_named


def columns_of(row: tables.TableRow) -> list[str]:
    return row.columns
