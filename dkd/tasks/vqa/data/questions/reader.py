"""Reads questions from the files that people have: those of the public data sets, and their own tables."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from dkd.api import TableRow, UserError, digest
from dkd.images.embedded import is_content_name
from dkd.images.names import image_name, may_be_same
from dkd.tasks.vqa.data.questions.column_names import USUAL_NAMES, ColumnNames, Role, column_for, text_or_number
from dkd.tasks.vqa.data.questions.gold import AmbiguousAnswers, are_votes, read_gold
from dkd.tasks.vqa.data.questions.languages import ENGLISH, language_of
from dkd.tasks.vqa.data.questions.layouts import own_images, question_rows
from dkd.tasks.vqa.metrics.accuracy import Gold, gold_from

NO_COLUMNS: ColumnNames = MappingProxyType({})
MAIN_CORPUS = "train"
"""The name that stands for `data.train` among the names of `data.corpora`."""
_CONTENT_ID_DIGITS = 16
_WHOLE_FLOAT = re.compile(r"^(\d+)\.0$")  # pandas writes a column of ids in this way if it has a gap.


@dataclass(frozen=True, slots=True)
class Question:
    """A row of a question file. An annotation's row has no text, and a translation's row may have no image."""

    id: int | str
    """The id as its file has it, which is how an evaluation server wants it back."""
    image: str | None
    """The image, as `image_name` gives it. An image that the file brings with it is named after its bytes."""
    text: str | None
    gold: Gold | None
    answer_type: str | None
    location: str
    """The row's file and line, for messages."""
    is_balanced: bool = True
    """Whether it is in GQA's balanced set. GQA's evaluator counts only such questions."""
    language: str = ENGLISH
    """SLAKE has Chinese questions, with answers of their own, in the same files as its English ones."""
    translations: tuple[tuple[str, str], ...] = ()
    """The language and the text of each other row that has this question's id."""
    is_test: bool = False
    """VQA-RAD has its training and test questions in one file, and marks the latter."""
    content_id: str | None = None
    """The digest of its image, text and language, if its file has no ids. Its `id` is then made from this."""
    corpus: str = MAIN_CORPUS
    """The name that its corpus has in `data.corpora`."""

    @property
    def key(self) -> str:
        """The id as text, by which files are joined."""
        return str(self.id)

    @property
    def is_english(self) -> bool:
        return self.language == ENGLISH

    def missing_value_error(self, role: Role) -> UserError:
        """Returns the error to raise if this question has no value for a role."""
        return UserError(_describe_missing_value(self.location, role))


def compose_accents(text: str) -> str:
    """Returns the text with composed accents, so that equal words are equal strings."""
    return unicodedata.normalize("NFC", text)


def read_questions(path: Path, columns: ColumnNames = NO_COLUMNS, *, prefers_ids: bool = True) -> list[Question]:
    """Reads every row of a file, in order. Ids may repeat, and any other value may be missing.

    A row's list of answers may be people's votes, or wordings of which any one is right. Only all the file's lists
    together can tell which. So such a row is first read with no gold answer, and gets it in a second pass.

    `prefers_ids` decides for a file that has both images and their ids, as `own_images` describes.
    """
    images = own_images(path, columns, prefers_ids=prefers_ids)
    questions: list[Question] = []
    ambiguous_answers: dict[int, AmbiguousAnswers] = {}  # The key is the row's index in `questions`.
    for row, location in question_rows(path):
        gold = read_gold(row, location, columns)
        if isinstance(gold, AmbiguousAnswers):
            ambiguous_answers[len(questions)] = gold
            gold = None
        image = images.names[len(questions)] if images else _named_image(row, location, columns)
        questions.append(_parse_question(row, location, columns, image, gold, has_own_images=images is not None))

    has_votes = are_votes(list(ambiguous_answers.values()))
    for index, answer_list in ambiguous_answers.items():
        gold = gold_from(answer_list.answers, are_votes=has_votes)
        questions[index] = replace(questions[index], gold=gold)
    return _number_repeats(questions)


def _named_image(row: TableRow, location: str, columns: ColumnNames) -> str | None:
    cell = _read_cell(row, "image", location, columns)
    return None if cell is None else image_name(str(cell))


