"""A trained network with its tokenizer and answers, and the export that it is saved as."""

import shutil
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from dkd import standalone
from dkd.errors import UserError
from dkd.images.regions import EXTRACTOR, FeatureKind
from dkd.io.rows import read_json
from dkd.sdk.data import Record
from dkd.sdk.models.exports import DESCRIPTION, Export
from dkd.tasks.vqa.data.batch import Example, examples, pack, stack
from dkd.tasks.vqa.data.columns import TRAINED_IMAGES
from dkd.tasks.vqa.data.questions.answers import ANSWERS, read_answers, write_answers
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.blip.network import BlipStudent
from dkd.tasks.vqa.models.drawing import NEUTRAL_QUESTION
from dkd.tasks.vqa.models.network import Network, Outputs
from dkd.tasks.vqa.models.visualbert import VisualBert
from dkd.tasks.vqa.recipe import TRAIN, Architecture
from dkd.weights import placement

CODE = "vqa_student"
"""An export's copy of the package `standalone`."""
AnyNetwork = Network | VisualBert | BlipStudent
Prediction = dict[str, list[dict[str, Any]]]
"""An image's answers in each language, as the VQA server takes them."""


def single_stream(architecture: Architecture) -> type[VisualBert]:
    """The baseline of that name."""
    if architecture == "visualbert":
        return VisualBert
    from dkd.tasks.vqa.models.vl_bert import VlBert

    return VlBert


class Description(Export):
    """Version 1 has a student's LXMERT at the top of the folder, and no code."""

    NEWEST_VERSION = 2

    task: str = "vqa"
    languages: list[str]
    """Those that it was trained on."""
    regions: FeatureKind
    max_words: int
    architecture: Architecture = "lxmert"
    has_text_encoder: bool
    started_from: str | None = None
    """The digest of the LXMERT checkpoint that was fine-tuned."""


@dataclass
class VqaPredictor:
    network: AnyNetwork
    tokenizer: Any
    answers: list[str]
    languages: Sequence[str] = ()
    """Those to answer in."""
    dtype: torch.dtype = torch.float32
    batch_size: int = 256
    kind: FeatureKind | None = None
    """Of an export, like `trained_images`."""
    trained_images: Container[str] = ()
    device: torch.device = field(init=False)

    def __post_init__(self) -> None:
        self.device = next(self.network.eval().parameters()).device

    def run(self, records: Sequence[Record], asked: list[list[str]], counts: Counter[str]) -> Iterator[Outputs]:
        """The outputs for the questions that are asked of each record's image, in order, a batch at a time."""
        return self.run_on(self.see(records), asked, counts)

    def see(self, records: Sequence[Record]) -> torch.Tensor:
        arrays = (stack(record[name] for record in records).to(self.device) for name in ("features", "boxes"))
        with self._computing():
            return self.network.see(*arrays)

    def run_on(self, objects: torch.Tensor, asked: list[list[str]], counts: Counter[str]) -> Iterator[Outputs]:
        images = [image for image, questions in enumerate(asked) for _ in questions]
        ids = [self.tokenizer.backend_tokenizer.encode(text).ids for questions in asked for text in questions]
        counts["unknown tokens"] += sum(question.count(self.tokenizer.unk_token_id) for question in ids)
        for start in range(0, len(ids), self.batch_size):
            text = pack(ids[start : start + self.batch_size])
            shown, which = torch.tensor(images[start : start + self.batch_size]).unique(return_inverse=True)
            text = text.grouped(which.numpy()) if isinstance(self.network, BlipStudent) else text
            with self._computing():
                outputs = self.network(objects[shown], text.to(self.device), which.to(self.device))
            yield outputs._make(tensor.float().cpu() for tensor in outputs)

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.softmax(dim=-1) if isinstance(self.network, BlipStudent) else logits.sigmoid()

    def neutral_scores(self, record: Record) -> torch.Tensor | None:
        """For `attention_of`, where the network needs them."""
        if not isinstance(self.network, BlipStudent):
            return None
        return next(self.run([record], [[NEUTRAL_QUESTION]], Counter())).scores[0]

    def boxes(self, stored: np.ndarray) -> np.ndarray:
        """Of the regions that the outputs' scores are for."""
        return self.network.boxes(stored) if isinstance(self.network, BlipStudent) else stored

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            yield

    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[Prediction]:
        if self.kind and "kind" in records[0]:  # They come from a corpus, and not from the student's own cache.
            self.kind.refuse_other(FeatureKind(**records[0]["kind"]))
            self._refuse_trained_images(records)
        asked: list[list[Example]] = [examples(record, self.languages) for record in records]
        batches = self.run(records, [[example.text for example in image] for image in asked], counts)
        best = iter([place for outputs in batches for place in outputs.logits.argmax(dim=1).tolist()])
        predictions: list[Prediction] = [{} for _ in records]
        for record, image, prediction in zip(records, asked, predictions, strict=True):
            for example in image:
                asked_id = record["questions"][example.question]["id"]
                answer = {"question_id": asked_id, "answer": self.answers[next(best)]}
                prediction.setdefault(example.language, []).append(answer)
        return predictions

    def _refuse_trained_images(self, records: Sequence[Record]) -> None:
        for record in records:
            if record["split"] != TRAIN and record["image"] in self.trained_images:
                raise UserError(
                    f"The split {record['split']} has the image {record['image']}, which the student was trained on. "
                    "Leave such images out, or choose another --split. If it is another image, give it another id. "
                    "If the splits are meant to share images, set data.split_by=question."
                )

    def save(self, folder: Path, description: Description, extractor: Path) -> None:
        self.network.save(folder, self.answers)
        (folder / CODE).mkdir()
        for module in Path(standalone.__file__).parent.glob("*.py"):
            shutil.copyfile(module, folder / CODE / module.name)
        self.tokenizer.save_pretrained(folder)
        if extractor.is_dir():
            shutil.copytree(extractor, folder / EXTRACTOR, symlinks=True)  # A stranger's link brings in no file.
        write_answers(folder, self.answers)
        description.write(folder / DESCRIPTION)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        description, name = Description.of(folder), str(folder.resolve())
        network: AnyNetwork
        if description.architecture == "lxmert":
            network = Network.load(name, has_text_encoder=description.has_text_encoder)
        else:
            kind = BlipStudent if description.architecture == "blip" else single_stream(description.architecture)
            network = kind.load(name)
        answers = read_answers(folder / ANSWERS)
        if len(answers) != network.answers:
            raise UserError(f"{folder / ANSWERS} does not fit the export's head. Copy the export again, whole.")
        if not (folder / "tokenizer.json").is_file():  # transformers would make one that knows no word.
            raise UserError(f"{folder} lacks its tokenizer (tokenizer.json). Copy the export again, whole.")
        tokenizer, images = backbones.tokenizer_in(folder), set(read_json(folder / TRAINED_IMAGES))
        return cls(
            placement.place(network, device), tokenizer, answers, kind=description.regions, trained_images=images
        )
