"""Answers prompts with any causal model, for `dkd generate`."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dkd.api import Export, Model, UserError, load_tokenizer, local_device, resolve_model
from dkd.tasks.lm.generation import ReplyWriter, context_length
from dkd.tasks.lm.loading import Description, load_for_inference, make_encoder
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.recipe import LmDataConfig
from dkd.tasks.lm.records import RowRecord
from dkd.tasks.lm.tokens import Encoder

_CPU_BATCH_TOKENS = 16_384
_GPU_BATCH_TOKENS = 32_768


@dataclass(frozen=True)
class Responder:
    """Gives prompts the form that they have in training, and writes replies as validation does."""

    encoder: Encoder
    writer: ReplyWriter
    max_new_tokens: int

    @classmethod
    def load(cls, name: str, *, as_chat: bool | None, max_new_tokens: int) -> Self:
        """Loads a run's export, a model's folder or a hub model. `as_chat` is by default as an export was trained."""
        name = resolve_model(name)
        folder = Path(name)
        if Export.exists_in(folder):
            description = Description.of(folder)  # This refuses another task's export.
            as_chat = description.as_chat if as_chat is None else as_chat
        elif (folder / "run.json").exists():
            raise UserError(f"{name} is a run that has not finished. Run its command again, which resumes it.")
        elif not folder.is_dir():
            if folder.parent != Path() and folder.parent.is_dir():  # A mistyped path is not sent to the hub.
                raise UserError(f"{name} is not a folder. Give a run, a model's folder or a name on the Hub.")
            Model(name).fetch()

        tokenizer = load_tokenizer(name)
        device = local_device()
        model = load_for_inference(name, device).eval()
        with suppress(UserError):  # A model that dkd could not train still writes, as a stock model.
            model = CausalModel.frozen(model, name, device).model
        max_tokens = context_length(model.config) or sys.maxsize
        settings = LmDataConfig(max_tokens=max_tokens, as_chat=as_chat is not False)
        encoder = make_encoder(tokenizer, model.generation_config, settings)

        batch_tokens = _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS
        writer = ReplyWriter(model, name, encoder.stop_token_ids, len(tokenizer), batch_tokens, device)
        return cls(encoder, writer, max_new_tokens)

    def reply(self, records: Sequence[RowRecord | None], counts: Counter[str]) -> list[str]:
        """Returns a reply for each record. None stands for a blank line, whose reply is empty."""
        prompts = [self.encoder.prompt(record) if record else [] for record in records]
        context = self.encoder.settings.max_tokens
        limits = [min(self.max_new_tokens, context - len(prompt)) if prompt else 0 for prompt in prompts]
        generations = self.writer.write(prompts, limits)

        for prompt, limit, generation in zip(prompts, limits, generations, strict=True):
            if not prompt:
                counts["empty prompts, which got no reply"] += 1
            elif limit <= 0:
                counts[f"prompts that fill the model's {context:,} tokens, and got no reply"] += 1
            elif generation.is_cut:
                cause = "--max-new-tokens" if limit == self.max_new_tokens else f"the model's {context:,} tokens"
                counts[f"replies cut at {cause}"] += 1
        return [self.encoder.reply_text(generation.token_ids) for generation in generations]
