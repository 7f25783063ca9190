"""Any `transformers` image-text-to-text model as a teacher. It gives only its answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from dkd.images.pixels import open_photograph
from dkd.reporting.progress import Progress
from dkd.sdk.data import Record
from dkd.sdk.models import hub
from dkd.sdk.models.pretrained import load_weights, loading
from dkd.sdk.nn.precision import DTYPES
from dkd.tasks.vqa.metrics.accuracy import normalize
from dkd.tasks.vqa.teachers.base import IMPOSSIBLE, Setting, Taught, Teacher

_LONGEST_ANSWER = 12


@dataclass
class _Photograph:
    path: Path
    features: Any = None
    """The image encoder's output, from the first question on."""


class ImageTextTeacher(Teacher):
    title, reads, outputs = "an image-text-to-text model", "pixels", ("logits",)

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        folder, self.dtype = hub.locate(setting.name), DTYPES[setting.recipe.teacher.precision]
        with loading(setting.name, self.title):
            self.processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            kind = transformers.AutoModelForImageTextToText
            self.model = load_weights(kind, folder, config, dtype=self.dtype, device=setting.device)
        self.places = {normalize(answer): place for place, answer in reversed(list(enumerate(setting.answers)))}

    def see(self, records: Sequence[Record]) -> list[_Photograph]:
        return [_Photograph(record["path"]) for record in records]

    def answer(self, images: Sequence[_Photograph], asked: list[list[str]], counts: Counter[str]) -> Taught:
        """It is certain of the list's answer that has the same normal form as its own, if there is one."""
        answers = self.answer_freely(images, asked)
        logits = np.full((len(answers), len(self.setting.answers)), IMPOSSIBLE, np.float32)
        for question, answer in enumerate(answers):
            if (place := self.places.get(answer)) is None:
                counts["teacher's answers outside the list"] += 1
            else:
                logits[question, place], answers[question] = -IMPOSSIBLE, self.setting.answers[place]
        return Taught(answers, {"logits": logits})

    def answer_freely(self, images: Sequence[_Photograph], asked: list[list[str]]) -> list[str]:
        """One question at a time, since models differ in how they take padding."""
        answers = []
        for image, questions in zip(images, asked, strict=True):
            photograph = open_photograph(image.path)
            with self._encoding_once(image):
                answers += [normalize(self._generate(photograph, question)) for question in questions]
        return answers

    @torch.no_grad()
    def _generate(self, photograph: Any, question: str) -> str:
        text = self.setting.recipe.teacher.prompt.replace("{question}", self._as_text(question))
        if self.processor.chat_template:
            chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
            text = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        first = self.processor.tokenizer.bos_token
        special = {"add_special_tokens": False} if first and text.startswith(first) else {}
        inputs = self.processor(text=text, images=[photograph], return_tensors="pt", **special)
        inputs = inputs.to(self.setting.device, self.dtype)
        (ids,) = self.model.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=_LONGEST_ANSWER)
        Progress.moved()
        prompt = inputs["input_ids"][0]
        new = ids[len(prompt) :] if torch.equal(ids[: len(prompt)], prompt) else ids  # An encoder-decoder's is all new.
        return self.processor.decode(new, skip_special_tokens=True).strip().partition("\n")[0]

    def _as_text(self, question: str) -> str:
        """An `<image>` in a user's question must not stand for a second image."""
        for token in self.processor.tokenizer.added_tokens_decoder.values():
            question = question.replace(token.content, " ") if token.special else question
        return question

    @contextmanager
    def _encoding_once(self, image: _Photograph) -> Iterator[None]:
        """`get_image_features` is where `transformers` runs an image encoder. A model without it runs its own anew."""
        base = self.model.base_model
        if (encode := getattr(base, "get_image_features", None)) is None:
            yield
            return

        @wraps(encode)  # `generate` reads its signature.
        def remembered(*arguments: Any, **options: Any) -> Any:
            if image.features is None:
                image.features = encode(*arguments, **options)
            return copy(image.features)

        base.get_image_features = remembered
        try:
            yield
        finally:
            del base.get_image_features
