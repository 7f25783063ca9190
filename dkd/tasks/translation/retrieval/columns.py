"""The cache's columns: every photograph's features, once, and for each split what its sentences retrieve."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from dkd.codemix import tagger
from dkd.images.features import FeatureFolder, FeaturesColumn
from dkd.images.photographs import extractor_source
from dkd.io import digests
from dkd.io.digests import Source
from dkd.reporting.progress import Progress, log
from dkd.sdk.data import Record
from dkd.sdk.models.hub import Model, NotDownloaded
from dkd.sdk.teacher import Assets, Column, Preprocessor, RecordsColumn, Sample, SplitStats
from dkd.tasks.translation.columns import pairs_name
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.retrieval.bank import FEATURES, MOMENTS, NOTHING_FOUND, Bank
from dkd.tasks.translation.retrieval.data import RetrievalData
from dkd.tasks.translation.retrieval.files import found_images
from dkd.tasks.translation.retrieval.phrases import PhraseSearch

_KEYS = {
    "sentence": ("captions", "retrieved"),
    "phrase": ("captions", "retrieved", "phrase_encoder", "tagger", "filter_steps"),
    "given": ("given",),
}


class ImagesColumn(FeaturesColumn):
    """It has the whole folder, so that it serves every way of retrieving and every test set."""

    remedy = Column.remedy

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"images-{digests.of_values([self.photographs.folder.name, Path(self.photographs.extractor).name])[:6]}"

    def format_version(self) -> int:
        return 1

    def sources(self, *, required: bool) -> dict[str, Source]:
        if required or self.photographs.folder.exists():
            return super().sources(required=required)
        return {
            "the photographs": Source(None),
            "the extractor": extractor_source(self.photographs.extractor, required=False),
        }


@dataclass
class RetrievedColumn(Column, Preprocessor):
    """The training split's has the bank as its assets."""

    is_cheap, needs_numbers, dtypes = True, True, MappingProxyType({"weights": "float32"})
    remedy = RecordsColumn.remedy

    recipe: TranslationRecipe
    data: RetrievalData
    split: str
    images: ImagesColumn | None

    def __post_init__(self) -> None:
        train = self.data.splits.train
        stem = f"retrieved-{digests.of_values([self.settings(), pairs_name(self.recipe)])[:6]}"
        self.name, self.holder = f"{stem}.{self.split}", f"{stem}.{train}"
        self.needs = {pairs_name(self.recipe) if self.split == train else RecordsColumn.name_for(self.split): ()}

    def settings(self) -> dict[str, Any]:
        bank, way = self.recipe.bank, self.recipe.student.retrieval
        keys = {"features", "own_images", *_KEYS[str(way)]}
        own = {f"bank.{key}": value for key, value in bank if key in keys}
        images = self.images.name if self.images else None
        return {"student.retrieval": way, "scored": self.data.splits.evaluated, "images": images, **own}

    def sources(self, *, required: bool) -> dict[str, Source]:
        data, bank = self.data, self.recipe.bank
        if required:
            data.files()
        found = {"the bank's captions and lists": Source(data.digest())}
        if self.images:
            found |= self.images.sources(required=required)
        else:
            is_here = all(path.exists() for path in data.image_paths)
            found["bank.features"] = data.images().source()["data.regions"] if is_here else Source(None)
        if self.recipe.student.retrieval == "phrase":
            found["bank.tagger"] = Source(None)
            with suppress(NotDownloaded):
                found["bank.tagger"] = Source(tagger.digest(bank.tagger))
            if bank.phrase_encoder:
                found["bank.phrase_encoder"] = Model(bank.phrase_encoder).source(required=required)
        return found

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        counts = self._write_bank(assets) if self.name == self.holder else {}
        records = sum(1 for _ in self.data.references(self.split))
        return {self.split: SplitStats(records, 4, 600 * records, counts)}

    def _write_bank(self, assets: Assets) -> dict[str, int]:
        (entries, left_out), keys, folder = self.data.entries(), self.recipe.bank, assets[self.name]
        source = FeatureFolder(assets[self.images.name].parent) if self.images else self.data.images()
        places = {image: place for place, image in enumerate(dict.fromkeys(image for image, _ in entries))}
        wanted = found_images(source, list(places), self.data.image_paths[0])
        source.check(wanted)[0].write(folder)
        place_of = {wanted.key(image): place for image, place in places.items()}
        load = source.loader(torch.device("cpu"))

        def regions() -> Iterator[tuple[int, np.ndarray]]:
            for record in source.find(wanted):
                Progress.moved()
                yield place_of[record["image"]], load([record])[0].features.astype(np.float32)

        means = {place: features.mean(axis=0) for place, features in regions()}
        pooled = np.stack([means[place] for place in range(len(places))])
        deviation = pooled.std(axis=0)  # With a floor, since a feature may hardly vary.
        np.save(folder / MOMENTS, np.stack([pooled.mean(axis=0), deviation + 0.1 * deviation.mean() + 1e-3]))
        way, captions = self.recipe.student.retrieval, [(places[image], text) for image, text in entries if text]
        assert way
        bank = Bank(folder, way, self.recipe.data.source, keys.retrieved, list(places), captions)
        bank.save()
        features = bank.standardized(pooled)
        if way == "phrase":
            search = PhraseSearch.of(keys.tagger, keys.phrase_encoder, bank.language)
            each = ((place, bank.standardized(one)) for place, one in regions())
            features = search.fill(captions, features, each, keys.filter_steps)
            search.save(folder)
        elif way == "given":
            source.copy_extractor(folder)
        np.save(folder / FEATURES, features)
        if not left_out and (keys.captions or way == "given") and not self.data.own_images(self.data.splits.validation):
            log.warning("No image is known to be a scored sentence's own. If some are, list them in bank.own_images.")
        return {"images in the bank": len(places), "images left out as a scored sentence's own": left_out}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        self.bank = Bank.load(assets[self.holder])
        self.lists = self.data.given(split) if self.data.is_given else self.data.own_images(split)
        return self

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        """The lists are of `data.train`, whose pairs come before any others."""
        listed = [self.lists[one["number"]] if one["number"] < len(self.lists) else [] for one in records]
        if self.data.is_given:
            found = list(map(self.bank.named, listed))
        else:
            found = self.bank.search([record["source"].strip() for record in records], listed)
        counts[NOTHING_FOUND] += sum(not len(hits.rows) for hits in found)
        return [Sample({}, hits._asdict()) for hits in found]
