"""Visual question answering, as the engine sees it."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from dkd import hub
from dkd.download import DownloadError, get_corpus
from dkd.errors import UserError
from dkd.progress import log
from dkd.recipe import SEEDED
from dkd.task import Assets, ByExamples, Fields, Origin, Part, Record, Scores, Splits, Task
from dkd.tasks.vqa import making, models, public, results, teacher
from dkd.tasks.vqa import recipe as keys
from dkd.tasks.vqa.answerer import Answerer, Description, Prediction
from dkd.tasks.vqa.batch import TEACHER_ARRAYS, states_field
from dkd.tasks.vqa.features import ARRAYS, RegionWriter
from dkd.tasks.vqa.made import MadeCorpus
from dkd.tasks.vqa.parts import COVERAGE, QUESTIONS, REGIONS, QuestionsPart, RegionsPart, TextPart, describe, text_part
from dkd.tasks.vqa.recipe import ENGLISH, TRAIN, VALIDATION, VqaRecipe
from dkd.tasks.vqa.student import VqaStudent, as_recipe_scores, refuse_out_of_range
from dkd.tasks.vqa.text_states import TextStatesPart

if TYPE_CHECKING:
    from dkd.analyst import Analyst
    from dkd.workers import Workers


class Vqa(Task[VqaRecipe]):
    recipe_type = VqaRecipe
    metric = "accuracy_trained"
    records_at_a_time = 8

    def __init__(self, recipe: VqaRecipe) -> None:
        super().__init__(recipe)
        self.corpus = MadeCorpus(recipe.data, recipe.translate, recipe.codemix, self.cache_folder)
        self.scored = [*recipe.data.languages, *recipe.data.zero_shot]
        self.regions = RegionsPart(recipe, self.corpus)
        self._writer: RegionWriter | None = None

    def fetch(self) -> None:
        if not self.recipe.cache.url:
            self._fetch_corpus()
        self._files()
        for model, has_tokenizer in self._models():
            hub.fetch(model, tokenizer=has_tokenizer)
        if (teacher := self.recipe.teacher.model) in dict(self._models()):  # Now, and not after its training.
            refuse_out_of_range(self.recipe, models.lxmert_config(teacher))

    def inputs(self) -> list[Path]:
        tools = [] if self.recipe.cache.url else making.inputs(self.corpus)
        return [*self._files(), *tools, *(hub.locate(model, tokenizer=has) for model, has in self._models())]

    def check_columns(self) -> None:
        self.corpus.check_columns()

    def corpus_sizes(self) -> dict[str, int]:
        if not self.corpus.is_here():
            return {}
        self.corpus.answers()
        self.regions.check_photographs()
        for language in self.corpus.foreign:
            for split in () if self.corpus.sides(language) else self.corpus.splits:
                self.corpus.texts(language, split)
        return {split: sum(map(len, images.values())) for split, images in self.corpus.splits.items()}

    def prepare(self, workers: "Workers") -> None:
        making.make(self.corpus, workers)

    def _files(self) -> list[Path]:
        data = self.recipe.data
        names = [] if self.recipe.cache.url else [*data.train, *data.validation, *data.test]
        names += [] if self.recipe.cache.url else data.regions or [data.images]
        return [self.corpus.file(name) for name in names]

    def _models(self) -> list[tuple[str, bool]]:
        """Each with whether its tokenizer is needed."""
        recipe, builds = self.recipe, not self.recipe.cache.url
        wanted = [(recipe.student.text_encoder, True), (recipe.student.checkpoint, False)]
        wanted += [(recipe.student.answer_embedding, True)]
        if builds and recipe.needs_teacher and recipe.teacher.fine_tune:
            wanted += [(recipe.teacher.answer_embedding, True)]
        if (builds and recipe.needs_teacher) or recipe.student.starts_from == "base":
            wanted += [(recipe.teacher.model, not recipe.teacher.tokenizer), (recipe.teacher.tokenizer, True)]
        if builds and not recipe.data.regions:
            wanted += [(recipe.data.extractor, False)]
        return [(model, has_tokenizer) for model, has_tokenizer in wanted if model and model != SEEDED]

    def _fetch_corpus(self) -> None:
        data = self.recipe.data
        self.regions.generate_sample()
        self._get([*data.train, *data.test, *(data.regions or [data.images])[: data.corpus == "xgqa"]], data.corpus)
        making.fetch(self.corpus)
        if any(Path(name).parent.name == public.COCO_FEATURES for name in data.regions):  # Large, so after the checks.
            self._get(data.regions, public.COCO_FEATURES)

    def _get(self, files: list[str], name: str | None) -> None:
        if self.recipe.data.root is None and name in public.CORPORA and not all(map(self.corpus.find, files)):
            try:
                get_corpus(name, public.CORPORA[name], self.corpus.root.parent / name)
            except DownloadError as error:
                raise UserError(
                    f"{error}\nIf you have a copy of {name}, add data.root=DIR. To try dkd with no download, "
                    "run `dkd run vqa/smoke`."
                ) from None

    def splits(self) -> Splits:
        return Splits(TRAIN, VALIDATION, (self.recipe.data.test_name,) if self.recipe.data.test else ())

    def read(self, split: str) -> Iterator[Record]:
        asked = {record["image"]: record for record in self.references(split)}
        kind = self.regions.kind_for([split]).model_dump()
        return (asked[found["image"]] | {"found": found, "kind": kind} for found in self.regions.read(split))

    def references(self, split: str) -> Iterator[Record]:
        if split not in self.corpus.splits:
            raise UserError(f"There is no split {split}. Choose from: {', '.join(self.corpus.splits)}.")
        texts = [TextPart(self.corpus, language).reader(split) for language in self.scored]
        if split == self.recipe.data.test_name:
            self._warn_untested([language for language in self.scored if not self.corpus.texts(language, split)])
        for image, questions in self.corpus.splits[split].items():
            record: Record = {"image": image, "questions": list(map(describe, questions)), "split": split}
            for text in texts:
                record |= text(record, Counter()).record
            yield record

    def complete(self, records: list[Record], device: torch.device) -> list[Record]:
        self._writer = self._writer or RegionWriter(self.regions.regions.loader(device))
        samples = filter(None, self._writer.annotate([record.pop("found") for record in records], Counter()))
        return [
            record | sample.record | {name: one.astype(self.recipe.cache.dtype) for name, one in sample.arrays.items()}
            for record, sample in zip(records, samples, strict=True)
        ]

    def _warn_untested(self, languages: list[str]) -> None:
        for language in languages:
            path = self.corpus.root / self.recipe.data.test_translations.replace("{language}", language)
            log.warning(f"{language} is left out of the test's scores and averages: there are no questions in {path}.")

    @cached_property
    def _teacher(self) -> teacher.TeacherPart:
        run = self.recipe.teacher.output or self.cache_folder() / f"{teacher.part_name(self._for_training)}.run"
        return teacher.TeacherPart(self.recipe, self.corpus, run)

    @property
    def _for_training(self) -> VqaRecipe:
        """The precision of the teacher's cached outputs has no part in its training."""
        return self.recipe.model_copy(update={"teacher": self.recipe.teacher.model_copy(update={"precision": "fp32"})})

    def parts(self) -> list[Part]:
        taught = self.recipe.needs_teacher
        languages = dict.fromkeys([ENGLISH] * taught + self.scored)
        texts = [TextPart(self.corpus, language) for language in languages]
        questions = QuestionsPart(self.recipe, self.corpus)
        return [self.regions, questions, *texts, *([self._teacher] if taught else []), *self._states()]

    def _states(self) -> list[TextStatesPart]:
        languages = self.recipe.data.languages if self.recipe.cache.text_states else []
        return [TextStatesPart(self.recipe, self.corpus, language) for language in languages]

    def cache_name(self) -> tuple[str, object]:
        data = self.recipe.data
        files = [*data.train, *data.test, data.holdout_from, data.answers, *(data.regions or [data.extractor])]
        names = [Path(name or "").name.removesuffix(".gz") for name in files]
        patterns = [data.train_translations, data.test_translations]
        shaping = [names, patterns, self.regions.settings(), data.answer_count, data.max_words]
        shaping += sorted(data.complete)
        shaping += [one for one in (data.validation, data.validation_translations, data.columns) if one]
        return f"{data.root.name if data.root else data.corpus}-vqa", shaping

    def check_data(self, assets: Assets) -> None:
        data, languages = self.recipe.data, self.recipe.data.languages
        coverage = {one: json.loads((assets[text_part(one)] / COVERAGE).read_bytes()) for one in self.scored}
        if untrained := [language for language in languages if not coverage[language][TRAIN]]:
            raise UserError(f"No training question is in {untrained[0]}. Add some, or move it to data.zero_shot.")
        if not any(coverage[language][VALIDATION] for language in languages):
            raise UserError(
                f"No held-out image has a question in {' or '.join(languages)}, so there is nothing to validate on. "
                "Set data.holdout_from to a file of the translated questions, or check data.validation_translations."
            )
        validated = [language for language in self.scored if coverage[language][VALIDATION]]
        if self.chosen_metric not in _scores_of(validated):
            raise UserError(f"train.metric is {self.chosen_metric}, and no validation question counts towards that.")
        self._warn_untested([language for language, splits in coverage.items() if splits.get(data.test_name) == 0])

    def teacher_training(self) -> "Vqa | None":
        """Nothing of the student's goes into its recipe, so that every student finds the same finished run."""
        recipe = self._for_training
        if not (recipe.needs_teacher and recipe.teacher.fine_tune):
            return None
        everything: dict[str, Any] = {"text_layers_trained": None, "object_layers_trained": None}
        own = recipe.teacher.model_dump(include={"dropout", "answer_embedding"})
        changes = {
            "output": self._teacher.run,
            "seed": recipe.teacher.seed,
            "data": recipe.data.model_copy(update={"languages": [ENGLISH], "zero_shot": []}),
            "cache": recipe.cache.model_copy(update={"dir": self.cache_folder(), "text_states": False}),
            "student": keys.VqaStudent(start="base", text_encoder=None, **everything, **own),
            "loss": keys.VqaLoss(cls=0, object=0, pred=0),
            "train": recipe.teacher.train,
        }
        return Vqa(recipe.model_copy(update=changes))

    def weights(self) -> dict[str, float]:
        return self.recipe.loss.weights()

    def training_fields(self, stored: Fields) -> Fields:
        arrays = [name for term, name in TEACHER_ARRAYS.items() if term in self.weights()]
        states = {part.name: [states_field(part.language)] for part in self._states()}
        return _fields(self.recipe.data.languages) | states | ({self._teacher.name: arrays} if arrays else {})

    def batching(self) -> ByExamples:
        return ByExamples(self.recipe.train.batch_size, self.recipe.train.examples_per_image)

    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        return dict.fromkeys(self.weights(), examples)

    def student(self, assets: Assets) -> VqaStudent:
        self.check_data(assets)
        return VqaStudent(self.recipe, assets)

    def validation_scores(self) -> list[str]:
        return _scores_of(self.scored)

    def check_scores(self, records: Iterable[Record] | None = None) -> None:
        if teacher := self.teacher_training():
            teacher.refuse_unknown_metric()

    def evaluation_fields(self) -> Fields:
        return _fields(self.scored)

    def load_export(self, folder: Path, device: torch.device) -> Answerer:
        trained = Description.of(folder).languages
        if (mine := set(self.recipe.data.languages)) - set(trained) or set(self.recipe.data.zero_shot) & set(trained):
            raise UserError(
                f"{folder} was trained on {', '.join(trained)}, and data.languages has {', '.join(sorted(mine))}. "
                "List its languages there, and only others in data.zero_shot."
            )
        answerer = as_recipe_scores(Answerer.load(folder, device), self.recipe)
        if self.recipe.data.split_by == "question":
            answerer.trained_images = ()
        return answerer

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Scores:
        return results.score(self.recipe.data, records, predictions)

    def write_predictions(self, folder: Path, split: str, predictions: Sequence[Prediction]) -> None:
        results.write(folder, split, predictions)

    def show(self, record: Record, prediction: Prediction) -> dict[str, str]:
        return results.show(record, prediction)

    def origin(self) -> Origin:
        data, student, teacher = self.recipe.data, self.recipe.student, self.recipe.teacher
        role = "teacher, before its training here" if teacher.fine_tune else "teacher"
        used = {
            role: teacher.model if self.recipe.needs_teacher else None,
            "first weights": teacher.model if student.starts_from == "base" else student.checkpoint,
            "teacher's tokenizer": teacher.tokenizer,
            "text encoder": student.text_encoder,
            "answers' embedding": student.answer_embedding,
            "regions": None if data.regions else data.extractor,
        }
        stored = " --regions FEATURES" * bool(data.regions)
        usage = f'```sh\ndkd answer FOLDER photo.jpg "What colour is the car?"{stored}\n```'
        return Origin(f"Visual question answering in {', '.join(data.languages)}", used, data.corpus, usage)

    def analyst(self) -> "Analyst":
        from dkd.tasks.vqa.analyst import VqaAnalyst

        return VqaAnalyst(self.recipe, self.corpus, self._teacher if self.recipe.needs_teacher else None)


def _scores_of(languages: list[str]) -> list[str]:
    outside = ["accuracy_outside_english"] if languages != [ENGLISH] else []
    return [Vqa.metric, "accuracy", *outside, *(f"by_language.{one}.accuracy" for one in languages)]


def _fields(languages: Sequence[str]) -> dict[str, Sequence[str]]:
    return {REGIONS: ARRAYS, QUESTIONS: ()} | {text_part(language): () for language in languages}
