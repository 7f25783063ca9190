"""The two files beside a mixed text: each word's language, and the alignments that give the same text again."""

import json
from collections.abc import Sequence
from pathlib import Path

from dkd.codemix.links import Pair, saved_alignment_line
from dkd.codemix.switching import MixedSentence


def tags_path(text_path: Path) -> Path:
    return text_path.with_name(f"{text_path.name}.tags.jsonl")


def alignments_path(text_path: Path) -> Path:
    return text_path.with_name(f"{text_path.name}.alignments.jsonl")


def encode_notes(
    text_path: Path,
    ids: Sequence[int | str],
    pairs: Sequence[Pair],
    alignments: Sequence[str],
    sentences: Sequence[MixedSentence],
) -> dict[Path, bytes]:
    """Returns the content of both files, by path. Each has a line for each sentence of the text at `text_path`."""
    tag_lines = []
    for sentence_id, sentence in zip(ids, sentences, strict=True):
        row = {"id": sentence_id, "words": sentence.words, "tags": sentence.tags}
        tag_lines.append(f"{json.dumps(row, ensure_ascii=False)}\n".encode())

    alignment_lines = []
    for pair, alignment in zip(pairs, alignments, strict=True):
        alignment_lines.append(f"{saved_alignment_line(pair, alignment)}\n".encode())

    return {tags_path(text_path): b"".join(tag_lines), alignments_path(text_path): b"".join(alignment_lines)}
