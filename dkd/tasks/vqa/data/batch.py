"""Turns questions and cached samples into tensors."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer

from dkd.sdk.batching.packed import PackedSize, Packing
from dkd.sdk.batching.shapes import Shape, Shapes, extended, joined
from dkd.sdk.data import Record
from dkd.sdk.student import PaddingCollator
from dkd.sdk.teacher import Sample
from dkd.tasks.vqa.data.columns import text_column

TEACHER_ARRAYS = {"cls": "cls", "object": "scores", "pred": "logits"}
"""The array that each distillation term reads."""
_ROW_TOKENS, _USUAL_REGIONS = 64, 36
_TOKENS_AN_IMAGE = 40
"""The keys and values of BLIP's patches are as much work as so many tokens."""


class Text(NamedTuple):
    """Questions packed side by side in rows, so that a large text encoder computes little padding."""

    ids: torch.Tensor
    """rows × tokens, like `positions` and `owners`."""
    positions: torch.Tensor
    owners: torch.Tensor
    """Each token's question, or -1 for padding."""
    at: torch.Tensor
    """Where each token of the questions, end to end, is in the flattened rows."""
    packing: Packing
    by_image: Packing | None = None
    """The same tokens with an image for a sentence, for a network that attends to each image's regions once."""

    def to(self, device: torch.device) -> "Text":
        return Text._make(None if one is None else one.to(device) for one in self)

    def grouped(self, images: np.ndarray, size: PackedSize | None = None) -> "Text":
        """`images` has each question's, in rising order."""
        lengths = self.packing.is_token[: len(images)].sum(dim=1).numpy()
        return self._replace(by_image=Packing.of(np.bincount(images, lengths).astype(int), size))


class QuestionBatch(NamedTuple):
    features: torch.Tensor
    """images × regions × size"""
    boxes: torch.Tensor
    images: torch.Tensor
    """Each example's image."""
    text: Text
    weights: dict[str, torch.Tensor]
    """For each loss term, each example's: that of its language, or 0 where it has nothing to aim at."""
    targets: dict[str, torch.Tensor]
    """What each loss term aims at, by example."""
    states: torch.Tensor | None
    """rows × tokens × width: the text encoder's output, where the cache has it."""


class Example(NamedTuple):
    question: int
    """Its place among the image's."""
    language: str
    text: str


def states_field(language: str) -> str:
    """An image's questions end to end, as tokens × width."""
    return f"states_{language}"


def examples(record: Record, languages: Iterable[str]) -> list[Example]:
    return [
        Example(question, language, text)
        for language in languages
        for question, text in enumerate(record[text_column(language)])
        if text is not None
    ]


class TextSize(NamedTuple):
    words: PackedSize
    rows: int
    width: int
    """Of the text encoder's rows."""


class _Layout(NamedTuple):
    rows: np.ndarray
    """Each question's, like `starts`."""
    starts: np.ndarray
    size: TextSize


