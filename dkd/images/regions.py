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

KIND, EXTRACTOR = "regions.json", "extractor"


class FeatureKind(BaseModel):
    """Where features came from. A model is accurate only on the kind that it was trained on."""

    name: str
    extractor_digest: str | None = None
    regions: int
    size: int
    earlier_digest: str | None = Field(default=None, exclude=True)
    """Of an extractor that is on this machine: the digest that dkd 0.2 stored for it."""

    def __str__(self) -> str:
        return f"{self.name} ({self.regions} × {self.size})"

    def matches(self, other: "FeatureKind") -> bool:
        """A known extractor counts by its weights, wherever they are kept."""
        mine, theirs = ({kind.extractor_digest or kind.name, kind.earlier_digest} - {None} for kind in (self, other))
        return bool(mine & theirs) and (self.regions, self.size) == (other.regions, other.size)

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
    """Finding an image is cheap, and loading its regions is not, so a rank loads only those of its own shards."""

    lacks: ClassVar[str] = "regions"

    @abstractmethod
    def source(self) -> dict[str, Source]: ...

    def format_version(self) -> int:
        """Of a cache's column that holds these regions."""
        return 1

    @abstractmethod
    def check(self, wanted: ImageNames) -> tuple[FeatureKind, set[str]]:
        """Refuse a fault in any wanted image. Returns the kind of the features, and the wanted images that are here."""

    def copy_extractor(self, folder: Path) -> None:
        """Save the model that makes these features, if dkd has it."""

    @abstractmethod
    def find(self, wanted: ImageNames) -> Iterator[dict[str, Any]]:
        """A record for each wanted image, with its key as `image`, always in the same order."""

    @abstractmethod
    def loader(self, device: torch.device) -> Loader: ...

    def one(self, image: str) -> tuple[FeatureKind, Regions] | None:
        kind, found = self.check(wanted := ImageNames([image]))
        return (kind, self.loader(torch.device("cpu"))([next(self.find(wanted))])[0]) if found else None
