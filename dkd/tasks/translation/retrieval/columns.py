"""The cache's columns: every photograph's features, once, and for each split what its sentences retrieve."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from dkd.api import (
    Assets,
    Column,
    Model,
    NotDownloaded,
    Preprocessor,
    Progress,
    RecordsColumn,
    ReusingPreprocessor,
    Sample,
    Source,
    SplitStats,
    digest,
    log,
)
from dkd.codemix import tagger
from dkd.images.features import FeatureFolder, FeaturesColumn
from dkd.images.photographs import extractor_source
from dkd.images.regions import RegionSource
from dkd.tasks.translation.columns import pairs_name
from dkd.tasks.translation.data.corpus import PairRecord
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
"""The keys under `bank` that shape a column, for each value of `student.retrieval`."""
_PHRASE_MODELS = ("bank.tagger", "bank.phrase_encoder")
_IMAGE_SOURCES = ("the photographs", "the extractor", "bank.features")
_BYTES_PER_SAMPLE = 600


class ImagesColumn(FeaturesColumn):
    """Stores the features of the whole folder, so that it serves every way of retrieving and every test set."""

    @property
    def name(self) -> str:  # type: ignore[override]
        names = [self.photographs.folder.name, Path(self.photographs.extractor).name]
        return f"images-{digest(names)[:6]}"

    def format_version(self) -> int:
        return 1

    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns the photographs and their extractor. A missing folder is allowed unless they are `required`."""
        if required or self.photographs.folder.exists():
            return super().sources(required=required)
        return {
            "the photographs": Source.absent(),
            "the extractor": extractor_source(self.photographs.extractor, required=False),
        }


@dataclass
class RetrievedColumn(Column):
    """Stores the `Hits` of each sentence of one split. The training split's column has the bank as its assets.

    What a sentence retrieves depends on the whole bank. So hits are reused only while the bank has the same images and
    captions, as it does after an edit of the corpus if `bank.captions` is set.
    """

    unit = "sentences"
    is_cheap = True
    is_reusable = True
    needs_numbers = True
    dtypes = MappingProxyType({"weights": "float32"})

    recipe: TranslationRecipe
    data: RetrievalData
    split: str
    images_column: ImagesColumn | None
    """The column of the photographs' features, or None if the recipe gives stored features."""

    def __post_init__(self) -> None:
        """Names this column and the training split's, which holds the bank, and says which column has the sentences."""
        train_split = self.data.splits.train
        stem = f"retrieved-{digest([self.settings(), pairs_name(self.recipe)])[:6]}"
        self.name = f"{stem}.{self.split}"
        self.title = f"Retrieved images for {self.split}"
        self.bank_column_name = f"{stem}.{train_split}"

        sentences_name = pairs_name(self.recipe) if self.split == train_split else RecordsColumn.name_for(self.split)
        self.needs = {sentences_name: ()}

    def settings(self) -> dict[str, Any]:
        way = self.recipe.student.retrieval
        keys = {"features", "own_images", *_KEYS[str(way)]}
        bank_settings = {f"bank.{key}": value for key, value in self.recipe.bank if key in keys}
        images = self.images_column.name if self.images_column else None
        return {"student.retrieval": way, "scored": self.data.splits.evaluated, "images": images, **bank_settings}

    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns what the hits depend on: the bank's text files, its images, and any models that find phrases."""
        bank = self.recipe.bank
        if required:
            self.data.refuse_missing_files()

        sources = {"the bank's captions and lists": self.data.bank_text_source()}
        if self.images_column:
            sources |= self.images_column.sources(required=required)
        else:
            sources["bank.features"] = self._stored_features_source()

        if self.recipe.student.retrieval == "phrase":
            sources["bank.tagger"] = self._tagger_source()
            if bank.phrase_encoder:
                sources["bank.phrase_encoder"] = Model(bank.phrase_encoder).source(required=required)
        return sources

    def teacher_identity(self, device: torch.device) -> object:
        """Returns the models that find and compare phrases. The bank is a part of each sentence's key."""
        sources = self.sources(required=True)
        return ["a sentence's hits", [sources[key].digest for key in _PHRASE_MODELS if key in sources]]

    def _stored_features_source(self) -> Source:
        """Returns the source of the files in `bank.features`, which is absent if any of them is not here."""
        if not all(path.exists() for path in self.data.image_paths):
            return Source.absent()
        return Source(self.data.images().digest())

    def _tagger_source(self) -> Source:
        """Returns the source of the spaCy model, which is absent if the model has not been downloaded."""
        try:
            return Source(tagger.digest(self.recipe.bank.tagger))
        except NotDownloaded:
            return Source.absent()

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Counts the split's sentences. The training split's column also writes the bank, which all splits use."""
        counts = self._write_bank(assets) if self.name == self.bank_column_name else {}
        num_records = sum(1 for _ in self.data.references(self.split))
        files_per_sample = 1 + len(Hits._fields)  # One is the JSON record.
        return {self.split: SplitStats(num_records, files_per_sample, _BYTES_PER_SAMPLE * num_records, counts)}

    def _write_bank(self, assets: Assets) -> dict[str, int]:
        """Writes the bank into this column's assets, and returns the counts to report."""
        settings = self.recipe.bank
        way = self.recipe.student.retrieval
        assert way

        entries, num_left_out = self.data.entries()
        images = list(dict.fromkeys(entry.image for entry in entries))
        image_indices = {image: index for index, image in enumerate(images)}
        captions = [(image_indices[entry.image], entry.caption) for entry in entries if entry.caption]

        bank = Bank(assets[self.name], way, self.recipe.data.source, settings.retrieved, images, captions)
        earlier_folder = self._find_earlier_phrase_bank(bank) if way == "phrase" else None
        if earlier_folder:
            log.info(f"{earlier_folder} has the same bank, which is copied.")
            shutil.copytree(earlier_folder, bank.folder, dirs_exist_ok=True)
        else:
            self._build_bank(bank, assets)

        # A bank of the training sentences' own images has no scored sentence's image. A bank that is made from captions
        # or from given lists may have some.
        may_hold_scored_images = bool(settings.captions) or way == "given"
        if may_hold_scored_images and not num_left_out and not self.data.own_images(self.data.splits.validation):
            log.warning("No image is known to be a scored sentence's own. If some are, list them in bank.own_images.")
        return {"images in the bank": len(images), "images left out as a scored sentence's own": num_left_out}

    def _find_earlier_phrase_bank(self, bank: Bank) -> Path | None:
        """Returns the folder of a nearby bank that is the same, so that its captions need not be parsed again."""
        sources = self.sources(required=True)
        image_digests = {key: sources[key].digest for key in _IMAGE_SOURCES if key in sources}
        settings = {"bank.filter_steps": self.recipe.bank.filter_steps, "cache.dtype": self.recipe.cache.dtype}

        # These columns have the same `teacher_identity`, and so the same tagger and phrase encoder.
        for column in self.earlier_columns:
            stored_digests = {key: source.digest for key, source in column.sources.items() if key in _IMAGE_SOURCES}
            has_same_features = stored_digests == image_digests and settings.items() <= column.settings.items()
            has_bank = (column.assets / FEATURES).exists()
            has_links = any(path.is_symlink() for path in column.assets.rglob("*"))  # They could point to any file.
            is_candidate = has_same_features and has_bank and not has_links
            if is_candidate and Bank.load(column.assets).contents_digest() == bank.contents_digest():
                return column.assets
        return None

    def _build_bank(self, bank: Bank, assets: Assets) -> None:
        """Computes the bank's features, and writes all its files."""
        settings = self.recipe.bank
        folder = bank.folder
        images = bank.images

        region_source: RegionSource
        if self.images_column:
            region_source = FeatureFolder(assets[self.images_column.name].parent)
        else:
            region_source = self.data.images()
        wanted = require_images(region_source, images, self.data.image_paths[0])
        kind, _ = region_source.check(wanted)
        kind.write(folder)
        indices_by_key = {wanted.key(image): index for index, image in enumerate(images)}
        load = region_source.loader(torch.device("cpu"))

        def stream_regions() -> Iterator[tuple[int, np.ndarray]]:
            """Yields each image's index, and its features, [regions, size]."""
            for record in region_source.find(wanted):
                Progress.moved()
                (regions,) = load([record])
                yield indices_by_key[record["image"]], regions.features.astype(np.float32)

        means = {index: regions.mean(axis=0) for index, regions in stream_regions()}
        pooled = np.stack([means[index] for index in range(len(images))])  # [images, size]
        deviation = pooled.std(axis=0)
        # Features are divided by their deviation. It is raised a little, since a feature may hardly vary.
        deviation = deviation + 0.1 * deviation.mean() + 1e-3
        np.save(folder / MOMENTS, np.stack([pooled.mean(axis=0), deviation]))

        bank.save()
        features = bank.standardized(pooled)
        if bank.way == "phrase":
            search = PhraseSearch.of(settings.tagger, settings.phrase_encoder, bank.language)
            # The regions are streamed a second time, since standardizing them needs the moments of all the images.
            standardized_regions = ((index, bank.standardized(regions)) for index, regions in stream_regions())
            features = search.build_index(bank.captions, features, standardized_regions, settings.filter_steps)
            search.save(folder)
        elif bank.way == "given":
            # The export needs the extractor, to compute the features of the photographs that a user gives it later.
            region_source.copy_extractor(folder)
        np.save(folder / FEATURES, features)

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        image_lists = self.data.given(split) if self.data.uses_given_images else self.data.own_images(split)
        return _Retriever(Bank.load(assets[self.bank_column_name]), image_lists)


