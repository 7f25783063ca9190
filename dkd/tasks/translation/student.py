"""The student: a stock pre-norm encoder-decoder with one shared embedding, and its loss terms."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from transformers import M2M100Config, M2M100ForConditionalGeneration

from dkd.operations import operations_a_row
from dkd.precision import row_multiple
from dkd.pretrained import start_embedding
from dkd.task import Student
from dkd.tasks.translation import losses, network
from dkd.tasks.translation.batch import Direction, PairCollator
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teacher import EMBEDDING
from dkd.tasks.translation.translator import Translator
from dkd.tasks.translation.vocabulary import BOS, EOS, PAD, STUDENT_ONLY, Vocabulary

REVERSE = "_reverse"


class TranslationStudent(Student):
    def __init__(self, recipe: TranslationRecipe, assets: Path) -> None:
        super().__init__()
        self.recipe, self.vocabulary = recipe, Vocabulary.load(assets)
        settings = recipe.student
        self.translator = M2M100ForConditionalGeneration(_config(recipe, self.vocabulary))
        embedding = self.translator.get_input_embeddings().weight
        _initialize(self.translator, settings.width)
        if settings.pretrained_embedding:
            start_embedding(embedding.data, torch.from_numpy(np.load(assets / EMBEDDING)))
        if not recipe.loss.ce:
            self.translator.model.decoder.requires_grad_(False)
        embedding.requires_grad_(not settings.freeze_embedding)
        self.output = losses.OutputLayer(embedding, settings.label_smoothing)
        # Made last, so that runs with and without it start from the same translator.
        width = settings.width
        head = [nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)]
        self.head = nn.Sequential(*head) if settings.nst_head and recipe.loss.nst else nn.Identity()

    def forward(self, batch: list[Direction]) -> dict[str, torch.Tensor]:
        directions = zip(("", REVERSE), batch, strict=False)
        return {term + suffix: value for suffix, one in directions for term, value in self._terms(one).items()}

    def _terms(self, direction: Direction) -> dict[str, torch.Tensor]:
        """CE(x→y) and NST(x)."""
        model, (source, inputs, labels, lesson), sums = self.translator.model, direction, {}
        states = network.encode(model.encoder, source)
        if self.recipe.loss.ce:
            decoded = network.decode(model.decoder, inputs, states, source.packing)
            sums["ce"] = self.output(decoded, labels, inputs.packing.is_real)
        if lesson is not None and self.recipe.loss.nst:
            student = losses.selectivity(self.head(states).index_select(0, lesson.at), lesson.packing)
            is_ready = self.recipe.cache.store == "matrices"
            teacher = lesson.teacher if is_ready else losses.selectivity(lesson.teacher, lesson.packing)
            sums["nst"] = losses.nst(student, teacher)
        return sums

    def operations(self, batch: list[Direction]) -> int:
        model, total = self.translator.model, 0
        contexts = [
            one for layer in model.decoder.layers for one in (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)
        ]
        for source, inputs, _, lesson in batch:
            total += source.packing.real * operations_a_row(model.encoder, *([self.head] if lesson else []))
            if self.recipe.loss.ce:
                total += inputs.packing.real * operations_a_row(model.decoder, self.translator.lm_head)
                total += (source.packing.real - inputs.packing.real) * operations_a_row(*contexts)
        return total

    def collator(self) -> PairCollator:
        data = self.recipe.data
        written = [data.target, data.source][: 1 + self.recipe.student.bidirectional]
        is_shared = self.vocabulary.teacher_ids != STUDENT_ONLY
        starts = [self.vocabulary.start_of(language) for language in written]
        return PairCollator(starts, is_shared, self.recipe.cache.store, row_multiple(self.recipe.train.precision))

    def predictor(self) -> Translator:
        return Translator.of(self.translator, self.vocabulary, self.recipe, self.recipe.decode.validation_beam)

    def export(self, folder: Path) -> None:
        Translator.of(self.translator, self.vocabulary, self.recipe, self.recipe.decode.beam).save(folder)


def _config(recipe: TranslationRecipe, vocabulary: Vocabulary) -> M2M100Config:
    settings = recipe.student
    stack = {
        "layers": settings.layers,
        "attention_heads": settings.heads,
        "ffn_dim": settings.feed_forward,
        "layerdrop": 0.0,
    }
    return M2M100Config(
        **{f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in stack.items()},
        vocab_size=len(vocabulary),
        d_model=settings.width,
        dropout=settings.dropout,
        attention_dropout=0.0,
        max_position_embeddings=recipe.data.max_tokens,
        pad_token_id=PAD,
        bos_token_id=BOS,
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
