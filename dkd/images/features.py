"""A folder of features: a cache of one column, which `dkd data features` writes and any recipe can read."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd.cache.earlier import identity_digest
from dkd.cache.format import ASSETS, MANIFEST, Manifest, keys_name, read_manifest
from dkd.cache.reader import SplitReader
from dkd.errors import UserError
from dkd.images.bottom_up import BottomUp
from dkd.images.extractors import load_extractor
from dkd.images.names import ImageNames
from dkd.images.photographs import Photographs, extractor_source
from dkd.images.regions import EXTRACTOR, KIND, FeatureKind, ImageRecord, Loader, Regions, RegionSource, regions_in
from dkd.images.released import ReleasedRegions
from dkd.io import digests
from dkd.io.digests import Source
from dkd.sdk.history import EarlierOutputs
from dkd.sdk.reuse import KEY_BYTES, ReusingPreprocessor, hash_key
from dkd.sdk.stored_column import StoredColumn
from dkd.sdk.teacher import Assets, Column, Preprocessor, Sample, SplitStats

SPLIT = "images"
REGION_ARRAYS = ["features", "boxes"]
_NPY_HEADERS_AND_JSON_BYTES = 340
"""An estimate of what a sample holds beside its arrays' values."""


def stored_regions(paths: list[Path], kind: str) -> RegionSource:
    """Returns the source for TSV files with features of this `kind`, or for one folder of features."""
    if not any(path.is_dir() for path in paths):
        return BottomUp(paths, kind)
    if len(paths) > 1:
        raise UserError(f"{', '.join(map(str, paths))}: give TSV files, or one folder of features.")
    return FeatureFolder(paths[0])


def is_feature_folder(folder: Path) -> bool:
    """Returns whether a folder holds a finished column of features, and not photographs."""
    return (folder / MANIFEST).exists()


def region_stats(kind: FeatureKind, images: int, dtype: str) -> SplitStats:
    """Returns the size of a split that stores the features and boxes of this many images."""
    values_per_image = kind.regions * (kind.size + 4)  # Each region has a box of 4 coordinates too.
    bytes_per_image = values_per_image * getattr(torch, dtype).itemsize + _NPY_HEADERS_AND_JSON_BYTES
    # A sample's members are its JSON and its arrays.
    return SplitStats(images, members=1 + len(REGION_ARRAYS), payload_bytes=images * bytes_per_image)


@dataclass(frozen=True)
class RegionWriter(Preprocessor):
    """Turns each `ImageRecord` of a `RegionSource` into a sample that holds the image's regions.

    A sample's arrays are the `REGION_ARRAYS`. Its record has the entries "image", "width" and "height" of
    `ImageRecord`, and "name" only where that differs from "image".
    """

    load: Loader

    def process(self, records: Sequence[ImageRecord], counts: Counter[str]) -> list[Sample | None]:
        return [_region_sample(record, regions) for record, regions in zip(records, self.load(records), strict=True)]


def _region_sample(record: ImageRecord, regions: Regions) -> Sample:
    stored_record = {"image": record["image"], "width": regions.width, "height": regions.height}
    if "name" in record and record["name"] != record["image"]:
        stored_record["name"] = record["name"]
    return Sample(stored_record, {"features": regions.features, "boxes": regions.boxes})


@dataclass(frozen=True)
class RegionExtractor(ReusingPreprocessor[ImageRecord, Regions]):
    """Makes the samples that a `RegionWriter` does, but runs the extractor only on photographs with new bytes."""

    photographs: Photographs
    device: torch.device

    def inputs(self, records: Sequence[ImageRecord]) -> list[list[ImageRecord]]:
        return [[record] for record in records]

    def key(self, teacher_input: ImageRecord) -> str:
        return self.photographs.file_digest(teacher_input["path"])

    def compute(self, inputs: Sequence[ImageRecord], counts: Counter[str]) -> list[Regions]:
        return self.photographs.loader(self.device)(inputs)

    def samples(
        self, records: Sequence[ImageRecord], outputs: Sequence[Sequence[Regions]], counts: Counter[str]
    ) -> list[Sample | None]:
        return [_region_sample(record, regions) for record, (regions,) in zip(records, outputs, strict=True)]

    def outputs(self, sample: Sample) -> list[Regions]:
        return [regions_in(sample)]


def read_regions(column_folder: Path, split: str, rows: Sequence[int]) -> list[ImageRecord]:
    """Returns the records at these rows of a finished column of regions, with their arrays among their keys."""
    reader = SplitReader(column_folder, split, read_manifest(column_folder).splits[split])
    return [sample.record | sample.arrays for sample in reader.read(rows, REGION_ARRAYS)]


