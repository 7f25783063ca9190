"""A translator that retrieves, and its export: the stock model in a folder of its own, the fusion and the bank."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from dkd.api import Generation, ModelInfo, Progress, UserError, explain_load_errors
from dkd.images.features import is_feature_folder, stored_regions
from dkd.images.photographs import Photographs
from dkd.images.regions import EXTRACTOR, FeatureKind, RegionSource
from dkd.tasks.translation.data.corpus import PairRecord
from dkd.tasks.translation.retrieval.bank import NOTHING_FOUND, Bank, Hits
from dkd.tasks.translation.retrieval.files import require_images
from dkd.tasks.translation.retrieval.fusion import Fusion, Memory, Slots
from dkd.translate.line_translator import TranslatorExport
from dkd.translate.translator import Translator

_TRANSLATOR = "translator"
_FUSION = "fusion.safetensors"
_BANK = "bank"
_IMAGES_AT_A_TIME = 64


@dataclass
class GivenImages:
    """Reads the images that come with sentences, each once, from stored features or from photographs."""

    bank: Bank
    paths: list[Path]
    device: torch.device
    features: dict[str, np.ndarray] = field(default_factory=dict)

    def preload(self, lists: Sequence[Sequence[str]]) -> None:
        """Reads any of the listed images that have not been read yet, and refuses a missing or damaged image."""
        unread_names = sorted(set(chain.from_iterable(lists)) - self.features.keys())
        if unread_names:
            self._read(unread_names)

    def features_of(self, lists: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """Returns the standardized features of each list of images, as [images, size]."""
        self.preload(lists)
        size = self.bank.features.shape[1]
        return [np.array([self.features[name] for name in names]).reshape(-1, size) for names in lists]

    def _read(self, names: list[str]) -> None:
        """Adds these images to `features`, each as the mean of its regions."""
        source = self._source()
        wanted = require_images(source, names, self.paths[0])
        kind, _ = source.check(wanted)
        # Stored features must be of the bank's kind. Photographs need no check: they use the bank's extractor.
        if not isinstance(source, Photographs):
            FeatureKind.read(self.bank.folder).refuse_other(kind)

        load = source.loader(self.device)
        records = source.find(wanted)
        means = {}
        while True:
            batch = list(islice(records, _IMAGES_AT_A_TIME))
            if not batch:
                break
            for record, regions in zip(batch, load(batch), strict=True):
                means[record["image"]] = regions.features.mean(axis=0, dtype=np.float32)
            Progress.moved()

        features = self.bank.standardized(np.stack([means[wanted.key(name)] for name in names]))
        self.features.update(zip(names, features, strict=True))

    def _source(self) -> RegionSource:
        """Returns the reader of `paths`: stored features, or a folder of photographs with the bank's extractor."""
        if not self.paths[0].is_dir() or is_feature_folder(self.paths[0]):
            return stored_regions(self.paths, "bottom-up")
        extractor = self.bank.folder.resolve() / EXTRACTOR
        if not extractor.exists():
            raise UserError("This student was trained on stored features. Give those in place of photographs.")
        return Photographs(self.paths[0], str(extractor))


