"""Finds the rows in the published layouts of question files, and checks their columns."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.rows import Row, column_name, columns_of, read_rows, suffix
from dkd.io.tables import _json_list_rows as items
from dkd.tasks.vqa.data.questions.column_names import USUAL_NAMES, ColumnNames, Role, answer_columns, column_for

_ROWS_THAT_SHOW_THE_COLUMNS = 100


def question_rows(path: Path) -> Iterator[Row]:
    return read_rows(path, "question", find_json_rows=_json_rows)


def _json_rows(content: Any, path: Path) -> Iterator[Row]:
    if isinstance(content, dict):  # VQA, MaXM and TextVQA have their list beside a header.
        content = next((content[key] for key in ("questions", "annotations", "data") if key in content), content)
    if isinstance(content, dict):  # GQA's are keyed by id.
        for key, row in content.items():
            yield row | {"question_id": key} if isinstance(row, dict) else row, f"{path}, key {key}"
        return
    for row, place in items(content, path):
        if isinstance(row, dict) and isinstance(row.get("qa_pairs"), list):
            for number, pair in enumerate(row["qa_pairs"], 1):
                yield _from_maxm(row, pair), f"{place}, question {number}"
        else:
            yield row, place


def _from_maxm(image: dict[str, Any], pair: Any) -> Any:
    """Its questions are grouped by image, and its answers are wordings of which any is right."""
    if not isinstance(pair, dict):
        return pair
    renamed = {"accepted_answers" if name == "answers" else name: value for name, value in pair.items()}
    return {"image_id": image.get("image_id")} | renamed


def _columns_in(path: Path) -> str:
    rows = islice(question_rows(path), _ROWS_THAT_SHOW_THE_COLUMNS)
    return json.dumps(list(dict.fromkeys(name for row, _ in rows for name in columns_of(row))))


def refuse_missing_columns(splits: Mapping[str, Sequence[Path]], columns: ColumnNames, answered: Sequence[str]) -> None:
    """Names every missing column of every split's files. Those of the `answered` splits need answers."""
    found = {path: json.loads(digests.remembered(path, _columns_in)) for paths in splits.values() for path in paths}
    faults = []
    for split, paths in splits.items():
        asking = [path for path in paths if column_for("question", found[path], columns)] or paths
        for path in paths:
            needs_answers = path not in asking or (split in answered and len(asking) == len(paths))
            if missing := _missing(found[path], columns, is_asking=path in asking, needs_answers=needs_answers):
                faults.append(_describe(path, found[path], missing))
    everywhere = {name for names in found.values() for name in names}
    for role, name in columns.items():
        if found and not {name, column_name(name)} & everywhere:
            faults.append(f"data.columns.{role} is {name}, and no file has that column.")
    if faults:
        raise UserError("\n".join(dict.fromkeys(faults)))


def _missing(present: list[str], columns: ColumnNames, *, is_asking: bool, needs_answers: bool) -> list[Role]:
    roles: list[Role] = ["id", "image", "question"] if is_asking else ["id"]
    missing = [role for role in roles if not column_for(role, present, columns)]
    if missing == ["id"] and column_for("image", present, columns):  # As in VizWiz, the image may serve as the id.
        missing = []
    return [*missing, "answer"] if needs_answers and not answer_columns(present, columns) else missing


def _describe(path: Path, present: list[str], missing: list[Role]) -> str:
    wanted = ", ".join(f"the {role} ({' or '.join(USUAL_NAMES[role])})" for role in missing)
    keys = " ".join(f"data.columns.{role}=NAME" for role in missing)
    title = " The first line must name them, with no title above it." if suffix(path) in (".csv", ".tsv") else ""
    return (
        f"{path} has no column for {wanted}. Its columns are: {', '.join(present)}.{title} Rename them, or set {keys}."
    )


def columns_with_no_answers(paths: Sequence[Path], columns: ColumnNames) -> list[str]:
    """Those of a split's files, if none of them holds answers."""
    present = [name for path in paths for name in json.loads(digests.remembered(path, _columns_in))]
    return [] if answer_columns(present, columns) else list(dict.fromkeys(present))
