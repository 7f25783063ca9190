"""The translation task's `DataSpec`: a parallel corpus that is the user's own, public or generated."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dkd.api import (
    Assets,
    CorpusFolder,
    DataSpec,
    DownloadError,
    Record,
    Source,
    Splits,
    UserError,
    digest,
    locked,
    log,
)
from dkd.tasks.translation.columns import pairs_name
from dkd.tasks.translation.data import picture_sample, public, sample
from dkd.tasks.translation.data.corpus import VALIDATION, Corpus
from dkd.tasks.translation.data.documents import sentence_byte_limit
from dkd.tasks.translation.data.files import CorpusFiles, Form
from dkd.tasks.translation.data.overlap import HASHES_FILE, find_stored_overlap, pair_keys, with_each_sentence
from dkd.tasks.translation.recipe import TEST, TranslationDataConfig, TranslationRecipe

_SAMPLE_WRITERS = {"sample": sample.write, "sample-pictures": picture_sample.write}


class TranslationData(DataSpec):
    """Reads the pairs of each split, and knows every text file that the recipe needs."""

    unit = "pairs"

    def __init__(self, recipe: TranslationRecipe) -> None:
        config = recipe.data
        self.task = recipe.task
        self.config = config
        self.languages = (config.source, config.target)
        self.corpus = _make_corpus(config, _splits_that_may_lack_targets(recipe))
        self.needs_real_pairs = bool(recipe.train.real_only)
        self.pairs_column = pairs_name(recipe)

        self.splits = self._find_splits()
        if config.exclude_overlap:
            self.overlap_keys = pair_keys

        self._monolingual_texts: list[tuple[str, str]] = []
        if recipe.generates_pairs:
            self._monolingual_texts += [(name, config.source) for name in config.monolingual]
            self._monolingual_texts += [(name, config.target) for name in config.back_translate]

    @property
    def _parallel_splits(self) -> list[str]:
        return [*self.config.real_corpora, *self.splits.evaluated]

    @property
    def _texts(self) -> list[tuple[str, str]]:
        """The name and the language of every text that the recipe reads."""
        sides = []
        for split in self._parallel_splits:
            sides.append((split, self.config.source))
            if not self.corpus.has_only_sources(split):
                sides.append((split, self.config.target))
        return sides + self._monolingual_texts

    def _find_splits(self) -> Splits:
        """Returns the splits as the corpus's files show them. For a data set on the Hub, `fetch` may change them."""
        config = self.config
        files = self.corpus.files
        tests = tuple(config.test)
        try:
            if config.hub and tests == (TEST,) and files.lacks(TEST):
                tests = ()
            is_held_out = self.corpus.is_held_out(config.validation) and not files.lacks(config.train)
        except (OSError, UserError):  # A run can be reviewed without its corpus. Whatever reads that reports the fault.
            is_held_out = False
        return Splits(config.train, config.validation, tests, is_held_out)

    def read(self, split: str) -> Iterator[Record]:
        return self.corpus.pairs(split)

    def files(self) -> list[Path]:
        return [path for name, language in self._texts for path in self.corpus.paths(name, language)]

    def refuse_missing_files(self) -> None:
        """Raises a `UserError` if a file that the recipe needs is not on this machine."""
        self.files()  # Each file is listed by finding it, which raises if it is missing.

    def check_columns(self) -> None:
        """Reads the start of each text that is on this machine, which refuses a table with unclear columns."""
        config = self.config
        has_real_pairs = not all(self.corpus.has_only_sources(split) for split in config.real_corpora)
        if self.needs_real_pairs and not has_real_pairs:
            raise UserError(
                f"train.real_only needs real pairs, and {self.corpus.file(config.train, config.source)} has no "
                f"translations into {config.target}. Set train.real_only=0."
            )

        for split in self._parallel_splits:
            if self.corpus.is_held_out(split):
                continue
            self._refuse_lost_targets(split)
            if all(self.corpus.find(split, language) for language in self.languages):
                next(self.read(split), None)

        for name, language in self._monolingual_texts:
            form, paths = self.corpus.files.find(name, language)
            if form is Form.DOCUMENTS and name in self.config.monolingual and name in self.config.back_translate:
                raise UserError(
                    f"{paths[0]} is in one language. List {name} in data.monolingual or in data.back_translate."
                )
            if paths:
                next(self.corpus.lines(name, language), None)

    def _refuse_lost_targets(self, split: str) -> None:
        """Refuses a split of plain sources whose translations seem to be misnamed or mislaid, and not left out."""
        config = self.config
        files = self.corpus.files
        is_for_training = split == config.train
        if is_for_training and not config.real_weight:
            return
        if split not in self.corpus.may_lack_targets or not files.lacks_partner(split):
            return

        problem = f"{self.corpus.file(split, config.source)} has no partner that ends in .{config.target}"
        without_pairs = "To train on the teacher's translations alone, set data.real_weight=0."
        partners = files.possible_partners(split)
        if partners:
            remedy = without_pairs if is_for_training else "To score against the teacher, move it away."
            raise UserError(f"{problem}. If {partners[0].name} has its translations, rename that. {remedy}")

        for scored_split in self.splits.evaluated if is_for_training else ():
            form, paths = files.find(scored_split, config.target)
            if paths and form is Form.LINES:
                raise UserError(f"{problem}, though {paths[0].name} is there. Add that file. {without_pairs}")

    def check_pairs(self) -> None:
        """Reads every file of pairs, so that a fault in one is found before the teacher's work."""
        self.check_evaluated()
        for split in self.config.real_corpora:
            for _ in self.read(split):
                pass

    def fetch(self) -> None:
        self._write_sample()

        if self.config.hub:
            names = [*self._parallel_splits, *(name for name, _ in self._monolingual_texts)]
            self.corpus.files.fetch(list(dict.fromkeys(names)))
            self.splits = self._find_splits()
            if self.config.test and not self.splits.tests:
                log.info(f"The data set {self.config.hub} has no split {TEST}, so only validation is scored.")

        name = self.config.corpus
        if name in public.CORPORA and self._is_named_corpus_missing():
            try:
                public.CORPORA[name].fetch(name, self.corpus.root)
            except DownloadError as error:
                raise UserError(
                    f"{error}\nIf you have a copy of {name}, add data.root=DIR (with make: "
                    'ARGS="data.root=DIR"). To try dkd with no download, run `dkd run translation/smoke`.'
                ) from None
        self.refuse_missing_files()

    def _is_named_corpus_missing(self) -> bool:
        """Returns whether the recipe leaves its corpus to dkd, by `data.corpus`, and some file of it is missing."""
        if self.config.root or self.config.hub:
            return False
        return not all(self.corpus.find(name, language) for name, language in self._texts)

    def _write_sample(self) -> None:
        """Generates a missing sample corpus. That needs no network, so whichever stage comes first may do it."""
        if self.config.corpus in _SAMPLE_WRITERS and self._is_named_corpus_missing():
            write = _SAMPLE_WRITERS[self.config.corpus]
            with locked(self.corpus.root, wait=True):
                write(self.corpus.root)

    def settings(self) -> dict[str, Any]:
        return {"task": self.task, "data.source": self.config.source, "data.target": self.config.target}

    def sources(self, split: str, *, required: bool) -> dict[str, Source]:
        return {f"{split}.{language}": self.source(split, language, required=required) for language in self.languages}

    def source(self, split: str, language: str, *, required: bool) -> Source:
        """Returns the `Source`, or fingerprint, of a split's text in one language.

        If the text is not `required` and no file of the corpus is on this machine, the `Source` is marked as absent.
        """
        if required:
            self._write_sample()
        elif not any(self.corpus.find(*text) for text in self._texts):
            return Source.absent()
        if language == self.config.target and self.corpus.has_only_sources(split):
            return Source(digest([None]))  # No text has this digest, so a file of targets makes the cache stale.
        return Source(self.corpus.digest(split, language))

    def overlap(self, assets: Assets, training: Iterable[Record], scored: Iterable[Record]) -> np.ndarray:
        """Returns the indices of the training pairs that share text with a scored pair, as `data.overlap_by` says.

        Pairs that are held out for validation are still in the training split, and only this keeps them out of
        training. So holding out is refused under `data.exclude_overlap=false`.
        """
        if self.splits.train_contains_validation and not self.config.exclude_overlap:
            raise UserError("With data.exclude_overlap=false, validation needs a file of its own. Add one.")

        # A record with no target gives away only its source, which so stands on both sides.
        scored = ({"target": record["source"]} | record for record in scored)
        if self.config.overlap_by == "sentence":
            scored = with_each_sentence(scored, self.languages, self.corpus.max_sentence_bytes)

        hashes_file = assets[self.pairs_column] / HASHES_FILE
        if self.config.exclude_overlap and hashes_file.exists():  # A cache of version 1 has no hashes.
            return find_stored_overlap(hashes_file, scored)
        return super().overlap(assets, training, scored)


