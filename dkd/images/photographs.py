"""A folder of photographs, as a source of regions."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from dkd.errors import UserError
from dkd.images.extractors import load_extractor
from dkd.images.model_names import is_seeded
from dkd.images.names import PHOTOGRAPHS, ImageNames, image_name
from dkd.images.pixels import open_photograph
from dkd.images.regions import EXTRACTOR, FeatureKind, Loader, Regions, RegionSource
from dkd.io import digests
from dkd.io.digests import Source
from dkd.reporting.progress import Progress, counted, log
from dkd.sdk.data import Record
from dkd.sdk.models import hub
from dkd.standalone.pixels import is_stretched

_BATCH_ON_A_CPU, _BATCH_ON_A_GPU = 4, 64


@dataclass
class Photographs(RegionSource):
    lacks = "photograph"

    folder: Path
    extractor: str
    _opened: set[Path] = field(default_factory=set)

    @cached_property
    def _names(self) -> dict[Path, str]:
        if not self.folder.is_dir():
            raise UserError(f"{self.folder} is not a folder. Give the folder that holds the photographs.")
        if not (paths := [path for path in self._files() if path.suffix.lower() in PHOTOGRAPHS]):
            raise UserError(f"{self.folder} has no photographs. Their names end in {', '.join(PHOTOGRAPHS)}.")
        return {path: image_name(path.relative_to(self.folder).as_posix()) for path in paths}

    def everything(self) -> ImageNames:
        return ImageNames(self._names.values())

    def paths(self, wanted: ImageNames) -> dict[str, Path]:
        """By key. A file with just the name that a question gives comes before one whose path only ends that way."""
        has_folders, found = any("/" in name for name in self._names.values()), defaultdict(list)
        for path, name in self._names.items():
            # Among folders of cases, a file at the top is not the one that a question means by `case/scan.png`.
            folder = f"{self.folder.name}/" if has_folders and "/" not in name else ""
            if (key := wanted.find(name, folder)) is not None:
                found[key].append(path)
        paths = {}
        for key in sorted(found):
            paths[key], *others = [path for path in found[key] if wanted.has(self._names[path])] or found[key]
            if others:
                raise UserError(
                    f"{others[0]} has the same id as {paths[key]}. Rename or remove one, or name the image with "
                    "its folder."
                )
        return paths

    def _files(self) -> list[Path]:
        walk = os.walk(self.folder, followlinks=True)
        found = (Path(parent, name).relative_to(self.folder) for parent, _, names in walk for name in names)
        return sorted(self.folder / path for path in found if not any(part.startswith(".") for part in path.parts))

    def source(self) -> dict[str, Source]:
        images = self.everything()
        keyed = sorted((images.key(name), path) for path, name in self._names.items())
        named = ((key, digests.of_file(path)) for key, path in keyed)
        kind = f"photographs {digests.of_values(key for key, _ in keyed)}"
        digest = digests.cached_digest((path for _, path in keyed), kind, lambda: digests.of_values(named))
        return {"data.images": Source(digest)}

    def format_version(self) -> int:
        """Version 1 clipped images of more than 8 bits, or left them nearly black."""
        deep = (path for path in self._names if path.suffix.lower() in (".png", ".tif", ".tiff"))
        return 2 if any(map(is_stretched, deep)) else 1

    def check(self, wanted: ImageNames) -> tuple[FeatureKind, set[str]]:
        if others := sum(path.suffix.lower() not in PHOTOGRAPHS for path in self._files()):
            log.info(f"Left out {counted(others, 'files')} in {self.folder}, for lack of an image's extension.")
        found = self.refuse_broken(wanted)

        with hub.earlier_digests():
            earlier_digest = extractor_source(self.extractor, required=True).digest
        digest = extractor_source(self.extractor, required=True).digest
        extractor = load_extractor(self.extractor)
        name, (regions, size) = f"{extractor.finds} of {Path(self.extractor).name}", extractor.shape
        kind = FeatureKind(
            name=name, extractor_digest=digest, earlier_digest=earlier_digest, regions=regions, size=size
        )
        return kind, found

    def refuse_broken(self, wanted: ImageNames) -> set[str]:
        """Opens each photograph that it has not opened before. Returns the keys of those that are there."""
        paths = self.paths(wanted)
        unopened = [path for path in paths.values() if path not in self._opened]
        broken = []
        with Progress("read", "photographs", len(unopened)) as progress:
            for path in unopened:
                try:
                    open_photograph(path)
                except UserError as error:
                    broken.append(str(error))
                progress.advance()
        if broken:
            raise UserError("\n".join([*broken[:10], f"Broken photographs: {len(broken):,}."]))
        self._opened.update(unopened)
        return set(paths)

    def copy_extractor(self, folder: Path) -> None:
        load_extractor(self.extractor).model.save_pretrained(folder / EXTRACTOR)

    def find(self, wanted: ImageNames) -> Iterator[Record]:
        return ({"image": key, "path": path, "name": self._names[path]} for key, path in self.paths(wanted).items())

    def loader(self, device: torch.device) -> Loader:
        extractor = load_extractor(self.extractor)
        extractor.model.to(device)

        def load(records: Sequence[Record]) -> list[Regions]:
            paths = [record["path"] for record in records]
            size = _BATCH_ON_A_CPU if device.type == "cpu" else _BATCH_ON_A_GPU
            batches = (paths[start : start + size] for start in range(0, len(paths), size))
            return [regions for batch in batches for regions in extractor(map(open_photograph, batch))]

        return load


def extractor_source(name: str, *, required: bool) -> Source:
    return Source(name, name) if is_seeded(name) else hub.source(name, required=required, tokenizer=False)


def is_from_extractor(kind: FeatureKind, name: str) -> bool:
    return kind.extractor_digest in hub.digests_across_releases(lambda: extractor_source(name, required=True).digest)