class ExtractedColumn(Column):
    """A column of regions that takes a photograph's from any nearby column of the same extractor."""

    title = "Image regions"
    unit = "images"
    shows_example = False
    is_reusable = True

    @abstractmethod
    def photographs_to_extract(self) -> Photographs:
        """Returns the photographs that the regions are computed from. It is called only if the column is reusable."""

    def teacher_identity(self, device: torch.device) -> object:
        extractor = extractor_source(self.photographs_to_extract().extractor, required=True)
        return ["a photograph's regions", extractor.digest]

    def earlier_outputs(self, stored: StoredColumn, device: torch.device) -> EarlierOutputs | None:
        return ReleasedRegions.find(stored, self.photographs_to_extract())

    def trust_earlier_photographs(self, wanted: ImageNames) -> None:
        """Keeps the scan from decoding the photographs that an earlier column has the regions of."""
        stored_keys: set[bytes] = set()
        for column in self.earlier_columns:
            for split in column.splits:
                with suppress(OSError):  # A column of an earlier release has no keys.
                    keys = np.load(column.assets.parent / keys_name(split))["key"]
                    stored_keys.update(keys.view(f"V{KEY_BYTES}").tolist())

        identity = identity_digest(self, torch.device("cpu"))
        if identity and stored_keys:
            self.photographs_to_extract().trust(wanted, lambda digest: hash_key(identity, digest) in stored_keys)


@dataclass
class FeaturesColumn(ExtractedColumn):
    """Stores the regions of every photograph in a folder, with the extractor as an asset."""

    remedy = "Give --out a new folder, or delete this one."

    photographs: Photographs
    dtype: str

    def photographs_to_extract(self) -> Photographs:
        return self.photographs

    def settings(self) -> dict[str, Any]:
        return {"task": "vqa features"}

    def format_version(self) -> int:
        return self.photographs.format_version()

    def sources(self, *, required: bool) -> dict[str, Source]:
        extractor = extractor_source(self.photographs.extractor, required=required)
        return {"the photographs": Source(self.photographs.digest()), "the extractor": extractor}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        self.trust_earlier_photographs(self.photographs.everything())
        kind, image_keys = self.photographs.check(self.photographs.everything())
        kind.write(assets[self.name])
        self.photographs.copy_extractor(assets[self.name])
        return {SPLIT: region_stats(kind, len(image_keys), self.dtype)}

    def read(self, split: str) -> Iterator[ImageRecord]:
        return self.photographs.find(self.photographs.everything())

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return RegionExtractor(self.photographs, device)


@dataclass
class FeatureFolder(RegionSource):
    """Reads regions from a finished `FeaturesColumn`."""

    folder: Path

    @cached_property
    def _manifest(self) -> Manifest:
        manifest = Manifest.read(self.folder / MANIFEST) if (self.folder / MANIFEST).is_file() else None
        if not (manifest and f"{ASSETS}/{KIND}" in manifest.files and SPLIT in manifest.splits):
            raise UserError(
                f"{self.folder} is not a finished folder of features. Run `dkd data features IMAGES --out DIR`."
            )
        return manifest

    def digest(self) -> str:
        shard_checksums = {shard.name: shard.sha256 for shard in self._manifest.shards()}
        return digests.of_values([shard_checksums, self._manifest.fingerprint])

    def check(self, wanted: ImageNames) -> tuple[FeatureKind, set[str]]:
        for name, sha256 in self._manifest.checksums().items():
            path = self.folder / name
            if not path.is_file() or digests.cached_file_digest(path) != sha256:
                raise UserError(f"{path} is damaged or missing. Run `dkd data features` again to rebuild it.")

        # Two stored images must not both answer to one wanted key.
        names_by_key: dict[str, str] = {}
        for record in self.find(wanted):
            name = record["name"]
            earlier_name = names_by_key.setdefault(record["image"], name)
            if earlier_name != name:
                raise UserError(f"{self.folder} has both {earlier_name} and {name}. Name the image with its folder.")
        return FeatureKind.read(self.folder / ASSETS), set(names_by_key)

    def copy_extractor(self, folder: Path) -> None:
        """Saves the extractor anew, since copying could follow a symbolic link in an untrusted folder."""
        extractor = load_extractor(str(self.folder.resolve() / ASSETS / EXTRACTOR))
        extractor.model.save_pretrained(folder / EXTRACTOR)

    def find(self, wanted: ImageNames) -> Iterator[ImageRecord]:
        """Yields an `ImageRecord`, with its arrays, for each stored image that is wanted.

        The stored "image" is a key among the photographs that the folder was made from. `wanted` may have another key
        for the same image, so the image is matched by its name, and gets the key that `wanted` has for it.
        """
        reader = SplitReader(self.folder, SPLIT, self._manifest.splits[SPLIT])
        for row in range(len(reader.index)):
            stored_record = reader.read([row])[0].record  # `RegionWriter` lists its entries.
            stored_name = str(stored_record.get("name", stored_record["image"]))
            key = wanted.find(stored_name)
            if key is not None:
                # The first read skipped the large arrays, so that only a wanted image pays for them.
                arrays = reader.read([row], REGION_ARRAYS)[0].arrays
                yield stored_record | {"image": key, "name": stored_name} | arrays

    def loader(self, device: torch.device) -> Loader:
        def load(records: Sequence[ImageRecord]) -> list[Regions]:
            return [
                Regions(record["features"], record["boxes"], record["width"], record["height"]) for record in records
            ]

        return load
