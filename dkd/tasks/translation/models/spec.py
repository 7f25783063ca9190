"""How a translator is batched, weighted, built and loaded."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dkd.errors import UserError
from dkd.models.translator import CHUNK, Translator
from dkd.task import Assets, ByTokens, CardInfo, Fields, StudentSpec
from dkd.tasks.translation.data.batch import PAIRS, field_name
from dkd.tasks.translation.models.student import REVERSE, TranslationStudent
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.outputs import column_name, taught_sides

_USAGE = """\
```python
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(FOLDER), AutoModelForSeq2SeqLM.from_pretrained(FOLDER)
output = model.generate(**tokenizer("A dog runs on the beach.", return_tensors="pt"))
print(tokenizer.decode(output[0], skip_special_tokens=True))
```"""


@dataclass
class TranslationStudentSpec(StudentSpec):
    eval_batch_size = CHUNK

    recipe: TranslationRecipe

    def build(self, assets: Assets) -> TranslationStudent:
        return TranslationStudent(self.recipe, assets[PAIRS])

    def load_export(self, folder: Path, device: torch.device) -> Translator:
        translator = Translator.load(folder, device).into(self.recipe.data.target)
        translator.search_with(self.recipe.decode.beam, self.recipe.decode.length_penalty)
        return translator

    def batching(self) -> ByTokens:
        return ByTokens(self.recipe.train.batch_tokens)

    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        """CE is a mean over the tokens after `<s>`, and NST a mean over sentences."""
        source, target = (lengths - 1).sum(axis=0).tolist()
        return {"ce": target, "nst": examples, "ce" + REVERSE: source, "nst" + REVERSE: examples}

    def weights(self) -> dict[str, float]:
        directions = ("", REVERSE) if self.recipe.student.bidirectional else ("",)
        return {term + direction: weight for direction in directions for term, weight in self.recipe.loss if weight}

    def weights_at(self, done: float) -> dict[str, float]:
        decay = self.recipe.train.nst_decay
        left = max(0, 1 - done / decay) if decay else 1
        weights = {term: weight * left if term.startswith("nst") else weight for term, weight in self.weights().items()}
        return {term: weight for term, weight in weights.items() if weight} or weights  # A step needs some term.

    def training_fields(self, stored: Fields) -> Fields:
        recipe = self.recipe
        if recipe.loss.nst and recipe.cache.store == "text":
            raise UserError(
                f"loss.nst={recipe.loss.nst} needs the teacher's outputs, and cache.store=text keeps none. "
                "Set loss.nst=0, or cache.store=embeddings or cache.store=matrices."
            )
        outputs = {column_name(recipe, side): [field_name(side, recipe.cache.store)] for side in taught_sides(recipe)}
        return {PAIRS: [], **outputs}

    def fields_for(self, terms: Collection[str], fields: Fields) -> Fields:
        return fields if "nst" in terms else {PAIRS: []}

    def card_info(self) -> CardInfo:
        data, teacher = self.recipe.data, self.recipe.teacher
        models = {"teacher": teacher.model if self.recipe.loss.nst else None, "vocabulary": teacher.model}
        models["embedding"] = (teacher.embedding or teacher.model) if self.recipe.student.pretrained_embedding else None
        way = "between {} and {}" if self.recipe.student.bidirectional else "from {} into {}"
        return CardInfo(f"A translator {way.format(data.source, data.target)}", models, data.corpus, _USAGE)
