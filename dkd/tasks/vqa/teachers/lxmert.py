"""The teacher's column of the cache: what it makes of each English question, and its object encoder."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from dkd.config.recipe import SEEDED
from dkd.errors import UserError
from dkd.io import digests
from dkd.models import hub
from dkd.models.exports import DESCRIPTION, MODEL
from dkd.models.precision import DTYPES
from dkd.task import Assets, Column, Preprocessor, Record, Sample, Source, SplitStats
from dkd.tasks.vqa.data.columns import QUESTIONS, REGIONS, text_column
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.images.features import ARRAYS
from dkd.tasks.vqa.data.images.regions import FeatureKind
from dkd.tasks.vqa.data.questions.answers import ANSWERS, read_answers
from dkd.tasks.vqa.metrics.accuracy import Gold
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.network import Network, Outputs
from dkd.tasks.vqa.models.predictor import Description, VqaPredictor
from dkd.tasks.vqa.recipe import ENGLISH, TEACHER_LAYOUT, TRAIN, VqaRecipe, VqaTeacherConfig
from dkd.tasks.vqa.teachers.check import QUESTIONS_TO_ASK, refuse_inaccurate

OBJECT_ENCODER = "object_encoder.safetensors"
_MILLIONTHS, _SCORED = "millionths earned", "questions scored"
_IMAGES_AT_A_TIME = 64
_FIRST_KEYS = frozenset(
    f"teacher.{section}{name}"
    for section, names in {
        "": "fine_tune seed dropout answer_embedding precision",
        "seeded.": "width heads feed_forward language_layers object_layers cross_layers pretrained_embedding",
        "train.": "steps epochs shuffle_shards lr warmup_steps schedule betas eps weight_decay clip_norm precision "
        "validate_every patience batch_size examples_per_image",
    }.items()
    for name in names.split()
)
"""The keys that name a teacher even at their defaults. Never add to them: a later key counts only where it is set."""


def column_name(recipe: VqaRecipe) -> str:
    """Each teacher has a folder of its own, so one cache can hold several."""
    names = [Path(name or "").name for name in (recipe.teacher.model, recipe.teacher.tokenizer)]
    return f"teacher-{digests.of_values([names, _settings(recipe)])[:6]}"


def base_digest(teacher: VqaTeacherConfig, *, required: bool) -> str | None:
    """Of the models that the teacher starts from."""
    names = dict.fromkeys(name for name in (teacher.model, teacher.tokenizer) if name not in (None, SEEDED))
    needs_tokenizer = teacher.tokenizer or teacher.model
    found = [hub.source(str(name), required=required, tokenizer=name == needs_tokenizer).digest for name in names]
    return None if None in found else digests.of_values(found)


def _settings(recipe: VqaRecipe) -> dict[str, Any]:
    teacher = recipe.teacher
    ignored = ["teacher.model", "teacher.tokenizer", "teacher.output", "teacher.batch_size", *TEACHER_LAYOUT]
    ignored += ["teacher.check_accuracy"]
    ignored += [] if teacher.fine_tune else ["teacher.train.", "teacher.dropout"]
    ignored += [] if teacher.model == SEEDED else ["teacher.seeded."]
    ignored += [] if teacher.fine_tune and teacher.answer_embedding else ["teacher.answer_embedding"]
    unset = recipe.keys_at_default() - _FIRST_KEYS
    values = {key: value for key, value in recipe.flat().items() if key.startswith("teacher.") and key not in unset}
    return {key: value for key, value in values.items() if not key.startswith(tuple(ignored))}


@dataclass
class TeacherColumn(Column):
    needs = MappingProxyType({REGIONS: ARRAYS, QUESTIONS: (), text_column(ENGLISH): ()})
    is_reusable = True
    needs_assets_of = (REGIONS, QUESTIONS)

    recipe: VqaRecipe
    corpus: Corpus
    run: Path
    """Where the teacher is trained, if it is."""

    def __post_init__(self) -> None:
        self.name, teacher = column_name(self.recipe), self.recipe.teacher
        self.model = str(self.run / MODEL) if teacher.fine_tune else teacher.model
        self.tokenizer = self.model if teacher.fine_tune else teacher.tokenizer or teacher.model

    def settings(self) -> dict[str, Any]:
        return _settings(self.recipe)

    def sources(self, *, required: bool) -> dict[str, Source]:
        teacher = self.recipe.teacher
        base = base_digest(teacher, required=required and not teacher.fine_tune)
        if not teacher.fine_tune:
            return {"teacher.model": Source(base)}
        if not (self.run / MODEL).is_dir():
            if required:
                raise UserError(f"There is no trained teacher in {self.run}. Run `dkd run RECIPE --stage teacher`.")
        elif base not in (None, Description.of(self.run / MODEL).started_from):
            raise UserError(
                f"The teacher in {self.run} was trained from other weights than {teacher.model} now has. "
                "Set cache.dir and any teacher.output to new folders, and run `dkd cache RECIPE`."
            )
        return {"the trained teacher": hub.source(self.model, required=required)}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        network: Any = self.load(assets, torch.device("cpu")).network
        lxmert, kind = network.lxmert, FeatureKind.read(assets[REGIONS])
        config = lxmert.config
        if self.model != SEEDED:
            self._refuse_other_answers(config.num_qa_labels, read_answers(assets[QUESTIONS] / ANSWERS))
            self._refuse_other_regions(config, kind)
        backbones.without_language_encoder(config).save_pretrained(assets[self.name])
        save_file(backbones.object_encoder(lxmert).state_dict(), assets[self.name] / OBJECT_ENCODER)
        values = config.x_layers * (config.hidden_size + config.num_attention_heads * kind.regions)
        each = (values + config.num_qa_labels) * np.dtype(self.recipe.cache.dtype).itemsize
        stats = {}
        for split, images in self.corpus.splits.items():
            questions, has_arrays = sum(map(len, images.values())), split == TRAIN
            stats[split] = SplitStats(len(images), 1 + 3 * has_arrays, questions * (10 + each * has_arrays))
        return stats

    def check(self, some_records: Callable[[int], list[Record]], assets: Assets, device: torch.device) -> None:
        teacher = self.recipe.teacher
        if teacher.check_accuracy and not teacher.fine_tune and self.model != SEEDED:
            is_an_export = (hub.locate(self.model, tokenizer=False) / DESCRIPTION).exists()
            records = some_records(QUESTIONS_TO_ASK)
            refuse_inaccurate(self.load(assets, device), records, self.model, knows_its_features=is_an_export)

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return _Teacher(self.load(assets, device), keeps_arrays=split == TRAIN)

    def summarize(self, counts: Mapping[str, float]) -> dict[str, float]:
        kept = {what: number for what, number in counts.items() if what != _MILLIONTHS}
        return kept | ({"accuracy": counts.get(_MILLIONTHS, 0) / counts[_SCORED] / 1e4} if _SCORED in counts else {})

    def load(self, assets: Assets, device: torch.device) -> VqaPredictor:
        """Anew each time, so that it does not stay in memory while the student trains."""
        teacher, answers = self.recipe.teacher, read_answers(assets[QUESTIONS] / ANSWERS)
        if self.model == SEEDED:
            lxmert = backbones.seeded_lxmert(teacher, FeatureKind.read(assets[REGIONS]), len(answers))
        else:
            lxmert = backbones.load_lxmert(self.model)
        network, tokenizer = Network(lxmert).to(device), backbones.teacher_tokenizer(self.tokenizer, lxmert)
        return VqaPredictor(network, tokenizer, answers, dtype=DTYPES[teacher.precision], batch_size=teacher.batch_size)

    def _refuse_other_answers(self, outputs: int, answers: list[str]) -> None:
        name, listed = self.recipe.data.answers, backbones.listed_answers(self.model)
        origin = self.corpus.file(name) if name else "The training set's answer list"
        if outputs != len(answers):
            fault = f"{origin} has {len(answers):,} answers, and the head of {self.model} has {outputs:,}"
        elif listed not in (None, answers):
            place = next(place for place, answer in enumerate(answers) if [answer] != (listed or [])[place : place + 1])
            fault = f"{origin} has {answers[place]!r} as answer {place + 1}, and the head of {self.model} has another"
        elif listed is None and not name:
            fault = f"{self.model} does not say which answers its head gives"
        else:
            return
        raise UserError(f"{fault}. Set data.answers to the teacher's own list, or set teacher.fine_tune=true.")

    def _refuse_other_regions(self, config: Any, kind: FeatureKind) -> None:
        backbones.refuse_other_size(self.model, config, kind)
        folder = hub.locate(self.model, tokenizer=False)
        if (folder / DESCRIPTION).exists() and not kind.matches(own := Description.of(folder).regions):
            raise UserError(f"{self.model} was trained on {own}, not on {kind}. Set teacher.fine_tune=true.")


@dataclass(frozen=True)
class _Teacher(Preprocessor):
    predictor: VqaPredictor
    keeps_arrays: bool
    """No loss reads them for the evaluation splits."""

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        groups = (records[start : start + _IMAGES_AT_A_TIME] for start in range(0, len(records), _IMAGES_AT_A_TIME))
        return [sample for group in groups for sample in self._process(group, counts)]

    def _process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample]:
        asked = [record[text_column(ENGLISH)] for record in records]
        whole = (torch.cat(batches) for batches in zip(*self.predictor.run(records, asked, counts), strict=True))
        by_image = zip(*(tensor.split([len(questions) for questions in asked]) for tensor in whole), strict=True)
        samples = []
        for record, outputs in zip(records, map(Outputs._make, by_image), strict=True):
            answers = [self.predictor.answers[place] for place in outputs.logits.argmax(dim=1)]
            for question, answer in zip(record["questions"], answers, strict=True):
                if question["gold"]:
                    counts[_SCORED] += 1
                    counts[_MILLIONTHS] += round(1e6 * Gold(*question["gold"]).of(answer))
            arrays = {name: tensor.numpy() for name, tensor in outputs._asdict().items()}
            samples.append(Sample({"teacher_answers": answers}, arrays if self.keeps_arrays else {}))
        return samples