def _lay_out_evenly(lengths: list[int]) -> _Layout:
    """In rows that are just wide enough, so that the last one is as full as the others."""
    count = -(-sum(lengths) // _ROW_TOKENS)
    for width in range(-(-sum(lengths) // count), _ROW_TOKENS):
        if (layout := _lay_out(lengths, width)).size.rows <= count:
            return layout
    return _lay_out(lengths)


def _lay_out(lengths: list[int], width: int = _ROW_TOKENS) -> _Layout:
    """Longest first, each into the fullest row that has room."""
    width = max(*lengths, min(width, sum(lengths)))
    rows, starts, count = [0] * len(lengths), [0] * len(lengths), 0
    by_room: list[tuple[int, int]] = []  # The room that is left, and the row.
    for number in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if (place := bisect_left(by_room, (lengths[number], 0))) < len(by_room):
            room, row = by_room.pop(place)
        else:
            room, row, count = width, count, count + 1
        rows[number], starts[number] = row, width - room
        insort(by_room, (room - lengths[number], row))
    return _Layout(np.array(rows), np.array(starts), TextSize(PackedSize.of(lengths), count, width))


def pack(questions: Sequence[Sequence[int]]) -> Text:
    return _pack(questions, _lay_out([len(question) for question in questions]), None)


def _pack(questions: Sequence[Sequence[int]], layout: _Layout, size: TextSize | None) -> Text:
    packing = Packing.of([len(question) for question in questions], size.words if size else None)
    _, count, width = size or layout.size
    owners, positions = packing.is_token.numpy().nonzero()
    at = (layout.rows * width + layout.starts)[owners] + positions
    rows = np.zeros((3, count * width), np.int64)
    rows[2] = -1
    rows[:, at] = np.fromiter(chain.from_iterable(questions), np.int64), positions, owners
    ids, places, whose = (torch.from_numpy(one.reshape(count, width)) for one in rows)
    return Text(ids, places, whose, torch.from_numpy(extended(at, len(packing.places))), packing)


def _packed_states(chosen: Sequence[tuple[Sample, Example]], text: Text) -> torch.Tensor:
    each = []
    for sample, example in chosen:
        name = states_field(example.language)
        start, end = sample.record[f"{name}_starts"][example.question : example.question + 2]
        each.append(sample.arrays[name][start:end])
    states = torch.from_numpy(np.concatenate(each))
    rows = states.new_zeros(text.ids.numel(), states.shape[1]).index_copy_(0, text.at[: len(states)], states)
    return rows.unflatten(0, text.ids.shape)


def stack(arrays: Iterable[np.ndarray], length: int | None = None) -> torch.Tensor:
    """With zeros after them, up to any `length`."""
    each = [array[None] for array in arrays]
    return torch.from_numpy(joined(each, length or len(each)))


@dataclass(frozen=True)
class QuestionCollator(PaddingCollator):
    """A shape is the number of images, the `TextSize`, and any most tokens of an image. A filler has the weight 0."""

    tokenizer: Tokenizer
    languages: dict[str, float]
    """Those that are trained on, with their weights, in the order of a sample's `lengths`."""
    terms: Sequence[str]
    answers: int
    states_columns: Mapping[str, str]
    """Each language's column of text states, where the cache has those."""
    groups_by_image: bool = False

    def __call__(self, samples: Sequence[Sample], shapes: Shapes | None = None) -> QuestionBatch:
        chosen = self._chosen(samples)
        questions = self._tokenized(chosen)
        lengths, size, images = [len(question) for question in questions], None, len(samples)
        layout = _lay_out(lengths) if shapes else _lay_out_evenly(lengths)
        owners, by_image = _owners(samples), None
        if shapes:
            shape = shapes.holding(self._shape(owners, lengths, layout.size))
            images, size = shape[0], TextSize(PackedSize(*shape[1:4]), *shape[4:6])
            by_image = PackedSize(images, shape[-1], size.words.rows)
        text = _pack(questions, layout, size)
        text = text.grouped(owners, by_image) if self.groups_by_image else text
        count = len(text.packing.mask)
        targets = {
            term: stack((sample.arrays[name][example.question] for sample, example in chosen), count)
            for term, name in TEACHER_ARRAYS.items()
            if term in self.terms
        }
        if "nll" in self.terms:
            targets["nll"] = self._gold(chosen, count)
        return QuestionBatch(
            stack((sample.arrays["features"] for sample in samples), images),
            stack((sample.arrays["boxes"] for sample in samples), images),
            torch.from_numpy(extended(owners, count)),
            text,
            {term: self._weights(term, chosen, count) for term in self.terms},
            targets,
            _packed_states(chosen, text) if self.states_columns else None,
        )

    def unused_columns(self, sample: Sample) -> set[str]:
        unused = self.languages.keys() - {language for language, _ in self._places(sample)}
        return {*map(text_column, unused), *(self.states_columns[one] for one in unused & self.states_columns.keys())}

    @property
    def measured_columns(self) -> list[str]:
        return [text_column(language) for language in self.languages]

    def measure(self, samples: Sequence[Sample]) -> Shape:
        lengths = [len(question) for question in self._tokenized(self._chosen(samples))]
        return self._shape(_owners(samples), lengths, _lay_out(lengths).size)

    def cost(self, shapes: np.ndarray) -> np.ndarray:
        """In tokens, with a region for a token. Each question has its own regions in the cross-modal layers."""
        images, questions, length, words, rows, width, *image_tokens = shapes.T
        if self.groups_by_image:
            return images * (_TOKENS_AN_IMAGE + image_tokens[0] / 4) + questions * length / 8 + words + rows * width / 8
        return _USUAL_REGIONS * (images + questions) + questions * length / 4 + words + rows * width

    def _shape(self, owners: np.ndarray, lengths: list[int], text: TextSize) -> Shape:
        image_tokens = [int(np.bincount(owners, lengths).max())] if self.groups_by_image else []
        return int(owners[-1]) + 1, *text.words, text.rows, text.width, *image_tokens

    def _weights(self, term: str, chosen: Sequence[tuple[Sample, Example]], count: int) -> torch.Tensor:
        """`nll` needs a gold answer, and the other terms an English version for the teacher."""
        weights = np.zeros(count, np.float32)
        for row, (sample, example) in enumerate(chosen):
            question = sample.record["questions"][example.question]
            if question["gold"] if term == "nll" else "language" not in question:
                weights[row] = self.languages[example.language]
        return torch.from_numpy(weights)

    def _places(self, sample: Sample) -> list[tuple[str, int]]:
        """The language of each chosen example, and its place among the image's examples in that language."""
        languages, starts = list(self.languages), [0, *accumulate(sample.lengths)]
        found = (bisect_right(starts, number) - 1 for number in sample.chosen)
        return [(languages[one], number - starts[one]) for one, number in zip(found, sample.chosen, strict=True)]

    def _chosen(self, samples: Sequence[Sample]) -> list[tuple[Sample, Example]]:
        return [
            (sample, examples(sample.record, [language])[place])
            for sample in samples
            for language, place in self._places(sample)
        ]

    def _tokenized(self, chosen: Sequence[tuple[Sample, Example]]) -> list[list[int]]:
        return [one.ids for one in self.tokenizer.encode_batch_fast([example.text for _, example in chosen])]

    def _gold(self, chosen: Sequence[tuple[Sample, Example]], count: int) -> torch.Tensor:
        scores = np.zeros((count, self.answers), np.float32)
        for row, (sample, example) in enumerate(chosen):
            for place, score in sample.record["questions"][example.question]["targets"]:
                scores[row, place] = score
        return torch.from_numpy(scores)


def _owners(samples: Sequence[Sample]) -> np.ndarray:
    """Each example's image."""
    return np.repeat(np.arange(len(samples)), [len(sample.chosen) for sample in samples])