class _Query(NamedTuple):
    sentence: str
    images: list[str]
    """The sentence's given images, which are its hits, or else its own images, which it must not find."""


class _Retriever(ReusingPreprocessor[_Query, Hits]):
    """Finds each sentence's `Hits` in the bank. `image_lists` has the images of the split's sentences, in order."""

    def __init__(self, bank: Bank, image_lists: list[list[str]]) -> None:
        self.bank = bank
        self.bank_digest = bank.contents_digest()
        self.image_lists = image_lists

    def inputs(self, records: Sequence[PairRecord]) -> list[list[_Query]]:
        # In training, only the pairs of `data.train` have lists. Those pairs come before any other corpus's pairs.
        queries = []
        for record in records:
            has_list = record["number"] < len(self.image_lists)
            images = self.image_lists[record["number"]] if has_list else []
            queries.append([_Query(record["source"].strip(), images)])
        return queries

    def key(self, teacher_input: _Query) -> object:
        return [self.bank_digest, teacher_input]

    def compute(self, inputs: Sequence[_Query], counts: Counter[str]) -> list[Hits]:
        if self.bank.way == "given":
            return [self.bank.hits_of(query.images) for query in inputs]
        return self.bank.search([query.sentence for query in inputs], own_images=[query.images for query in inputs])

    def samples(
        self, records: Sequence[PairRecord], outputs: Sequence[Sequence[Hits]], counts: Counter[str]
    ) -> list[Sample | None]:
        counts[NOTHING_FOUND] += sum(len(hits.rows) == 0 for (hits,) in outputs)
        return [Sample({}, hits._asdict()) for (hits,) in outputs]

    def outputs(self, sample: Sample) -> list[Hits]:
        return [Hits.stored_in(sample.arrays)]
