"""What the cache holds for a sentence pair, and the assets that a student starts from."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from tokenizers import Encoding, Tokenizer

from dkd.errors import UserError
from dkd.packed import Packing
from dkd.precision import DTYPES
from dkd.progress import Progress
from dkd.recipe import SEEDED
from dkd.task import Annotator, Record, Sample, Survey
from dkd.tasks.translation import encoders, overlap
from dkd.tasks.translation.batch import SIDES, by_length, field_name, pad, unaligned_key
from dkd.tasks.translation.corpus import Corpus
from dkd.tasks.translation.losses import selectivity
from dkd.tasks.translation.pieces import PieceCounter
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.vocabulary import STUDENT_ONLY, Vocabulary, align

EMBEDDING, SEEDED_TOKENIZER = "embedding.npy", "seeded_tokenizer.json"
_PAIRS_AT_A_TIME = 2000
_NPY_HEADER_BYTES, _JSON_BYTES_A_TOKEN = 128, 11


def survey(recipe: TranslationRecipe, corpus: Corpus, assets: Path) -> Survey:
    data, name = recipe.data, recipe.teacher.model
    if name == SEEDED:
        lines = (pair[side] for pair in corpus.pairs(data.train) for side in SIDES)
        encoders.seeded_tokenizer(recipe.teacher.seeded, lines).save(str(assets / SEEDED_TOKENIZER))
    tokenizer, encoder = _tokenizer(recipe, assets), _encoder(recipe, assets)
    if data.max_tokens > encoder.max_tokens():
        raise UserError(f"data.max_tokens is {data.max_tokens}, and {name} reads {encoder.max_tokens()}. Lower it.")
    table = _embedding(recipe, tokenizer, encoder)

    pieces = PieceCounter(tokenizer)
    for chunk in _chunks(corpus, data.train, "count pieces"):
        pieces.count(pair[side].strip() for pair in chunk for side in SIDES)
    vocabulary = pieces.vocabulary([data.source, data.target])
    records, kept, hashes = 0, Counter[int](), []
    for chunk in _chunks(corpus, data.train, "measure"):
        sides = (map(len, vocabulary.encode([pair[side].strip() for pair in chunk])) for side in SIDES)
        measured = zip(chunk, zip(*sides, strict=True), strict=True)
        usable = [(pair, lengths) for pair, lengths in measured if not _fault(lengths, data.max_tokens)]
        kept.update(length for _, lengths in usable for length in lengths)
        hashes.append(overlap.hashes(pair for pair, _ in usable))
        records += len(chunk)
    if not kept:
        raise UserError(
            f"Every pair of {corpus.file(data.train, data.source)} has a side that is empty or longer than "
            f"data.max_tokens={data.max_tokens}. Check that its lines end in LF, or raise the limit."
        )
    vocabulary.save(assets)
    np.save(assets / overlap.HASHES, np.concatenate(hashes))
    known = vocabulary.teacher_ids != STUDENT_ONLY
    np.save(assets / EMBEDDING, table[vocabulary.teacher_ids].numpy() * known[:, None])
    members = 1 if recipe.cache.store == "text" else 1 + len(SIDES)
    width = encoder.width()
    return Survey(records, members, sum(times * _bytes(recipe, length, width) for length, times in kept.items()))


def _chunks(corpus: Corpus, split: str, title: str) -> Iterator[list[Record]]:
    pairs = corpus.pairs(split)
    with Progress(title, "pairs") as progress, _on_all_cores():
        while chunk := list(islice(pairs, _PAIRS_AT_A_TIME)):
            yield chunk
            progress.advance(len(chunk))


@contextmanager
def _on_all_cores() -> Iterator[None]:
    """One rank reads the whole corpus while the others wait, and most of that is tokenising."""
    usual, os.environ["TOKENIZERS_PARALLELISM"] = os.environ.get("TOKENIZERS_PARALLELISM", "false"), "true"
    try:
        yield
    finally:
        os.environ["TOKENIZERS_PARALLELISM"] = usual


def _tokenizer(recipe: TranslationRecipe, assets: Path) -> Tokenizer:
    if recipe.teacher.model == SEEDED:
        return Tokenizer.from_file(str(assets / SEEDED_TOKENIZER))
    return encoders.load_tokenizer(recipe.teacher.model)


def _encoder(recipe: TranslationRecipe, assets: Path) -> encoders.Encoder:
    if recipe.teacher.model != SEEDED:
        return encoders.load_encoder(recipe.teacher.model)
    pieces = Tokenizer.from_file(str(assets / SEEDED_TOKENIZER)).get_vocab_size()
    return encoders.seeded_encoder(recipe.teacher.seeded, pieces, recipe.data.max_tokens)


def _embedding(recipe: TranslationRecipe, tokenizer: Tokenizer, teacher: encoders.Encoder) -> torch.Tensor:
    name = recipe.teacher.embedding
    if name is None or name == recipe.teacher.model:
        return teacher.embedding()
    if encoders.load_tokenizer(name).get_vocab(False) != tokenizer.get_vocab(False):
        raise UserError(
            f"teacher.embedding ({name}) has another vocabulary than teacher.model ({recipe.teacher.model}). "
            "Name a model with the teacher's vocabulary, or set teacher.embedding=null for the teacher's own."
        )
    return encoders.load_encoder(name).embedding()


def _fault(lengths: Sequence[int], max_tokens: int) -> str | None:
    if min(lengths) <= 2:
        return "pairs left out for an empty side"
    return "pairs left out for their length" if max(lengths) > max_tokens else None


def _bytes(recipe: TranslationRecipe, tokens: int, width: int) -> int:
    values = {"embeddings": tokens * width, "matrices": tokens * (tokens + 1) // 2, "text": 0}[recipe.cache.store]
    array = values * np.dtype(recipe.cache.dtype).itemsize + _NPY_HEADER_BYTES if values else 0
    return array + tokens * _JSON_BYTES_A_TOKEN


class TextTeacher(Annotator):
    """The teacher reads each sentence with its own tokenizer. Its outputs are kept where they line up."""

    def __init__(self, recipe: TranslationRecipe, assets: Path, device: torch.device) -> None:
        self.recipe, self.device, self.store = recipe, device, recipe.cache.store
        self.vocabulary = Vocabulary.load(assets)
        if self.store != "text":
            self.encoder = _encoder(recipe, assets).to(device, DTYPES[recipe.teacher.precision])
            self.tokenizer = _tokenizer(recipe, assets)
            self.unknown = encoders.unknown_id(self.tokenizer)
            if math.isfinite(most := self.encoder.max_tokens()):
                self.tokenizer.enable_truncation(int(most))

    def annotate(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        encodings = (self.vocabulary.tokenizer.encode_batch([one[side].strip() for one in records]) for side in SIDES)
        samples: list[Sample | None] = []
        sentences: list[tuple[Sample, str, Encoding]] = []
        for record, *sides in zip(records, *encodings, strict=True):
            lengths = tuple(map(len, sides))
            if fault := _fault(lengths, self.recipe.data.max_tokens):
                counts[fault] += 1
                samples.append(None)
            else:
                tokens = {f"{side}_ids": sentence.ids for side, sentence in zip(SIDES, sides, strict=True)}
                samples.append(sample := Sample(record | tokens, {}, lengths))
                sentences += [(sample, side, sentence) for side, sentence in zip(SIDES, sides, strict=True)]
        if self.store != "text":
            for side in SIDES:
                self._teach([one for one in sentences if one[1] == side], counts)
        return samples

    def _teach(self, sentences: list[tuple[Sample, str, Encoding]], counts: Counter[str]) -> None:
        texts = [sample.record[side].strip() for sample, side, _ in sentences]
        inputs, kept = [], []
        for (sample, side, student), teacher in zip(sentences, self.tokenizer.encode_batch(texts), strict=True):
            pairs = align(student, teacher)
            sample.record[unaligned_key(side)] = [place for place in range(len(student)) if place not in pairs]
            inputs.append(ids := teacher.ids)
            kept.append(list(pairs.values()))
            counts["tokens that the teacher does not know"] += ids.count(self.unknown)
            counts["sentences that are too long for the teacher to read whole"] += bool(teacher.overflowing)
        for number, array in self._outputs(inputs, kept):
            sample, side, _ = sentences[number]
            sample.arrays[field_name(side, self.store)] = array

    @torch.inference_mode()
    def _outputs(self, inputs: list[list[int]], kept: list[list[int]]) -> Iterator[tuple[int, np.ndarray]]:
        """Of the `kept` places in each sentence."""
        for numbers in by_length([len(sentence) for sentence in inputs], self.recipe.teacher.batch_tokens):
            ids, mask = (tensor.to(self.device) for tensor in pad([inputs[number] for number in numbers]))
            places, _ = pad([kept[number] for number in numbers])
            rows = torch.arange(len(numbers), device=self.device)[:, None]
            outputs = self.encoder(ids, mask)[rows, places.to(self.device)].float()
            if self.store == "matrices":
                packing = Packing.of([len(kept[number]) for number in numbers]).to(self.device)
                outputs = selectivity(packing.gather(outputs), packing)
            for number, output in zip(numbers, outputs.cpu().numpy(), strict=True):
                length = len(kept[number])
                yield number, output[np.triu_indices(length)] if self.store == "matrices" else output[:length]
