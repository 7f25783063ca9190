"""Knows the layouts in which data sets are published, and finds a split's files in them. It reads no table."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dkd.errors import UserError
from dkd.io.lines import COMPRESSIONS
from dkd.io.listing import Listing, natural_key
from dkd.io.tables import file_format, read_json
from dkd.reporting.progress import warn_once
from dkd.sdk.corpus.card import CardSubset, read_card

VALIDATION_NAMES = ("val", "validation", "valid", "dev")
"""The names that data sets give their validation split. Each stands for the others."""
_USUAL_SPLITS = ("train", "test", *VALIDATION_NAMES)
_SAVED_DATASET = "state.json"
_SAVED_DICTIONARY = "dataset_dict.json"
_METADATA_FILES = (_SAVED_DATASET, _SAVED_DICTIONARY, "dataset_info.json", "dataset_infos.json")
_COUNTED_SHARD = re.compile(r"(?P<name>.*?)(?P<number>[0-9]{1,9})-of-(?P<count>[0-9]{1,9})(-[0-9a-f]+)?")
"""The name of a shard that says how many there are, before its format. Some end with a hash."""
_SHARD_ENDING = r"([-_.](?P<number>[0-9]{1,9})((?P<count>-of-[0-9]+)(-[0-9a-f]+)?)?)?"
_MAX_NAMES_SHOWN = 8
_IMAGE_TABLE = "metadata"
"""The name of the table in a folder of images, before its format."""

SubsetChooser = Callable[[list[str]], str | None]
"""A function that picks one of a data set's subsets by its name, where `data.subset` is unset, or returns None."""