def _parse_question(
    row: TableRow, location: str, columns: ColumnNames, image: str | None, gold: Gold | None, *, has_own_images: bool
) -> Question:
    """Builds a row's question, with the `image` and the `gold` answers that the caller has read for it."""
    text_cell = _read_cell(row, "question", location, columns)
    text = None if text_cell is None else " ".join(str(text_cell).split())
    language = language_of(_read_cell(row, "language", location, columns))
    answer_type = _read_cell(row, "answer_type", location, columns)
    if isinstance(row.get("types"), dict):  # GQA has several kinds of type.
        answer_type = row["types"].get("structural")
    balanced_cell = row.get("isBalanced", row.get("isbalanced"))  # Only GQA has this column.

    # An id that is made from the question itself stays the same when the rows are shuffled, or the answer is edited.
    content_id = None
    if has_own_images and not column_for("id", row.columns, columns):
        content_id = "q" + digest([image, text, language])[:_CONTENT_ID_DIGITS]

    return Question(
        id=content_id or question_id(row, location, columns),
        image=image,
        text=text,
        gold=gold,
        answer_type=answer_type,
        location=location,
        is_balanced=str(balanced_cell).lower() != "false",
        language=language,
        is_test=str(row.get("phrase_type")).startswith("test"),  # VQA-RAD marks its test questions in this way.
        content_id=content_id,
    )


def _number_repeats(questions: list[Question]) -> list[Question]:
    """Returns the questions, with `-2`, `-3` and so on after each `content_id` that is repeated.

    The repeats are numbered in the order of their answers, so that the order of the rows makes no difference.
    """
    indices_by_id = defaultdict(list)
    for index, question in enumerate(questions):
        if question.content_id:
            indices_by_id[question.content_id].append(index)

    numbered_questions = list(questions)
    for content_id, indices in indices_by_id.items():
        if len(indices) == 1:
            continue
        indices.sort(key=lambda index: repr((questions[index].gold, questions[index].answer_type)))
        for number, index in enumerate(indices, 1):
            numbered_id = f"{content_id}-{number}" if number > 1 else content_id
            numbered_questions[index] = replace(questions[index], id=numbered_id)
    return numbered_questions


def question_id(row: TableRow, location: str, columns: ColumnNames) -> int | str:
    """Returns a row's id. In a file with no ids, such as VizWiz's, the image's name serves as the id."""
    role: Role = "id" if column_for("id", row.columns, columns) else "image"
    value = _read_cell(row, role, location, columns)
    if value is None:
        message = _describe_missing_value(location, "id")
        if row.header is not None:  # Only a CSV or TSV file has a header line.
            message += " The first line must name the columns, with no title above it."
        raise UserError(message)
    return value if isinstance(value, int) else value.strip()


def _read_cell(row: TableRow, role: Role, location: str, columns: ColumnNames) -> Any:
    """Returns a role's text or integer, from the first of its columns that is not null. Returns None if all are."""
    name = column_for(role, row, columns)
    if name is not None and row[name] is None:
        filled_columns = [column for column, cell in row.items() if cell is not None]
        name = column_for(role, filled_columns, columns)
    if name is None:
        return None

    value = text_or_number(row[name], name, location)
    is_delimited = row.header is not None
    # pandas writes the id 7 as `7.0` if its column has a gap.
    if is_delimited and role in ("id", "image"):
        return _WHOLE_FLOAT.sub(r"\1", str(value))
    return value


def _describe_missing_value(location: str, role: Role) -> str:
    return f"{location} has no {role}. Give it one, as {' or '.join(USUAL_NAMES[role])}."


def index_by_id(questions: Iterable[Question]) -> dict[str, Question]:
    """Returns the questions by their keys, and refuses an id that is repeated."""
    questions_by_key: dict[str, Question] = {}
    for question in questions:
        earlier_question = questions_by_key.setdefault(question.key, question)
        if earlier_question is question:
            continue

        has_same_image = question.image is not None and question.image == earlier_question.image
        # In a file with no ids, the image's name is the id, so two questions about one image collide.
        is_image_the_id = has_same_image and image_name(question.key) == question.image
        remedy = "Give each question an id of its own, in a column `id`" if is_image_the_id else "Keep one of them"
        raise UserError(
            f"{question.location}: the id {question.id} is repeated from {earlier_question.location}. {remedy}."
        )
    return questions_by_key


