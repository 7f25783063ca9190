"""Reads and encodes the files of `dkd data translate` and `dkd data codemix`.

Such a file is either a question file, whose rows have ids, or plain text with a sentence a line. Both are read as
`Question`s, and a line of plain text has its number for an id.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dkd.api import TABLE_FORMATS, UserError, encode_lines, encode_table, file_format, read_line_pairs, read_lines
from dkd.images.names import image_name
from dkd.tasks.vqa.data.questions.reader import (
    Question,
    compose_accents,
    index_by_id,
    read_question_texts,
    read_translations,
)

_VQA_JSON_COLUMNS = ("question_id", "image_id", "question")
_TABLE_COLUMNS = ("id", "image", "question")


def is_question_file(path: Path) -> bool:
    return file_format(path) in TABLE_FORMATS


def refuse_two_kinds(*paths: Path) -> None:
    """Refuses these files unless all of them are question files, or all are plain text."""
    question_files = [path for path in paths if is_question_file(path)]
    plain_files = [path for path in paths if not is_question_file(path)]
    if question_files and plain_files:
        raise UserError(
            f"{question_files[-1]} names a question file, and {plain_files[-1]} plain text. "
            f"End both names with one of {', '.join(TABLE_FORMATS)}, or neither."
        )


def read_sentences(path: Path) -> list[Question]:
    """Reads a file of either kind, and refuses one that has no text at all."""
    if is_question_file(path):
        questions = list(read_question_texts(path).values())
    else:
        questions = _lines_as_questions(path, read_lines(path))
    if not any(question.text for question in questions):
        raise UserError(f"{path} has no text. Check that it is the right file.")
    return questions


def _lines_as_questions(path: Path, lines: Iterable[str]) -> list[Question]:
    """Returns a question for each line, with the line's number as its id. A blank line has an empty text."""
    questions = []
    for line_number, line in enumerate(lines, 1):
        text = compose_accents(line) if line.strip() else ""
        location = f"{path}, line {line_number}"
        questions.append(
            Question(id=line_number, image=None, text=text, gold=None, answer_type=None, location=location)
        )
    return questions


def read_parallel_text(
    english_path: Path, translation_path: Path, counts: Counter[str]
) -> tuple[list[Question], list[str]]:
    """Returns the English question of each translation, and the translations' texts, in the translations' order.

    Question files are paired by id, and plain text line by line. The number of English questions with no translation is
    added to `counts`.
    """
    if is_question_file(english_path):
        english = read_question_texts(english_path)
        translated = read_translations(translation_path, english, english_path)
        counts["English questions with no translation"] += len(english) - len(translated)
        return [english[key] for key in translated], texts_of(translated.values())

    english_lines, translated_lines = zip(*read_line_pairs(english_path, translation_path), strict=True)
    questions = _lines_as_questions(english_path, english_lines)
    return questions, texts_of(_lines_as_questions(translation_path, translated_lines))


def read_references(path: Path, translation_path: Path, questions: Sequence[Question]) -> dict[int, str]:
    """Reads a person's mixes of the translations, by their index in `questions`. A person may have mixed only some."""
    # The mixes are paired with the translations just as translations are paired with English.
    mixed_questions, texts = read_parallel_text(translation_path, path, Counter())
    text_by_key = {question.key: text for question, text in zip(mixed_questions, texts, strict=True) if text}
    if not text_by_key:
        raise UserError(f"{path} has no text. Check that it is the right file.")
    return {index: text_by_key[question.key] for index, question in enumerate(questions) if question.key in text_by_key}


def texts_of(questions: Iterable[Question]) -> list[str]:
    """Returns each question's text, which is empty where it has none."""
    return [question.text or "" for question in questions]


def count_untranslated(english: Sequence[str], translated: Sequence[str]) -> Counter[str]:
    """Counts the translations that are empty, and those that are the same as their English."""
    counts: Counter[str] = Counter()
    for sentence, translation in zip(english, translated, strict=True):
        if not translation:
            counts["empty lines"] += 1
        elif translation == sentence:
            counts["untranslated lines"] += 1
    return counts


def encode_questions(path: Path, questions: Sequence[Question], texts: Sequence[str]) -> bytes:
    """Returns the content of a file that has `texts` under the questions' ids, in the format that `path` ends with."""
    if not is_question_file(path):
        return encode_lines(path, texts)

    is_vqa_json = file_format(path) == ".json"
    columns = _VQA_JSON_COLUMNS if is_vqa_json else _TABLE_COLUMNS
    rows = []
    for question, text in zip(questions, texts, strict=True):
        cells = (question.id, _image_to_write(question), text)
        rows.append({column: cell for column, cell in zip(columns, cells, strict=True) if cell is not None})

    if is_vqa_json:
        return encode_lines(path, [json.dumps({"questions": rows}, ensure_ascii=False)])
    return encode_table(path, rows, columns)


def _image_to_write(question: Question) -> str | None:
    """Returns the question's image, unless reading it back would change it. A translation does not need one.

    A name such as 10.jpg.png would lose a suffix each time that it is read.
    """
    if question.image and image_name(question.image) == question.image:
        return question.image
    return None


def encode_for_service(path: Path, questions: Sequence[Question]) -> bytes:
    """Returns the file for an outside translation service: each distinct text once, under the first id that has it.

    In plain text, a line is an id, a tab and a text.
    """
    first_question_by_text: dict[str, Question] = {}
    for question in questions:
        if question.text:
            first_question_by_text.setdefault(question.text, question)

    if is_question_file(path):
        without_images = [replace(question, image=None) for question in first_question_by_text.values()]
        return encode_questions(path, without_images, list(first_question_by_text))
    return encode_lines(path, (f"{question.id}\t{text}" for text, question in first_question_by_text.items()))


def read_from_service(path: Path, questions: Sequence[Question], english_path: Path) -> list[str]:
    """Returns a translation for each question, from the file that a service gave back. A missing one is empty."""
    english = index_by_id(questions)
    if is_question_file(path):
        translated = read_translations(path, english, english_path)
    else:
        translated = index_by_id(_read_lines_with_ids(path, english, english_path))
    if not any(question.text for question in translated.values()):
        raise UserError(f"{path} has no translations. Check that it is the right file.")

    # The service got each text under one id only.
    translation_by_english = {english[key].text: question.text for key, question in translated.items()}
    texts = []
    for question in questions:
        if question.key in translated:
            text = translated[question.key].text
        else:
            text = translation_by_english.get(question.text)
        texts.append(text or "")
    return texts


def _read_lines_with_ids(path: Path, english: dict[str, Question], english_path: Path) -> Iterator[Question]:
    """Reads lines of an id and a text. A service may turn the tab into spaces, and write the id in other digits."""
    for line in _lines_as_questions(path, read_lines(path, split_at_cr=True)):
        content = (line.text or "").strip()
        if not content:
            continue
        if "\t" not in content:
            content = "\t".join(content.split(maxsplit=1))
        key, _, text = content.partition("\t")
        # `int` reads the digits of any script, so this turns them into ASCII ones.
        key = re.sub(r"\d", lambda digit: str(int(digit[0])), key.strip())
        if key not in english:
            raise UserError(f"{line.location} starts with {key!r}, which is no id of {english_path}. Put its id back.")
        yield replace(line, id=key, text=text.strip())