@dataclass(frozen=True)
class Layouts:
    """Searches one data set for its splits."""

    listing: Listing
    subset: str | None
    train: str
    """The split that a saved `Dataset` is, which has no splits of its own."""
    formats: Sequence[str]
    """The formats of the files that a split is made of, as `file_format` gives them."""
    choose_subset: SubsetChooser | None = None

    def find(self, split: str) -> list[Path]:
        """Returns a split's files in the order in which they are read, or none if the data set lacks the split."""
        card_subset = self._card_subset
        if card_subset and card_subset.patterns:
            origin = f"README.md, for the split {split},"
            files = self._match(card_subset.patterns.get(split, []), origin, card_subset.folder)
        else:
            forms = (self._find_in(folder, split) for folder in self._search_folders())
            files = next(filter(None, forms), [])

        shortfall = _describe_missing_shards(files)
        if shortfall:
            raise UserError(f"{shortfall} Copy them all, or name those that you want with data.files.{split}=GLOB.")
        return files

    def find_unnamed(self) -> list[Path]:
        """Returns the tables of a data set that names no split at all, which are then all for training."""
        if self._card_subset and self._card_subset.patterns:
            return []
        files = [path for folder in self._search_folders() for path in self.listing.files(folder)]
        tables = self._tables_among([path for path in files if path.name != "requirements.txt"])
        if any(_names_a_split(path.name) for path in tables):
            return []

        shortfall = _describe_missing_shards(tables)
        if shortfall:
            raise UserError(f"{shortfall} Name those that you want with data.files.{self.train}=GLOB.")
        return tables

    def match(self, patterns: Sequence[str], origin: str) -> list[Path]:
        """Returns the tables that a user's files, folders and globs hold. `origin` says who gave them, for messages."""
        files = self._match(patterns, origin)
        shortfall = _describe_missing_shards(files)
        if shortfall:  # The user may well mean to take only a few shards.
            warn_once(f"{shortfall} Only those that {origin} matches are read.")
        return files

    def _match(self, patterns: Sequence[str], origin: str, folder: str = "") -> list[Path]:
        """Refuses a pattern that adds nothing, unless all of them match only files of other formats."""
        files: list[Path] = []
        idle_patterns = []
        for pattern in (str(Path(folder, pattern)) for pattern in patterns):
            matches = self.listing.glob(pattern) or self._compressed_copies(pattern)
            if not matches:
                raise UserError(f"{origin} has {pattern}, which matches nothing in {self.listing.root}. Check it.")

            tables = self._tables_among([path for path in matches if self.listing.is_file(path)])
            if not tables:
                tables = [table for path in matches if self.listing.is_folder(path) for table in self._tables_in(path)]
            if not tables:
                idle_patterns.append(pattern)
            files += tables

        if files and idle_patterns:
            raise UserError(f"{origin} has {idle_patterns[0]}, which matches no {' or '.join(self.formats)} file.")
        return list(dict.fromkeys(files))

    def subsets_with(self, split: str) -> list[str]:
        """Returns the names of the folders that hold this split, and so could be chosen as `data.subset`."""
        folders = self._subset_folders()
        return [path.name for path in folders if self._find_in(path, split) or self._find_in(path / "data", split)]

    def _compressed_copies(self, pattern: str) -> list[Path]:
        return [path for suffix in COMPRESSIONS for path in self.listing.glob(f"{pattern}{suffix}")]

    @cached_property
    def _card_subset(self) -> CardSubset | None:
        """The subset that the recipe chooses of those in the README's header, or None if that lists none."""
        readme = self.listing.root / "README.md"
        # A folder from `save_to_disk` may hold the README of the data set that it was made from.
        is_saved = any(self.listing.is_file(self.listing.root / name) for name in (_SAVED_DATASET, _SAVED_DICTIONARY))
        subsets = read_card(self.listing.readable(readme)) if self.listing.is_file(readme) and not is_saved else []
        if not subsets:
            return None

        name = self._subset_among([subset.name for subset in subsets])
        if name:
            chosen = [subset for subset in subsets if subset.name == name]
        else:
            chosen = subsets if len(subsets) == 1 else [subset for subset in subsets if subset.is_default]
        if not chosen:
            problem = f"has no subset {self.subset}" if self.subset else "lists several subsets"
            raise UserError(f"{readme} {problem}. Set data.subset to one of: {list_names(s.name for s in subsets)}.")
        return chosen[0]

    def _subset_among(self, names: list[str]) -> str | None:
        if self.subset or not self.choose_subset:
            return self.subset
        return self.choose_subset(names)

    def _subset_folders(self) -> list[Path]:
        return self.listing.folders(self.listing.root) + self.listing.folders(self.listing.root / "data")

    def _search_folders(self) -> list[Path]:
        """Returns the folders in which a split's own files, or its own folder, may be."""
        base = self.listing.root
        if self._card_subset:
            return [base / self._card_subset.folder, base / self._card_subset.folder / "data"]

        subset = self._subset_among([path.name for path in self._subset_folders()])
        if subset:
            bases = [path for path in (base / subset, base / "data" / subset) if self.listing.is_folder(path)]
            if not bases:
                choices = list_names(self.subsets_with(self.train)) or "none"
                raise UserError(f"{base} has no subset {subset}. Check data.subset. Its subsets: {choices}.")
            base = bases[0]
        return [base, base / "data"]

    def _find_in(self, folder: Path, split: str) -> list[Path]:
        """Returns a split's files in one folder, and refuses a split that is there in two forms."""
        if self._saved_files(folder) is not None:
            return self._tables_in(folder) if split == self.train else []

        self._refuse_lost_split(folder, split)
        forms = self._forms_by_name(folder, split)
        if self.listing.is_folder(folder / split):
            forms.append(self._tables_in(folder / split))
        # Text files are often notes, or what the tables were made from, so any other table goes before them.
        forms = [files for files in forms if files]
        forms = [files for files in forms if file_format(files[0]) != ".txt"] or forms
        if len(forms) > 1:
            raise UserError(
                f"{forms[0][0]} and {forms[1][0].relative_to(folder)} could each be of the split {split}. "
                f"Choose with data.files.{split}=GLOB."
            )
        if not forms and split == self.train:
            return [path for path in self.listing.files(folder) if self._is_table(path) and is_image_table(path)]
        return forms[0] if forms else []

    def _refuse_lost_split(self, folder: Path, split: str) -> None:
        """Refuses a saved `DatasetDict` that lists this split, and no longer has its folder."""
        if self.listing.is_folder(folder / split) or not self.listing.is_file(folder / _SAVED_DICTIONARY):
            return
        content = read_json(self.listing.readable(folder / _SAVED_DICTIONARY))
        splits = content.get("splits") if isinstance(content, dict) else None
        if isinstance(splits, list) and split in splits:
            raise UserError(f"{folder / split} is missing, though {_SAVED_DICTIONARY} lists it. Copy the folder again.")

    def _forms_by_name(self, folder: Path, split: str) -> list[list[Path]]:
        """Returns each set of files in a folder that is named after the split.

        That is `train.csv`, `train-00000-of-00003.parquet` or `train_0.jsonl` with the shards that follow them. A name
        with a prefix, as `wiki.train.txt`, counts only if there is no name without one.
        """
        name_pattern = re.compile(rf"(?P<prefix>.+[-_.])?{re.escape(split)}{_SHARD_ENDING}", re.IGNORECASE)
        groups: dict[tuple[str, str, str], dict[Path, int]] = defaultdict(dict)
        for path in _without_compressed_twins(filter(self._is_table, self.listing.files(folder))):
            match = name_pattern.fullmatch(_stem(path))
            if match is None:
                continue
            prefix = match["prefix"] or ""
            if _names_a_split(prefix):
                continue  # `train_val.csv` is neither of the two splits.
            numbering = match["count"] or ("numbered" if match["number"] else "")
            groups[prefix, numbering, file_format(path)][path] = int(match["number"] or 0)

        forms_by_prefix = defaultdict(list)
        for (prefix, numbering, _), numbers in groups.items():
            if numbering == "numbered":
                if min(numbers.values()) > 1:
                    continue  # `test_2016.tsv` is a split of its own, and no shard.
                _refuse_gap(numbers, split)
            forms_by_prefix[prefix].append(list(numbers))
        return forms_by_prefix.get("") or [files for forms in forms_by_prefix.values() for files in forms]

    def _tables_in(self, folder: Path) -> list[Path]:
        """Returns the tables in a folder and under it. For a saved `Dataset`, those are the files that it lists."""
        if self.listing.is_file(folder / _SAVED_DICTIONARY):
            raise UserError(f"{folder} holds several splits. Name the folder of one of them, as {folder / 'train'}.")
        saved_files = self._saved_files(folder)
        if saved_files is not None:
            return list(filter(self._is_table, saved_files))

        files = [path for subfolder in self.listing.walk(folder) for path in self.listing.files(subfolder)]
        return self._tables_among(sorted(files, key=natural_key))

    def _tables_among(self, files: list[Path]) -> list[Path]:
        """Returns the tables among the files of a folder or a glob. Text files count only if there is no other."""
        tables = _without_compressed_twins(filter(self._is_table, files))
        texts = [path for path in tables if file_format(path) == ".txt"]
        if texts and len(texts) < len(tables):
            warn_once(f"Text files beside tables are not read: {list_names(map(str, texts))}.")
            return [path for path in tables if file_format(path) != ".txt"]
        return tables

    def _is_table(self, path: Path) -> bool:
        return file_format(path) in self.formats and path.name not in _METADATA_FILES

    def _saved_files(self, folder: Path) -> list[Path] | None:
        """Returns the files that `save_to_disk` listed in a folder's `state.json`, or None if it wrote none there."""
        if not self.listing.is_file(folder / _SAVED_DATASET):
            return None
        state_file = self.listing.readable(folder / _SAVED_DATASET)
        state = read_json(state_file)
        if not isinstance(state, dict) or "_data_files" not in state:
            return None
        try:
            files = [folder / entry["filename"] for entry in state["_data_files"]]
        except (TypeError, KeyError):
            raise UserError(f"{state_file} does not list its files as `save_to_disk` does. Save it again.") from None
        for path in files:
            if not self.listing.is_file(path):
                raise UserError(f"{path} is missing, though {_SAVED_DATASET} lists it. Copy the folder again.")
        return files


