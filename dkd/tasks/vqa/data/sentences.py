"""The files of `dkd data translate` and `codemix`: questions by id, or plain text with a sentence a line."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.images.names import image_name
from dkd.io.lines import any_lines, compressed, read_lines, read_parallel
from dkd.io.rows import FORMATS, GUARDED_COLUMNS, suffix
from dkd.reporting.tables import guarded
from dkd.tasks.vqa.data.questions.reader import Question, by_id, composed, translations, with_texts


def has_questions(path: Path) -> bool:
    return suffix(path) in FORMATS


def refuse_two_kinds(*paths: Path) -> None:
    if len(kinds := {has_questions(path): path for path in paths}) > 1:
        raise UserError(
            f"{kinds[True]} names a question file, and {kinds[False]} plain text. "
            f"End both names with one of {', '.join(FORMATS)}, or neither."
        )


def read(path: Path) -> list[Question]:
    """A line of plain text has its number for an id."""
    sentences = list(with_texts(path).values()) if has_questions(path) else _numbered(path, read_lines(path))
    if not any(sentence.text for sentence in sentences):
        raise UserError(f"{path} has no text. Check that it is the right file.")
    return sentences


def _numbered(path: Path, lines: Iterable[str]) -> list[Question]:
    return [
        Question(number, None, composed(line) if line.strip() else "", None, None, f"{path}, line {number}")
        for number, line in enumerate(lines, 1)
    ]


def read_both(english: Path, other: Path, counts: Counter[str]) -> tuple[list[Question], list[str]]:
    """The English of each translation, and its text, in the order of `other`."""
    if has_questions(english):
        originals = with_texts(english)
        translated = translations(other, originals, english)
        counts["English questions with no translation"] += len(originals) - len(translated)
        return [originals[key] for key in translated], texts(translated.values())
    left, right = zip(*read_parallel(english, other), strict=True)
    return _numbered(english, left), texts(_numbered(other, right))


def references(path: Path, other: Path, questions: Sequence[Question]) -> dict[int, str]:
    """By their place among the questions, which `other` gave. A person may have mixed only some."""
    found = {english.key: text for english, text in zip(*read_both(other, path, Counter()), strict=True) if text}
    if not found:
        raise UserError(f"{path} has no text. Check that it is the right file.")
    return {number: found[question.key] for number, question in enumerate(questions) if question.key in found}


def unusual(english: Sequence[str], written: Sequence[str]) -> Counter[str]:
    pairs = zip(english, written, strict=True)
    return Counter("untranslated lines" if new else "empty lines" for old, new in pairs if new in ("", old))


def texts(questions: Iterable[Question]) -> list[str]:
    return [question.text or "" for question in questions]


def content(path: Path, questions: Sequence[Question], written: Sequence[str]) -> bytes:
    """The file that holds these texts under the questions' ids, in the format that its name ends with."""
    names = ("question_id", "image_id", "question") if suffix(path) == ".json" else ("id", "image", "question")
    cells = ((question.id, _image(question), text) for question, text in zip(questions, written, strict=True))
    rows = ({name: cell for name, cell in zip(names, row, strict=True) if cell is not None} for row in cells)
    if suffix(path) == ".json":
        lines: Iterable[str] = [json.dumps({"questions": list(rows)}, ensure_ascii=False)]
    elif suffix(path) == ".jsonl":
        lines = (json.dumps(row, ensure_ascii=False) for row in rows)
    elif has_questions(path):
        lines = [_table(list(rows), names, delimiter="," if suffix(path) == ".csv" else "\t")]
    else:
        lines = written
    return encoded(path, lines)


def _table(rows: list[dict[str, Any]], names: Sequence[str], delimiter: str) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe, and a last column then says so."""
    written = []
    for row in rows:
        cells = {name: guarded(cell) for name, cell in row.items()}
        changed = [name for name in row if cells[name] != row[name]]
        written.append(cells | ({GUARDED_COLUMNS: " ".join(changed)} if changed else {}))
    if any(GUARDED_COLUMNS in row for row in written):
        names = [*names, GUARDED_COLUMNS]

    file = io.StringIO()
    file.write("\ufeff")  # Without this mark, Excel does not read UTF-8.
    table = csv.DictWriter(file, names, delimiter=delimiter, lineterminator="\n")
    table.writeheader()
    table.writerows(written)
    return file.getvalue().removesuffix("\n")


def _image(question: Question) -> str | None:
    """A name such as 10.jpg.png would lose a suffix each time that it is read. A translation needs none."""
    return question.image if question.image and image_name(question.image) == question.image else None


def encoded(path: Path, lines: Iterable[str]) -> bytes:
    plain = b"".join(f"{line}\n".encode() for line in lines)
    return compressed(path, plain)


def for_a_service(path: Path, questions: Sequence[Question]) -> bytes:
    """Each distinct text once, under the first id that has it. As plain text, a line is an id, a tab and a text."""
    first = {question.text: question for question in reversed(questions)}
    firsts = [question for question in questions if question.text and first[question.text] is question]
    if has_questions(path):
        return content(path, [replace(question, image=None) for question in firsts], texts(firsts))
    return encoded(path, (f"{question.id}\t{question.text}" for question in firsts))


def from_a_service(path: Path, questions: Sequence[Question], source: Path) -> list[str]:
    """A translation for each question. One that did not come back is empty."""
    english = by_id(questions)
    back = translations(path, english, source) if has_questions(path) else by_id(_after_ids(path, english, source))
    if not any(texts(back.values())):
        raise UserError(f"{path} has no translations. Check that it is the right file.")
    found = {english[key].text: question.text or "" for key, question in back.items()}
    return [(back[one.key].text or "") if one.key in back else found.get(one.text, "") for one in questions]


def _after_ids(path: Path, english: dict[str, Question], source: Path) -> Iterable[Question]:
    """A service may turn the tab into spaces, and write the id in its language's digits."""
    for line in _numbered(path, any_lines(path)):
        if text := (line.text or "").strip():
            key, _, rest = (text if "\t" in text else "\t".join(text.split(maxsplit=1))).partition("\t")
            key = re.sub(r"\d", lambda digit: str(int(digit[0])), key.strip())
            if key not in english:
                raise UserError(f"{line.place} starts with {key!r}, which is no id of {source}. Put its id back.")
            yield replace(line, id=key, text=rest.strip())
