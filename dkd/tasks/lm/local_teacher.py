"""Has a teacher that runs in this process write replies, and takes its distributions while it does."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dkd.api import Generation, Model, ModelInfo, Source, UserError, load_generation_config, log, source_of_model
from dkd.tasks.lm.checks import vocabulary_size
from dkd.tasks.lm.context import TeacherContext
from dkd.tasks.lm.decoding.drafts import Request
from dkd.tasks.lm.decoding.sampling import GREEDY, Sampling
from dkd.tasks.lm.generation import teacher_writer
from dkd.tasks.lm.loading import load_teacher
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.taken_targets import no_targets, with_stamp
from dkd.tasks.lm.target_format import TARGET_STORE, TargetEncoder, TargetFormat, Targets
from dkd.tasks.lm.text_teacher import ChatRequest, TextReply, TextTeacher
from dkd.tasks.lm.tokens import Encoder
from dkd.tasks.lm.views import encode_opening, load_teacher_reader


def write_replies(
    recipe: LmRecipe,
    encoder: Encoder,
    requests: Sequence[Request],
    sampling: Sampling,
    target_format: TargetFormat | None,
    device: torch.device,
) -> Generator[tuple[int, Generation, Targets | None], None, None]:
    """Yields each request's index and reply as that ends, with its targets if there is a `target_format`.

    A reply that is cut gets targets only under `teacher.generate`, since it is otherwise left out.
    """
    teacher = load_teacher(recipe, device)
    vocab_size = vocabulary_size(recipe, encoder.tokenizer)
    writer = teacher_writer(teacher.model, encoder.stop_token_ids, vocab_size, recipe, device)

    with closing(writer.stream(requests, sampling, keeps_states=target_format is not None)) as replies:
        for index, reply, hidden_states in replies:
            is_kept = not reply.is_cut or recipe.teacher.generate
            if target_format is None or hidden_states is None or not is_kept:
                yield index, reply, None
                continue
            ids = requests[index].prompt_ids + reply.token_ids
            target_encoder = TargetEncoder(target_format, vocab_size, ids, labels=len(reply.token_ids))
            _encode_states(teacher, hidden_states, target_encoder)
            yield index, reply, target_encoder.targets


@torch.inference_mode()
def _encode_states(teacher: CausalModel, hidden_states: torch.Tensor, target_encoder: TargetEncoder) -> None:
    """Applies the output layer to a reply's hidden states of [tokens, width], in the blocks that a pass would have."""
    for logits in teacher.output.logits(hidden_states, teacher.model.get_output_embeddings()):
        target_encoder.add(logits)


class LocalTeacher(TextTeacher):
    """Answers chats with `teacher.model`, for the training split or for the scored ones.

    With `takes_targets`, each reply also has the teacher's distributions, for a student with the same tokenizer.
    """

    def __init__(
        self, recipe: LmRecipe, context: TeacherContext, *, is_training: bool, takes_targets: bool = False
    ) -> None:
        self.recipe = recipe
        self.context = context
        self.name = recipe.teacher.model
        self.is_training = is_training
        self.target_format = TargetFormat.while_generating(recipe, is_training=is_training) if takes_targets else None
        self.dtypes = {TARGET_STORE.probs_name: "float32"}  # They then serve any `cache.dtype`.

    def settings(self) -> dict[str, Any]:
        teacher = self.recipe.teacher
        sampling_keys = teacher.replies.sampling_keys(is_training=self.is_training)
        settings = {f"teacher.replies.{name}": value for name, value in sampling_keys.items()}
        return settings | {"teacher.precision": teacher.precision, "teacher.replies.max_tokens": teacher.reply_tokens}

    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns the teacher's files, which also have its own settings for sampling and its stop tokens."""
        return {"teacher.model": source_of_model(self.name, required=required)}

    def models(self) -> list[Model]:
        return [Model(self.name)]

    def info(self, device: torch.device) -> ModelInfo:
        return ModelInfo.of(load_teacher(self.recipe, device).model, self.name)

    def empty_arrays(self) -> dict[str, np.ndarray]:
        return no_targets()

    @cached_property
    def sampling(self) -> Sampling:
        """The model's own settings for sampling, with those that the recipe gives in their place."""
        keys = self.recipe.teacher.replies.sampling_keys(is_training=self.is_training)
        if keys["temperature"] == 0:
            return GREEDY
        own_sampling = Sampling.of(load_generation_config(self.name))
        return replace(own_sampling, **{name: value for name, value in keys.items() if value is not None})

    def check(self) -> None:
        opening = encode_opening(self.context, self._reader)
        replies = self.recipe.teacher.replies
        positions = self._reader.settings.max_tokens
        if self.context.has_messages and len(opening) + replies.max_tokens > positions:
            raise UserError(
                f"The teacher's context has {len(opening):,} of the {positions:,} tokens that {self.name} reads, which "
                "leaves no room for teacher.replies.max_tokens. Lower that, or shorten the context."
            )
        if not self.is_training:
            return

        if not self.sampling.temperature and (replies.count > 1 or replies.top_p is not None):
            key = "count" if replies.count > 1 else "top_p"
            raise UserError(
                f"{self.name} writes greedily by its own settings, and teacher.replies.{key} needs sampling. Set "
                "teacher.replies.temperature."
            )
        log.debug(f"The teacher's prompts begin with about {len(opening):,} tokens. It writes with {self.sampling}.")

    def check_request(self, request: ChatRequest, location: str) -> None:
        self._prompt_ids(request, location)

    def stream(
        self, requests: Sequence[ChatRequest], device: torch.device
    ) -> Generator[tuple[int, TextReply], None, None]:
        reader = self._reader
        token_requests = []
        for request in requests:
            prompt_ids = self._prompt_ids(request)
            room = reader.settings.max_tokens - len(prompt_ids) if prompt_ids else 0
            limit = max(0, min(self.recipe.teacher.reply_tokens, room))
            token_requests.append(Request(prompt_ids, limit, request.seed))

        with closing(
            write_replies(self.recipe, reader, token_requests, self.sampling, self.target_format, device)
        ) as replies:
            for index, reply, targets in replies:
                arrays = {}
                if targets and self.target_format:
                    arrays = with_stamp(targets, self.target_format, token_requests[index].prompt_ids)
                yield index, TextReply(reader.reply_text(reply.token_ids), not reply.is_cut, arrays, reply.token_ids)

    def _prompt_ids(self, request: ChatRequest, location: str = "A chat") -> list[int]:
        record = request._asdict() | {"loss_start": len(request.messages), "location": location}
        record["has_text_prompt"] = request.is_plain or self._reader.template is None
        return self._reader.prompt(record)

    @cached_property
    def _reader(self) -> Encoder:
        return load_teacher_reader(self.recipe)
