"""Translation, as the engine sees it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from dkd import hub
from dkd.download import DownloadError, get_corpus
from dkd.errors import UserError
from dkd.lines import read_lines
from dkd.storage import write_text
from dkd.task import Assets, ByTokens, Fields, Origin, Part, Record, Scores, Splits, Task
from dkd.tasks.translation import batch, metrics, overlap, public
from dkd.tasks.translation.corpus import Corpus
from dkd.tasks.translation.part import Pairs
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.student import REVERSE, TranslationStudent
from dkd.tasks.translation.translator import CHUNK, Translator

if TYPE_CHECKING:
    from dkd.analyst import Analyst

_LINES_TO_CHECK = 1000
_USAGE = """\
```python
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(FOLDER), AutoModelForSeq2SeqLM.from_pretrained(FOLDER)
output = model.generate(**tokenizer("A dog runs on the beach.", return_tensors="pt"))
print(tokenizer.decode(output[0], skip_special_tokens=True))
```"""


class Translation(Task[TranslationRecipe]):
    recipe_type = TranslationRecipe
    metric = "bleu"
    records_at_a_time = CHUNK

    @cached_property
    def corpus(self) -> Corpus:
        data = self.recipe.data
        if data.root:
            return Corpus(data.root, data.source, data.target, "Check data.root and the names of the splits.")
        root = Path("data", "sample/translation" if data.corpus == "sample" else str(data.corpus)).resolve()
        return Corpus(root, data.source, data.target, "Run `dkd fetch RECIPE`, or set data.root to your copy.")

    @cached_property
    def pairs(self) -> Pairs:
        return Pairs(self.recipe, self.corpus, self.splits())

    def fetch(self) -> None:
        if self.recipe.cache.url:  # It holds all that a student starts from.
            return
        data = self.recipe.data
        self.pairs.generate_sample()
        if self.pairs.lacks_own_corpus() and data.corpus in public.CORPORA:
            try:
                get_corpus(data.corpus, public.CORPORA[data.corpus], self.corpus.root)
            except DownloadError as error:
                raise UserError(
                    f"{error}\nIf you have a copy of {data.corpus}, add data.root=DIR (with make: "
                    'ARGS="data.root=DIR"). To try dkd with no download, run `dkd run translation/smoke`.'
                ) from None
        for file in self.pairs.files():
            self.corpus.file(*file)
        for name in self.pairs.models().values():
            hub.fetch(name)

    def inputs(self) -> list[Path]:
        if self.recipe.cache.url:
            return []
        return [
            *(self.corpus.file(*file) for file in self.pairs.files()),
            *map(hub.locate, self.pairs.models().values()),
        ]

    def corpus_sizes(self) -> dict[str, int]:
        if not any(self.corpus.find(*file) for file in self.pairs.files()):
            return {}
        return {split: sum(1 for _ in self.read(split)) for split in (self.splits().train, *self.splits().evaluated)}

    def splits(self) -> Splits:
        return Splits(self.recipe.data.train, self.recipe.data.validation, tuple(self.recipe.data.test))

    def read(self, split: str) -> Iterator[Record]:
        return self.corpus.pairs(split)

    def parts(self) -> list[Part]:
        return [self.pairs]

    def cache_name(self) -> tuple[str, object]:
        data = self.recipe.data
        corpus = data.root.name if data.root else data.corpus
        return f"{corpus}-{data.source}-{data.target}-{Path(self.recipe.teacher.model).name}", self.pairs.settings()

    def weights(self) -> dict[str, float]:
        directions = ("", REVERSE) if self.recipe.student.bidirectional else ("",)
        return {term + direction: weight for direction in directions for term, weight in self.recipe.loss if weight}

    def weights_at(self, done: float) -> dict[str, float]:
        decay = self.recipe.train.nst_decay
        left = max(0, 1 - done / decay) if decay else 1
        weights = {term: weight * left if term.startswith("nst") else weight for term, weight in self.weights().items()}
        return {term: weight for term, weight in weights.items() if weight} or weights  # A step needs some term.

    def training_fields(self, stored: Fields) -> Fields:
        sides = batch.SIDES[: 1 + self.recipe.student.bidirectional] if self.recipe.loss.nst else ()
        fields = [batch.field_name(side, self.recipe.cache.store) for side in sides]
        if not set(fields) <= set(stored[self.pairs.name]):
            raise UserError(
                f"loss.nst={self.recipe.loss.nst} needs the teacher's outputs, and this cache has none. "
                "Set loss.nst=0, or build a cache with cache.store=embeddings or cache.store=matrices."
            )
        return {self.pairs.name: fields}

    def fields_for(self, terms: Collection[str], fields: Fields) -> Fields:
        return fields if "nst" in terms else {self.pairs.name: []}

    def overlap(self, assets: Assets, training: Iterable[Record], scored: Iterable[Record]) -> np.ndarray:
        if not self.recipe.data.exclude_overlap:
            return super().overlap(assets, training, scored)
        return overlap.overlap(assets[self.pairs.name], training, scored)

    def batching(self) -> ByTokens:
        return ByTokens(self.recipe.train.batch_tokens)

    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        """CE is a mean over the tokens after `<s>`, and NST a mean over sentences."""
        source, target = (lengths - 1).sum(axis=0).tolist()
        return {"ce": target, "nst": examples, "ce" + REVERSE: source, "nst" + REVERSE: examples}

    def student(self, assets: Assets) -> TranslationStudent:
        return TranslationStudent(self.recipe, assets[self.pairs.name])

    def validation_scores(self) -> list[str]:
        return ["bleu", "bleu_lc_tok", "chrf"]

    def check_scores(self, records: Iterable[Record] | None = None) -> None:
        data = self.recipe.data
        if records is None:
            path = self.corpus.find(data.validation, data.target)
            references = list(islice(read_lines(path), _LINES_TO_CHECK)) if path else []
        else:
            references = [record["target"] for record in islice(records, _LINES_TO_CHECK)]
            metrics.warn_if_tokenised(references, f"{data.validation}.{data.target}")
        metrics.Scorer(data.target, references)

    def evaluation_fields(self) -> Fields:
        return {self.pairs.name: []}

    def load_export(self, folder: Path, device: torch.device) -> Translator:
        translator = Translator.load(folder, device).into(self.recipe.data.target)
        translator.search_with(self.recipe.decode.beam, self.recipe.decode.length_penalty)
        return translator

    def score(self, records: Sequence[Record], predictions: Sequence[str]) -> Scores:
        return metrics.score(predictions, [record["target"] for record in records], self.recipe.data.target)

    def write_predictions(self, folder: Path, split: str, predictions: Sequence[str]) -> None:
        write_text(folder / f"{split}.{self.recipe.data.target}.txt", "".join(f"{line}\n" for line in predictions))

    def show(self, record: Record, prediction: str) -> dict[str, str]:
        return {"source": record["source"], "student": prediction, "reference": record["target"]}

    def origin(self) -> Origin:
        data, teacher = self.recipe.data, self.recipe.teacher
        models = {"teacher": teacher.model if self.recipe.loss.nst else None, "vocabulary": teacher.model}
        models["embedding"] = (teacher.embedding or teacher.model) if self.recipe.student.pretrained_embedding else None
        way = "between {} and {}" if self.recipe.student.bidirectional else "from {} into {}"
        return Origin(f"A translator {way.format(data.source, data.target)}", models, data.corpus, _USAGE)

    def analyst(self) -> "Analyst":
        from dkd.tasks.translation.analyst import TranslationAnalyst

        return TranslationAnalyst(self.recipe)
