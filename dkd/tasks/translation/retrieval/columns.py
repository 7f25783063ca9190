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

from dkd.api import (
    Assets,
    Column,
    Model,
    NotDownloaded,
    Preprocessor,
    Progress,
    Record,
    RecordsColumn,
    Sample,
    Source,
    SplitStats,
    digest,
    log,
)
from dkd.codemix import tagger
from dkd.images.features import FeatureFolder, FeaturesColumn
from dkd.images.photographs import extractor_source
from dkd.tasks.translation.columns import pairs_name
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.retrieval.bank import FEATURES, MOMENTS, NOTHING_FOUND, Bank, Hits
from dkd.tasks.translation.retrieval.data import RetrievalData
from dkd.tasks.translation.retrieval.files import require_images
from dkd.tasks.translation.retrieval.phrases import PhraseSearch

_KEYS = {
    "sentence": ("captions", "retrieved"),
    "phrase": ("captions", "retrieved", "phrase_encoder", "tagger", "filter_steps"),
    "given": ("given",),
}
"""The keys under `bank` that shape a column, for each way of retrieving."""
_BYTES_PER_SAMPLE = 600


class ImagesColumn(FeaturesColumn):
    """Stores the features of the whole folder, so that it serves every way of retrieving and every test set."""

    remedy = Column.remedy

    @property
    def name(self) -> str:  # type: ignore[override]
        names = [self.photographs.folder.name, Path(self.photographs.extractor).name]
        return f"images-{digest(names)[:6]}"

    def format_version(self) -> int:
        return 1

    def sources(self, *, required: bool) -> dict[str, Source]:
        if required or self.photographs.folder.exists():
            return super().sources(required=required)
        return {
            "the photographs": Source.absent(),
            "the extractor": extractor_source(self.photographs.extractor, required=False),
        }


@dataclass
class RetrievedColumn(Column, Preprocessor):
    """Stores the `Hits` of each sentence of one split. The training split's column has the bank as its assets."""

    is_cheap = True
    needs_numbers = True
    dtypes = MappingProxyType({"weights": "float32"})
    remedy = RecordsColumn.remedy

    recipe: TranslationRecipe
    data: RetrievalData
    split: str
    images: ImagesColumn | None

    def __post_init__(self) -> None:
        train_split = self.data.splits.train
        stem = f"retrieved-{digest([self.settings(), pairs_name(self.recipe)])[:6]}"
        self.name = f"{stem}.{self.split}"
        self.bank_column = f"{stem}.{train_split}"

        sentences_column = pairs_name(self.recipe) if self.split == train_split else RecordsColumn.name_for(self.split)
        self.needs = {sentences_column: ()}

    def settings(self) -> dict[str, Any]:
        way = self.recipe.student.retrieval
        keys = {"features", "own_images", *_KEYS[str(way)]}
        bank_settings = {f"bank.{key}": value for key, value in self.recipe.bank if key in keys}
        images = self.images.name if self.images else None
        return {"student.retrieval": way, "scored": self.data.splits.evaluated, "images": images, **bank_settings}

    def sources(self, *, required: bool) -> dict[str, Source]:
        data = self.data
        bank = self.recipe.bank
        if required:
            data.files()  # This refuses a file that is missing.

        sources = {"the bank's captions and lists": Source(data.digest())}
        if self.images:
            sources |= self.images.sources(required=required)
        elif all(path.exists() for path in data.image_paths):
            sources["bank.features"] = data.images().source()["data.regions"]
        else:
            sources["bank.features"] = Source.absent()

        if self.recipe.student.retrieval == "phrase":
            sources["bank.tagger"] = Source.absent()
            with suppress(NotDownloaded):
                sources["bank.tagger"] = Source(tagger.digest(bank.tagger))
            if bank.phrase_encoder:
                sources["bank.phrase_encoder"] = Model(bank.phrase_encoder).source(required=required)
        return sources

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        counts = self._write_bank(assets) if self.name == self.bank_column else {}
        num_records = sum(1 for _ in self.data.references(self.split))
        return {self.split: SplitStats(num_records, 1 + len(Hits._fields), _BYTES_PER_SAMPLE * num_records, counts)}

    def _write_bank(self, assets: Assets) -> dict[str, int]:
        """Writes the bank into this column's assets, and returns the counts to report."""
        settings = self.recipe.bank
        way = self.recipe.student.retrieval
        assert way
        folder = assets[self.name]

        entries, num_left_out = self.data.entries()
        images = list(dict.fromkeys(entry.image for entry in entries))
        image_indices = {image: index for index, image in enumerate(images)}
        captions = [(image_indices[entry.image], entry.caption) for entry in entries if entry.caption]

        source = FeatureFolder(assets[self.images.name].parent) if self.images else self.data.images()
        wanted = require_images(source, images, self.data.image_paths[0])
        kind, _ = source.check(wanted)
        kind.write(folder)
        indices_by_key = {wanted.key(image): index for image, index in image_indices.items()}
        load = source.loader(torch.device("cpu"))

        def stream_regions() -> Iterator[tuple[int, np.ndarray]]:
            """Yields each image's index, and its features of regions × size."""
            for record in source.find(wanted):
                Progress.moved()
                (regions,) = load([record])
                yield indices_by_key[record["image"]], regions.features.astype(np.float32)

        means = {index: regions.mean(axis=0) for index, regions in stream_regions()}
        pooled = np.stack([means[index] for index in range(len(images))])  # images × size
        deviation = pooled.std(axis=0)
        deviation = deviation + 0.1 * deviation.mean() + 1e-3  # It gets a floor, since a feature may hardly vary.
        np.save(folder / MOMENTS, np.stack([pooled.mean(axis=0), deviation]))

        bank = Bank(folder, way, self.recipe.data.source, settings.retrieved, images, captions)
        bank.save()
        features = bank.standardized(pooled)
        if way == "phrase":
            search = PhraseSearch.of(settings.tagger, settings.phrase_encoder, bank.language)
            standardized_regions = ((index, bank.standardized(regions)) for index, regions in stream_regions())
            features = search.build_index(captions, features, standardized_regions, settings.filter_steps)
            search.save(folder)
        elif way == "given":
            source.copy_extractor(folder)
        np.save(folder / FEATURES, features)

        may_hold_scored_images = bool(settings.captions) or way == "given"
        if may_hold_scored_images and not num_left_out and not self.data.own_images(self.data.splits.validation):
            log.warning("No image is known to be a scored sentence's own. If some are, list them in bank.own_images.")
        return {"images in the bank": len(images), "images left out as a scored sentence's own": num_left_out}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        self.bank = Bank.load(assets[self.bank_column])
        self.image_lists = self.data.given(split) if self.data.is_given else self.data.own_images(split)
        return self

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        # The lists cover the pairs of `data.train`, which come before any others.
        image_lists = []
        for record in records:
            has_list = record["number"] < len(self.image_lists)
            image_lists.append(self.image_lists[record["number"]] if has_list else [])

        if self.data.is_given:
            all_hits = [self.bank.hits_of(images) for images in image_lists]
        else:
            all_hits = self.bank.search([record["source"].strip() for record in records], own_images=image_lists)
        counts[NOTHING_FOUND] += sum(len(hits.rows) == 0 for hits in all_hits)
        return [Sample({}, hits._asdict()) for hits in all_hits]
