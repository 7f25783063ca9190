"""A trained network together with its tokenizer and its answer list, and the export that they are saved as."""

import shutil
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Self

import torch

from dkd.api import Export, ModelInfo, UserError, load_tokenizer, place, read_json
from dkd.images.regions import EXTRACTOR, FeatureKind
from dkd.standalone import model as standalone_model
from dkd.tasks.vqa.data.batch import examples_of, pack_questions, stack_padded
from dkd.tasks.vqa.data.columns import TRAINED_IMAGES
from dkd.tasks.vqa.data.questions.answers import ANSWERS_FILE, read_answers, write_answers
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.predictions import Prediction, build_prediction
from dkd.tasks.vqa.models.base import Outputs, VqaNetwork
from dkd.tasks.vqa.models.blip.network import BlipNetwork
from dkd.tasks.vqa.models.drawing import NEUTRAL_QUESTION
from dkd.tasks.vqa.models.lxmert.network import LxmertNetwork
from dkd.tasks.vqa.models.shipped import LazyExtractor, describe_parts, encode_stand_ins, questions_to_time
from dkd.tasks.vqa.models.single_stream import SingleStreamNetwork
from dkd.tasks.vqa.models.text import tokenize_in_batches
from dkd.tasks.vqa.models.visualbert import VisualBertNetwork
from dkd.tasks.vqa.recipe import TRAIN, Architecture

_CODE_FOLDER = "vqa_student"
"""The folder in an export that holds a copy of `dkd.standalone`, with which the student runs without dkd."""


class VqaExport(Export):
    """The description of an exported VQA student.

    An export of format version 1 has its LXMERT at the top of the folder, and no code.
    """

    NEWEST_VERSION = 2

    task: str = "vqa"
    languages: list[str]
    """The languages that the student was trained on."""
    regions: FeatureKind
    """The kind of features that it reads."""
    max_words: int
    architecture: Architecture = "lxmert"
    has_text_encoder: bool
    """Whether the student is an LXMERT with a text encoder in place of its language encoder."""
    started_from: str | None = None
    """The digest of the LXMERT checkpoint that was fine-tuned, if the student started from a whole one."""


