"""A column whose one asset is a BLIP student's first bridge, pretrained on English text to give BLIP's word embeddings.

That training needs no image and none of BLIP's layers, so it is quick, and all the students of a cache share it.
A later version of the cache takes the same bridge if it has the same sample of questions.
"""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from tokenizers import Encoding

from dkd.api import (
    Assets,
    Column,
    EarlierOutputs,
    Model,
    Packing,
    Preprocessor,
    Progress,
    ReusingPreprocessor,
    Sample,
    Source,
    SplitStats,
    StoredColumn,
    digest,
    fixed_seed,
    log,
    set_dropout,
)
from dkd.images.blip import load_blip
from dkd.images.model_names import is_seeded
from dkd.standalone.model import shorten
from dkd.tasks.vqa.data.batch import pack_questions
from dkd.tasks.vqa.data.columns import QUESTIONS, text_column
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.blip.bridge import Bridge, bridge_inputs
from dkd.tasks.vqa.recipe import ENGLISH, TRAIN, VqaRecipe
from dkd.tasks.vqa.teachers.identity import select_settings
from dkd.tasks.vqa.teachers.records import english_questions, sample_by_hash, stats_without_arrays
from dkd.tasks.vqa.teachers.released import OnlyAssets, has_same_models, have_same_part, open_sibling

BRIDGE_FILE = "bridge.safetensors"

_IDENTIFYING_KEYS = ("student.text_layers", "student.blip.bridge_width", "student.blip.bridge_steps", "data.max_words")
"""These recipe keys shape the pretrained bridge, so its column is named after their values."""
_MAX_QUESTIONS = 16_000
_ENCODER_BATCH_SIZE = 128
_TRAIN_BATCH_SIZE = 32
_LEARNING_RATE = 1e-3
_WARMUP_STEPS = 50
_DROPOUT = 0.1


class BridgeExample(NamedTuple):
    """One question to pretrain the bridge on."""

    inputs: torch.Tensor
    """The question's `bridge_inputs`, of shape [tokens, 2 * encoder width]."""
    target_ids: list[int]
    """The ids of BLIP's tokens whose embeddings the bridge should give, one for each row of `inputs`."""


def bridge_column_name(recipe: VqaRecipe) -> str:
    """Returns a name with a digest of the bridge's models and settings, so one cache can hold several bridges."""
    model_names = [Path(str(name)).name for name in (recipe.blip, recipe.student.text_encoder)]
    return f"bridge-{digest([model_names, select_settings(recipe, _IDENTIFYING_KEYS)])[:6]}"


@dataclass
class BridgeColumn(Column):
    """Pretrains the bridge in its `scan`. Its samples are empty."""

    title = "The bridge to BLIP"
    unit = "images"
    needs = MappingProxyType({QUESTIONS: ()})
    is_cheap = True
    is_reusable = True

    recipe: VqaRecipe
    corpus: Corpus

    def __post_init__(self) -> None:
        self.name = bridge_column_name(self.recipe)
        self.blip_name = str(self.recipe.blip)
        self.text_encoder_name = str(self.recipe.student.text_encoder)

    def settings(self) -> dict[str, Any]:
        return select_settings(self.recipe, _IDENTIFYING_KEYS)

    def sources(self, *, required: bool) -> dict[str, Source]:
        # A model with random weights (`seeded`) has no files to digest.
        names = {"the BLIP": self.blip_name, "student.text_encoder": self.text_encoder_name}
        return {key: Model(name).source(required=required) for key, name in names.items() if not is_seeded(name)}

    def teacher_identity(self, device: torch.device) -> object:
        """Returns all that shapes the bridge. It is trained on a sample of the questions, so those count too."""
        source_digests = {key: source.digest for key, source in self.sources(required=True).items()}
        return ["a pretrained bridge", self.settings(), source_digests, digest(self._sampled_questions)]

    def earlier_outputs(self, stored: StoredColumn, device: torch.device) -> EarlierOutputs | None:
        if stored.name != self.name or not has_same_models(stored, self):
            return None
        texts = open_sibling(stored, text_column(ENGLISH), self.recipe.data.max_words)
        if not texts or not have_same_part(stored, texts, QUESTIONS):
            return None

        stored_questions: set[str] = set()
        for record in texts.records(TRAIN):
            stored_questions.update(english_questions(record).values())
        return OnlyAssets() if self._sample(stored_questions) == self._sampled_questions else None

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        path = assets[self.name] / BRIDGE_FILE
        if self.earlier_columns:
            earlier_path = self.earlier_columns[0].assets / BRIDGE_FILE
            log.info(f"The bridge in {earlier_path} was trained on the same questions, and is not trained again.")
            shutil.copyfile(earlier_path, path)
        else:
            with fixed_seed(0):
                bridge = self.pretrain_bridge()
            save_file(bridge.state_dict(), path)
        return stats_without_arrays(self.corpus)

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return _EmptySamples()

    def pretrain_bridge(self) -> Bridge:
        """Builds a bridge, and trains it for `student.blip.bridge_steps` if there are English training questions."""
        settings = self.recipe.student
        blip_embeddings = load_blip(self.blip_name).text_encoder.get_input_embeddings().weight.data
        text_encoder = backbones.load_text_encoder(self.text_encoder_name, settings.text_layers).eval()
        bridge = Bridge.between(text_encoder, blip_embeddings, settings.blip.bridge_width)

        examples = self.build_examples(text_encoder) if settings.blip.bridge_steps else []
        if examples:
            _train(bridge, examples, blip_embeddings, settings.blip.bridge_steps)
        return bridge

    @torch.no_grad()
    def build_examples(self, text_encoder: Any) -> list[BridgeExample]:
        """Runs the text encoder on a sample of the English training questions, and aligns its tokens with BLIP's."""
        texts = self._sampled_questions
        encodings = backbones.load_text_tokenizer(self.text_encoder_name).backend_tokenizer.encode_batch(texts)
        blip_encodings = backbones.load_text_tokenizer(self.blip_name).backend_tokenizer.encode_batch(texts)

        inputs: list[torch.Tensor] = []
        for start in range(0, len(encodings), _ENCODER_BATCH_SIZE):
            input_ids = [encoding.ids for encoding in encodings[start : start + _ENCODER_BATCH_SIZE]]
            lengths = [len(question_ids) for question_ids in input_ids]
            inputs += bridge_inputs(text_encoder, pack_questions(input_ids)).split(lengths)
            Progress.moved()

        examples = []
        for question_inputs, encoding, blip_encoding in zip(inputs, encodings, blip_encodings, strict=True):
            examples.append(BridgeExample(question_inputs, _align_tokens(encoding, blip_encoding)))
        return examples

    @cached_property
    def _sampled_questions(self) -> list[str]:
        """Distinct English training questions. A hash chooses them, so the files' order does not matter."""
        questions = chain.from_iterable(self.corpus.splits[TRAIN].values())
        max_words = self.recipe.data.max_words
        texts = {shorten(str(question.text), max_words) for question in questions if question.is_english}
        return self._sample(texts)

    def _sample(self, texts: set[str]) -> list[str]:
        return sample_by_hash(texts, _MAX_QUESTIONS if self.recipe.student.blip.bridge_steps else 0)


