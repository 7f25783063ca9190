"""Questions and their images as a task's data."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from dkd.distributed.workers import Workers
from dkd.errors import UserError
from dkd.images.features import RegionWriter
from dkd.io.download import DownloadError, get_corpus
from dkd.reporting.progress import log
from dkd.sdk.data import DataSpec, Record, Splits
from dkd.tasks.vqa.data import generate, public
from dkd.tasks.vqa.data.columns import RegionsColumn, TextColumn, describe
from dkd.tasks.vqa.data.generated import GeneratedCorpus
from dkd.tasks.vqa.recipe import TRAIN, VALIDATION, VqaRecipe


class VqaData(DataSpec):
    def __init__(self, recipe: VqaRecipe, cache_folder: Callable[[], Path]) -> None:
        self.recipe, data = recipe, recipe.data
        self.splits = Splits(TRAIN, VALIDATION, (data.test_name,) if data.test else ())
        self.corpus = GeneratedCorpus(data, recipe.translate, recipe.codemix, cache_folder)
        self.regions = RegionsColumn(recipe, self.corpus)
        self._writer: RegionWriter | None = None

    def files(self) -> list[Path]:
        return [*self._own_files(), *generate.inputs(self.corpus)]

    def _own_files(self) -> list[Path]:
        data = self.recipe.data
        names = [*data.train, *data.validation, *data.test, *(data.regions or [data.images])]
        return list(map(self.corpus.file, names))

    def fetch(self) -> None:
        data = self.recipe.data
        self.regions.generate_sample()
        self._get([*data.train, *data.test, *(data.regions or [data.images])[: data.corpus == "xgqa"]], data.corpus)
        generate.fetch(self.corpus)
        if any(Path(name).parent.name == public.COCO_FEATURES for name in data.regions):  # Large, so after the checks.
            self._get(data.regions, public.COCO_FEATURES)
        self._own_files()

    def _get(self, files: list[str], name: str | None) -> None:
        if self.recipe.data.root is None and name in public.CORPORA and not all(map(self.corpus.find, files)):
            try:
                get_corpus(name, public.CORPORA[name], self.corpus.root.parent / name)
            except DownloadError as error:
                raise UserError(
                    f"{error}\nIf you have a copy of {name}, add data.root=DIR. To try dkd with no download, "
                    "run `dkd run vqa/smoke`."
                ) from None

    def check_columns(self) -> None:
        self.corpus.check_columns(needs_answers=not self.recipe.has_pseudo_labels)

    def sizes(self) -> dict[str, int]:
        if not self.corpus.is_here():
            return {}
        if not self.recipe.teacher_adds_answers:
            self.corpus.answers()
        self.regions.check_photographs()
        for language in self.corpus.foreign:
            for split in () if self.corpus.sides(language) else self.corpus.splits:
                self.corpus.texts(language, split)
        return {split: sum(map(len, images.values())) for split, images in self.corpus.splits.items()}

    def generate(self, workers: Any) -> None:
        workers = Workers(workers.ranks)  # Until the pipeline and this class have both moved to dkd.sdk.workers.
        workers.ranks.on_main(self._check_photographs_before_generating)
        generate.generate_missing(self.corpus, workers)

    def _check_photographs_before_generating(self) -> None:
        if any(not self.corpus.folder(language).exists() for language in self.corpus.to_generate()):
            self.regions.check_photographs(opening=True)

    def read(self, split: str) -> Iterator[Record]:
        asked = {record["image"]: record for record in self.references(split)}
        kind = dict(self.regions.kind_for([split]))
        return (asked[found["image"]] | {"found": found, "kind": kind} for found in self.regions.read(split))

    def references(self, split: str) -> Iterator[Record]:
        if split not in self.corpus.splits:
            raise UserError(f"There is no split {split}. Choose from: {', '.join(self.corpus.splits)}.")
        texts = [TextColumn(self.corpus, language).reader(split) for language in self.recipe.data.scored]
        if split == self.recipe.data.test_name:
            self.warn_untested([one for one in self.recipe.data.scored if not self.corpus.texts(one, split)])
        for image, questions in self.corpus.splits[split].items():
            record: Record = {"image": image, "questions": list(map(describe, questions)), "split": split}
            for text in texts:
                record |= text(record, Counter()).record
            yield record

    def load_inputs(self, records: list[Record], device: torch.device) -> list[Record]:
        self._writer = self._writer or RegionWriter(self.regions.regions.loader(device))
        samples = filter(None, self._writer.process([record.pop("found") for record in records], Counter()))
        return [
            record | sample.record | {name: one.astype(self.recipe.cache.dtype) for name, one in sample.arrays.items()}
            for record, sample in zip(records, samples, strict=True)
        ]

    def warn_untested(self, languages: list[str]) -> None:
        for language in languages:
            path = self.corpus.root / self.recipe.data.test_translations.replace("{language}", language)
            log.warning(f"{language} is left out of the test's scores and averages: there are no questions in {path}.")
