"""A column whose one asset is a student's first bridge, which has learnt BLIP's word embeddings from English text.

That needs no image and none of BLIP's layers, so it is quick, and all the students of a cache share it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from safetensors.torch import save_file

from dkd.config.recipe import is_seeded
from dkd.images.blip import load_blip
from dkd.io import digests
from dkd.io.digests import Source
from dkd.reporting.progress import Progress
from dkd.sdk.batching.packed import Packing
from dkd.sdk.data import Record
from dkd.sdk.models import hub
from dkd.sdk.models.pretrained import seeded
from dkd.sdk.nn.dropout import set_dropout
from dkd.sdk.teacher import Assets, Column, Preprocessor, Sample, SplitStats
from dkd.standalone.model import shorten
from dkd.tasks.vqa.data.batch import pack
from dkd.tasks.vqa.data.columns import QUESTIONS
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.blip.bridge import Bridge, bridge_inputs
from dkd.tasks.vqa.recipe import TRAIN, VqaRecipe

WEIGHTS = "bridge.safetensors"
_MOST_QUESTIONS, _BATCH, _LR, _WARMUP_STEPS, _DROPOUT = 16_000, 32, 1e-3, 50, 0.1
_ENCODED_AT_A_TIME = 128


def column_name(recipe: VqaRecipe) -> str:
    names = [Path(str(name)).name for name in (recipe.blip, recipe.student.text_encoder)]
    return f"bridge-{digests.of_values([names, _settings(recipe)])[:6]}"


def _settings(recipe: VqaRecipe) -> dict[str, Any]:
    keys = "student.text_layers", "student.blip.bridge_width", "student.blip.bridge_steps", "data.max_words"
    return {key: value for key, value in recipe.flat().items() if key in keys}


@dataclass
class BridgeColumn(Column, Preprocessor):
    needs = MappingProxyType({QUESTIONS: ()})
    is_cheap = True
    remedy = "Run `dkd cache RECIPE`, which writes it again."

    recipe: VqaRecipe
    corpus: Corpus

    def __post_init__(self) -> None:
        self.name = column_name(self.recipe)
        self.blip, self.encoder = str(self.recipe.blip), str(self.recipe.student.text_encoder)

    def settings(self) -> dict[str, Any]:
        return _settings(self.recipe)

    def sources(self, *, required: bool) -> dict[str, Source]:
        models = {"the BLIP": self.blip, "student.text_encoder": self.encoder}
        return {key: hub.source(name, required=required) for key, name in models.items() if not is_seeded(name)}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        with seeded(0):
            save_file(self._trained().state_dict(), assets[self.name] / WEIGHTS)
        return {split: SplitStats(len(images), 1, 0) for split, images in self.corpus.splits.items()}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return self

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        return [Sample({}) for _ in records]

    def _trained(self) -> Bridge:
        settings, words = self.recipe.student, load_blip(self.blip).text_encoder.get_input_embeddings().weight.data
        encoder = backbones.load_text_encoder(self.encoder, settings.text_layers).eval()
        bridge = Bridge.between(encoder, words, settings.blip.bridge_width)
        inputs, targets = self._examples(encoder) if settings.blip.bridge_steps else ([], [])
        steps, adam = settings.blip.bridge_steps if inputs else 0, torch.optim.AdamW(bridge.parameters(), fused=True)
        set_dropout(bridge.train(), _DROPOUT)
        with Progress("bridge", "steps", steps) as progress:
            for step in range(steps):
                adam.param_groups[0]["lr"] = _LR * min((step + 1) / _WARMUP_STEPS, 1 - step / steps)
                rows = torch.randint(len(inputs), (_BATCH,)).tolist()
                found = bridge(torch.cat([inputs[row] for row in rows]), Packing.of([len(inputs[row]) for row in rows]))
                wanted = words[[piece for row in rows for piece in targets[row]]]
                adam.zero_grad()
                (loss := ((found - wanted) / bridge.stack.config.scale).square().mean()).backward()
                adam.step()
                progress.note = f"loss {loss.item():.3f}"
                progress.advance()
        return bridge

    @torch.no_grad()
    def _examples(self, encoder: Any) -> tuple[list[torch.Tensor], list[list[int]]]:
        """Each question's inputs, and for each of its tokens the one of BLIP's that holds the same last character."""
        asked = (one for about in self.corpus.splits[TRAIN].values() for one in about if one.is_english)
        different = {shorten(str(one.text), self.recipe.data.max_words) for one in asked}
        texts = sorted(different, key=lambda text: digests.of_values([text]))[:_MOST_QUESTIONS]
        ours, blips = (
            backbones.load_tokenizer(name).backend_tokenizer.encode_batch(texts) for name in (self.encoder, self.blip)
        )
        inputs: list[torch.Tensor] = []
        for start in range(0, len(ours), _ENCODED_AT_A_TIME):
            ids = [one.ids for one in ours[start : start + _ENCODED_AT_A_TIME]]
            inputs += bridge_inputs(encoder, pack(ids)).split(list(map(len, ids)))
            Progress.moved()
        return inputs, list(map(_matched, ours, blips))


def _matched(ours: Any, blips: Any) -> list[int]:
    """A token that is only a space has the next word's."""
    ends = [end for _, end in blips.offsets[1:-1]]
    places = (next((place for place, last in enumerate(ends, 1) if last >= end), -1) for _, end in ours.offsets[1:-1])
    return [blips.ids[0], *(blips.ids[place] for place in places), blips.ids[-1]]
