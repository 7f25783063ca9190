"""Finds the rows in the published layouts of question files, and checks their columns."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from dkd.api import TableRow, UserError, cached_digest, file_format, normalize_column, read_table
from dkd.images.embedded import TableImages, is_image_cell
from dkd.tasks.vqa.data.questions.column_names import USUAL_NAMES, ColumnNames, Role, answer_columns, column_for

_ROWS_THAT_SHOW_THE_COLUMNS = 100
_FILE_NAME = "file_name"
"""In the imagefolder layout of `datasets`, this column of the table `metadata` has each image's path."""


def question_rows(path: Path) -> Iterator[tuple[TableRow, str]]:
    """Streams the rows of a question file in any table format or published JSON layout, with their locations.

    Embedded images are left out of the rows. `own_images` reads those.
    """
    return _read_rows(path, skip_columns=_embedded_columns(path))


def _read_rows(path: Path, skip_columns: Sequence[str] = ()) -> Iterator[tuple[TableRow, str]]:
    return read_table(
        path,
        "question",
        find_json_rows=_find_json_rows,
        drop_parquet_nulls=True,
        name_labels=True,
        skip_columns=skip_columns,
    )


def own_images(path: Path, columns: ColumnNames, *, prefers_ids: bool) -> TableImages | None:
    """Returns the images that a file brings with it, or None if its rows name images that are elsewhere.

    A file may do both, as the Hub's copies of VQA v2 do. `prefers_ids` then says that its ids are to be used, unless
    the user has chosen a column.
    """
    embedded_columns = _embedded_columns(path)
    if not embedded_columns and not _is_metadata(path):
        return None

    other_columns = [name for name in _columns_of_file(path) if name not in embedded_columns]
    own_column = column_for("image", embedded_columns, columns)
    if own_column is None and _is_metadata(path) and _FILE_NAME in other_columns:
        own_column = _FILE_NAME
    if own_column is None:
        return None

    chosen_column = columns.get("image")
    if chosen_column in embedded_columns:
        return TableImages(path, own_column)
    has_chosen_other = chosen_column in other_columns and chosen_column != own_column
    if has_chosen_other or (prefers_ids and column_for("image", other_columns, columns)):
        return None
    return TableImages(path, own_column)


def _is_metadata(path: Path) -> bool:
    return path.name.lower().startswith("metadata.") and file_format(path) != ".json"


def _embedded_columns(path: Path) -> list[str]:
    """Returns the columns in which a file's first rows hold images. Only a streamed, typed table can have any."""
    if file_format(path) in (".json", ".csv", ".tsv"):
        return []

    def compute() -> str:
        names: dict[str, None] = {}
        for row, _ in islice(_read_rows(path), _ROWS_THAT_SHOW_THE_COLUMNS):
            names |= dict.fromkeys(name for name, cell in row.items() if is_image_cell(cell))
        return json.dumps(list(names))

    return json.loads(cached_digest([path], "the columns with embedded images", compute))


def _find_json_rows(content: Any, path: Path) -> Iterator[tuple[Any, str]]:
    """Yields the rows in a parsed JSON file, each with its location, whichever data set's layout the file has."""
    if isinstance(content, dict):  # VQA, MaXM and TextVQA have their list beside a header.
        list_keys = [key for key in ("questions", "annotations", "data") if key in content]
        if list_keys:
            content = content[list_keys[0]]

    if isinstance(content, dict):  # GQA's questions are keyed by their ids.
        for key, row in content.items():
            if isinstance(row, dict):
                row = row | {"question_id": key}
            yield row, f"{path}, key {key}"
        return

    items = content if isinstance(content, list) else [content]
    for item_number, item in enumerate(items, 1):
        location = f"{path}, item {item_number}"
        if isinstance(item, dict) and isinstance(item.get("qa_pairs"), list):
            yield from _maxm_rows(item, location)
        else:
            yield item, location