class _EmptySamples(ReusingPreprocessor[None, None]):
    """Makes an empty sample of each record, and has nothing to ask a teacher."""

    def inputs(self, records: Sequence[ImageRecord]) -> list[list[None]]:
        return [[] for _ in records]

    def compute(self, inputs: Sequence[None], counts: Counter[str]) -> list[None]:
        return []

    def samples(
        self, records: Sequence[ImageRecord], outputs: Sequence[Sequence[None]], counts: Counter[str]
    ) -> list[Sample | None]:
        return [Sample({}) for _ in records]

    def outputs(self, sample: Sample) -> list[None]:
        return []


def _train(bridge: Bridge, examples: list[BridgeExample], blip_embeddings: torch.Tensor, num_steps: int) -> None:
    """Minimizes the MSE between the bridge's outputs and BLIP's embeddings, in units of their standard deviation."""
    bridge.train()
    set_dropout(bridge, _DROPOUT)
    optimizer = torch.optim.AdamW(bridge.parameters(), fused=True)

    with Progress("bridge", "steps", num_steps) as progress:
        for step in range(num_steps):
            warmup = (step + 1) / _WARMUP_STEPS
            linear_decay = 1 - step / num_steps
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(warmup, linear_decay)

            batch = [examples[index] for index in torch.randint(len(examples), (_TRAIN_BATCH_SIZE,)).tolist()]
            inputs = torch.cat([example.inputs for example in batch])  # [tokens, 2 * encoder width]
            packing = Packing.of([len(example.inputs) for example in batch])
            target_ids = list(chain.from_iterable(example.target_ids for example in batch))

            errors = bridge(inputs, packing) - blip_embeddings[target_ids]  # [tokens, BLIP's width]
            loss = (errors / bridge.stack.config.scale).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            progress.note = f"loss {loss.item():.3f}"
            progress.advance()


def _align_tokens(encoding: Encoding, blip_encoding: Encoding) -> list[int]:
    """Returns, for each of the text encoder's tokens, the id of BLIP's token that holds the same last character.

    A token that is only a space gets the next word's. Both encodings begin and end with a special token.
    """
    target_ids = [blip_encoding.ids[0]]
    for _, end_offset in encoding.offsets[1:-1]:
        target_ids.append(_first_token_reaching(blip_encoding, end_offset))
    target_ids.append(blip_encoding.ids[-1])
    return target_ids


def _first_token_reaching(encoding: Encoding, offset: int) -> int:
    """Returns the id of the first token that ends at or after a character offset, or else of the closing token."""
    # The first and last tokens are special ones, which stand for no characters.
    for token_id, (_, end_offset) in zip(encoding.ids[1:-1], encoding.offsets[1:-1], strict=True):
        if end_offset >= offset:
            return token_id
    return encoding.ids[-1]
