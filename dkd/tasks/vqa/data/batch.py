"""Turns questions and cached samples into tensors.

A sample is one image with all its questions. An example is one of those questions in one language.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer

from dkd.api import PackedSize, Packing, PaddingCollator, Sample, Shapes, concatenate_padded
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.data.records import ImageRecord, QuestionRecord

TEACHER_ARRAYS = {"cls": "cls", "object": "scores", "pred": "logits"}
"""The name of the cached array that each distillation term reads."""

_ROW_WIDTH = 64
"""The text encoder's rows have at most this many tokens, unless a single question has more."""
_USUAL_REGIONS_PER_IMAGE = 36
_BLIP_TOKENS_PER_IMAGE = 40
"""The keys and values of BLIP's patches are as much work as this many tokens."""


class PackedQuestions(NamedTuple):
    """Tokenized questions in two layouts.

    For the text encoder, several questions share a row, so that this large model computes little padding. For the
    layers after it, all the questions' tokens lie end to end, as `packing` describes.
    """

    input_ids: torch.Tensor
    """The token ids, of shape [rows, row length]."""
    position_ids: torch.Tensor
    """Each token's position in its own question, of shape [rows, row length]."""
    question_indices: torch.Tensor
    """The question that each token belongs to, or -1 for padding, of shape [rows, row length]."""
    token_indices: torch.Tensor
    """The index in the flattened rows of each of the tokens that lie end to end, of shape [tokens]."""
    packing: Packing
    by_image: Packing | None = None
    """The same tokens with one sequence for each image, for a network that attends to an image's regions only once."""

    def to(self, device: torch.device) -> "PackedQuestions":
        return PackedQuestions._make(None if value is None else value.to(device) for value in self)

    def grouped_by_image(self, question_images: np.ndarray, size: PackedSize | None = None) -> "PackedQuestions":
        """Returns a copy that has `by_image`. `question_images` has each question's image, in rising order."""
        # Any sequences after the real questions are filler.
        question_lengths = self.packing.is_token[: len(question_images)].sum(dim=1).numpy()
        image_lengths = np.bincount(question_images, weights=question_lengths).astype(int)
        return self._replace(by_image=Packing.of(image_lengths, size))


class QuestionBatch(NamedTuple):
    """A training batch. Each of its questions is an example, and several of them may be about one image."""

    features: torch.Tensor
    """The regions' features, of shape [images, regions, feature size]."""
    boxes: torch.Tensor
    """The regions' boxes, of shape [images, regions, 4]."""
    question_images: torch.Tensor
    """The index of each question's image, of shape [questions]."""
    text: PackedQuestions
    weights: dict[str, torch.Tensor]
    """Each question's loss weight in each term: its language's weight, or 0 where the term has no target for it."""
    targets: dict[str, torch.Tensor]
    """Each loss term's targets, with the questions along the first axis."""
    states: torch.Tensor | None
    """The text encoder's output, if the cache has it, of shape [rows, row length, encoder width]."""


class Example(NamedTuple):
    """One question in one language."""

    question_index: int
    """The question's index among its image's questions."""
    language: str
    text: str


def examples_of(record: ImageRecord, languages: Iterable[str]) -> list[Example]:
    """Returns an image's examples, language by language. A language may lack some of the questions."""
    image_examples = []
    for language in languages:
        for question_index, text in enumerate(record[text_column(language)]):
            if text is not None:
                image_examples.append(Example(question_index, language, text))
    return image_examples


def states_field(language: str) -> str:
    """Returns the name of the array with an image's text states, end to end, of shape [tokens, encoder width]."""
    return f"states_{language}"


def stack_padded(arrays: Iterable[np.ndarray], length: int | None = None) -> torch.Tensor:
    """Stacks arrays along a new first axis, and appends zeros up to `length` if that is given."""
    rows = [array[None] for array in arrays]
    return concatenate_padded(rows, length or len(rows))


class _RowLayout(NamedTuple):
    """Says where each question goes in the text encoder's rows."""

    rows: np.ndarray
    """Each question's row, of shape [questions]."""
    starts: np.ndarray
    """The column of each question's first token, of shape [questions]."""
    num_rows: int
    width: int


