"""The photographs that tables bring with them, as a source of regions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dkd.images.embedded import TableImages
from dkd.images.names import ImageNames
from dkd.images.photographs import Photographs
from dkd.io import digests


@dataclass
class TablePhotographs(Photographs):
    """Computes regions from the images of some `tables`. The `folder` is the corpus's, and only messages name it."""

    tables: Sequence[TableImages] = ()
    in_folder: Photographs | None = None
    """The photographs of any other tables, which name their images."""

    @cached_property
    def _names(self) -> dict[Path, str]:
        names: dict[Path, str] = {}
        for table in self.tables:
            names |= {path: name for name, path in table.paths.items()}
        return (names | self.in_folder._names) if self.in_folder else names

    def _files(self) -> list[Path]:
        return self.in_folder._files() if self.in_folder else []

    def paths(self, wanted: ImageNames) -> dict[str, Path]:
        """Returns the file of each wanted image, by its key, once any embedded ones are unpacked."""
        paths = self.in_folder.paths(wanted) if self.in_folder else {}
        for table in self.tables:
            names = [name for name in table.paths if name not in paths and wanted.find(name)]
            table.unpack(names)
            paths |= {name: table.paths[name] for name in names}
        return dict(sorted(paths.items()))

    def digest(self) -> str:
        """Returns a digest of the images' names, which are themselves digests, and so reads no image."""
        names = sorted({name for table in self.tables for name in table.paths})
        return digests.of_values([names, self.in_folder.digest() if self.in_folder else None])

    def format_version(self) -> int:
        """Returns the version in which deep images are stretched. No earlier one could read a table's images."""
        return 2
