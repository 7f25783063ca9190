"""Any `transformers` image-text-to-text model as a teacher. It gives only its answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from dkd.api import DTYPES, Model, Progress, explain_load_errors, load_model
from dkd.images.pixels import open_photograph
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.accuracy import normalize
from dkd.tasks.vqa.teachers.base import MAX_LOG_ODDS, Reading, Teacher, TeacherContext

FREE_ANSWER = "free_answer"
"""This note of a reading has the normal form of what the model wrote."""
_MAX_ANSWER_TOKENS = 12


@dataclass
class _LazyImage:
    """A photograph that is encoded only when the model answers the first question about it."""

    path: Path
    features: Any = None
    """The image encoder's output, once the first question has computed it."""


class ImageTextTeacher(Teacher):
    """Has the model write a short answer to each question, and finds that answer in the list."""

    description = "an image-text-to-text model"
    reads = "pixels"
    array_names = ("logits",)
    read_array_names = ()

    def __init__(self, context: TeacherContext) -> None:
        super().__init__(context)
        self.dtype = DTYPES[context.recipe.teacher.precision]

        # Of the listed answers that have one normal form, the first stands for them all.
        self.answer_ids_by_normal_form: dict[str, int] = {}
        for answer_id, answer in enumerate(context.answers):
            self.answer_ids_by_normal_form.setdefault(normalize(answer), answer_id)

    @cached_property
    def processor(self) -> Any:
        folder = Model(self.context.name).locate()
        with explain_load_errors(self.context.name, self.description):
            return AutoProcessor.from_pretrained(folder, trust_remote_code=False)

    @cached_property
    def model(self) -> Any:
        return load_model(
            AutoModelForImageTextToText,
            self.context.name,
            new="pooler",
            dtype=self.dtype,
            device=self.context.device,
            role=self.description,
        )

    def array_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"logits": (len(self.context.answers),)}

    def encode_images(self, records: Sequence[ImageRecord]) -> list[_LazyImage]:
        return [_LazyImage(record["path"]) for record in records]

    def read(self, images: Sequence[_LazyImage], questions_by_image: list[list[str]]) -> list[Reading]:
        return [Reading({FREE_ANSWER: answer}) for answer in self.answer_freely(images, questions_by_image)]

    def best_answer(self, reading: Reading) -> str:
        """Returns the model's answer, in the list's spelling if the list has it."""
        answer_id = self._answer_id(reading)
        return reading.notes[FREE_ANSWER] if answer_id is None else self.context.answers[answer_id]

    def logits(self, reading: Reading) -> np.ndarray:
        """Gives all the probability to the listed answer with the same normal form as the model's, if there is one."""
        log_odds = np.full(len(self.context.answers), -MAX_LOG_ODDS, np.float32)
        answer_id = self._answer_id(reading)
        if answer_id is not None:
            log_odds[answer_id] = MAX_LOG_ODDS
        return log_odds

    def count_unusual(self, question: str, reading: Reading, counts: Counter[str]) -> None:
        if self._answer_id(reading) is None:
            counts["teacher's answers outside the list"] += 1

    def _answer_id(self, reading: Reading) -> int | None:
        return self.answer_ids_by_normal_form.get(reading.notes[FREE_ANSWER])

    def answer_freely(self, images: Sequence[_LazyImage], questions_by_image: list[list[str]]) -> list[str]:
        """Returns each answer's normal form. It asks one question at a time, since models differ in their padding."""
        answers = []
        for image, questions in zip(images, questions_by_image, strict=True):
            photograph = open_photograph(image.path)
            with self._reusing_image_features(image):
                answers += [normalize(self._generate_answer(photograph, question)) for question in questions]
        return answers

    @torch.no_grad()
    def _generate_answer(self, photograph: Image.Image, question: str) -> str:
        """Returns the first line of what the model writes, by greedy decoding."""
        prompt = self._build_prompt(question)
        options = {}
        bos_token = self.processor.tokenizer.bos_token
        if bos_token and prompt.startswith(bos_token):  # The chat template has added it, so the tokenizer must not.
            options["add_special_tokens"] = False
        inputs = self.processor(text=prompt, images=[photograph], return_tensors="pt", **options)
        inputs = inputs.to(self.context.device, self.dtype)

        (output_ids,) = self.model.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=_MAX_ANSWER_TOKENS)
        Progress.moved()

        # A decoder-only model returns the prompt before its answer. An encoder-decoder does not.
        prompt_ids = inputs["input_ids"][0]
        if torch.equal(output_ids[: len(prompt_ids)], prompt_ids):
            output_ids = output_ids[len(prompt_ids) :]
        text = self.processor.decode(output_ids, skip_special_tokens=True)
        first_line, _, _ = text.strip().partition("\n")
        return first_line

    def _build_prompt(self, question: str) -> str:
        """Puts a question into `teacher.prompt`, and that into the model's chat template if it has one."""
        # A special token in a user's question is removed, so that `<image>` cannot stand for a second image.
        for token in self.processor.tokenizer.added_tokens_decoder.values():
            if token.special:
                question = question.replace(token.content, " ")

        prompt = self.context.recipe.teacher.prompt.replace("{question}", question)
        if not self.processor.chat_template:
            return prompt
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
        return self.processor.apply_chat_template(messages, add_generation_prompt=True)

    @contextmanager
    def _reusing_image_features(self, image: _LazyImage) -> Iterator[None]:
        """Makes the model, inside the block, encode the image only once for all the questions about it.

        `get_image_features` is where `transformers` runs an image encoder. A model that lacks that method encodes the
        image anew for each question.
        """
        base_model = self.model.base_model
        get_image_features = getattr(base_model, "get_image_features", None)
        if get_image_features is None:
            yield
            return

        @wraps(get_image_features)  # `generate` reads its signature.
        def get_cached_features(*args: Any, **kwargs: Any) -> Any:
            if image.features is None:
                image.features = get_image_features(*args, **kwargs)
            # The model gets a copy, in case it replaces a field of the output.
            return copy(image.features)

        base_model.get_image_features = get_cached_features
        try:
            yield
        finally:
            del base_model.get_image_features  # This uncovers the class's own method again.