def read_question_texts(path: Path, columns: ColumnNames = NO_COLUMNS) -> dict[str, Question]:
    """Reads a file's questions by key. Some may have no text, but a file in which none has any is refused."""
    questions = index_by_id(read_questions(path, columns))
    if all(question.text is None for question in questions.values()):
        first_question = next(iter(questions.values()))
        raise first_question.missing_value_error("question")
    return questions


def read_translations(
    path: Path, english: Mapping[str, Question], english_origin: object, columns: ColumnNames = NO_COLUMNS
) -> dict[str, Question]:
    """Reads a file that translates some or all of the `english` questions.

    `english_origin` is the path or the recipe key of the English questions, for messages.
    """
    questions = read_question_texts(path, columns)
    for question in questions.values():
        original = english.get(question.key)
        if original is None:
            raise UserError(
                f"{question.location}: English has no id {question.id}. Remove it, or add it to {english_origin}. A "
                "question that has no English version goes there too, with its language in a column `language`."
            )
        _refuse_other_image(question, original)
    return questions


def _refuse_other_image(translation: Question, original: Question) -> None:
    if not translation.image or not original.image:
        return
    # An image's id cannot be compared with the digest of an image's bytes.
    are_comparable = is_content_name(translation.image) == is_content_name(original.image)
    if are_comparable and not may_be_same(translation.image, original.image):
        raise UserError(
            f"{translation.location} is about the image {translation.image}, and {original.location}, "
            f"which has its id, about {original.image}. Give each translation the id of its English question."
        )


def merge_translations(rows: list[Question]) -> dict[str, Question]:
    """Merges the rows in different languages that share an id into one question, and returns the questions by key.

    The English row is the question, if there is one, and the other rows become its `translations`.
    """
    # English is put first, so that its rows are the originals.
    rows_by_language: dict[str, list[Question]] = {ENGLISH: []}
    for row in rows:
        rows_by_language.setdefault(row.language, []).append(row)

    questions: dict[str, Question] = {}
    for language_rows in rows_by_language.values():
        for key, row in index_by_id(language_rows).items():
            questions[key] = _add_translation(questions[key], row) if key in questions else row
    return {row.key: questions[row.key] for row in rows}  # This restores the file's order.


def _add_translation(original: Question, row: Question) -> Question:
    """Returns the `original` with the row's text as a translation. Refuses a row with another image or answer."""
    _refuse_other_image(row, original)
    if row.gold not in (None, original.gold):
        raise UserError(
            f"{row.location} has the id of {original.location}, and another answer. If it is a translation, leave "
            "its answer empty. Otherwise give it an id of its own."
        )
    translation = (row.language, row.text or "")
    return replace(original, translations=(*original.translations, translation))


def read_split_questions(
    paths: Iterable[Path], columns: ColumnNames = NO_COLUMNS, *, prefers_ids: bool = True
) -> dict[str, Question]:
    """Reads the questions of a split's files by key, each with a text and an image.

    A file in which no row has a question's text holds annotations, which give the other files' answers.
    """
    question_list: list[Question] = []
    annotations: list[Question] = []
    for path in paths:
        rows = read_questions(path, columns, prefers_ids=prefers_ids)
        if all(row.text is None for row in rows):
            annotations += rows
        else:
            question_list += rows

    questions = merge_translations(_number_repeats(question_list))
    for key, annotation in index_by_id(annotations).items():
        if key not in questions:
            raise UserError(
                f"{annotation.location}: the id {key} has no question. Name the text's column `question`, "
                "or list the file of questions beside their annotations."
            )
        questions[key] = replace(questions[key], gold=annotation.gold, answer_type=annotation.answer_type)

    for question in questions.values():
        if not question.text:
            raise question.missing_value_error("question")
        if not question.image:
            raise question.missing_value_error("image")
    return questions