def _names_a_split(name: str) -> bool:
    return not set(re.split(r"[^a-z]", name.lower())).isdisjoint(_USUAL_SPLITS)


def _describe_missing_shards(files: Sequence[Path]) -> str | None:
    shards: dict[tuple[Path, str, int], dict[int, Path]] = defaultdict(dict)
    for path in files:
        match = _COUNTED_SHARD.fullmatch(_stem(path))
        if match is None:
            continue
        numbered_files = shards[path.parent, match["name"], int(match["count"])]
        twin = numbered_files.setdefault(int(match["number"]), path)
        if twin != path:
            raise UserError(f"{twin} and {path.name} are the same shard. Keep one of them.")

    for (_, _, count), numbered_files in shards.items():
        if len(numbered_files) < count:
            first_number = 1 if count in numbered_files else 0  # A few data sets count from 1.
            missing = next(number for number in range(first_number, count + 1) if number not in numbered_files)
            example = next(iter(numbered_files.values()))
            return f"{example} is one of {count} shards, of which {len(numbered_files)} are here: {missing} is missing."
    return None


def _refuse_gap(numbers: dict[Path, int], split: str) -> None:
    """Refuses numbered files, as `train_0.csv` and `train_2.csv`, that leave a number out."""
    present = set(numbers.values())
    for path, number in numbers.items():
        if number > min(present) and number - 1 not in present:
            raise UserError(
                f"{path} looks like a shard of the split {split}, but there is none with the number {number - 1}. "
                f"Copy it, or name the split's files with data.files.{split}=GLOB."
            )


def is_image_table(path: Path) -> bool:
    """Returns whether a table describes the other files in its folder, as in the Hub's `imagefolder` layout."""
    return _stem(path) == _IMAGE_TABLE


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def _stem(path: Path) -> str:
    """Returns a file's name without its format and compression."""
    return _uncompressed(path).stem


def _without_compressed_twins(files: Iterable[Path]) -> list[Path]:
    """Keeps only the first of a file and its compressed copies, which in natural order is the plain one."""
    kept: dict[Path, Path] = {}
    for path in files:
        twin = kept.setdefault(_uncompressed(path), path)
        if twin != path:
            warn_once(f"{path} is not read, since {twin.name} is beside it.")
    return list(kept.values())


def list_names(names: Iterable[str]) -> str:
    """Joins names for a message, and counts those beyond the first few."""
    all_names = list(names)
    text = ", ".join(all_names[:_MAX_NAMES_SHOWN])
    if len(all_names) > _MAX_NAMES_SHOWN:
        text += f" and {len(all_names) - _MAX_NAMES_SHOWN} more"
    return text
