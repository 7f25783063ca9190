"""Defines the student, a stock pre-norm encoder-decoder with one shared embedding, and computes its loss terms."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn
from transformers import GenerationConfig, M2M100Config, M2M100ForConditionalGeneration, PreTrainedTokenizerFast

from dkd.api import (
    Assets,
    Export,
    SmoothedOutputLayer,
    StudentModel,
    flops_per_token,
    init_embedding,
    token_count_multiple,
)
from dkd.tasks.translation import losses
from dkd.tasks.translation.columns import distributions_name, pairs_name
from dkd.tasks.translation.data.batch import Direction, NstTargets, PairCollator
from dkd.tasks.translation.data.teacher_targets import STUDENT_IDS_FILE
from dkd.tasks.translation.models import network
from dkd.tasks.translation.models.start import check_start_export
from dkd.tasks.translation.models.vocabulary import BOS, EOS, PAD, SPECIALS, STUDENT_ONLY, UNK, Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.pairs import EMBEDDING
from dkd.translate.translator import Translator

REVERSE = "_reverse"
"""The names of the reverse direction's loss terms end in this."""
_MIN_EXPORTED_POSITIONS = 1024
"""Stock CTranslate2 takes inputs of this length, and fails on any that is longer than the model's positions."""


class TranslationStudent(StudentModel):
    """Trains an M2M-100 translator, in one direction or in both."""

    def __init__(self, recipe: TranslationRecipe, assets: Assets) -> None:
        super().__init__()
        settings = recipe.student
        self.recipe = recipe
        pairs_assets = assets[pairs_name(recipe)]
        self.vocabulary = Vocabulary.load(pairs_assets)
        self.student_ids = _load_student_ids(recipe, assets)
        self.translator = M2M100ForConditionalGeneration(_model_config(recipe, self.vocabulary))

        embedding = self.translator.get_input_embeddings().weight
        _init_weights(self.translator, settings.width)
        if settings.start:
            check_start_export(recipe)
            earlier_student = Translator.load(Export.find(settings.start), embedding.device)
            self.translator.load_state_dict(earlier_student.model.state_dict())
        elif settings.pretrained_embedding and (pairs_assets / EMBEDDING).exists():
            init_embedding(embedding.data, torch.from_numpy(np.load(pairs_assets / EMBEDDING)))

        # With NST as the only loss, the decoder never runs, and so gets no gradients.
        if not (recipe.loss.ce or recipe.loss.kd):
            self.translator.model.decoder.requires_grad_(False)
        embedding.requires_grad_(not settings.freeze_embedding)
        self.output = SmoothedOutputLayer(embedding, settings.label_smoothing)

        # NST's head is made last, so that runs with and without it start from the same translator. Its weights are
        # drawn even if it is not used, so that any modules of a subclass start the same too.
        width = settings.width
        head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        self.head = head if settings.nst_head and recipe.loss.nst else nn.Identity()

    def forward(self, batch: Sequence[Direction | None]) -> dict[str, torch.Tensor]:
        """Returns the summed loss terms of a batch, which has the forward direction and then any reverse direction.

        A direction is None if `passes` put it in another pass.
        """
        terms = {}
        for suffix, direction in zip(("", REVERSE), batch, strict=False):
            if direction is not None:
                for name, term in self._terms(direction).items():
                    terms[name + suffix] = term
        return terms

    def passes(self, batch: list[Direction]) -> list[Sequence[Direction | None]]:
        """Splits a batch of two directions into two passes, so that ZeRO-3 can shard the weights again between them.

        In the second pass, None holds the forward direction's place, since `forward` names the terms by position.

        Without cross-entropy the batch stays whole. The reverse direction has no KD term, so it may then have no loss
        at all, and a pass of its own would have nothing to backpropagate.
        """
        if len(batch) == 2 and self.recipe.loss.ce:
            forward, reverse = batch
            return [[forward], [None, reverse]]
        return [batch]

    def _terms(self, direction: Direction) -> dict[str, torch.Tensor]:
        """Returns one direction's terms: CE(x→y) if the decoder runs, and KD(x→y) and NST(x) if they are on."""
        model = self.translator.model
        encoder_states = network.encode(model.encoder, direction.source)

        terms = {}
        if self._runs_decoder(direction):
            source_states = self._states_for_decoder(encoder_states, direction)
            decoder_states = network.decode(model.decoder, direction.inputs, source_states, direction.source.packing)
            sums = self.output(decoder_states, direction.labels, direction.inputs.packing.is_real, direction.kd_targets)
            terms["ce"] = sums["ce"]
            if direction.kd_targets is not None:
                terms["kd"] = sums["kl"]
        if direction.nst_targets is not None and self.recipe.loss.nst:
            terms["nst"] = self._nst(encoder_states, direction.nst_targets)
        return terms

    def _runs_decoder(self, direction: Direction) -> bool:
        return bool(self.recipe.loss.ce) or direction.kd_targets is not None

    def _states_for_decoder(self, states: torch.Tensor, direction: Direction) -> torch.Tensor:
        """Returns what the decoder attends to, given the encoder's `states`. A subclass may add to them."""
        return states

    def _nst(self, encoder_states: torch.Tensor, targets: NstTargets) -> torch.Tensor:
        """Returns the summed NST loss, over the source tokens that line up with one of the teacher's."""
        aligned_states = self.head(encoder_states).index_select(0, targets.token_indices)
        student_matrices = losses.selectivity(aligned_states, targets.packing)
        if self.recipe.cache.store == "matrices":
            teacher_matrices = targets.teacher
        else:
            teacher_matrices = losses.selectivity(targets.teacher, targets.packing)
        return losses.nst(student_matrices, teacher_matrices)

    def flops(self, batch: list[Direction]) -> int:
        model = self.translator.model
        # These projections are in the decoder, but they read the source's tokens.
        cross_attention_flops = 0
        for layer in model.decoder.layers:
            cross_attention_flops += flops_per_token(layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)
        encoder_flops = flops_per_token(model.encoder)
        decoder_flops = flops_per_token(model.decoder, self.translator.lm_head) - cross_attention_flops

        total = 0
        for direction in batch:
            source_tokens = direction.source.packing.token_count
            total += source_tokens * encoder_flops
            if direction.nst_targets is not None:
                total += source_tokens * flops_per_token(self.head)
            if self._runs_decoder(direction):
                total += source_tokens * cross_attention_flops
                total += direction.inputs.packing.token_count * decoder_flops
        return total

    def collator(self) -> PairCollator:
        return PairCollator(
            start_token_ids=[self.vocabulary.start_token_id(language) for language in self._output_languages()],
            is_teacher_token=self.vocabulary.teacher_ids != STUDENT_ONLY,
            store=self.recipe.cache.store,
            multiple=token_count_multiple(self.recipe.train.precision),
            student_ids=self.student_ids,
        )

    def predictor(self) -> Translator:
        return self._make_translator(self.recipe.decode.validation_beam)

    def final_predictor(self) -> Translator:
        return self._make_translator(self.recipe.decode.beam)

    def export(self, folder: Path) -> None:
        """Saves the translator. Its positions are sinusoidal, so their number can be raised without new weights."""
        # Stock CTranslate2 fails on an input that is longer than the model's positions, so a minimum is exported.
        self.translator.config.max_position_embeddings = max(self.recipe.data.max_tokens, _MIN_EXPORTED_POSITIONS)
        self.final_predictor().save(folder)

    def _output_languages(self) -> list[str]:
        """Returns the language that the student writes in each direction."""
        data = self.recipe.data
        return [data.target, data.source] if self.recipe.student.bidirectional else [data.target]

    def _make_translator(self, beam: int) -> Translator:
        """Returns a translator that searches with this beam. It shares the student's weights."""
        data = self.recipe.data
        vocabulary = self.vocabulary
        self.translator.generation_config = GenerationConfig(
            decoder_start_token_id=vocabulary.start_token_id(data.target),
            bos_token_id=vocabulary.bos,
            eos_token_id=EOS,
            pad_token_id=vocabulary.pad,
            # A translation never has a special token other than `</s>`.
            suppress_tokens=[
                BOS,
                PAD,
                UNK,
                vocabulary.start_token_id(data.source),
                vocabulary.start_token_id(data.target),
            ],
            max_length=data.max_tokens,
        )
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=vocabulary.tokenizer,
            bos_token=SPECIALS[BOS],
            pad_token=SPECIALS[PAD],
            eos_token=SPECIALS[EOS],
            unk_token=SPECIALS[UNK],
            model_max_length=data.max_tokens,
            model_input_names=["input_ids", "attention_mask"],
            split_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )

        translator = Translator(self.translator.eval(), tokenizer, self._output_languages())
        translator.set_search(beam, self.recipe.decode.length_penalty)
        return translator


