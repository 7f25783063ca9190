"""A folder of features: a cache of one part, which `dkd data features` writes and any recipe can read."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from webdataset.autodecode import basichandlers
from webdataset.tariterators import group_by_keys, tar_file_expander

from dkd import digests
from dkd.errors import UserError
from dkd.task import Annotator, Assets, Part, Record, Sample, Source, Survey
from dkd.tasks.vqa.bottom_up import BottomUp
from dkd.tasks.vqa.extractors import load_extractor
from dkd.tasks.vqa.image_names import ImageNames
from dkd.tasks.vqa.photographs import Photographs, extractor_source
from dkd.tasks.vqa.regions import EXTRACTOR, KIND, Kind, Loader, Regions, RegionSource

SPLIT = "images"
ARRAYS = ["features", "boxes"]
_NPY_HEADERS_AND_JSON_BYTES = 340


def stored_regions(paths: list[Path], kind: str) -> RegionSource:
    if not any(path.is_dir() for path in paths):
        return BottomUp(paths, kind)
    if len(paths) > 1:
        raise UserError(f"{', '.join(map(str, paths))}: give TSV files, or one folder of features.")
    return FeatureFolder(paths[0])


def survey_regions(kind: Kind, images: int, dtype: str) -> Survey:
    values = kind.regions * (kind.size + 4)
    return Survey(images, 3, images * (values * getattr(torch, dtype).itemsize + _NPY_HEADERS_AND_JSON_BYTES))


@dataclass(frozen=True)
class RegionWriter(Annotator):
    load: Loader

    def annotate(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        return [
            Sample(
                {"image": record["image"], "width": regions.width, "height": regions.height}
                | ({"name": record["name"]} if record.get("name", record["image"]) != record["image"] else {}),
                {"features": regions.features, "boxes": regions.boxes},
            )
            for record, regions in zip(records, self.load(records), strict=True)
        ]


@dataclass
class FeaturesPart(Part):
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

    def survey(self, assets: Assets) -> dict[str, Survey]:
        kind, images = self.photographs.check(self.photographs.everything())
        kind.write(assets[self.name])
        self.photographs.copy_extractor(assets[self.name])
        return {SPLIT: survey_regions(kind, len(images), self.dtype)}

    def read(self, split: str) -> Iterator[Record]:
        return self.photographs.find(self.photographs.everything())

    def annotator(self, split: str, assets: Assets, device: torch.device) -> RegionWriter:
        return RegionWriter(self.photographs.loader(device))


@dataclass
class FeatureFolder(RegionSource):
    folder: Path

    def _manifest(self) -> Any:
        try:
            manifest = json.loads((self.folder / "manifest.json").read_bytes())
            manifest["files"][f"assets/{KIND}"], manifest["splits"][SPLIT]
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(
                f"{self.folder} is not a finished folder of features. Run `dkd data features IMAGES --out DIR`."
            ) from None
        return manifest

    def _shards(self) -> dict[str, str]:
        return {Path(shard["name"]).name: shard["sha256"] for shard in self._manifest()["splits"][SPLIT]["shards"]}

    def source(self) -> dict[str, Source]:
        return {"data.regions": Source(digests.of_values([self._shards(), self._manifest()["fingerprint"]]))}

    def check(self, wanted: ImageNames) -> tuple[Kind, set[str]]:
        for name, sha256 in (self._shards() | self._manifest()["files"]).items():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise UserError(f"The manifest of {self.folder} names {name}, which is outside it. Make it again.")
            if not (path := self.folder / name).is_file() or digests.remembered(path) != sha256:
                raise UserError(f"{path} is damaged or missing. Run `dkd data features` again to rebuild it.")
        names: dict[str, str] = {}
        for record in self.find(wanted):
            if (first := names.setdefault(record["image"], record["name"])) != record["name"]:
                raise UserError(f"{self.folder} has both {first} and {record['name']}. Name the image with its folder.")
        return Kind.read(self.folder / "assets"), set(names)

    def copy_extractor(self, folder: Path) -> None:
        """Saved anew, so that no link in a stranger's folder brings another file along."""
        load_extractor(str(self.folder.resolve() / "assets" / EXTRACTOR)).model.save_pretrained(folder / EXTRACTOR)

    def find(self, wanted: ImageNames) -> Iterator[Record]:
        for name in self._shards():
            with (self.folder / name).open("rb") as stream:
                for members in group_by_keys(tar_file_expander([{"url": name, "stream": stream}])):
                    record = basichandlers("json", members["json"])
                    if (key := wanted.find(stored := record.get("name", record["image"]))) is not None:
                        arrays = {name: basichandlers("npy", members[f"{name}.npy"]) for name in ARRAYS}
                        yield record | {"image": key, "name": stored} | arrays

    def loader(self, device: torch.device) -> Loader:
        return lambda records: [Regions(*(record[name] for name in Regions._fields)) for record in records]
