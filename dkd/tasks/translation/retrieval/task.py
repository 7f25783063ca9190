"""The translation task's specs and student, with an image bank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from dkd.api import Assets, CardInfo, Collator, Column, Fields, Model, Sample, Shapes, flops_per_token
from dkd.codemix import tagger
from dkd.images.model_names import is_seeded
from dkd.images.photographs import Photographs
from dkd.tasks.translation.data.batch import Direction, PairCollator
from dkd.tasks.translation.models.spec import TranslationStudentSpec
from dkd.tasks.translation.models.student import TranslationStudent
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.retrieval.bank import Bank, Hits
from dkd.tasks.translation.retrieval.columns import ImagesColumn, RetrievedColumn
from dkd.tasks.translation.retrieval.data import RetrievalData
from dkd.tasks.translation.retrieval.fusion import Fusion, Memory
from dkd.tasks.translation.retrieval.phrases import check_tagger
from dkd.tasks.translation.retrieval.translator import GivenImages, RetrievingTranslator
from dkd.tasks.translation.teachers.spec import TranslationTeacher


@dataclass
class RetrievalTeacher(TranslationTeacher):
    """Adds the columns of the images' features and of what each split retrieves."""

    retrieval_data: RetrievalData

    @cached_property
    def images_column(self) -> ImagesColumn | None:
        """The column of the photographs' features, or None if the recipe gives stored features."""
        source = self.retrieval_data.images()
        return ImagesColumn(source, self.recipe.cache.dtype) if isinstance(source, Photographs) else None

    def retrieved_column(self, split: str) -> RetrievedColumn:
        return RetrievedColumn(self.recipe, self.retrieval_data, split, self.images_column)

    def columns(self) -> list[Column]:
        columns = list(super().columns())
        if self.images_column:
            columns.append(self.images_column)
        columns += [self.retrieved_column(split) for split in (self.data.splits.train, *self.data.splits.evaluated)]
        return columns

    def models(self) -> list[Model]:
        bank = self.recipe.bank
        models = list(super().models())
        if self.images_column and not is_seeded(bank.extractor):  # A seeded extractor has random weights, and no files.
            models.append(Model(bank.extractor, needs_tokenizer=False))
        if self.recipe.student.retrieval == "phrase" and bank.phrase_encoder:
            models.append(Model(bank.phrase_encoder))
        return models

    def check(self, assets: Assets | None) -> None:
        super().check(assets)
        self.retrieval_data.check_columns()
        if self.recipe.student.retrieval == "phrase":
            tagger.fetch(self.recipe.bank.tagger)
            check_tagger(self.recipe.bank.tagger, self.recipe.data.source)


@dataclass
class RetrievalStudentSpec(TranslationStudentSpec):
    """Describes a translation student that also reads its sentences' `Hits`."""

    teacher: RetrievalTeacher

    def build(self, assets: Assets) -> "RetrievingStudent":
        bank = Bank.load(assets[self.teacher.retrieved_column(self.recipe.data.train).name])
        return RetrievingStudent(self.recipe, assets, bank)

    def _load_translator(self, folder: Path, device: torch.device) -> RetrievingTranslator:
        translator = RetrievingTranslator.load(folder, device)
        return replace(translator, given=GivenImages(translator.bank, self.teacher.retrieval_data.image_paths, device))

    def training_fields(self, stored: Fields) -> Fields:
        hits_column = self.teacher.retrieved_column(self.recipe.data.train).name
        return {**super().training_fields(stored), hits_column: Hits._fields}

    def evaluation_fields(self, split: str) -> Fields:
        return {**super().evaluation_fields(split), self.teacher.retrieved_column(split).name: Hits._fields}

    def can_score_from(self, assets: Assets, export: Path) -> bool:
        """Refuses another cache, whose hits are rows of another bank than the export's."""
        return False

    def card_info(self) -> CardInfo:
        bank = self.recipe.bank
        way = self.recipe.student.retrieval
        info = super().card_info()

        models = {"image features": None if bank.features else bank.extractor}
        models["phrase encoder"] = bank.phrase_encoder if way == "phrase" else None
        options = " --given sentences.given --images photographs" if way == "given" else ""
        usage = f"```sh\ndkd translate FOLDER text.txt{options}\n```\n\n`bank/` has your images' features and captions."
        return replace(
            info, title=f"{info.title}, with retrieved images", models={**info.models, **models}, usage=usage
        )


@dataclass(frozen=True)
class _Collator(Collator):
    """Adds the retrieved features to a batch of pairs."""

    pairs: PairCollator
    bank: Bank
    tokenizer: Any

    def __call__(self, samples: Sequence[Sample], shapes: Shapes | None = None) -> list[Direction]:
        (direction,) = self.pairs(samples)  # A student that retrieves has one direction, and no fixed shapes.
        slots = []
        for sample in samples:
            hits = Hits.stored_in(sample.arrays)
            slots.append(self.bank.slots(hits, self.tokenizer, sample.record["source"].strip()))
        return [direction._replace(context=Memory.of(slots, direction.source.packing.is_token.shape[1]))]


class RetrievingStudent(TranslationStudent):
    """Fuses the retrieved features into the encoder's output, before the decoder reads it."""

    def __init__(self, recipe: TranslationRecipe, assets: Assets, bank: Bank) -> None:
        super().__init__(recipe, assets)
        self.bank = bank
        self.fusion = Fusion(bank.way, bank.features.shape[1], recipe.student.width, recipe.student.heads)

    def _states_for_decoder(self, states: torch.Tensor, direction: Direction) -> torch.Tensor:
        packing = direction.source.packing
        return packing.from_grid(self.fusion(packing.to_grid(states), packing.is_token, direction.context))

    def flops(self, batch: list[Direction]) -> int:
        """Adds the fusion's main projections to the translator's FLOPs. The batch has only the forward direction."""
        fusion = self.fusion
        token_count = batch[0].source.packing.token_count
        slot_count = int(batch[0].context.is_slot.sum())
        total = super().flops(batch) + token_count * flops_per_token(fusion.query, fusion.leave, fusion.gate)
        return total + slot_count * flops_per_token(fusion.enter, fusion.key, fusion.value)

    def collator(self) -> Any:
        return _Collator(super().collator(), Bank.load(self.bank.folder), self.vocabulary.tokenizer)

    def _make_translator(self, beam: int) -> RetrievingTranslator:
        plain = super()._make_translator(beam)
        return RetrievingTranslator(plain.model, plain.tokenizer, plain.targets, self.fusion, self.bank)