@dataclass
class VqaPredictor:
    """Answers questions with a network, without gradients. A record here needs only its `features` and `boxes`."""

    network: VqaNetwork
    tokenizer: Any
    answers: list[str]
    languages: Sequence[str] = ()
    """The languages whose questions `predict` answers."""
    dtype: torch.dtype = torch.float32
    batch_size: int = 256
    """The most questions in one forward pass."""
    feature_kind: FeatureKind | None = None
    """The features that an exported student was trained on. `predict` refuses others."""
    trained_images: Container[str] = ()
    """The images that an exported student was trained on. `predict` refuses them outside the training split."""
    extractor: LazyExtractor | None = None
    """The model that computes a new photograph's regions, which counts towards the student's size and time."""
    export_folder: Path | None = None
    device: torch.device = field(init=False)

    def __post_init__(self) -> None:
        self.network.eval()
        self.device = next(self.network.parameters()).device

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        """Loads an exported student."""
        export = VqaExport.of(folder)
        network = _load_network(folder.resolve(), export)

        answers = read_answers(folder / ANSWERS_FILE)
        if len(answers) != network.num_answers:
            raise UserError(f"{folder / ANSWERS_FILE} does not fit the export's head. Copy the export again, whole.")
        if not (folder / "tokenizer.json").is_file():  # transformers would make a tokenizer that knows no word.
            raise UserError(f"{folder} lacks its tokenizer (tokenizer.json). Copy the export again, whole.")
        tokenizer = load_tokenizer(folder)
        trained_images = set(read_json(folder / TRAINED_IMAGES))

        network = place(network, device)
        return cls(
            network,
            tokenizer,
            answers,
            feature_kind=export.regions,
            trained_images=trained_images,
            extractor=LazyExtractor.saved_in(folder, device),
            export_folder=folder,
        )

    @property
    def info(self) -> ModelInfo:
        """The size of the whole student, with its extractor."""
        parts = [self.network, self.extractor.extractor.model] if self.extractor else [self.network]
        num_bytes = None
        if self.export_folder:
            num_bytes = sum(path.stat().st_size for path in self.export_folder.rglob("*.safetensors"))
        return describe_parts(parts, num_bytes, self.dtype, reads_photographs=self.extractor is not None)

    def save(self, folder: Path, export: VqaExport, extractor_folder: Path) -> None:
        """Writes an export. It includes the model that computes the features, if that is in `extractor_folder`."""
        self.network.save(folder, self.answers)
        self.tokenizer.save_pretrained(folder)
        write_answers(folder, self.answers)

        (folder / _CODE_FOLDER).mkdir()
        for module in Path(standalone_model.__file__).parent.glob("*.py"):
            shutil.copyfile(module, folder / _CODE_FOLDER / module.name)

        if extractor_folder.is_dir():
            # Links are copied as links, so that one in a stranger's cache cannot bring a file into the export.
            shutil.copytree(extractor_folder, folder / EXTRACTOR, symlinks=True)
        export.save(folder)

    def predict(self, records: Sequence[ImageRecord], counts: Counter[str]) -> list[Prediction]:
        """Answers each record's questions in each of the `languages`, and adds their unknown tokens to `counts`."""
        is_from_corpus = "kind" in records[0]  # Only `VqaData.read` adds this key. A cached record lacks it.
        if self.feature_kind and is_from_corpus:
            self.feature_kind.refuse_other(FeatureKind(**records[0]["kind"]))
            self._refuse_trained_images(records)

        examples_by_image = [examples_of(record, self.languages) for record in records]
        questions_by_image = []
        for image_examples in examples_by_image:
            questions_by_image.append([example.text for example in image_examples])
        # The answers come as one flat list, from which each image in turn takes as many as it has examples.
        answer_ids = iter(self.best_answer_ids(records, questions_by_image, counts))

        predictions = []
        for record, image_examples in zip(records, examples_by_image, strict=True):
            answers = [self.answers[answer_id] for answer_id in islice(answer_ids, len(image_examples))]
            predictions.append(build_prediction(record, image_examples, answers))
        return predictions

    def infer(self, records: Sequence[ImageRecord]) -> None:
        """Does the work that is timed: it encodes each photograph anew, and answers each question once."""
        if self.extractor:
            encode_stand_ins(self.extractor.extractor, records)
        self.best_answer_ids(records, [questions_to_time(record, self.languages) for record in records], Counter())

    def best_answer_ids(
        self, records: Sequence[ImageRecord], questions_by_image: list[list[str]], counts: Counter[str]
    ) -> list[int]:
        """Returns the index in `self.answers` of the best answer to each question, as one flat list.

        `questions_by_image` has a list of questions for each record's image. The result is in the same order. The
        number of tokens that the tokenizer does not know is added to `counts`.
        """
        answer_ids = []
        for outputs in self.run(records, questions_by_image, counts):
            answer_ids += outputs.logits.argmax(dim=1).tolist()
        return answer_ids

    def run(
        self, records: Sequence[ImageRecord], questions_by_image: list[list[str]], counts: Counter[str]
    ) -> Iterator[Outputs]:
        """Yields the outputs for the questions about each record's image: in order, a batch at a time, in fp32.

        The number of tokens that the tokenizer does not know is added to `counts`.
        """
        return self.run_on_image_states(self.encode_images(records), questions_by_image, counts)

    def encode_images(self, records: Sequence[ImageRecord]) -> torch.Tensor:
        """Returns the network's image states, with a row for each record."""
        features = stack_padded(record["features"] for record in records).to(self.device)
        boxes = stack_padded(record["boxes"] for record in records).to(self.device)
        with self._inference_context():
            return self.network.encode_images(features, boxes)

    def run_on_image_states(
        self, image_states: torch.Tensor, questions_by_image: list[list[str]], counts: Counter[str]
    ) -> Iterator[Outputs]:
        """Yields the outputs for the questions about images that `encode_images` has encoded, a batch at a time.

        `questions_by_image` has a list of questions for each row of `image_states`. The outputs are in that order, in
        fp32 and on the CPU. The number of tokens that the tokenizer does not know is added to `counts`.
        """
        for batch in tokenize_in_batches(self.tokenizer, questions_by_image, self.batch_size, counts):
            text = pack_questions(batch.input_ids)
            if self.network.groups_tokens_by_image:
                text = text.grouped_by_image(batch.question_images)
            image_indices = torch.from_numpy(batch.image_indices)
            question_images = torch.from_numpy(batch.question_images).to(self.device)

            with self._inference_context():
                outputs = self.network(image_states[image_indices], text.to(self.device), question_images)
            yield Outputs._make(tensor.float().cpu() for tensor in outputs)

    def neutral_scores(self, record: ImageRecord) -> torch.Tensor | None:
        """Returns the `NEUTRAL_QUESTION`'s attention scores for an image, or None if a picture does not need them."""
        if not self.network.has_attention_sinks:
            return None
        (outputs,) = self.run([record], [[NEUTRAL_QUESTION]], Counter())
        return outputs.attention_scores[0]

    @contextmanager
    def _inference_context(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            yield

    def _refuse_trained_images(self, records: Sequence[ImageRecord]) -> None:
        """Refuses an evaluation record whose image was in the student's training split."""
        for record in records:
            if record["split"] != TRAIN and record["image"] in self.trained_images:
                raise UserError(
                    f"The split {record['split']} has the image {record['image']}, which the student was trained on. "
                    "Leave such images out, or choose another --split. If it is another image, give it another id. "
                    "If the splits are meant to share images, set data.split_by=question."
                )


def single_stream_class(architecture: Architecture) -> type[SingleStreamNetwork]:
    """Returns the network class of the baseline `visualbert` or `vl-bert`."""
    if architecture == "visualbert":
        return VisualBertNetwork

    from dkd.tasks.vqa.models.vl_bert import VlBertNetwork

    return VlBertNetwork


def _load_network(folder: Path, export: VqaExport) -> VqaNetwork:
    if export.architecture == "lxmert":
        return LxmertNetwork.load(folder, has_text_encoder=export.has_text_encoder)
    if export.architecture == "blip":
        return BlipNetwork.load(folder)
    return single_stream_class(export.architecture).load(folder)