def _splits_that_may_lack_targets(recipe: TranslationRecipe) -> list[str]:
    """Returns the splits of a user's own corpus for which the teacher's translations can stand in for real ones."""
    data = recipe.data
    if not (data.root or data.hub) or not recipe.learns_from_translator or recipe.student.retrieval:
        return []
    scored_splits = [data.validation, *data.test]
    return [data.train, *scored_splits] if data.generated_weight else scored_splits


def _make_corpus(config: TranslationDataConfig, may_lack_targets: list[str]) -> Corpus:
    """Locates the corpus: the user's own in `data.root` or `data.hub`, or else the named one under `data/`."""
    is_own = bool(config.root or config.hub)
    if is_own:
        root = None
        remedy = "Check data.root and the names of the splits." if config.root else "Check the names of the splits."
    else:
        folder_name = "sample/translation" if config.corpus == "sample" else str(config.corpus)
        root = Path("data", folder_name).resolve()
        remedy = "Run `dkd fetch RECIPE`, or set data.root to your copy."

    folder = CorpusFolder.of(config, config.train, [config.validation, *config.test], remedy, root=root)
    monolingual = [name for name in (*config.monolingual, *config.back_translate) if name not in config.real_corpora]
    # Pairs are held out only of the user's own corpus, and only if validation has its default name.
    can_hold_out = is_own and config.validation == VALIDATION
    return Corpus(
        CorpusFiles(folder, (config.source, config.target), monolingual),
        columns=config.columns,
        max_pairs=config.max_pairs,
        holdout=config.holdout if can_hold_out else 0,
        max_sentence_bytes=sentence_byte_limit(config.max_tokens),
        may_lack_targets=may_lack_targets,
    )
