"""An image's regions, and what every source of them has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import torch
from pydantic import BaseModel, Field

from dkd.errors import UserError
from dkd.images.names import ImageNames
from dkd.io.digests import Source
from dkd.sdk.data import Record
from dkd.sdk.teacher import Sample
from dkd.standalone.extractors import Regions

KIND = "regions.json"
"""The asset that holds a `FeatureKind`."""
EXTRACTOR = "extractor"
"""The folder, among assets or in an export, that holds the model that computes the features."""


class FeatureKind(BaseModel):
    """Says where features came from. A model is accurate only on the kind that it was trained on."""

    name: str
    extractor_digest: str | None = None
    """The digest of the extractor's files, or None for features from TSV files, which are known only by `name`."""
    regions: int
    """The number of regions in each image."""
    size: int
    """The length of each region's feature vector."""
    earlier_digest: str | None = Field(default=None, exclude=True)
    """The digest that dkd 0.2 stored for the extractor, if that is on this machine."""

    def __str__(self) -> str:
        return f"{self.name} ({self.regions} × {self.size})"

    def matches(self, other: "FeatureKind") -> bool:
        """Returns whether both are the same kind. Extractors are compared by digest, so their folders may differ."""
        has_same_origin = bool(self._identities() & other._identities())
        return has_same_origin and self.regions == other.regions and self.size == other.size

    def _identities(self) -> set[str | None]:
        """Returns the values that identify the features' origin: the extractor's digests, or else the name."""
        return {self.extractor_digest or self.name, self.earlier_digest} - {None}

    def refuse_other(self, given: "FeatureKind") -> None:
        """Refuses `given` features unless they match this kind, which a student was trained on."""
        if not self.matches(given):
            raise UserError(f"The student was trained on {self}, and these features are {given}. Give it its own kind.")

    def write(self, folder: Path) -> None:
        (folder / KIND).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "FeatureKind":
        return cls.model_validate_json((folder / KIND).read_bytes())


ImageRecord = Record
"""An image that a `RegionSource` has found. Only the loader of the same source can turn it into `Regions`.

    entry               given by                      value
    "image"             every source                  the image's key in the cache: see `ImageNames.key`
    "name"              Photographs, FeatureFolder    the `image_name` of its file, with any folders
    "path"              Photographs                   the photograph's path
    "row"               BottomUp                      its undecoded line of the TSV file, which the loader removes
    "features", "boxes" FeatureFolder                 the arrays of its `Regions`
    "width", "height"   FeatureFolder                 its size in pixels
"""
Loader = Callable[[Sequence[ImageRecord]], list[Regions]]
"""Returns the regions of each image, in order."""


def regions_in(sample: Sample) -> Regions:
    """Returns the regions that a stored sample holds."""
    return Regions(sample.arrays["features"], sample.arrays["boxes"], sample.record["width"], sample.record["height"])


class RegionSource(ABC):
    """Finds images, and loads their regions.

    Finding is cheap and loading is not, so they are apart, and a rank loads only the regions of its own shards.
    """

    content_name: ClassVar[str] = "regions"
    """The noun that messages use for what a missing image lacks."""
    recipe_key: ClassVar[str] = "data.regions"
    """The recipe key that names this source's files."""

    @abstractmethod
    def digest(self) -> str:
        """Returns a digest of the content of all the source's images, wanted or not."""

    def source(self) -> dict[str, Source]:
        """Returns the source's entry in a column's fingerprint: its `digest`, under its `recipe_key`."""
        return {self.recipe_key: Source(self.digest())}

    def format_version(self) -> int:
        """Returns the format version of a cache's column that holds these regions."""
        return 1

    @abstractmethod
    def check(self, wanted: ImageNames) -> tuple[FeatureKind, set[str]]:
        """Refuses a fault in any wanted image. Returns the features' kind, and the keys of the images found."""

    def copy_extractor(self, folder: Path) -> None:
        """Saves the model that makes these features, if dkd has it."""

    @abstractmethod
    def find(self, wanted: ImageNames) -> Iterator[ImageRecord]:
        """Yields an `ImageRecord` for each wanted image that the source has, always in the same order."""

    @abstractmethod
    def loader(self, device: torch.device) -> Loader:
        """Returns the function that loads the regions for the records of `find`. Any model runs on `device`."""

    def read_image(self, image: str) -> tuple[FeatureKind, Regions] | None:
        """Returns the kind of the features and one image's regions, or None if that image is not here."""
        wanted = ImageNames([image])
        kind, available_keys = self.check(wanted)
        if not available_keys:
            return None

        load = self.loader(torch.device("cpu"))
        (regions,) = load([next(self.find(wanted))])
        return kind, regions
