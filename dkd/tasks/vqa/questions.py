"""Questions from the files that people have: VQA's, LXMERT's, GQA's, and their own JSONL or CSV."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.rows import Row, items, read_rows, suffix
from dkd.tasks.vqa.metrics import Gold, gold_from, tidy

PHOTOGRAPHS = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".tif", ".tiff", ".bmp", ".gif")
_NAMES = {
    "id": ("question_id", "questionId", "id"),
    "image": ("image_id", "img_id", "imageId", "image"),
    "question": ("question", "sent"),
}


@dataclass(frozen=True, slots=True)
class Question:
    id: int | str
    """As its file has it, which is how an evaluation server wants it back."""
    image: str | None
    text: str | None
    gold: Gold | None
    answer_type: str | None
    place: str

    @property
    def key(self) -> str:
        """The id by which files are joined."""
        return str(self.id)

    def lacks(self, what: str) -> UserError:
        return _lacks(self.place, what)


def image_key(name: str) -> str:
    """`132417`, `COCO_train2014_000000132417` and `photos/000000132417.jpg` are one image."""
    name = re.split(r"[/\\]", composed(name).strip())[-1]
    stem = Path(name).stem if name.lower().endswith(PHOTOGRAPHS) else name
    return str(int(number[1])) if (number := re.fullmatch(r"(?:COCO_[\w-]+_)?([0-9]+)", stem)) else stem


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _json_rows(content: Any, path: Path) -> Iterator[Row]:
    if isinstance(content, dict):  # VQA's files have their list beside a header.
        content = content.get("questions", content.get("annotations", content))
    if isinstance(content, dict):  # GQA's are keyed by id.
        for key, row in content.items():
            yield row | {"question_id": key} if isinstance(row, dict) else row, f"{path}, key {key}"
    else:
        yield from items(content, path)


def read_questions(path: Path) -> Iterator[Question]:
    for row, place in read_rows(path, "question", _json_rows):
        key, image, text = (_value(row, _NAMES[what], place) for what in ("id", "image", "question"))
        if key is None:
            is_table = suffix(path) in (".csv", ".tsv")
            raise _lacks(place, "id", " The first line must name the columns, with no title above it." * is_table)
        types = row.get("types")
        yield Question(
            key if isinstance(key, int) else key.strip(),
            None if image is None else image_key(str(image)),
            None if text is None else " ".join(str(text).split()),
            _gold(row, place),
            types.get("structural") if isinstance(types, dict) else _value(row, ["answer_type"], place),
            place,
        )


def by_id(questions: Iterable[Question]) -> dict[str, Question]:
    found: dict[str, Question] = {}
    for question in questions:
        if (first := found.setdefault(question.key, question)) is not question:
            raise UserError(f"{question.place}: the id {question.id} is repeated from {first.place}. Keep one of them.")
    return found


def with_texts(path: Path) -> dict[str, Question]:
    """Some may be empty, but not all."""
    questions = by_id(read_questions(path))
    if all(question.text is None for question in questions.values()):
        raise next(iter(questions.values())).lacks("question")
    return questions


def translations(path: Path, english: Mapping[str, Question], source: object) -> dict[str, Question]:
    """Of some or all of the `english` questions, which came from `source`."""
    translated = with_texts(path)
    for question in translated.values():
        if (original := english.get(question.key)) is None:
            raise UserError(f"{question.place}: English has no id {question.id}. Remove it, or add it to {source}.")
        if question.image and original.image and question.image != original.image:
            raise UserError(
                f"{question.place} is about the image {question.image}, and {original.place}, which has its id, "
                f"about {original.image}. Give each translation the id of its English question."
            )
    return translated


def with_annotations(paths: Iterable[Path]) -> dict[str, Question]:
    """The questions of these files. A file with no question's text is of annotations, and gives their answers."""
    asked, annotated = list[Question](), list[Question]()
    for path in paths:
        rows = list(read_questions(path))
        (annotated if all(row.text is None for row in rows) else asked).extend(rows)
    questions = by_id(asked)
    for key, annotation in by_id(annotated).items():
        if key not in questions:
            raise UserError(
                f"{annotation.place}: the id {key} has no question. Name the text's column `question`, "
                "or list the file of questions beside their annotations."
            )
        questions[key] = replace(questions[key], gold=annotation.gold, answer_type=annotation.answer_type)
    for question in questions.values():
        if not (question.text and question.image):
            raise question.lacks("image" if question.text else "question")
    return questions


def _lacks(place: str, what: str, hint: str = "") -> UserError:
    return UserError(f"{place} has no {what}. Give it one, as {' or '.join(_NAMES[what])}.{hint}")


def _value(row: dict[str, Any], names: Iterable[str], place: str) -> Any:
    spellings = (one for name in names for one in (name, name.lower()))  # A table's columns are lower-cased.
    name = next((name for name in spellings if row.get(name) is not None), None)
    return None if name is None else _text_or_number(row[name], name, place)


def _text_or_number(value: Any, name: str, place: str) -> str | int:
    if isinstance(value, float) and value.is_integer():  # As pandas writes a column of ids.
        return int(value)
    if type(value) not in (str, int):
        raise UserError(f"{place}: {name} is {value!r}. Make it text, or a whole number.")
    return composed(value) if isinstance(value, str) else value


def _gold(row: dict[str, Any], place: str) -> Gold | None:
    if (label := row.get("label")) is not None:
        if not isinstance(label, dict) or not all(type(s) in (int, float) and 0 <= s <= 1 for s in label.values()):
            raise UserError(f"{place}: label should give each answer's score, from 0 to 1. For one, use `answer`.")
        return Gold({tidy(composed(answer)): float(score) for answer, score in label.items()})
    answers = row.get("answers") or row.get("answer")
    if isinstance(answers, str) and row.get("answers"):
        answers = answers.split("|")
    if answers is None:
        return None
    given = (one.get("answer") if isinstance(one, dict) else one for one in _as_list(answers))
    return gold_from([str(_text_or_number(one, "an answer", place)) for one in given])


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