def _maxm_rows(image: dict[str, Any], location: str) -> Iterator[tuple[Any, str]]:
    """Yields the questions that MaXM groups under an image. Its answers are wordings of which any one is right."""
    for question_number, row in enumerate(image["qa_pairs"], 1):
        if isinstance(row, dict):
            cells = {"accepted_answers" if name == "answers" else name: value for name, value in row.items()}
            row = {"image_id": image.get("image_id")} | cells
        yield row, f"{location}, question {question_number}"


def _columns_of_file(path: Path) -> list[str]:
    """Returns the columns of a file's first rows. They are cached, since a large JSON file has to be parsed whole."""

    def compute() -> str:
        names: dict[str, None] = {}
        for row, _ in islice(_read_rows(path), _ROWS_THAT_SHOW_THE_COLUMNS):
            names |= dict.fromkeys(row.columns)
        return json.dumps(list(names))

    return json.loads(cached_digest([path], "the columns of a question file", compute))


def refuse_missing_columns(
    splits: Mapping[str, Sequence[Path]], columns: ColumnNames, splits_with_answers: Sequence[str]
) -> None:
    """Refuses files that lack a column, with one message that names every missing column of every split's files.

    `splits` has each split's files, and `columns` the user's own names for columns. Only the `splits_with_answers` must
    have answers, in their question files or in a file of annotations beside them.
    """
    columns_by_file = {path: _columns_of_file(path) for paths in splits.values() for path in paths}

    faults = []
    for split, paths in splits.items():
        # A file with no column of questions holds annotations, unless none of the split's files has that column.
        question_files = [path for path in paths if column_for("question", columns_by_file[path], columns)] or paths
        has_annotations = len(question_files) < len(paths)
        for path in paths:
            has_questions = path in question_files
            needs_answers = not has_questions or (split in splits_with_answers and not has_annotations)
            images = own_images(path, columns, prefers_ids=False)
            file_roles: ColumnNames = {**columns, "image": images.column} if images else columns
            missing_roles = _missing_roles(columns_by_file[path], file_roles, has_questions, needs_answers)
            if missing_roles:
                faults.append(_describe_missing_roles(path, columns_by_file[path], missing_roles))

    all_columns = {name for names in columns_by_file.values() for name in names}
    for role, name in columns.items():
        if columns_by_file and all_columns.isdisjoint([name, normalize_column(name)]):
            faults.append(f"data.columns.{role} is {name}, and no file has that column.")

    if faults:
        raise UserError("\n".join(dict.fromkeys(faults)))


def _missing_roles(
    file_columns: list[str], columns: ColumnNames, has_questions: bool, needs_answers: bool
) -> list[Role]:
    """Returns the roles that a file needs a column for, and has none for."""
    needed_roles: list[Role] = ["id", "image", "question"] if has_questions else ["id"]
    missing_roles = [role for role in needed_roles if not column_for(role, file_columns, columns)]
    if missing_roles == ["id"] and column_for("image", file_columns, columns):
        missing_roles.clear()  # The image may serve as the id, as in VizWiz.
    if needs_answers and not answer_columns(file_columns, columns):
        missing_roles.append("answer")
    return missing_roles


def _describe_missing_roles(path: Path, file_columns: list[str], missing_roles: list[Role]) -> str:
    roles = ", ".join(f"the {role} ({' or '.join(USUAL_NAMES[role])})" for role in missing_roles)
    overrides = " ".join(f"data.columns.{role}=NAME" for role in missing_roles)

    message = f"{path} has no column for {roles}. Its columns are: {', '.join(file_columns)}."
    if file_format(path) in (".csv", ".tsv"):
        message += " The first line must name them, with no title above it."
    return f"{message} Rename them, or set {overrides}."


def columns_if_unanswered(paths: Sequence[Path], columns: ColumnNames) -> list[str]:
    """Returns the columns of a split's files if none of them holds answers, and otherwise an empty list."""
    file_columns = [name for path in paths for name in _columns_of_file(path)]
    if answer_columns(file_columns, columns):
        return []
    return list(dict.fromkeys(file_columns))
