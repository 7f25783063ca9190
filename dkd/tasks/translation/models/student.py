"""The student: a stock pre-norm encoder-decoder with one shared embedding, and its loss terms."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn
from transformers import GenerationConfig, M2M100Config, M2M100ForConditionalGeneration, PreTrainedTokenizerFast

from dkd.sdk.models.exports import find_export
from dkd.sdk.models.pretrained import start_embedding
from dkd.sdk.nn.flops import flops_per_row
from dkd.sdk.nn.precision import row_multiple
from dkd.sdk.student import StudentModel
from dkd.tasks.translation import losses
from dkd.tasks.translation.data.batch import Direction, PairCollator
from dkd.tasks.translation.models import network
from dkd.tasks.translation.models.start import refuse_other_student
from dkd.tasks.translation.models.vocabulary import BOS, EOS, PAD, SPECIALS, STUDENT_ONLY, UNK, Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.pairs import EMBEDDING
from dkd.translate.translator import Translator

REVERSE = "_reverse"
_EXPORTED_POSITIONS = 1024  # Stock CTranslate2 takes inputs of this length, and fails beyond a model's positions.


class TranslationStudent(StudentModel):
    def __init__(self, recipe: TranslationRecipe, assets: Path) -> None:
        super().__init__()
        self.recipe, self.vocabulary = recipe, Vocabulary.load(assets)
        settings = recipe.student
        self.translator = M2M100ForConditionalGeneration(_config(recipe, self.vocabulary))
        embedding = self.translator.get_input_embeddings().weight
        _initialize(self.translator, settings.width)
        if settings.start:
            refuse_other_student(recipe)
            self.translator.load_state_dict(
                Translator.load(find_export(settings.start), embedding.device).model.state_dict()
            )
        elif settings.pretrained_embedding and (assets / EMBEDDING).exists():
            start_embedding(embedding.data, torch.from_numpy(np.load(assets / EMBEDDING)))
        if not (recipe.loss.ce or recipe.loss.kd):
            self.translator.model.decoder.requires_grad_(False)
        embedding.requires_grad_(not settings.freeze_embedding)
        self.output = losses.OutputLayer(embedding, settings.label_smoothing)
        # Made last, so that runs with and without it start from the same translator.
        width = settings.width
        head = [nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)]
        self.head = nn.Sequential(*head) if settings.nst_head and recipe.loss.nst else nn.Identity()

    def forward(self, batch: Sequence[Direction | None]) -> dict[str, torch.Tensor]:
        directions = [(suffix, one) for suffix, one in zip(("", REVERSE), batch, strict=False) if one is not None]
        return {term + suffix: value for suffix, one in directions for term, value in self._terms(one).items()}

    def passes(self, batch: list[Direction]) -> list[Sequence[Direction | None]]:
        """With no cross-entropy, the reverse direction may have no term at all."""
        return [batch[:1], [None, batch[1]]] if len(batch) == 2 and self.recipe.loss.ce else [batch]

    def _terms(self, direction: Direction) -> dict[str, torch.Tensor]:
        """CE(x→y), KD(x→y) and NST(x)."""
        model, (source, inputs, labels, nst_targets, kd_targets, _), sums = self.translator.model, direction, {}
        states = network.encode(model.encoder, source)
        if self.recipe.loss.ce or kd_targets is not None:
            decoded = network.decode(model.decoder, inputs, self._for_the_decoder(states, direction), source.packing)
            sums = self.output(decoded, labels, inputs.packing.is_real, kd_targets)
        if nst_targets is not None and self.recipe.loss.nst:
            student = losses.selectivity(self.head(states).index_select(0, nst_targets.at), nst_targets.packing)
            is_ready = self.recipe.cache.store == "matrices"
            teacher = nst_targets.teacher if is_ready else losses.selectivity(nst_targets.teacher, nst_targets.packing)
            sums["nst"] = losses.nst(student, teacher)
        return sums

    def _for_the_decoder(self, states: torch.Tensor, direction: Direction) -> torch.Tensor:
        return states

    def flops(self, batch: list[Direction]) -> int:
        model, total = self.translator.model, 0
        blocks = [layer.encoder_attn for layer in model.decoder.layers]
        contexts = [one for block in blocks for one in (block.k_proj, block.v_proj)]
        for source, inputs, _, nst_targets, kd_targets, _ in batch:
            total += source.packing.real * flops_per_row(model.encoder, *([self.head] if nst_targets else []))
            if self.recipe.loss.ce or kd_targets is not None:
                total += inputs.packing.real * flops_per_row(model.decoder, self.translator.lm_head)
                total += (source.packing.real - inputs.packing.real) * flops_per_row(*contexts)
        return total

    def collator(self) -> PairCollator:
        data = self.recipe.data
        written = [data.target, data.source][: 1 + self.recipe.student.bidirectional]
        is_shared = self.vocabulary.teacher_ids != STUDENT_ONLY
        starts = [self.vocabulary.start_of(language) for language in written]
        return PairCollator(starts, is_shared, self.recipe.cache.store, row_multiple(self.recipe.train.precision))

    def predictor(self) -> Translator:
        return self._translating(self.recipe.decode.validation_beam)

    def export(self, folder: Path) -> None:
        self.translator.config.max_position_embeddings = max(self.recipe.data.max_tokens, _EXPORTED_POSITIONS)
        self._translating(self.recipe.decode.beam).save(folder)

    def _translating(self, beam: int) -> Translator:
        model, vocabulary, recipe = self.translator, self.vocabulary, self.recipe
        data = recipe.data
        model.generation_config = GenerationConfig(
            decoder_start_token_id=vocabulary.start_of(data.target),
            bos_token_id=vocabulary.bos,
            eos_token_id=EOS,
            pad_token_id=vocabulary.pad,
            suppress_tokens=[BOS, PAD, UNK, vocabulary.start_of(data.source), vocabulary.start_of(data.target)],
            max_length=data.max_tokens,
        )
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=vocabulary.tokenizer,
            **dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), SPECIALS, strict=True)),
            model_max_length=data.max_tokens,
            model_input_names=["input_ids", "attention_mask"],
            split_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        translator = Translator(model.eval(), tokenizer, [data.target, data.source][: 1 + recipe.student.bidirectional])
        translator.search_with(beam, recipe.decode.length_penalty)
        return translator


def _config(recipe: TranslationRecipe, vocabulary: Vocabulary) -> M2M100Config:
    settings = recipe.student
    stack = {"attention_heads": settings.heads, "ffn_dim": settings.feed_forward}
    return M2M100Config(
        **{f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in stack.items()},
        encoder_layers=settings.layers,
        decoder_layers=settings.decoder_layers or settings.layers,
        vocab_size=len(vocabulary),
        d_model=settings.width,
        dropout=settings.dropout,
        attention_dropout=0.0,
        encoder_layerdrop=0.0,
        decoder_layerdrop=0.0,
        max_position_embeddings=recipe.data.max_tokens,
        pad_token_id=vocabulary.pad,
        bos_token_id=vocabulary.bos,
        eos_token_id=EOS,
        decoder_start_token_id=vocabulary.start_of(recipe.data.target),
    )


@torch.no_grad()
def _initialize(translator: M2M100ForConditionalGeneration, width: int) -> None:
    """Scaled to the width; the stock 0.02 suits only wide models."""
    for name, weight in translator.named_parameters():
        if weight is translator.get_input_embeddings().weight:
            weight.normal_(std=width**-0.5)
        elif weight.ndim == 2:
            nn.init.xavier_uniform_(weight, gain=0.5**0.5 if name.endswith("_proj.weight") else 1)