@dataclass
class RetrievingTranslator(Translator):
    """Translates with a stock model whose encoder's output is fused with retrieved images."""

    fusion: Fusion
    bank: Bank
    given: GivenImages | None = None
    """The reader of the images that come with the sentences, for `student.retrieval=given`."""
    records: Iterator[PairRecord] = field(default_factory=lambda: repeat({}))
    """A record for each line still to be translated. It may have cached `Hits`, `given` images or `own_images`."""
    slots: Sequence[Slots] = ()
    """The slots of the sentences that are being translated."""

    def save(self, folder: Path) -> None:
        super().save(folder / _TRANSLATOR)
        save_file(self.fusion.state_dict(), folder / _FUSION)
        self.bank.copy_to(folder / _BANK)
        TranslatorExport(format_version=2, targets=self.targets, runtime="retrieval").save(folder)

    @classmethod
    def load(cls, folder: Path, device: torch.device | None = None, *, is_teacher: bool = False) -> Self:
        TranslatorExport.of(folder)  # Reading the description refuses a folder that is no export, or is too new.
        plain = Translator.load(folder / _TRANSLATOR, device, is_teacher=is_teacher)
        with explain_load_errors(str(folder), "a student with an image bank"):
            bank = Bank.load(folder / _BANK)
            config = plain.model.config
            fusion = Fusion(bank.way, bank.features.shape[1], config.d_model, config.encoder_attention_heads)
            fusion.load_state_dict(load_file(folder / _FUSION))
        return cls(
            plain.model,
            plain.tokenizer,
            plain.targets,
            fusion.to(device or plain.model.device, plain.model.dtype),
            bank,
            folder=folder,
        )

    @property
    def info(self) -> ModelInfo:
        """Adds the fusion to the translator's size. On disk the bank counts too, since nothing runs without it."""
        info = super().info
        parameters = sum(parameter.numel() for parameter in chain(self.model.parameters(), self.fusion.parameters()))
        if not self.folder:
            return replace(info, parameters=parameters)

        files = [self.folder / _FUSION, *(self.folder / _TRANSLATOR).glob("*.safetensors")]
        files += [path for path in (self.folder / _BANK).rglob("*") if path.is_file()]
        return replace(info, parameters=parameters, bytes=sum(path.stat().st_size for path in files))

    def with_images(self, lists: list[list[str]], path: Path) -> Self:
        """Returns a copy that gives these images to the lines to come. A fault in any image is found now."""
        given = GivenImages(self.bank, [path], self.model.device)
        given.preload(lists)
        return replace(self, given=given, records=({"given": names} for names in lists))

    def predict(self, records: Sequence[PairRecord], counts: Counter[str]) -> list[str]:
        return replace(self, records=iter(records)).translate([record["source"] for record in records], counts)

    def _generate_lines(
        self, lines: Sequence[str], parts_by_line: list[list[list[int]]], counts: Counter[str]
    ) -> list[Generation]:
        """Translates the parts of each line. Each part retrieves for itself, but all have the line's given images.

        It takes the next of `self.records` for each line, and tallies in `counts` the parts that retrieved nothing.
        """
        records: list[PairRecord] = []
        texts: list[str] = []
        for line, parts, record in zip(lines, parts_by_line, self.records, strict=False):
            if len(parts) > 1 and self.bank.way != "given":
                # Any cached hits are those of the whole line. They are dropped, so that each part searches anew.
                record = {"own_images": record.get("own_images", ())}
            records += [record] * len(parts)
            if len(parts) == 1:
                texts.append(line.strip())
            else:
                texts += [self.backend.decode(token_ids).strip() for token_ids in parts]

        slots = self._slots(records, texts) if texts else []
        counts[NOTHING_FOUND] += sum(len(text_slots.features) == 0 for text_slots in slots)
        # `_generate` takes only token ids, so the slots reach `_model_inputs` as a field of a copy.
        return replace(self, slots=slots)._generate(list(chain.from_iterable(parts_by_line)))

    def _slots(self, records: list[PairRecord], texts: list[str]) -> list[Slots]:
        """Returns each text's slots: from its cached hits, from its given images, or by searching the bank."""
        uncached_indices = [index for index, record in enumerate(records) if not Hits.are_stored_in(record)]
        if uncached_indices and self.bank.way == "given":
            if not self.given:
                raise UserError("This student needs each sentence's images. Add --given LIST and --images FOLDER.")
            features_by_text = self.given.features_of([record["given"] for record in records])
            # A given image belongs to no phrase, so its mask covers no tokens.
            return [Slots(features, in_phrase=np.zeros((len(features), 0), bool)) for features in features_by_text]

        own_images = [records[index].get("own_images", ()) for index in uncached_indices]
        new_hits = self.bank.search([texts[index] for index in uncached_indices], own_images)
        new_hits_by_index = dict(zip(uncached_indices, new_hits, strict=True))

        slots = []
        for index, (record, text) in enumerate(zip(records, texts, strict=True)):
            hits = new_hits_by_index[index] if index in new_hits_by_index else Hits.stored_in(record)
            slots.append(self.bank.slots(hits, self.backend, text))
        return slots

    def _model_inputs(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, indices: Sequence[int]
    ) -> dict[str, Any]:
        """Runs the encoder, and fuses its output with the slots of the parts at `indices`, for `generate` to use."""
        encoded = self.model.get_encoder()(input_ids=input_ids, attention_mask=attention_mask)
        memory = Memory.of([self.slots[index] for index in indices], input_ids.shape[1])
        memory = Memory._make(tensor.to(input_ids.device) for tensor in memory)
        encoded.last_hidden_state = self.fusion(encoded[0], attention_mask.bool(), memory)
        return {"encoder_outputs": encoded}
