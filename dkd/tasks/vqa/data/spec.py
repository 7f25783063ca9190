"""The VQA task's data: questions, in several languages, and the images that they are about."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from dkd.api import DataSpec, DownloadError, OverlapKeys, Splits, UserError, Workers, log
from dkd.images.features import RegionWriter
from dkd.tasks.vqa.data import generate, public
from dkd.tasks.vqa.data.columns import RegionsColumn, TextColumn, question_record
from dkd.tasks.vqa.data.generated import GeneratedCorpus, frame_language
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.recipe import TRAIN, VALIDATION, VqaRecipe


class VqaData(DataSpec):
    """Fetches, generates and reads a recipe's questions. A record is one image with all of its questions."""

    unit = "images"

    def __init__(self, recipe: VqaRecipe, cache_folder: Callable[[], Path]) -> None:
        data = recipe.data
        self.recipe = recipe
        self.splits = Splits(TRAIN, VALIDATION, tests=(data.test_name,) if data.test else ())
        self.corpus = GeneratedCorpus(data, recipe.translate, recipe.codemix, cache_folder)
        self.regions_column = RegionsColumn(recipe, self.corpus)
        self._region_writer: RegionWriter | None = None
        # The corpus keeps its own splits apart. These keys compare them with those of an earlier run.
        if data.split_by == "image":
            self.overlap_keys = lambda record: OverlapKeys([record["image"]])

    def files(self) -> list[Path]:
        return [*self._corpus_files(), *generate.model_folders(self.corpus)]

    def _corpus_files(self) -> list[Path]:
        """Returns the files of the English questions and of the images, and refuses a missing one."""
        corpus = self.corpus
        return list(dict.fromkeys([*corpus.training_files(), *corpus.test_files(), *corpus.image_paths()]))

    def fetch(self) -> None:
        data = self.recipe.data
        self.regions_column.generate_sample()
        self.corpus.fetch_from_hub(self._optional_file_names())

        names = [*data.train, *data.test]
        if data.corpus == "xgqa":
            # Only xGQA's download has the photographs too.
            names.append(data.image_files[0])
        self._download_if_missing(names, data.corpus)
        generate.fetch_tools(self.corpus)

        # COCO's features are large, so they come after all that might still be refused.
        if any(Path(name).parent.name == public.COCO_FEATURES for name in data.regions):
            self._download_if_missing(data.regions, public.COCO_FEATURES)
        self._corpus_files()  # This raises a `UserError` for a missing file.

    def _optional_file_names(self) -> list[str]:
        """Returns the names of the other files that the recipe reads if they are there, such as translations."""
        data = self.recipe.data
        names = [name for name in (data.answers, data.holdout_from) if name]
        patterns = [data.train_translations, data.test_translations, data.validation_translations]
        for language in self.corpus.foreign_languages:
            for spelling in dict.fromkeys([language, frame_language(language)]):
                names += [pattern.replace("{language}", spelling) for pattern in patterns if pattern]
        return names

    def _download_if_missing(self, file_names: list[str], corpus_name: str | None) -> None:
        """Downloads a public corpus if any of these files of it is missing. The user's `data.root` is left alone."""
        if self.recipe.data.root is not None or corpus_name not in public.CORPORA:
            return
        if all(self.corpus.find(name) or self.corpus.find_tables([name]) for name in file_names):
            return
        try:
            public.CORPORA[corpus_name].fetch(corpus_name, self.corpus.root.parent / corpus_name)
        except DownloadError as error:
            raise UserError(
                f"{error}\nIf you have a copy of {corpus_name}, add data.root=DIR. To try dkd with no download, "
                "run `dkd run vqa/smoke`."
            ) from None

    def check_columns(self) -> None:
        self.corpus.check_columns(needs_answers=not self.recipe.has_pseudo_labels)

    def sizes(self) -> dict[str, int]:
        """Returns each split's number of questions. It reads every file first, so that a fault in one is refused."""
        if not self.corpus.is_here():
            return {}

        self._refuse_faulty_files()
        return {split: sum(map(len, images.values())) for split, images in self.corpus.splits.items()}

    def _refuse_faulty_files(self) -> None:
        """Reads the answer list, the photographs' names and the translations, only for the errors that this raises."""
        if not self.recipe.teacher_adds_answers:  # Otherwise the list is not known until the teacher has run.
            self.corpus.answers()
        self.regions_column.check_photographs()
        for language in self.corpus.foreign_languages:
            if not self.corpus.roles_to_generate(language):
                for split in self.corpus.splits:
                    self.corpus.texts(language, split)

    def generate(self, workers: Workers) -> None:
        workers.run_on_main(self._check_photographs_before_generating)
        generate.generate_missing(self.corpus, workers)

    def _check_photographs_before_generating(self) -> None:
        """Refuses a missing or broken photograph now, and not after hours of translating."""
        languages = self.corpus.languages_to_generate()
        if not all(self.corpus.generated_folder(language).exists() for language in languages):
            self.regions_column.check_photographs(opens_files=True)

    def read(self, split: str) -> Iterator[ImageRecord]:
        """Returns the `references` in the images' order, each with what `load_inputs` needs to find its regions."""
        record_by_image = {record["image"]: record for record in self.references(split)}
        feature_kind = dict(self.regions_column.feature_kind([split]))
        return (
            record_by_image[region_record["image"]] | {"found": region_record, "kind": feature_kind}
            for region_record in self.regions_column.read(split)
        )

    def references(self, split: str) -> Iterator[ImageRecord]:
        """Yields a record for each image of the split, with its questions' gold answers and texts, but no regions."""
        if split not in self.corpus.splits:
            raise UserError(f"There is no split {split}. Choose from: {', '.join(self.corpus.splits)}.")

        languages = self.recipe.data.scored
        text_readers = [TextColumn(self.corpus, language).reader(split) for language in languages]
        if split == self.recipe.data.test_name:
            self.warn_untested([language for language in languages if not self.corpus.texts(language, split)])

        for image, questions in self.corpus.splits[split].items():
            question_records = [question_record(question) for question in questions]
            record: ImageRecord = {"image": image, "questions": question_records, "split": split}
            for read_texts in text_readers:
                record |= read_texts(record, Counter()).record
            yield record

    def load_inputs(self, records: list[ImageRecord], device: torch.device) -> list[ImageRecord]:
        """Adds each image's regions, rounded to the type that a cache would store them in."""
        if self._region_writer is None:
            self._region_writer = RegionWriter(self.regions_column.region_source.loader(device))
        # `read` has put under `found` what the region source needs to load the image.
        region_records = [record.pop("found") for record in records]
        # The writer leaves no record out, so this only narrows the type.
        samples = filter(None, self._region_writer.process(region_records, Counter()))

        loaded_records = []
        for record, sample in zip(records, samples, strict=True):
            arrays = {name: array.astype(self.recipe.cache.dtype) for name, array in sample.arrays.items()}
            loaded_records.append(record | sample.record | arrays)
        return loaded_records

    def warn_untested(self, languages: list[str]) -> None:
        """Warns that these languages have no test questions."""
        for language in languages:
            path = self.corpus.root / self.recipe.data.test_translations.replace("{language}", language)
            log.warning(f"{language} is left out of the test's scores and averages: there are no questions in {path}.")
