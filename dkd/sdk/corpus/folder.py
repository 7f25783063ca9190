"""Finds the files of a corpus's splits, streams their rows, and fingerprints them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from dkd.config.corpus import CorpusData
from dkd.errors import UserError
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.documents import SampleBy
from dkd.io.hub_datasets import HubDataset, NotFetched
from dkd.io.lines import files_named, refuse_lfs_pointer
from dkd.io.listing import Listing
from dkd.io.paths import expand_user
from dkd.io.tables import NAMED_FORMATS, TABLE_FORMATS, TableRow, file_format, read_tables, tables_named
from dkd.reporting.progress import log, warn_once
from dkd.sdk.corpus.layouts import VALIDATION_NAMES, Layouts, SubsetChooser, is_image_table, list_names

_REMEDY = "Check data.root and the names of the splits."
_MANY_FILES = 50
_SHARED_KEYS = ("hub", "revision", "subset", "files", "layout", "corpora", "sample_by")
_SCORED_NAME = re.compile(rf"(?<![a-z])(test|{'|'.join(VALIDATION_NAMES)})(?![a-z])", re.IGNORECASE)
_log_once = cache(log.info)


@dataclass(frozen=True)
class CorpusFolder:
    """The folder or the Hub data set that holds a corpus, in which any file may be compressed.

    A split is one table that is named after it, as `train.csv`, or several in any of the layouts that
    docs/guides/data-sets.md lists. The `find` methods return nothing for what is missing, and the others refuse it.
    Only `fetch` uses the network.
    """

    root: Path | None
    """The folder, or None if the recipe does not set `data.root`."""
    remedy: str = _REMEDY
    """What a message tells the user to do about a missing file."""
    train: str = "train"
    """The training split."""
    scored: Sequence[str] = ()
    """The validation and test splits. No other split is given any of their files."""
    hub: str | None = None
    revision: str | None = None
    subset: str | None = None
    files: Mapping[str, Sequence[str]] = field(default_factory=dict)
    layout: str = "auto"
    corpora: Collection[str] = ()
    """The other training splits."""
    sample_by: SampleBy | None = None
    """What a row of a `.txt` file is. With None, such files are no tables."""
    choose_subset: SubsetChooser | None = None
    ending: str | None = None
    """If this is set, a split is made of the files with this ending, and not of tables. See `with_ending`."""
    _large_splits: dict[str, list[Path]] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The tables of each split that has many. They are searched for once, since that takes seconds for 20,000."""

    @classmethod
    def of(
        cls,
        config: CorpusData,
        train: str,
        scored: Sequence[str],
        remedy: str = _REMEDY,
        *,
        root: Path | None = None,
        choose_subset: SubsetChooser | None = None,
    ) -> "CorpusFolder":
        """Returns the corpus that a recipe's `data` section describes. `root` serves if it names no other."""
        shared_keys = {name: getattr(config, name) for name in _SHARED_KEYS if config.is_shared_key(name)}
        return cls(config.root or root, remedy, train, tuple(scored), choose_subset=choose_subset, **shared_keys)

    def with_ending(self, ending: str) -> "CorpusFolder":
        """Returns this corpus with its files that have this ending, such as `.en`, in place of its tables."""
        return replace(self, ending=ending)

    # Where the corpus is

    @property
    def name(self) -> str | None:
        """A short name for the corpus, for the name of a cache's folder."""
        if self.hub:
            return self.hub.rpartition("/")[2]
        return self.root.name if self.root else None

    @property
    def path(self) -> Path | None:
        """The folder that the files are in, or None if there is none, or if a Hub data set was never fetched."""
        listing = self._listing()
        return listing.root if listing else None

    def _dataset(self) -> HubDataset | None:
        return HubDataset(self.hub, self.revision) if self.hub else None

    def _listing(self) -> Listing | None:
        dataset = self._dataset()
        if dataset:
            return dataset.listing()
        return Listing(self.root) if self.root else None

    def _required_listing(self) -> Listing:
        listing = self._listing()
        if listing:
            return listing
        dataset = self._dataset()
        if dataset:
            raise NotFetched(dataset)
        raise UserError("data.root is not set. Give the folder that holds a file for each split, or set data.hub.")

    def fetch(self, splits: Iterable[str], other_files: Iterable[str] = ()) -> None:
        """Downloads those of these splits that a Hub data set has, and does nothing for a folder.

        `other_files` are the names or globs of further files and folders to download, if the data set has them.
        """
        dataset = self._dataset()
        if dataset is None:
            return
        dataset.pin()
        listing = dataset.listing(downloads=True)
        assert listing is not None

        paths = [path for split in splits for path in self._locate(listing, split)]
        image_folders = [str(path.parent) for path in paths if is_image_table(path)]
        for pattern in (*image_folders, *other_files):
            for match in listing.glob(pattern) or listing.glob(f"{pattern}.*"):  # A suffix may say it is compressed.
                if listing.is_file(match):
                    paths.append(match)
                else:
                    paths += [path for folder in listing.walk(match) for path in listing.files(folder)]
        dataset.download(paths)
        if not self.ending:  # A task fetches those files beside its tables, and one line is enough.
            log.info(f"The data set {dataset.name} is at the commit {dataset.commit()}.")

    # Single files

    def find_file(self, name: str) -> Path | None:
        """Returns the file or folder of this name, or else a compressed copy of it. `name` may also be a path."""
        root = self.path
        if root is None:
            return None
        path = root / expand_user(name)
        if path.exists():
            return path
        return next(iter(files_named(root, [str(expand_user(name))])), None)

    def file(self, name: str) -> Path:
        """Returns the file or folder of this name, and refuses one that is missing."""
        path = self.find_file(name)
        if path:
            return path

        listing = self._required_listing()
        path = listing.root / expand_user(name)
        if self.hub and listing.is_file(path):
            return listing.readable(path)  # This says that it is not downloaded.
        raise UserError(f"{path} does not exist, compressed or not. {self.remedy}")

    def find_files(self, pattern: str) -> list[Path]:
        """Returns the file of this name, or else the tables that it matches as a glob or holds as a folder."""
        path = self.find_file(pattern)
        if path and not path.is_dir():
            return [path]

        listing = self._listing()
        if listing is None or not listing.glob(pattern):
            return []
        try:
            return [listing.readable(path) for path in self._layouts(listing).match([pattern], "The recipe")]
        except NotFetched:
            return []

    # Splits

    def names_of(self, split: str) -> list[str]:
        """Returns the names under which a split is looked for: its own, and for `val` also `validation` and so on."""
        if self.layout == "plain" or split not in VALIDATION_NAMES:
            return [split]
        taken_names = (split, self.train, *self.scored)  # If `dev` is a test split, it does not stand for `val` too.
        return [split, *(name for name in VALIDATION_NAMES if name not in taken_names)]

    def has_table(self, split: str) -> bool:
        """Returns whether the split's tables are on this machine."""
        return bool(self.find_tables(split))

    def lacks_table(self, split: str) -> bool:
        """Returns whether the corpus is known to have no such split, as against not having been downloaded yet."""
        listing = self._listing()
        if listing is None or split in self._large_splits or any(name in self.files for name in self.names_of(split)):
            return False
        try:
            return not self._locate(listing, split)
        except NotFetched:
            return False

    def find_tables(self, split: str) -> list[Path]:
        """Returns a split's tables in the order in which they are read, or none if they are not on this machine."""
        listing = self._listing()
        try:
            return self._readable_tables(listing, split) if listing else []
        except NotFetched:
            return []

    def tables(self, split: str) -> list[Path]:
        """Returns a split's tables in the order in which they are read, and refuses a split that is missing."""
        listing = self._required_listing()
        tables = self._readable_tables(listing, split)
        if not tables:
            raise self._missing_split_error(listing, split)

        if len(tables) > 1 or tables[0].name.partition(".")[0].lower() != split.lower():
            _log_once(f"The split {split} is read from {_describe(tables)}.")
        if split == self.train:
            self._warn_of_likely_mistakes(listing, tables)
        return tables

    def find_table(self, split: str) -> Path | None:
        """Returns a split's only table, for a task that cannot read several."""
        return self.table(split) if self.has_table(split) else None

    def table(self, split: str) -> Path:
        """Returns a split's only table, for a task that cannot read several, and refuses one that is missing."""
        table, *others = self.tables(split)
        if others:
            raise UserError(f"The split {split} is {self.describe(split)}, and this task reads only a single file.")
        return table

    def describe(self, split: str) -> str:
        """Returns a split's files for a message: the path of the first, and how many more there are."""
        return _describe(self.tables(split))

    def rows(self, split: str, kind: str = "row", **options: Any) -> Iterator[tuple[TableRow, str]]:
        """Streams the rows of all of a split's tables, each with its file and line. `options` are `read_table`'s."""
        tables = self.tables(split)
        if len(tables) == 1 and file_format(tables[0]) == ".txt" and self.sample_by == "document":
            _log_once(f"{tables[0]} is read as one document. If each line is an example, set data.sample_by=line.")
        return read_tables(tables, kind, sample_by=self.sample_by, **options)

    def source(self, split: str, *, required: bool = True) -> Source:
        """Returns the fingerprint of a split's bytes. It is absent if the split is not here and not `required`."""
        if not required and not self.has_table(split):
            return Source.absent()

        tables = self.tables(split)
        if len(tables) == 1:
            digest = digests.cached_file_digest(tables[0])
        else:
            file_digests = map(digests.cached_file_digest, tables)
            digest = digests.cached_digest(tables, "tables in order", lambda: digests.of_values(file_digests))
        if any(file_format(table) == ".txt" for table in tables):
            digest = digests.of_values([digest, self.sample_by])
        return Source(digest)

    # Finding a split's files

    def _layouts(self, listing: Listing) -> Layouts:
        if self.ending:
            formats = [self.ending.lower()]
        else:
            formats = [*NAMED_FORMATS, ".arrow", ".txt"] if self.sample_by else [*NAMED_FORMATS, ".arrow"]
        return Layouts(listing, self.subset, self.train, formats, self.choose_subset)

    def _readable_tables(self, listing: Listing, split: str) -> list[Path]:
        if split in self._large_splits:
            return list(self._large_splits[split])

        tables = [listing.readable(path) for path in self._locate(listing, split)]
        for table in tables:
            refuse_lfs_pointer(table)
        if len(tables) >= _MANY_FILES:
            self._large_splits[split] = list(tables)
        return tables

    def _locate(self, listing: Listing, split: str) -> list[Path]:
        """Returns a split's files, downloaded or not. A split that is not scored gets none of a scored one's."""
        if not listing.is_folder(listing.root):
            return []
        files = self._locate_by_any_name(listing, split)
        if split in self.scored or not files:
            return files

        scored_splits = {}
        for scored_split in self.scored:
            for path in self._locate_by_any_name(listing, scored_split):
                scored_splits[path.resolve()] = scored_split

        shared_files = [path for path in files if path.resolve() in scored_splits] if scored_splits else []
        if len(shared_files) == len(files):
            scored_split = scored_splits[shared_files[0].resolve()]
            raise UserError(f"{shared_files[0]} is in both {split} and {scored_split}. Give each split its own files.")
        if shared_files:
            names = list_names(path.name for path in shared_files)
            warn_once(f"The split {split} is read without these files, which are scored: {names}.")
        left_out = set(shared_files)
        return [path for path in files if path not in left_out]

    def _locate_by_any_name(self, listing: Listing, split: str) -> list[Path]:
        layouts = self._layouts(listing)
        names = self.names_of(split)
        for name in names:
            if name in self.files:
                return layouts.match(self.files[name], f"data.files.{name}")

        files = self._locate_by_name(layouts, split)
        if files:
            return files

        files_by_name = {name: self._locate_by_name(layouts, name) for name in names[1:]}
        found_names = [name for name, files in files_by_name.items() if files]
        if len(found_names) > 1:
            raise UserError(
                f"{listing.root} has the splits {' and '.join(found_names)}, and none called {split}. "
                "Set data.validation to one of them."
            )
        return files_by_name[found_names[0]] if found_names else []

    def _locate_by_name(self, layouts: Layouts, name: str) -> list[Path]:
        root = layouts.listing.root
        if not self.hub and not self.subset:
            # A single file that has just the split's name goes before every other layout.
            files = files_named(root, [f"{name}{self.ending}"])[:1] if self.ending else _table_named(root, name)
            if files or self.layout == "plain":
                return files

        files = layouts.find(name)
        if not files and self.hub and name == self.train and not self.ending:
            return layouts.find_unnamed()
        return files

    def _warn_of_likely_mistakes(self, listing: Listing, tables: list[Path]) -> None:
        """Warns of files that seem meant for training and are not among its `tables`, and of the reverse."""
        if self.files and self.train not in self.files:
            used_names = {name for split in (*self.corpora, *self.scored) for name in self.names_of(split)}
            for name in self.files.keys() - used_names:
                warn_once(f"data.files has {name}, and not {self.train}, which is read from {tables[0]}.")

        if self.train in self.files:
            names = [path.name for path in tables if _SCORED_NAME.search(path.name)]
            if names:
                warn_once(f"data.files.{self.train} has files that are named like a scored split: {list_names(names)}.")
            return

        if len(tables) == 1 and self.layout != "plain":
            matches = listing.glob(f"{self.train}[-_.][0-9]*{file_format(tables[0])}*")
            names = [path.name for path in matches if path != tables[0] and path.stem not in self.corpora]
            if names:
                warn_once(
                    f"The split {self.train} is only {tables[0]}, without {list_names(names)}. "
                    f"To train on those too, set data.files.{self.train}=GLOB."
                )

    def _missing_split_error(self, listing: Listing, split: str) -> UserError:
        place = f"The data set {self.hub}" if self.hub else str(listing.root)
        for name in self.names_of(split):
            if name in self.files:
                return UserError(f"data.files.{name} matches no table in {listing.root}. Check it.")

        subsets = [] if self.subset or self.layout == "plain" else self._layouts(listing).subsets_with(split)
        if subsets:
            return UserError(f"{place} has the split {split} in folders. Set data.subset to: {list_names(subsets)}.")

        if self.hub and split == self.train and listing.is_file(listing.root / f"{self.name}.py"):
            return UserError(
                f"{place} has a script in place of the split {split}, and dkd runs none. For the Hub's own copy of its "
                "data, set data.revision=refs/convert/parquet."
            )

        message = f"{place} has no {split}{' or '.join(TABLE_FORMATS)}"
        if self.layout != "plain":
            message += ", and no shards or folder of that name"
        remedy = "Check data.subset and the names of the splits." if self.hub else self.remedy
        return UserError(f"{message}. {remedy} For files with other names, set data.files.{split}=GLOB.")


def _describe(tables: list[Path]) -> str:
    first, *others = tables
    return f"{first} and {len(others):,} more" if others else str(first)


def _table_named(folder: Path, split: str) -> list[Path]:
    """Returns the one table that is named just as a split is, and refuses a split that is there in two formats.

    A table may be there both plain and compressed, as `gunzip --keep` leaves it. The plain one is then read.
    """
    tables = tables_named(folder, split)
    if not tables:
        return []

    table, *alternatives = tables
    for alternative in alternatives:
        if file_format(alternative) != file_format(table):
            raise UserError(f"{table} and {alternative.name} are both the split {split}. Keep one of them.")
        warn_once(f"{alternative} is not read, since {table.name} is beside it.")
    return [table]