def _load_student_ids(recipe: TranslationRecipe, assets: Assets) -> np.ndarray | None:
    """Returns the student's id for each of the translator's, if the cache has distributions in the translator's."""
    if not recipe.loss.kd:
        return None
    path = assets[distributions_name(recipe)] / STUDENT_IDS_FILE
    return np.load(path) if path.exists() else None  # A column of version 1 is in the student's ids.


def _model_config(recipe: TranslationRecipe, vocabulary: Vocabulary) -> M2M100Config:
    """Returns the configuration of the recipe's student. M2M-100's attention dropout and layer drop are turned off."""
    settings = recipe.student
    return M2M100Config(
        vocab_size=len(vocabulary),
        d_model=settings.width,
        encoder_layers=settings.layers,
        encoder_attention_heads=settings.heads,
        encoder_ffn_dim=settings.feed_forward,
        decoder_layers=settings.decoder_layers or settings.layers,
        decoder_attention_heads=settings.heads,
        decoder_ffn_dim=settings.feed_forward,
        dropout=settings.dropout,
        attention_dropout=0.0,
        encoder_layerdrop=0.0,
        decoder_layerdrop=0.0,
        max_position_embeddings=recipe.data.max_tokens,
        pad_token_id=vocabulary.pad,
        bos_token_id=vocabulary.bos,
        eos_token_id=EOS,
        decoder_start_token_id=vocabulary.start_token_id(recipe.data.target),
    )


@torch.no_grad()
def _init_weights(translator: M2M100ForConditionalGeneration, width: int) -> None:
    """Draws the weight matrices at a scale that follows the width. The stock 0.02 suits only wide models."""
    for name, weight in translator.named_parameters():
        if weight is translator.get_input_embeddings().weight:
            weight.normal_(std=width**-0.5)
        elif weight.ndim == 2:
            is_attention_projection = name.endswith("_proj.weight")
            # The projections of attention get half of the usual variance.
            nn.init.xavier_uniform_(weight, gain=0.5**0.5 if is_attention_projection else 1)
