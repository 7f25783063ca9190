"""Tells the engine how a translator is built, batched, weighted and loaded."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dkd.api import (
    Assets,
    ByTokens,
    CardInfo,
    DataSpec,
    Fields,
    LayerStack,
    ParameterCount,
    Predictor,
    StudentSpec,
    UserError,
    corpus_repeats,
    output_layer_bytes,
)
from dkd.tasks.translation.columns import (
    bpe_vocabulary_size,
    distributions_name,
    generated_texts,
    outputs_name,
    pairs_name,
)
from dkd.tasks.translation.data.batch import teacher_array_name
from dkd.tasks.translation.models.any_translator import load_translator
from dkd.tasks.translation.models.student import REVERSE, TranslationStudent
from dkd.tasks.translation.models.vocabulary import Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.outputs import nst_sides
from dkd.tasks.translation.teachers.pair_sizes import PairSizes
from dkd.tasks.translation.teachers.pairs import teacher_models
from dkd.translate.line_translator import LINES_PER_CHUNK
from dkd.translate.translator import Translator

_TYPICAL_VOCAB_SIZE = 32_000
_CHARACTERS_PER_TOKEN = 4
_SPECIAL_TOKENS_PER_SENTENCE = 2
_USAGE = """\
```python
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer  # 4.45 or later

tokenizer, model = AutoTokenizer.from_pretrained(FOLDER), AutoModelForSeq2SeqLM.from_pretrained(FOLDER)
output = model.generate(**tokenizer("A dog runs on the beach.", return_tensors="pt"))
print(tokenizer.decode(output[0], skip_special_tokens=True))
```"""


@dataclass
class TranslationStudentSpec(StudentSpec):
    """Describes the translation student to the engine."""

    eval_batch_size = LINES_PER_CHUNK

    recipe: TranslationRecipe
    data: DataSpec

    def build(self, assets: Assets) -> TranslationStudent:
        return TranslationStudent(self.recipe, assets)

    def load_export(self, folder: Path, device: torch.device) -> Translator:
        translator = self._load_translator(folder, device).for_language(self.recipe.data.target)
        translator.set_search(self.recipe.decode.beam, self.recipe.decode.length_penalty)
        return translator

    def _load_translator(self, folder: Path, device: torch.device) -> Translator:
        """Loads an export's translator. A subclass may load another kind."""
        return Translator.load(folder, device)

    def load_any(self, name: str, device: torch.device) -> Predictor:
        decode = self.recipe.decode
        return load_translator(name, self.recipe, device, decode.beam, decode.length_penalty)

    def can_score_from(self, assets: Assets, export: Path) -> bool:
        """Accepts any cache, since its scored records are plain text."""
        return True

    def pretrained_name(self) -> str | None:
        """Returns `student.start`. A pretrained embedding alone cannot translate, and so does not count."""
        start = self.recipe.student.start
        return str(start) if start else None

    def batching(self) -> ByTokens:
        return ByTokens(self.recipe.train.batch_tokens)

    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        """Returns each term's divisor: the tokens after `<s>` for CE and KD, and the sentences for NST.

        `lengths`, [pairs, 2], has each pair's source and target length with `<s>`. `examples` is the number of pairs.
        """
        source_label_count, target_label_count = (lengths - 1).sum(axis=0).tolist()
        return {
            "ce": target_label_count,
            "kd": target_label_count,
            "nst": examples,
            "ce" + REVERSE: source_label_count,
            "nst" + REVERSE: examples,
        }

    def weights(self) -> dict[str, float]:
        weights = {term: weight for term, weight in self.recipe.loss if weight}
        if not self.recipe.student.bidirectional:
            return weights

        # The teacher's distributions are cached for the forward direction only.
        reverse_weights = {term + REVERSE: weight for term, weight in weights.items() if term != "kd"}
        return weights | reverse_weights

    def weights_at(self, done: float) -> dict[str, float]:
        """Lets NST's weight fall linearly, to reach 0 when the fraction `train.nst_decay` of the steps is done."""
        decay = self.recipe.train.nst_decay
        nst_factor = max(0, 1 - done / decay) if decay else 1

        weights = self.weights()
        for term in weights:
            if term.startswith("nst"):
                weights[term] *= nst_factor
        active_weights = {term: weight for term, weight in weights.items() if weight}
        # A step needs at least one term. If NST is the only loss and has decayed, it stays with a weight of 0.
        return active_weights or weights

    def repeats(self, assets: Assets) -> np.ndarray | None:
        """Returns how often each pair comes in an epoch, or None if each comes once."""
        data = self.recipe.data
        real_weights = [data.real_weight * weight for weight in data.real_corpora.values()]
        generated_weights = [data.generated_weight * text.weight for text in generated_texts(self.recipe)]
        return self._repeats_by_pair(assets, real_weights + generated_weights)

    @property
    def final_share(self) -> float:
        return self.recipe.train.real_only

    def final_repeats(self, assets: Assets) -> np.ndarray | None:
        """Returns the `repeats` of the last `final_share` of the steps, which leave out the generated pairs."""
        real_weights = list(self.recipe.data.real_corpora.values())
        generated_weights = [0.0 for _ in generated_texts(self.recipe)]
        return self._repeats_by_pair(assets, real_weights + generated_weights)

    def _repeats_by_pair(self, assets: Assets, corpus_weights: list[float]) -> np.ndarray | None:
        """Returns each pair's corpus's weight, or None if all are 1. `corpus_weights` is in the cache's order.

        For a single corpus the result has just one weight, which stands for all of its pairs.
        """
        if set(corpus_weights) == {1}:
            return None
        if len(corpus_weights) == 1:  # A cache of version 1 does not list its only corpus.
            return np.array(corpus_weights, np.float32)
        corpus_sizes = PairSizes.load(assets[pairs_name(self.recipe)]).corpus_sizes
        return corpus_repeats(corpus_weights, corpus_sizes)

    def training_fields(self, stored: Fields) -> Fields:
        """Returns the cache's columns that training reads, each with the names of the arrays to read from it."""
        recipe = self.recipe
        if recipe.loss.nst and recipe.cache.store == "text":
            raise UserError(
                f"loss.nst={recipe.loss.nst} needs the teacher's outputs, and cache.store=text keeps none. "
                "Set loss.nst=0, or cache.store=embeddings or cache.store=matrices."
            )
        fields: dict[str, Sequence[str]] = {pairs_name(recipe): ()}
        if recipe.loss.kd:
            name = distributions_name(recipe)
            fields[name] = stored[name]
        for side in nst_sides(recipe):
            fields[outputs_name(recipe, side)] = [teacher_array_name(side, recipe.cache.store)]
        return fields

    def fields_for(self, terms: Collection[str], fields: Fields) -> Fields:
        if "nst" in terms:
            return fields
        nst_columns = [outputs_name(self.recipe, side) for side in nst_sides(self.recipe)]
        return {name: arrays for name, arrays in fields.items() if name not in nst_columns}

    def row_labels(self, assets: Assets) -> list[str]:
        """Returns the student's tokens, which are those that its corpus has."""
        vocabulary = Vocabulary.load(assets[pairs_name(self.recipe)])
        return [str(vocabulary.tokenizer.id_to_token(token_id)) for token_id in range(len(vocabulary))]

    def labelled_parameters(self, student: TranslationStudent) -> list[torch.Tensor]:
        return [student.translator.get_input_embeddings().weight]

    def parameter_count(self) -> ParameterCount:
        layer_parameters = sum(stack.parameters() for stack in self._stacks())
        embedding_parameters = self.recipe.student.width * self._estimate_vocab_size()
        if self.recipe.student.freeze_embedding:
            return ParameterCount(trained=layer_parameters, frozen=embedding_parameters)
        return ParameterCount(trained=layer_parameters + embedding_parameters)

    def activation_bytes(self, shares: int, dtype: torch.dtype, device: torch.device) -> int:
        """Estimates the bytes of activations in a micro-batch, which is one of `shares` equal parts of a batch."""
        student = self.recipe.student
        tokens = self._estimate_batch_tokens() // shares
        direction_count = 2 if student.bidirectional else 1

        is_checkpointed = self.recipe.train.activation_checkpointing
        activations = sum(stack.activations(tokens, is_checkpointed=is_checkpointed) for stack in self._stacks())
        output_bytes = output_layer_bytes(
            tokens, self._estimate_vocab_size(), student.width, dtype, device, is_trainable=not student.freeze_embedding
        )
        return int(direction_count * activations * dtype.itemsize) + output_bytes

    def _stacks(self) -> list[LayerStack]:
        """Returns the shapes of the encoder and the decoder."""
        student = self.recipe.student
        encoder = LayerStack(student.layers, student.width, student.feed_forward)
        decoder = encoder._replace(layers=student.decoder_layers or student.layers, has_cross_attention=True)
        return [encoder, decoder]

    def _estimate_vocab_size(self) -> int:
        """Returns the size of a BPE vocabulary, or else a typical size, since only the cache knows the true one."""
        return bpe_vocabulary_size(self.recipe) or _TYPICAL_VOCAB_SIZE

    def _estimate_batch_tokens(self) -> int:
        """Returns `train.batch_tokens`, or fewer if the corpus is on this machine and is too small to fill a batch."""
        batch_tokens = self.recipe.train.batch_tokens
        corpus_tokens = 0
        try:
            for pair in self.data.read(self.recipe.data.train):
                corpus_tokens += len(pair["source"]) // _CHARACTERS_PER_TOKEN + _SPECIAL_TOKENS_PER_SENTENCE
                if corpus_tokens >= batch_tokens:
                    return batch_tokens
        except UserError:  # The corpus is missing or unreadable, so a full batch is assumed.
            return batch_tokens
        return corpus_tokens

    def card_info(self) -> CardInfo:
        """Returns the model card's contents. A role has None for its model if the recipe does not use one in it."""
        recipe = self.recipe
        data = recipe.data
        teacher = recipe.teacher
        if recipe.student.bidirectional:
            title = f"A translator between {data.source} and {data.target}"
        else:
            title = f"A translator from {data.source} into {data.target}"

        vocabulary_model = self._vocabulary_model()
        embedding_model = teacher_models(recipe).get("teacher.embedding", vocabulary_model)
        models: dict[str, str | None] = {
            "translation teacher": teacher.translator if recipe.learns_from_translator else None,
            "back-translation teacher": teacher.back_translator if recipe.generates_pairs else None,
            "teacher": teacher.model if recipe.loss.nst else None,
            "vocabulary": vocabulary_model,
            "embedding": embedding_model if recipe.student.pretrained_embedding else None,
            "first weights": str(recipe.student.start) if recipe.student.start else None,
        }
        return CardInfo(title, models, data.hub or data.corpus, _USAGE)

    def _vocabulary_model(self) -> str | None:
        """Returns the teacher whose pieces the student's vocabulary is made of, if it is made of a teacher's."""
        recipe = self.recipe
        if recipe.student.start or bpe_vocabulary_size(recipe):
            return None
        return recipe.teacher.translator if recipe.loss.kd else recipe.teacher.model
