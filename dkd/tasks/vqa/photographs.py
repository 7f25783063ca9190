"""A folder of photographs, as a source of regions."""

import os
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from dkd import digests, hub
from dkd.errors import UserError, first_line
from dkd.progress import Progress, counted, log
from dkd.recipe import SEEDED
from dkd.task import Record, Source
from dkd.tasks.vqa.extractors import load_extractor
from dkd.tasks.vqa.questions import PHOTOGRAPHS, image_key
from dkd.tasks.vqa.regions import EXTRACTOR, Kind, Loader, Regions, RegionSource

_BATCH_ON_A_CPU, _BATCH_ON_A_GPU = 4, 64


def open_photograph(path: Path) -> Image.Image:
    """Upright and in RGB, as a viewer would show it on white."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):  # `convert` would clip these.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"{path} is not a photograph that can be read ({first_line(error)}). Copy it again, or save it as JPEG."
        ) from None


@dataclass
class Photographs(RegionSource):
    lacks = "photograph"

    folder: Path
    extractor: str

    def paths(self) -> dict[str, Path]:
        if not self.folder.is_dir():
            raise UserError(f"{self.folder} is not a folder. Give the folder that holds the photographs.")
        paths: dict[str, Path] = {}
        for path in self._files():
            if path.suffix.lower() in PHOTOGRAPHS and paths.setdefault(image_key(path.name), path) != path:
                raise UserError(f"{path} has the same id as {paths[image_key(path.name)]}. Rename or remove one.")
        if not paths:
            raise UserError(f"{self.folder} has no photographs. Their names end in {', '.join(PHOTOGRAPHS)}.")
        return dict(sorted(paths.items()))

    def _files(self) -> list[Path]:
        walk = os.walk(self.folder, followlinks=True)
        found = (Path(parent, name).relative_to(self.folder) for parent, _, names in walk for name in names)
        return sorted(self.folder / path for path in found if not any(part.startswith(".") for part in path.parts))

    def source(self) -> dict[str, Source]:
        paths = self.paths()
        named = ((image, digests.of_file(path)) for image, path in paths.items())
        digest = digests.remembered_for(paths.values(), "photographs", lambda: digests.of_values(named))
        return {"data.images": Source(digest)}

    def check(self, wanted: Container[str]) -> tuple[Kind, set[str]]:
        records, broken = list(self.find(wanted)), []
        if others := sum(path.suffix.lower() not in PHOTOGRAPHS for path in self._files()):
            log.info(f"Left out {counted(others, 'files')} in {self.folder}, for lack of an image's extension.")
        with Progress("read", "photographs", len(records)) as progress:
            for record in records:
                try:
                    open_photograph(record["path"])
                except UserError as error:
                    broken.append(str(error))
                progress.advance()
        if broken:
            raise UserError("\n".join([*broken[:10], f"Broken photographs: {len(broken):,}."]))
        digest = extractor_source(self.extractor, required=True).digest
        extractor = load_extractor(self.extractor)
        name, (regions, size) = f"{extractor.finds} of {Path(self.extractor).name}", extractor.shape
        kind = Kind(name=name, extractor_digest=digest, regions=regions, size=size)
        return kind, {record["image"] for record in records}

    def copy_extractor(self, folder: Path) -> None:
        load_extractor(self.extractor).model.save_pretrained(folder / EXTRACTOR)

    def find(self, wanted: Container[str]) -> Iterator[Record]:
        return ({"image": image, "path": path} for image, path in self.paths().items() if image in wanted)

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
    return Source(SEEDED, SEEDED) if name == SEEDED else hub.source(name, required=required, tokenizer=False)
