"""A folder of photographs, as a source of regions."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from dkd.errors import UserError
from dkd.images.extractors import load_extractor
from dkd.images.model_names import is_seeded
from dkd.images.names import PHOTOGRAPH_SUFFIXES, ImageNames, image_name
from dkd.images.pixels import open_photograph
from dkd.images.regions import EXTRACTOR, FeatureKind, ImageRecord, Loader, Regions, RegionSource
from dkd.io import digests
from dkd.io.digests import Source
from dkd.reporting.progress import Progress, format_count, log
from dkd.sdk.models import hub
from dkd.standalone.extractors import Extractor
from dkd.standalone.pixels import is_stretched
from dkd.weights.placement import load_once

_BATCH_ON_A_CPU = 4
_BATCH_ON_A_GPU = 64


@dataclass
class Photographs(RegionSource):
    """Computes regions from the photographs in a folder, with the model that `extractor` names."""

    content_name = "photograph"
    recipe_key = "data.images"

    folder: Path
    extractor: str
    _readable_paths: set[Path] = field(default_factory=set)
    """The photographs that are known to open without an error."""
    _file_digests: dict[tuple[int, ...], str] = field(default_factory=dict)
    """The digest of each file that has been read, by its device, inode, size and change time."""

    @cached_property
    def _names(self) -> dict[Path, str]:
        """Returns the `image_name` of each photograph, by its path."""
        if not self.folder.is_dir():
            raise UserError(f"{self.folder} is not a folder. Give the folder that holds the photographs.")
        paths = [path for path in self._files() if path.suffix.lower() in PHOTOGRAPH_SUFFIXES]
        if not paths:
            raise UserError(f"{self.folder} has no photographs. Their names end in {', '.join(PHOTOGRAPH_SUFFIXES)}.")
        return {path: image_name(path.relative_to(self.folder).as_posix()) for path in paths}

    def everything(self) -> ImageNames:
        """Returns the names of all the folder's photographs."""
        return ImageNames(self._names.values())

    def paths(self, wanted: ImageNames) -> dict[str, Path]:
        """Returns the file of each wanted image that is here, by its key.

        A file with exactly the wanted name is preferred to a file whose path only ends in that name.
        """
        has_folders = any("/" in name for name in self._names.values())
        candidates_by_key = defaultdict(list)
        for path, name in self._names.items():
            # Where there are subfolders, `scan.png` at the top must not match a wanted `case/scan.png`.
            folder = f"{self.folder.name}/" if has_folders and "/" not in name else ""
            key = wanted.find(name, folder)
            if key is not None:
                candidates_by_key[key].append(path)

        paths = {}
        for key, candidates in sorted(candidates_by_key.items()):
            exact_matches = [path for path in candidates if wanted.has(self._names[path])]
            matches = exact_matches or candidates
            if len(matches) > 1:
                raise UserError(
                    f"{matches[1]} has the same id as {matches[0]}. Rename or remove one, or name the image with "
                    "its folder."
                )
            paths[key] = matches[0]
        return paths

    def _files(self) -> list[Path]:
        """Returns every file under the folder that is not hidden, in sorted order."""
        paths = []
        for parent, _, names in os.walk(self.folder, followlinks=True):
            for name in names:
                relative_path = Path(parent, name).relative_to(self.folder)
                if not any(part.startswith(".") for part in relative_path.parts):
                    paths.append(self.folder / relative_path)
        return sorted(paths)

    def file_digest(self, path: Path) -> str:
        """Returns the digest of a photograph's bytes. The file is read again only if it has changed."""
        status = path.stat()
        file_identity = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
        if file_identity not in self._file_digests:
            self._file_digests[file_identity] = digests.of_file(path)
        return self._file_digests[file_identity]

    def digest(self) -> str:
        return self.digest_of(self._names)

    def digest_of(self, paths: Iterable[Path]) -> str:
        """Returns the `digest` that the folder would have if it held only these of its photographs."""
        names = {path: self._names[path] for path in paths}
        images = ImageNames(names.values())
        keys_and_paths = sorted((images.key(name), path) for path, name in names.items())

        def compute_digest() -> str:
            return digests.of_values((key, self.file_digest(path)) for key, path in keys_and_paths)

        # The digest depends on the keys as well as on the files, so it is cached under a name that covers the keys.
        computation_name = f"photographs {digests.of_values(key for key, _ in keys_and_paths)}"
        return digests.cached_digest((path for _, path in keys_and_paths), computation_name, compute_digest)

    def format_version(self) -> int:
        """Returns 2 if some image `is_stretched` to 8 bits, or else 1. Version 1 clipped or darkened such images."""
        # Only these formats are checked for more than 8 bits a channel.
        candidate_paths = (path for path in self._names if path.suffix.lower() in (".png", ".tif", ".tiff"))
        return 2 if any(map(is_stretched, candidate_paths)) else 1

    def check(self, wanted: ImageNames) -> tuple[FeatureKind, set[str]]:
        num_left_out = sum(path.suffix.lower() not in PHOTOGRAPH_SUFFIXES for path in self._files())
        if num_left_out:
            log.info(
                f"Left out {format_count(num_left_out, 'files')} in {self.folder}, for lack of an image's extension."
            )
        available_keys = self.refuse_broken(wanted)

        # The extractor is digested twice, the first time as dkd 0.2 did, so that a student of that release matches.
        with hub.earlier_digests():
            earlier_digest = extractor_source(self.extractor, required=True).digest
        digest = extractor_source(self.extractor, required=True).digest
        extractor = self._load_extractor()
        name = f"{extractor.region_description} of {Path(self.extractor).name}"
        num_regions, feature_size = extractor.shape
        kind = FeatureKind(
            name=name, extractor_digest=digest, earlier_digest=earlier_digest, regions=num_regions, size=feature_size
        )
        return kind, available_keys

    def trust(self, wanted: ImageNames, is_known: Callable[[str], bool]) -> None:
        """Spares `refuse_broken` from opening the wanted photographs whose digests are known to be of readable ones."""
        for path in self.paths(wanted).values():
            if is_known(self.file_digest(path)):
                self._readable_paths.add(path)

    def refuse_broken(self, wanted: ImageNames) -> set[str]:
        """Refuses any wanted photograph that cannot be opened. Returns the keys of the wanted images found."""
        paths = self.paths(wanted)
        unopened = [path for path in paths.values() if path not in self._readable_paths]
        error_messages = []
        with Progress("read", "photographs", len(unopened)) as progress:
            for path in unopened:
                try:
                    open_photograph(path)
                except UserError as error:
                    error_messages.append(str(error))
                progress.advance()
        if error_messages:
            raise UserError("\n".join([*error_messages[:10], f"Broken photographs: {len(error_messages):,}."]))
        self._readable_paths.update(unopened)
        return set(paths)

    def copy_extractor(self, folder: Path) -> None:
        self._load_extractor().model.save_pretrained(folder / EXTRACTOR)

    def _load_extractor(self) -> Extractor:
        """Returns the extractor. Within a cache job, it is loaded only once."""
        return load_once((EXTRACTOR, self.extractor), lambda: load_extractor(self.extractor))

    def find(self, wanted: ImageNames) -> Iterator[ImageRecord]:
        paths = self.paths(wanted)
        return ({"image": key, "path": path, "name": self._names[path]} for key, path in paths.items())

    def loader(self, device: torch.device) -> Loader:
        extractor = self._load_extractor()
        extractor.model.to(device)

        def load(records: Sequence[ImageRecord]) -> list[Regions]:
            paths = [record["path"] for record in records]
            batch_size = _BATCH_ON_A_CPU if device.type == "cpu" else _BATCH_ON_A_GPU
            regions = []
            for start in range(0, len(paths), batch_size):
                regions += extractor(map(open_photograph, paths[start : start + batch_size]))
            return regions

        return load


def extractor_source(name: str, *, required: bool) -> Source:
    """Returns an extractor's part in a fingerprint. A model with random weights has no files, only a name."""
    return Source(name, name) if is_seeded(name) else hub.source(name, required=required, tokenizer=False)


def is_from_extractor(kind: FeatureKind, name: str) -> bool:
    """Returns whether the extractor `name` computed these features, in this release or an earlier one."""
    return kind.extractor_digest in hub.digests_across_releases(lambda: extractor_source(name, required=True).digest)