def _lay_out(lengths: list[int], width: int = _ROW_WIDTH) -> _RowLayout:
    """Puts questions into rows by best fit: the longest first, each into the fullest row that has space for it.

    The `lengths` are the questions' numbers of tokens. A row holds `width` tokens, or fewer if all the questions
    together are shorter, or more if a single question is longer.
    """
    width = min(width, sum(lengths))
    width = max(width, max(lengths))

    rows = [0] * len(lengths)
    starts = [0] * len(lengths)
    free_space_and_row: list[tuple[int, int]] = []  # It is kept sorted, so the fullest row comes first.
    for question in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[question]
        # This finds the first row with at least `length` free. The 0 sorts before or with every row's index.
        best_fit = bisect_left(free_space_and_row, (length, 0))
        if best_fit < len(free_space_and_row):
            free_space, row = free_space_and_row.pop(best_fit)
        else:
            free_space = width
            row = len(free_space_and_row)
        rows[question] = row
        starts[question] = width - free_space
        insort(free_space_and_row, (free_space - length, row))
    return _RowLayout(np.array(rows), np.array(starts), len(free_space_and_row), width)


def _lay_out_evenly(lengths: list[int]) -> _RowLayout:
    """Puts questions into rows that are only just wide enough, so that the last row is as full as the others."""
    num_tokens = sum(lengths)
    num_rows = math.ceil(num_tokens / _ROW_WIDTH)
    # The search starts at the narrowest width that could hold all the tokens in that many rows.
    for width in range(math.ceil(num_tokens / num_rows), _ROW_WIDTH):
        layout = _lay_out(lengths, width)
        if layout.num_rows <= num_rows:
            return layout
    return _lay_out(lengths)


def pack_questions(questions: Sequence[Sequence[int]]) -> PackedQuestions:
    """Packs the token ids of some questions, without padding them to a fixed batch shape."""
    lengths = [len(question) for question in questions]
    return _pack(questions, _lay_out(lengths))


def _pack(questions: Sequence[Sequence[int]], layout: _RowLayout, size: PackedSize | None = None) -> PackedQuestions:
    """Packs questions into the layout's rows. Given a `size`, filler follows the tokens that lie end to end."""
    packing = Packing.of([len(question) for question in questions], size)
    question_of_token, position_of_token = packing.is_token.numpy().nonzero()  # Each is of shape [real tokens].
    question_starts = layout.rows * layout.width + layout.starts
    token_indices = question_starts[question_of_token] + position_of_token

    def into_rows(values: np.ndarray, padding: int) -> torch.Tensor:
        cells = np.full(layout.num_rows * layout.width, padding, np.int64)
        cells[token_indices] = values
        return torch.from_numpy(cells.reshape(layout.num_rows, layout.width))

    return PackedQuestions(
        input_ids=into_rows(np.fromiter(chain.from_iterable(questions), np.int64), padding=0),
        position_ids=into_rows(position_of_token, padding=0),
        question_indices=into_rows(question_of_token, padding=-1),
        token_indices=concatenate_padded([token_indices], len(packing.grid_indices)),
        packing=packing,
    )


class _BatchShape(NamedTuple):
    """The sizes in which batches differ, in the order in which `Shapes` holds them. Each field is a count."""

    images: int
    questions: int
    max_question_length: int
    tokens: int
    rows: int
    width: int
    max_image_tokens: int = 0
    """The most tokens in one image's questions. `Shapes` holds it only if the collator groups by image."""


class _ChosenExample(NamedTuple):
    """An example that is in the batch, with the sample that it comes from."""

    sample: Sample
    example: Example

    @property
    def question(self) -> QuestionRecord:
        return self.sample.record["questions"][self.example.question_index]


