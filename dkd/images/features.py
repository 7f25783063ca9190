"""A folder of features: a cache of one column, which `dkd data features` writes and any recipe can read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from dkd.cache.format import ASSETS, MANIFEST, Manifest
from dkd.cache.reader import SplitReader
from dkd.errors import UserError
from dkd.images.bottom_up import BottomUp
from dkd.images.extractors import load_extractor
from dkd.images.names import ImageNames
from dkd.images.photographs import Photographs, extractor_source
from dkd.images.regions import EXTRACTOR, KIND, FeatureKind, Loader, Regions, RegionSource
from dkd.io import digests
from dkd.io.digests import Source
from dkd.sdk.data import Record
from dkd.sdk.teacher import Assets, Column, Preprocessor, Sample, SplitStats

SPLIT = "images"
ARRAYS = ["features", "boxes"]
_NPY_HEADERS_AND_JSON_BYTES = 340


def stored_regions(paths: list[Path], kind: str) -> RegionSource:
    if not any(path.is_dir() for path in paths):
        return BottomUp(paths, kind)
    if len(paths) > 1:
        raise UserError(f"{', '.join(map(str, paths))}: give TSV files, or one folder of features.")
    return FeatureFolder(paths[0])


def region_stats(kind: FeatureKind, images: int, dtype: str) -> SplitStats:
    values = kind.regions * (kind.size + 4)
    return SplitStats(images, 3, images * (values * getattr(torch, dtype).itemsize + _NPY_HEADERS_AND_JSON_BYTES))


@dataclass(frozen=True)
class RegionWriter(Preprocessor):
    load: Loader

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        return [
            Sample(
                {"image": record["image"], "width": regions.width, "height": regions.height}
                | ({"name": record["name"]} if record.get("name", record["image"]) != record["image"] else {}),
                {"features": regions.features, "boxes": regions.boxes},
            )
            for record, regions in zip(records, self.load(records), strict=True)
        ]


@dataclass
class FeaturesColumn(Column):
    remedy = "Give --out a new folder, or delete this one."

    photographs: Photographs
    dtype: str

    def settings(self) -> dict[str, Any]:
        return {"task": "vqa features"}

    def format_version(self) -> int:
        return self.photographs.format_version()

    def sources(self, *, required: bool) -> dict[str, Source]:
        extractor = extractor_source(self.photographs.extractor, required=required)
        return {"the photographs": self.photographs.source()["data.images"], "the extractor": extractor}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        kind, images = self.photographs.check(self.photographs.everything())
        kind.write(assets[self.name])
        self.photographs.copy_extractor(assets[self.name])
        return {SPLIT: region_stats(kind, len(images), self.dtype)}

    def read(self, split: str) -> Iterator[Record]:
        return self.photographs.find(self.photographs.everything())

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> RegionWriter:
        return RegionWriter(self.photographs.loader(device))


@dataclass
class FeatureFolder(RegionSource):
    folder: Path

    @cached_property
    def _manifest(self) -> Manifest:
        manifest = Manifest.read(self.folder / MANIFEST) if (self.folder / MANIFEST).is_file() else None
        if not (manifest and f"{ASSETS}/{KIND}" in manifest.files and SPLIT in manifest.splits):
            raise UserError(
                f"{self.folder} is not a finished folder of features. Run `dkd data features IMAGES --out DIR`."
            )
        return manifest

    def source(self) -> dict[str, Source]:
        shards = {shard.name: shard.sha256 for shard in self._manifest.shards()}
        return {"data.regions": Source(digests.of_values([shards, self._manifest.fingerprint]))}

    def check(self, wanted: ImageNames) -> tuple[FeatureKind, set[str]]:
        for name, sha256 in self._manifest.checksums().items():
            if not (path := self.folder / name).is_file() or digests.remembered(path) != sha256:
                raise UserError(f"{path} is damaged or missing. Run `dkd data features` again to rebuild it.")
        names: dict[str, str] = {}
        for record in self.find(wanted):
            if (first := names.setdefault(record["image"], record["name"])) != record["name"]:
                raise UserError(f"{self.folder} has both {first} and {record['name']}. Name the image with its folder.")
        return FeatureKind.read(self.folder / "assets"), set(names)

    def copy_extractor(self, folder: Path) -> None:
        """Saved anew, so that no link in a stranger's folder brings another file along."""
        load_extractor(str(self.folder.resolve() / "assets" / EXTRACTOR)).model.save_pretrained(folder / EXTRACTOR)

    def find(self, wanted: ImageNames) -> Iterator[Record]:
        reader = SplitReader(self.folder, SPLIT, self._manifest.splits[SPLIT])
        for row in range(len(reader.index)):
            record = reader.read([row])[0].record
            if (key := wanted.find(stored := str(record.get("name", record["image"])))) is not None:
                yield record | {"image": key, "name": stored} | reader.read([row], ARRAYS)[0].arrays

    def loader(self, device: torch.device) -> Loader:
        return lambda records: [Regions(*(record[name] for name in Regions._fields)) for record in records]
