"""A translator that retrieves, and its export: the stock model in a folder of its own, the fusion and the bank."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, repeat
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from dkd.cache.format import MANIFEST
from dkd.errors import UserError
from dkd.images.features import stored_regions
from dkd.images.photographs import Photographs
from dkd.images.regions import EXTRACTOR, FeatureKind, RegionSource
from dkd.reporting.progress import Progress
from dkd.sdk.data import Record
from dkd.sdk.generation.outputs import Generation
from dkd.sdk.models.loading import explain_load_errors
from dkd.tasks.translation.retrieval.bank import NOTHING_FOUND, Bank, Hits
from dkd.tasks.translation.retrieval.files import found_images
from dkd.tasks.translation.retrieval.fusion import Fusion, Memory, Slots
from dkd.translate.line_translator import Description
from dkd.translate.translator import Translator

_TRANSLATOR, _FUSION, _BANK = "translator", "fusion.safetensors", "bank"
_IMAGES_AT_A_TIME = 64


@dataclass
class GivenImages:
    """Photographs, for the export's own extractor, or stored features. Each is read once."""

    bank: Bank
    paths: list[Path]
    device: torch.device
    features: dict[str, np.ndarray] = field(default_factory=dict)

    def of(self, lists: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """images × features, for each list"""
        if new := sorted({name for names in lists for name in names} - self.features.keys()):
            source, means = self._source(), {}
            kind, _ = source.check(wanted := found_images(source, new, self.paths[0]))
            if not isinstance(source, Photographs):
                FeatureKind.read(self.bank.folder).refuse_other(kind)
            load, records = source.loader(self.device), source.find(wanted)
            while some := list(islice(records, _IMAGES_AT_A_TIME)):
                for record, regions in zip(some, load(some), strict=True):
                    means[record["image"]] = regions.features.mean(axis=0, dtype=np.float32)
                Progress.moved()
            self.features |= zip(
                new, self.bank.standardized(np.stack([means[wanted.key(one)] for one in new])), strict=True
            )
        size = self.bank.features.shape[1]
        return [np.array([self.features[name] for name in names]).reshape(-1, size) for names in lists]

    def _source(self) -> RegionSource:
        if not self.paths[0].is_dir() or (self.paths[0] / MANIFEST).exists():
            return stored_regions(self.paths, "bottom-up")
        if not (extractor := self.bank.folder.resolve() / EXTRACTOR).exists():
            raise UserError("This student was trained on stored features. Give those in place of photographs.")
        return Photographs(self.paths[0], str(extractor))


@dataclass
class RetrievingTranslator(Translator):
    fusion: Fusion
    bank: Bank
    given: GivenImages | None = None
    records: Iterator[Record] = field(default_factory=lambda: repeat({}))
    """What is known of each line to come: its cached `Hits`, or the names of its `given` or `own_images`."""
    slots: Sequence[Slots] = ()
    """Of the sentences that are being translated."""

    def save(self, folder: Path) -> None:
        super().save(folder / _TRANSLATOR)
        save_file(self.fusion.state_dict(), folder / _FUSION)
        self.bank.copy_to(folder / _BANK)
        Description(format_version=2, targets=self.targets, runtime="retrieval").save(folder)

    @classmethod
    def load(cls, folder: Path, device: torch.device | None = None) -> Self:
        Description.of(folder)
        plain = Translator.load(folder / _TRANSLATOR, device)
        with explain_load_errors(str(folder), "a student with an image bank"):
            bank, config = Bank.load(folder / _BANK), plain.model.config
            fusion = Fusion(bank.way, bank.features.shape[1], config.d_model, config.encoder_attention_heads)
            fusion.load_state_dict(load_file(folder / _FUSION))
        return cls(
            plain.model,
            plain.tokenizer,
            plain.targets,
            fusion.to(device or plain.model.device, plain.model.dtype),
            bank,
        )

    def with_images(self, lists: list[list[str]], path: Path) -> Self:
        """For the lines to come. A fault in any of their images is found now."""
        (given := GivenImages(self.bank, [path], self.model.device)).of(lists)
        return replace(self, given=given, records=({"given": names} for names in lists))

    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[str]:
        return replace(self, records=iter(records)).translate([record["source"] for record in records], counts)

    def _generate_lines(
        self, lines: Sequence[str], parts_by_line: list[list[list[int]]], counts: Counter[str]
    ) -> list[Generation]:
        """Each part of a line retrieves for itself, but all have the line's given images."""
        records, texts = list[Record](), list[str]()
        for line, own, record in zip(lines, parts_by_line, self.records, strict=False):
            if len(own) > 1 and self.bank.way != "given":
                record = {"own_images": record.get("own_images", ())}
            records += [record] * len(own)
            texts += [line.strip()] if len(own) == 1 else [self.backend.decode(ids).strip() for ids in own]
        slots = self._slots(records, texts) if texts else []
        counts[NOTHING_FOUND] += sum(not len(features) for features, _ in slots)
        return replace(self, slots=slots)._generate([part for own in parts_by_line for part in own])

    def _slots(self, records: list[Record], texts: list[str]) -> list[Slots]:
        new = [place for place, record in enumerate(records) if "rows" not in record]
        if new and self.bank.way == "given":
            if not self.given:
                raise UserError("This student needs each sentence's images. Add --given LIST and --images FOLDER.")
            return [(own, np.zeros((len(own), 0), bool)) for own in self.given.of([one["given"] for one in records])]
        searched = self.bank.search([texts[at] for at in new], [records[at].get("own_images", ()) for at in new])
        found = dict(zip(new, searched, strict=True))
        hits = (found.get(at) or Hits.stored_in(one) for at, one in enumerate(records))
        return [self.bank.slots(one, self.backend, text) for one, text in zip(hits, texts, strict=True)]

    def _model_inputs(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, indices: Sequence[int]
    ) -> dict[str, Any]:
        encoded = self.model.get_encoder()(input_ids=input_ids, attention_mask=attention_mask)
        memory = Memory.of([self.slots[index] for index in indices], input_ids.shape[1])
        memory = Memory._make(tensor.to(input_ids.device) for tensor in memory)
        encoded.last_hidden_state = self.fusion(encoded[0], attention_mask.bool(), memory)
        return {"encoder_outputs": encoded}