@dataclass(frozen=True)
class QuestionCollator(PaddingCollator):
    """Collates the examples that the batch plan chose of each image.

    Given `shapes`, it pads the batch to one of them with filler questions, which have the loss weight 0.
    """

    tokenizer: Tokenizer
    language_weights: dict[str, float]
    """The loss weight of each language that is trained on, in the order of a sample's `lengths`."""
    terms: Sequence[str]
    """The loss terms that are on."""
    num_answers: int
    """The length of the answer list."""
    states_columns: Mapping[str, str]
    """The name of each language's column of text states, if the cache has text states."""
    groups_by_image: bool = False
    """Whether the network needs `text.by_image`."""

    def __call__(self, samples: Sequence[Sample], shapes: Shapes | None = None) -> QuestionBatch:
        chosen = self._chosen_examples(samples)
        questions = self._tokenize(chosen)
        lengths = [len(question) for question in questions]
        question_images = _question_images(samples)

        if shapes:
            layout = _lay_out(lengths)
            shape = _BatchShape(*shapes.holding(self._smallest_shape(question_images, lengths, layout)))
            # The batch is padded to the prepared shape that holds it. Each question keeps its place in the rows.
            layout = layout._replace(num_rows=shape.rows, width=shape.width)
            text = _pack(questions, layout, PackedSize(shape.questions, shape.max_question_length, shape.tokens))
            size_by_image = PackedSize(shape.images, shape.max_image_tokens, shape.tokens)
            num_images = shape.images
        else:
            text = _pack(questions, _lay_out_evenly(lengths))
            size_by_image = None
            num_images = len(samples)
        if self.groups_by_image:
            text = text.grouped_by_image(question_images, size_by_image)

        num_questions = len(text.packing.attention_mask)  # This includes the filler questions.
        return QuestionBatch(
            features=stack_padded((sample.arrays["features"] for sample in samples), num_images),
            boxes=stack_padded((sample.arrays["boxes"] for sample in samples), num_images),
            question_images=concatenate_padded([question_images], num_questions),
            text=text,
            weights={term: self._weights(term, chosen, num_questions) for term in self.terms},
            targets=self._targets(chosen, num_questions),
            states=_cached_text_states(chosen, text) if self.states_columns else None,
        )

    def unused_columns(self, sample: Sample) -> set[str]:
        """Returns the columns of the languages that none of the sample's chosen examples is in."""
        used_languages = {language for language, _ in self._locate_examples(sample)}
        columns = set()
        for language in self.language_weights.keys() - used_languages:
            columns.add(text_column(language))
            if language in self.states_columns:
                columns.add(self.states_columns[language])
        return columns

    @property
    def measured_columns(self) -> list[str]:
        return [text_column(language) for language in self.language_weights]

    def measure(self, samples: Sequence[Sample]) -> tuple[int, ...]:
        """Returns the sizes of the smallest `_BatchShape` that holds these samples' chosen examples."""
        questions = self._tokenize(self._chosen_examples(samples))
        lengths = [len(question) for question in questions]
        return self._smallest_shape(_question_images(samples), lengths, _lay_out(lengths))

    def cost(self, shapes: np.ndarray) -> np.ndarray:
        """Estimates each shape's work in tokens, where a region counts as a token.

        The divisors are rough discounts for the parts that take less work than a token in the cross-modal layers.
        """
        shape = _BatchShape(*shapes.T)  # Each field is a vector over the shapes.
        attention_cells = shape.questions * shape.max_question_length
        text_encoder_tokens = shape.rows * shape.width
        if self.groups_by_image:
            image_work = shape.images * (_BLIP_TOKENS_PER_IMAGE + shape.max_image_tokens / 4)
            return np.asarray(image_work + attention_cells / 8 + shape.tokens + text_encoder_tokens / 8)

        # In the cross-modal layers, each question has its own copy of its image's regions.
        regions = _USUAL_REGIONS_PER_IMAGE * (shape.images + shape.questions)
        return np.asarray(regions + attention_cells / 4 + shape.tokens + text_encoder_tokens)

    def _smallest_shape(self, question_images: np.ndarray, lengths: list[int], layout: _RowLayout) -> tuple[int, ...]:
        """Returns the sizes of a `_BatchShape` that holds these questions with no filler."""
        num_images = int(question_images[-1]) + 1
        sizes = [num_images, len(lengths), max(lengths), sum(lengths), layout.num_rows, layout.width]
        if self.groups_by_image:
            tokens_by_image = np.bincount(question_images, weights=lengths)
            sizes.append(int(tokens_by_image.max()))
        return tuple(sizes)

    def _locate_examples(self, sample: Sample) -> list[tuple[str, int]]:
        """Returns the language of each chosen example, and its index among the image's examples in that language.

        `sample.chosen` counts through all of the image's examples, one language after another.
        """
        languages = list(self.language_weights)
        language_starts = [0, *accumulate(sample.lengths)]
        locations = []
        for example_index in sample.chosen:
            language_index = bisect_right(language_starts, example_index) - 1
            locations.append((languages[language_index], example_index - language_starts[language_index]))
        return locations

    def _chosen_examples(self, samples: Sequence[Sample]) -> list[_ChosenExample]:
        chosen = []
        for sample in samples:
            for language, index in self._locate_examples(sample):
                chosen.append(_ChosenExample(sample, examples_of(sample.record, [language])[index]))
        return chosen

    def _tokenize(self, chosen: Sequence[_ChosenExample]) -> list[list[int]]:
        encodings = self.tokenizer.encode_batch_fast([example.text for _, example in chosen])
        return [encoding.ids for encoding in encodings]

    def _weights(self, term: str, chosen: Sequence[_ChosenExample], num_questions: int) -> torch.Tensor:
        """Returns each question's loss weight in a term, which is 0 where the term has no target for the question."""
        weights = np.zeros(num_questions, np.float32)
        for row, chosen_example in enumerate(chosen):
            has_gold = bool(chosen_example.question["gold"])
            # Only a question with no English version has a `language`, and the teacher cannot answer it.
            has_english_version = "language" not in chosen_example.question
            # `nll` learns from the gold answers, and every other term from the teacher.
            has_target = has_gold if term == "nll" else has_english_version
            if has_target:
                weights[row] = self.language_weights[chosen_example.example.language]
        return torch.from_numpy(weights)

    def _targets(self, chosen: Sequence[_ChosenExample], num_questions: int) -> dict[str, torch.Tensor]:
        """Returns the teacher's outputs for each distillation term, and the gold scores for `nll`.

        Each target has `num_questions` rows. Those after the `chosen` examples are filler, and hold zeros.
        """
        targets = {}
        for term, array_name in TEACHER_ARRAYS.items():
            if term in self.terms:
                outputs = (sample.arrays[array_name][example.question_index] for sample, example in chosen)
                targets[term] = stack_padded(outputs, num_questions)

        if "nll" in self.terms:
            gold_scores = np.zeros((num_questions, self.num_answers), np.float32)
            for row, item in enumerate(chosen):
                for answer_index, score in item.question["targets"]:
                    gold_scores[row, answer_index] = score
            targets["nll"] = torch.from_numpy(gold_scores)
        return targets


def _question_images(samples: Sequence[Sample]) -> np.ndarray:
    """Returns the index of each chosen example's image."""
    return np.repeat(np.arange(len(samples)), [len(sample.chosen) for sample in samples])


def _cached_text_states(chosen: Sequence[_ChosenExample], text: PackedQuestions) -> torch.Tensor:
    """Lays the examples' cached states out as the text encoder would give them: [rows, row length, encoder width]."""
    states_by_question = []
    for sample, example in chosen:
        field = states_field(example.language)
        starts = sample.record[f"{field}_starts"]
        tokens = slice(starts[example.question_index], starts[example.question_index + 1])
        states_by_question.append(sample.arrays[field][tokens])
    states = torch.from_numpy(np.concatenate(states_by_question))  # [real tokens, encoder width]

    cells = states.new_zeros(text.input_ids.numel(), states.shape[1])
    # Any indices after those of the real tokens are filler.
    cells.index_copy_(0, text.token_indices[: len(states)], states)
    return cells.unflatten(0, text.input_ids.shape)
