"""An image's regions, and what every source of them has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic import BaseModel, Field

from dkd.errors import UserError
from dkd.images.names import ImageNames
from dkd.io.digests import Source
from dkd.sdk.data import Record
from dkd.standalone.extractors import Regions

KIND = "regions.json"
"""The asset that holds a `FeatureKind`."""
EXTRACTOR = "extractor"
"""The folder, among assets or in an export, that holds the model that computes the features."""


class FeatureKind(BaseModel):
    """Says where features came from. A model is accurate only on the kind that it was trained on."""

    name: str
    extractor_digest: str | None = None
    regions: int
    size: int
    earlier_digest: str | None = Field(default=None, exclude=True)
    """The digest that dkd 0.2 stored for the extractor, if that is on this machine."""

    def __str__(self) -> str:
        return f"{self.name} ({self.regions} × {self.size})"

    def matches(self, other: "FeatureKind") -> bool:
        """Returns whether both are one kind. A known extractor counts by its weights, wherever they are kept."""
        has_same_origin = bool(self._identities() & other._identities())
        return has_same_origin and self.regions == other.regions and self.size == other.size

    def _identities(self) -> set[str | None]:
        return {self.extractor_digest or self.name, self.earlier_digest} - {None}

    def refuse_other(self, given: "FeatureKind") -> None:
        if not self.matches(given):
            raise UserError(f"The student was trained on {self}, and these features are {given}. Give it its own kind.")

    def write(self, folder: Path) -> None:
        (folder / KIND).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "FeatureKind":
        return cls.model_validate_json((folder / KIND).read_bytes())


Loader = Callable[[Sequence[Record]], list[Regions]]


class RegionSource(ABC):
    """Finds images, and loads their regions.

    Finding is cheap and loading is not, so they are apart, and a rank loads only the regions of its own shards.
    """

    content_name: ClassVar[str] = "regions"
    """What a message says that a missing image has none of."""

    @abstractmethod
    def source(self) -> dict[str, Source]: ...

    def format_version(self) -> int:
        """Returns the format version of a cache's column that holds these regions."""
        return 1

    @abstractmethod
    def check(self, wanted: ImageNames) -> tuple[FeatureKind, set[str]]:
        """Refuses a fault in any wanted image. Returns the features' kind, and the wanted keys that are here."""

    def copy_extractor(self, folder: Path) -> None:
        """Saves the model that makes these features, if dkd has it."""

    @abstractmethod
    def find(self, wanted: ImageNames) -> Iterator[dict[str, Any]]:
        """Yields a record for each wanted image, with its key as `image`, always in the same order."""

    @abstractmethod
    def loader(self, device: torch.device) -> Loader: ...

    def read_image(self, image: str) -> tuple[FeatureKind, Regions] | None:
        """Returns the kind of the features and one image's regions, or None if that image is not here."""
        wanted = ImageNames([image])
        kind, available_keys = self.check(wanted)
        if not available_keys:
            return None

        load = self.loader(torch.device("cpu"))
        (regions,) = load([next(self.find(wanted))])
        return kind, regions
