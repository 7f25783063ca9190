"""Finds the files that a VQA recipe names: its tables of questions, and its photographs or regions."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from dkd.api import CorpusFolder, UserError, file_format
from dkd.images.embedded import TableImages
from dkd.tasks.vqa.data.questions.layouts import own_images
from dkd.tasks.vqa.recipe import DEFAULT_TEST, DEFAULT_TRAIN, TRAIN, VALIDATION, VqaDataConfig

_PATH_CHARACTERS = frozenset("/*?[~")


def corpus_key(name: str) -> str:
    """Returns the recipe key of one of `data.corpora`."""
    return f"data.corpora.{name}"


@dataclass
class CorpusFiles:
    """Knows where a recipe's files are. A name of questions may be a file, a folder, a glob or a split."""

    data: VqaDataConfig
    _own_images: dict[tuple[Path, bool], TableImages | None] = field(default_factory=dict, init=False)
    """What `own_images` has said of each table, by its path and by `prefers_ids`."""

    @property
    def name(self) -> str:
        """A short name for the corpus, for the name of its cache."""
        if self.data.root or self.data.hub:
            return str(self._folder.name)
        return str(self.data.corpus)

    @property
    def root(self) -> Path:
        """The folder that the files are in. Until a Hub data set is fetched, its name stands in for that."""
        return self._folder.path or Path(str(self.data.hub))

    @cached_property
    def _folder(self) -> CorpusFolder:
        data = self.data
        remedy = "Check data.root and its name." if data.root else "Run `dkd fetch RECIPE`, or set data.root."
        folder_name = "sample/vqa" if data.corpus == "sample" else str(data.corpus)
        public_root = Path("data", folder_name).resolve() if data.corpus else None

        train_split = data.train[0] if _is_split(data.train[0]) else TRAIN
        scored_splits = list(filter(_is_split, [*data.validation, *data.test]))
        return CorpusFolder.of(data, train_split, scored_splits, remedy, root=public_root)

    def find(self, name: str) -> Path | None:
        """Returns the file or folder of this name under `root`, compressed or not, or None if it is missing."""
        return self._folder.find_file(name)

    def file(self, name: str) -> Path:
        """Returns the file or folder of this name under `root`, and refuses a missing one."""
        return self._folder.file(name)

    # The questions

    def find_tables(self, names: Iterable[str]) -> list[Path]:
        """Returns those of the tables that these names stand for that are on this machine, each once."""
        tables = []
        for name in names:
            tables += self._folder.find_tables(name) if _is_split(name) else self._folder.find_files(name)
        return list(dict.fromkeys(tables))

    def tables(self, names: Iterable[str]) -> list[Path]:
        """Returns the tables that these names stand for, each once, and refuses a name that matches none."""
        tables = []
        for name in names:
            if _is_split(name):
                tables += self._folder.tables(name)
            else:
                tables += self._folder.find_files(name) or [self.file(name)]  # `file` raises the error.
        return list(dict.fromkeys(tables))

    def question_names(self) -> dict[str, list[str]]:
        """Returns the names of the English questions, by their recipe key."""
        data = self.data
        train_names = data.train
        test_names = data.test
        if self._is_published_layout():
            train_names = [TRAIN]
            test_names = ["test"] if data.test == DEFAULT_TEST else data.test

        names = {"data.train": train_names, "data.test": test_names, "data.validation": data.validation}
        names |= {corpus_key(name): [name] for name in data.other_corpora}
        if self._takes_validation_split(names):
            names["data.validation"] = [VALIDATION]
        return names

    def _is_published_layout(self) -> bool:
        """Returns whether the splits `train` and `test` stand in for the default files, which the corpus lacks."""
        if self.data.train != DEFAULT_TRAIN or self.data.layout == "plain" or self.find(DEFAULT_TRAIN[0]):
            return False
        return bool(self.data.hub) or self._folder.has_table(TRAIN)

    def _takes_validation_split(self, names: dict[str, list[str]]) -> bool:
        """Returns whether a corpus that is read by its splits has one for validation, which has no other use."""
        if self.data.validation or self.data.holdout_from or not all(map(_is_split, names["data.train"])):
            return False
        used_names = {name for key_names in names.values() for name in key_names}
        return used_names.isdisjoint(self._folder.names_of(VALIDATION)) and not self._folder.lacks_table(VALIDATION)

    def training_files(self) -> list[Path]:
        """Returns the tables of every corpus that is trained on, and of any validation set."""
        return self.tables(name for key, names in self.question_names().items() if key != "data.test" for name in names)

    def test_files(self) -> list[Path]:
        return self.tables(self.question_names()["data.test"])

    def is_here(self) -> bool:
        """Returns whether this machine has any of the training or test files."""
        names = self.question_names()
        return bool(self.find_tables([*names["data.train"], *names["data.test"]]))

    def fetch_from_hub(self, other_names: Iterable[str]) -> None:
        """Downloads the questions and images of `data.hub`, and whichever of the other files it has."""
        if not self.data.hub:
            return
        # Which splits the recipe reads depends on which the data set has, so its list of files comes first.
        self._folder.fetch([], [self.data.train[0]])

        names = [name for key_names in self.question_names().values() for name in key_names]
        file_names = [name for name in names if not _is_split(name)]
        self._folder.fetch(filter(_is_split, names), [*file_names, *self.data.image_files, *other_names])

    # The images

    @property
    def prefers_ids(self) -> bool:
        """Whether there is a place to look images up, so that a table with both images and ids is read by its ids."""
        return bool(self.data.regions or self.find(self.data.images))

    def table_images(self) -> list[TableImages]:
        """Returns the images that the tables of questions on this machine bring with them."""
        prefers_ids = self.prefers_ids
        table_images = []
        for path in self.find_tables(name for names in self.question_names().values() for name in names):
            if (path, prefers_ids) not in self._own_images:
                self._own_images[path, prefers_ids] = own_images(path, self.data.columns, prefers_ids=prefers_ids)
            images = self._own_images[path, prefers_ids]
            if images:
                table_images.append(images)

        if table_images and self.data.regions:
            raise UserError(
                f"{table_images[0].table} has its own images, and data.regions finds an image only by its id. Set "
                "data.regions=[], or name the column of ids with data.columns.image=NAME."
            )
        return table_images

    def has_images(self) -> bool:
        """Returns whether this machine has any of the photographs or regions."""
        return any(self.find(name) for name in self.data.image_files) or bool(self.table_images())


def _is_split(name: str) -> bool:
    """Returns whether a name is that of a split, as against a file's, a folder's or a glob."""
    return name not in (".", "..") and _PATH_CHARACTERS.isdisjoint(name) and not file_format(Path(name))
