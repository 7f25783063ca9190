"""Questions from the files that people have: those of the public data sets, and their own JSONL or CSV."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from dkd.errors import UserError
from dkd.images.names import image_name, may_be_same
from dkd.io.rows import TableRow, columns_of
from dkd.tasks.vqa.data.questions.column_names import USUAL_NAMES, ColumnNames, Role, column_for, text_or_number
from dkd.tasks.vqa.data.questions.gold import Listed, are_votes, read_gold
from dkd.tasks.vqa.data.questions.languages import ENGLISH, language_of
from dkd.tasks.vqa.data.questions.layouts import question_rows
from dkd.tasks.vqa.metrics.accuracy import Gold, gold_from

NO_COLUMNS: ColumnNames = MappingProxyType({})
_WHOLE_NUMBER = re.compile(r"^(\d+)\.0$")  # As pandas writes a column of ids that has a gap.


@dataclass(frozen=True, slots=True)
class Question:
    id: int | str
    """As its file has it, which is how an evaluation server wants it back."""
    image: str | None
    """Its `image_name`."""
    text: str | None
    gold: Gold | None
    answer_type: str | None
    place: str
    is_balanced: bool = True
    """GQA's evaluator counts only such questions."""
    language: str = ENGLISH
    """SLAKE has Chinese questions, with answers of their own, in the same files as its English ones."""
    translations: tuple[tuple[str, str], ...] = ()
    """The language and the text of each other row that has its id."""
    is_test: bool = False
    """VQA-RAD has its training and test questions in one file, and marks the latter."""

    @property
    def key(self) -> str:
        """The id by which files are joined."""
        return str(self.id)

    @property
    def is_english(self) -> bool:
        return self.language == ENGLISH

    def lacks(self, role: Role) -> UserError:
        return _lacks(self.place, role)


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def read_questions(path: Path, columns: ColumnNames = NO_COLUMNS) -> list[Question]:
    questions, listed = list[Question](), dict[int, Listed]()
    for row, place in question_rows(path):
        if isinstance(gold := read_gold(row, place, columns), Listed):
            listed[len(questions)], gold = gold, None
        questions.append(_question(row, place, columns, gold))
    votes = are_votes(list(listed.values()))
    for number, one in listed.items():
        questions[number] = replace(questions[number], gold=gold_from(one.answers, are_votes=votes))
    return questions


def _question(row: dict[str, Any], place: str, columns: ColumnNames, gold: Gold | None) -> Question:
    image, text, kind = (_value(row, role, place, columns) for role in ("image", "question", "answer_type"))
    return Question(
        question_id(row, place, columns),
        None if image is None else image_name(str(image)),
        None if text is None else " ".join(str(text).split()),
        gold,
        row["types"].get("structural") if isinstance(row.get("types"), dict) else kind,
        place,
        is_balanced=str(row.get("isBalanced", row.get("isbalanced"))).lower() != "false",
        language=language_of(_value(row, "language", place, columns)),
        is_test=str(row.get("phrase_type")).startswith("test"),
    )


def question_id(row: dict[str, Any], place: str, columns: ColumnNames) -> int | str:
    """Where a file has no ids, as VizWiz's has none, each question has an image of its own and goes by that."""
    key = _value(row, "id" if column_for("id", columns_of(row), columns) else "image", place, columns)
    if key is None:
        hint = " The first line must name the columns, with no title above it." if isinstance(row, TableRow) else ""
        raise _lacks(place, "id", hint)
    return key if isinstance(key, int) else key.strip()


def by_id(questions: Iterable[Question]) -> dict[str, Question]:
    found: dict[str, Question] = {}
    for question in questions:
        if (first := found.setdefault(question.key, question)) is not question:
            is_image = question.image is not None and image_name(question.key) == question.image == first.image
            remedy = "Give each question an id of its own, in a column `id`" if is_image else "Keep one of them"
            raise UserError(f"{question.place}: the id {question.id} is repeated from {first.place}. {remedy}.")
    return found


def with_texts(path: Path, columns: ColumnNames = NO_COLUMNS) -> dict[str, Question]:
    """Some may be empty, but not all."""
    questions = by_id(read_questions(path, columns))
    if all(question.text is None for question in questions.values()):
        raise next(iter(questions.values())).lacks("question")
    return questions


def translations(
    path: Path, english: Mapping[str, Question], source: object, columns: ColumnNames = NO_COLUMNS
) -> dict[str, Question]:
    """Of some or all of the `english` questions, which came from `source`."""
    translated = with_texts(path, columns)
    for question in translated.values():
        if (original := english.get(question.key)) is None:
            raise UserError(
                f"{question.place}: English has no id {question.id}. Remove it, or add it to {source}. A question "
                "that has no English version goes there too, with its language in a column `language`."
            )
        _refuse_other_image(question, original)
    return translated


def _refuse_other_image(translated: Question, original: Question) -> None:
    if translated.image and original.image and not may_be_same(translated.image, original.image):
        raise UserError(
            f"{translated.place} is about the image {translated.image}, and {original.place}, which has its id, "
            f"about {original.image}. Give each translation the id of its English question."
        )


def with_translations(rows: list[Question]) -> dict[str, Question]:
    """Rows in different languages that share an id are one question."""
    by_language: dict[str, list[Question]] = {ENGLISH: []}
    for row in rows:
        by_language.setdefault(row.language, []).append(row)
    found: dict[str, Question] = {}
    for row in (row for some in by_language.values() for row in by_id(some).values()):
        if (original := found.setdefault(row.key, row)) is not row:
            _refuse_other_image(row, original)
            if row.gold not in (None, original.gold):
                raise UserError(
                    f"{row.place} has the id of {original.place}, and another answer. If it is a translation, leave "
                    "its answer empty. Otherwise give it an id of its own."
                )
            found[row.key] = replace(original, translations=(*original.translations, (row.language, row.text or "")))
    return {row.key: found[row.key] for row in rows}


def with_annotations(paths: Iterable[Path], columns: ColumnNames = NO_COLUMNS) -> dict[str, Question]:
    """The questions of these files. A file with no question's text is of annotations, and gives their answers."""
    asked, annotated = list[Question](), list[Question]()
    for path in paths:
        rows = read_questions(path, columns)
        (annotated if all(row.text is None for row in rows) else asked).extend(rows)
    questions = with_translations(asked)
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


def _lacks(place: str, role: Role, hint: str = "") -> UserError:
    return UserError(f"{place} has no {role}. Give it one, as {' or '.join(USUAL_NAMES[role])}.{hint}")


def _value(row: dict[str, Any], role: Role, place: str, columns: ColumnNames) -> Any:
    if (name := column_for(role, row, columns)) is None:
        return None
    if row[name] is None:
        return _value({key: value for key, value in row.items() if key != name}, role, place, columns)
    value = text_or_number(row[name], name, place)
    return _WHOLE_NUMBER.sub(r"\1", str(value)) if isinstance(row, TableRow) and role in ("id", "image") else value
