"""How a translator is batched, weighted, built and loaded."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from dkd.errors import UserError
from dkd.sdk.data import DataSpec
from dkd.sdk.nn.sizes import Stack
from dkd.sdk.student import ByTokens, CardInfo, ParameterCount, StudentSpec
from dkd.sdk.targets.sparse import output_layer_bytes
from dkd.sdk.teacher import Assets, Fields
from dkd.tasks.translation.columns import (
    distributions_name,
    generated_texts,
    outputs_name,
    own_vocabulary_size,
    pairs_name,
)
from dkd.tasks.translation.data.batch import DISTRIBUTIONS, field_name
from dkd.tasks.translation.models.student import REVERSE, TranslationStudent
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.outputs import taught_sides
from dkd.tasks.translation.teachers.pairs import SIZES, teacher_models
from dkd.translate.line_translator import CHUNK
from dkd.translate.translator import Translator

_USUAL_VOCABULARY = 32_000
_CHARACTERS_A_TOKEN = 4
_USAGE = """\
```python
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer  # 4.45 or later

tokenizer, model = AutoTokenizer.from_pretrained(FOLDER), AutoModelForSeq2SeqLM.from_pretrained(FOLDER)
output = model.generate(**tokenizer("A dog runs on the beach.", return_tensors="pt"))
print(tokenizer.decode(output[0], skip_special_tokens=True))
```"""


@dataclass
class TranslationStudentSpec(StudentSpec):
    eval_batch_size = CHUNK

    recipe: TranslationRecipe
    data: DataSpec

    def build(self, assets: Assets) -> TranslationStudent:
        return TranslationStudent(self.recipe, assets[pairs_name(self.recipe)])

    def load_export(self, folder: Path, device: torch.device) -> Translator:
        translator = self._load(folder, device).into(self.recipe.data.target)
        translator.search_with(self.recipe.decode.beam, self.recipe.decode.length_penalty)
        return translator

    def _load(self, folder: Path, device: torch.device) -> Translator:
        return Translator.load(folder, device)

    def batching(self) -> ByTokens:
        return ByTokens(self.recipe.train.batch_tokens)

    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        """CE and KD are means over the tokens after `<s>`, and NST a mean over sentences."""
        source, target = (lengths - 1).sum(axis=0).tolist()
        return {"ce": target, "kd": target, "nst": examples, "ce" + REVERSE: source, "nst" + REVERSE: examples}

    def weights(self) -> dict[str, float]:
        directions = ("", REVERSE) if self.recipe.student.bidirectional else ("",)
        weights = {term + direction: weight for direction in directions for term, weight in self.recipe.loss if weight}
        return {term: weight for term, weight in weights.items() if term != "kd" + REVERSE}

    def weights_at(self, done: float) -> dict[str, float]:
        decay = self.recipe.train.nst_decay
        left = max(0, 1 - done / decay) if decay else 1
        weights = {term: weight * left if term.startswith("nst") else weight for term, weight in self.weights().items()}
        return {term: weight for term, weight in weights.items() if weight} or weights  # A step needs some term.

    def training_fields(self, stored: Fields) -> Fields:
        recipe = self.recipe
        if recipe.loss.nst and recipe.cache.store == "text":
            raise UserError(
                f"loss.nst={recipe.loss.nst} needs the teacher's outputs, and cache.store=text keeps none. "
                "Set loss.nst=0, or cache.store=embeddings or cache.store=matrices."
            )
        outputs = {outputs_name(recipe, side): [field_name(side, recipe.cache.store)] for side in taught_sides(recipe)}
        return self._fields_without_nst | outputs

    def fields_for(self, terms: Collection[str], fields: Fields) -> Fields:
        return fields if "nst" in terms else self._fields_without_nst

    @cached_property
    def _fields_without_nst(self) -> dict[str, Sequence[str]]:
        recipe = self.recipe
        return {pairs_name(recipe): (), **({distributions_name(recipe): DISTRIBUTIONS} if recipe.loss.kd else {})}

    def repeats(self, assets: Assets) -> np.ndarray | None:
        data = self.recipe.data
        generated = [data.generated_weight * text.weight for text in generated_texts(self.recipe)]
        return self._by_row(assets, [*(data.real_weight * weight for weight in data.real.values()), *generated])

    @property
    def final_share(self) -> float:
        return self.recipe.train.real_only

    def final_repeats(self, assets: Assets) -> np.ndarray | None:
        weights = [*self.recipe.data.real.values(), *[0] * len(generated_texts(self.recipe))]
        return self._by_row(assets, weights)

    def _by_row(self, assets: Assets, weights: list[float]) -> np.ndarray | None:
        """From the weight of each corpus, in the order of the pairs."""
        if set(weights) == {1}:
            return None
        if len(weights) == 1:  # A cache of version 1 does not list its one corpus.
            return np.array(weights, np.float32)
        sizes = json.loads((assets[pairs_name(self.recipe)] / SIZES).read_bytes())["groups"]
        return np.repeat(np.array(weights, np.float32), sizes)

    def parameter_count(self) -> ParameterCount:
        """A vocabulary that is the teacher's is known only once the cache is built, and is taken to be a usual one."""
        student = self.recipe.student
        layers = sum(stack.parameters() for stack in self._stacks())
        embedding = student.width * self._vocab_size()
        return ParameterCount(layers, embedding) if student.freeze_embedding else ParameterCount(layers + embedding)

    def activation_bytes(self, shares: int, dtype: torch.dtype, device: torch.device) -> int:
        recipe = self.recipe
        tokens = self._tokens_in_a_batch() // shares
        directions = 2 if recipe.student.bidirectional else 1
        is_checkpointed = recipe.train.activation_checkpointing
        kept = sum(stack.activations(tokens, is_checkpointed=is_checkpointed) for stack in self._stacks())

        shape = tokens, self._vocab_size(), recipe.student.width
        output_layer = output_layer_bytes(*shape, dtype, device, is_trained=not recipe.student.freeze_embedding)
        return int(directions * kept * dtype.itemsize) + output_layer

    def _stacks(self) -> tuple[Stack, Stack]:
        """Returns the encoder and the decoder."""
        student = self.recipe.student
        encoder = Stack(student.layers, student.width, student.feed_forward)
        return encoder, encoder._replace(layers=student.decoder_layers or student.layers, has_cross_attention=True)

    def _vocab_size(self) -> int:
        return own_vocabulary_size(self.recipe) or _USUAL_VOCABULARY

    def _tokens_in_a_batch(self) -> int:
        """A small corpus does not fill a batch. One that is not on this machine is taken to."""
        batch_tokens = self.recipe.train.batch_tokens
        tokens = 0
        try:
            for pair in self.data.read(self.recipe.data.train):
                tokens += len(pair["source"]) // _CHARACTERS_A_TOKEN + 2
                if tokens >= batch_tokens:
                    break
        except UserError:
            return batch_tokens
        return min(tokens, batch_tokens)

    def card_info(self) -> CardInfo:
        recipe, data, teacher = self.recipe, self.recipe.data, self.recipe.teacher
        shaping, start = teacher_models(recipe), recipe.student.start
        pieces = (
            None if start or own_vocabulary_size(recipe) else teacher.translator if recipe.loss.kd else teacher.model
        )
        embedding = shaping.get("teacher.embedding", pieces) if recipe.student.pretrained_embedding else None
        models: dict[str, str | None] = {
            "translation teacher": teacher.translator if recipe.generates or recipe.loss.kd else None,
            "back-translation teacher": teacher.back_translator if recipe.generates else None,
            "teacher": teacher.model if recipe.loss.nst else None,
            "vocabulary": pieces,
            "embedding": embedding,
            "first weights": str(start) if start else None,
        }
        way = "between {} and {}" if self.recipe.student.bidirectional else "from {} into {}"
        return CardInfo(f"A translator {way.format(data.source, data.target)}", models, data.corpus, _USAGE)
