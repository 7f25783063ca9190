"""A translator that retrieves, and its export: the stock model in a folder of its own, the fusion and the bank."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from dkd.cache.format import MANIFEST
from dkd.errors import UserError
from dkd.images.features import stored_regions
from dkd.images.names import ImageNames
from dkd.images.photographs import Photographs
from dkd.images.regions import EXTRACTOR, FeatureKind, RegionSource
from dkd.models.exports import DESCRIPTION
from dkd.models.line_translator import Description
from dkd.models.pretrained import loading
from dkd.models.translator import Translator
from dkd.task import Record
from dkd.tasks.translation.retrieval.bank import NOTHING_FOUND, Bank, Hits
from dkd.tasks.translation.retrieval.data import found_images
from dkd.tasks.translation.retrieval.fusion import Fusion, Memory, Slots, phrase_tokens

_TRANSLATOR, _FUSION, _BANK = "translator", "fusion.safetensors", "bank"


@dataclass
class RetrievingTranslator(Translator):
    fusion: Fusion
    bank: Bank
    images: RegionSource | None = None
    """With `given`: where the images of sentences that are not in the cache are."""
    records: Iterator[Record] = field(default_factory=lambda: repeat({}))
    """What is known of each line to come: its cached `Hits`, or the names of its `given` and `own_images`."""
    slots: Sequence[Slots] = ()
    """Of the sentences that are being translated."""

    def save(self, folder: Path) -> None:
        super().save(folder / _TRANSLATOR)
        save_file(self.fusion.state_dict(), folder / _FUSION)
        shutil.copytree(self.bank.folder, folder / _BANK, symlinks=True)
        Description(format_version=2, targets=self.targets, runtime="retrieval").write(folder / DESCRIPTION)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        plain = Translator.load(folder / _TRANSLATOR, device)
        with loading(str(folder), "a student with an image bank"):
            bank, config = Bank.load(folder / _BANK), plain.model.config
            fusion = Fusion(bank.way, bank.features.shape[1], config.d_model, config.encoder_attention_heads)
            fusion.load_state_dict(load_file(folder / _FUSION))
        return cls(plain.model, plain.tokenizer, plain.targets, fusion.to(device, plain.model.dtype), bank)

    def source_of(self, paths: list[Path]) -> RegionSource:
        """A folder of photographs, for the export's own extractor, or stored features."""
        if not paths[0].is_dir() or (paths[0] / MANIFEST).exists():
            return stored_regions(paths, "bottom-up")
        if not (extractor := self.bank.folder.resolve() / EXTRACTOR).exists():
            raise UserError("This student was trained on stored features. Give those in place of photographs.")
        return Photographs(paths[0], str(extractor))

    def with_images(self, lists: list[list[str]], path: Path) -> Self:
        """For the lines to come. A fault in any of their images is found now."""
        source = self.source_of([path])
        source.check(found_images(source, [name for names in lists for name in names], path))
        return replace(self, images=source, records=({"given": names} for names in lists))

    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[str]:
        return replace(self, records=iter(records)).translate([record["source"] for record in records], counts)

    def _generate_lines(self, lines: Sequence[str], parts: list[list[list[int]]], counts: Counter[str]) -> list[str]:
        """Each part of a line retrieves for itself, but all have the line's given images."""
        records, texts = list[Record](), list[str]()
        for line, own, record in zip(lines, parts, self.records, strict=False):
            if len(own) > 1 and self.bank.way != "given":
                record = {"own_images": record.get("own_images", ())}
            records += [record] * len(own)
            texts += (
                [line.strip()]
                if len(own) == 1
                else self.tokenizer.batch_decode(own, skip_special_tokens=True)[: len(own)]
            )
        slots = self._slots(records, texts) if texts else []
        counts[NOTHING_FOUND] += sum(not len(features) for features, _ in slots)
        return replace(self, slots=slots)._generate([part for own in parts for part in own], counts)

    def _slots(self, records: list[Record], texts: list[str]) -> list[Slots]:
        new = [place for place, record in enumerate(records) if "rows" not in record]
        if new and self.bank.way == "given":
            return self._given(records)
        searched = self.bank.search([texts[at] for at in new], [records[at].get("own_images", ()) for at in new])
        found = dict(zip(new, searched, strict=True))
        hits = (found.get(at) or Hits(*(one[name] for name in Hits._fields)) for at, one in enumerate(records))
        return [
            (self.bank.slots(one), phrase_tokens(one.spans, self.backend, text))
            for one, text in zip(hits, texts, strict=True)
        ]

    def _given(self, records: list[Record]) -> list[Slots]:
        if not self.images:
            raise UserError("This student needs each sentence's images. Add --given LIST and --images FOLDER.")
        lists = [
            [name for name in one["given"] if not ImageNames(one.get("own_images", ())).like(name)] for one in records
        ]
        source, size, features = self.images, self.bank.features.shape[1], {}
        wanted = found_images(source, [name for names in lists for name in names], "The folder of images")
        if found := list(source.find(wanted)):
            if not isinstance(source, Photographs):
                FeatureKind.read(self.bank.folder).refuse_other(source.check(wanted)[0])
            pooled = np.stack(
                [one.features.astype(np.float32).mean(axis=0) for one in source.loader(self.model.device)(found)]
            )
            features = dict(zip((one["image"] for one in found), self.bank.standardized(pooled), strict=True))
        each = (np.array([features[wanted.key(name)] for name in names]).reshape(-1, size) for names in lists)
        return [(own, np.zeros((len(own), 0), bool)) for own in each]

    def _inputs(self, ids: torch.Tensor, mask: torch.Tensor, numbers: Sequence[int]) -> dict[str, Any]:
        encoded = self.model.get_encoder()(input_ids=ids, attention_mask=mask.long())
        memory = Memory.of([self.slots[number] for number in numbers], ids.shape[1])
        encoded.last_hidden_state = self.fusion(encoded[0], mask, Memory._make(one.to(ids.device) for one in memory))
        return {"encoder_outputs": encoded}
