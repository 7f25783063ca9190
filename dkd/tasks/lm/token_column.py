"""The column of a split's tokens, with the teacher's own replies if the recipe asks for those."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from dkd import api
from dkd.tasks.lm.checks import check_models, vocabulary_size
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.tokens import Encoder, predicted

_SUMMARY = "summary.json"
_BYTES_A_TOKEN = 7


class Summary(NamedTuple):
    """Of a column of tokens."""

    records: int
    predicted: int
    words: int
    ends: list[int]
    """The special tokens that end its replies."""

    @classmethod
    def of(cls, assets: Path) -> "Summary":
        return cls(**json.loads((assets / _SUMMARY).read_bytes()))


@dataclass
class _Share:
    """What one rank has found in its share of a split."""

    records: int = 0
    tokens: int = 0
    predicted: int = 0
    last_tokens: set[int] = field(default_factory=set)
    """The last token of each reply."""


def load_teacher(recipe: LmRecipe, device: torch.device) -> CausalModel:
    name, dtype = recipe.teacher.model, api.DTYPES[recipe.teacher.precision]

    def load() -> CausalModel:
        return CausalModel(api.load_model(AutoModelForCausalLM, name, dtype=dtype, device=device), name, device)

    return api.load_once((name, dtype, device), load)


@dataclass
class TokensColumn(api.Column, api.Preprocessor):
    recipe: LmRecipe
    data: LmData
    split: str

    def __post_init__(self) -> None:
        self.is_trained = self.split == self.data.splits.train
        self.generates = self.recipe.teacher.generate if self.is_trained else 0
        self.name, self.is_cheap = f"tokens-{api.digest([self.settings()])[:6]}.{self.split}", not self.is_trained

    def settings(self) -> dict[str, Any]:
        keys = ("data.columns.", "data.max_tokens", "data.as_chat")
        keys += ("teacher.generate", "teacher.precision") if self.generates else ()  # type: ignore[assignment]
        values = {key: value for key, value in self.recipe.flat().items() if key.startswith(keys)}
        return values | {"rows": list(self.data.rows(self.split))}

    def sources(self, *, required: bool) -> dict[str, api.Source]:
        teacher = api.source_of_model(self.recipe.teacher.model, required=required, weights=bool(self.generates))
        return self.data.sources(self.split, required=required) | {"teacher.model": teacher}

    def read(self, split: str) -> Iterator[api.Record]:
        return self.data.read(split)

    def scan(self, assets: api.Assets) -> dict[str, api.SplitStats]:
        return self.scan_from_shares([self.scan_share(0, 1)], assets)

    def scan_share(self, index: int, count: int) -> _Share:
        """Every example is encoded once here, so that any fault is found before the teacher runs."""
        check_models(self.recipe)
        encoder = self._encoder()
        vocab_size = vocabulary_size(self.recipe, encoder.tokenizer)

        share = _Share()
        for record in self.data.read(self.split, index, count):
            if self.generates:
                ids = encoder.prompt(record)
                share.predicted += self.generates
            else:
                encoded = encoder(record, Counter())
                ids = encoded["ids"]
                share.predicted += len(predicted(encoded))
                share.last_tokens.update(ids[stop - 1] for _, stop in encoded["spans"])
            if max(ids, default=0) >= vocab_size:
                token = encoder.tokenizer.convert_ids_to_tokens(max(ids))
                raise api.UserError(f"The split {self.split} has {token}, which the teacher cannot read. Remove it.")
            share.records += 1
            share.tokens += len(ids) + self.generates
            api.Progress.moved()
        return share

    def scan_from_shares(self, shares: Sequence[_Share], assets: api.Assets) -> dict[str, api.SplitStats]:
        if self.generates:
            self.data.check_evaluated()
        encoder = self._encoder()
        last_tokens = set().union(*(share.last_tokens for share in shares))
        summary = Summary(
            records=sum(share.records for share in shares),
            predicted=sum(share.predicted for share in shares),
            words=vocabulary_size(self.recipe, encoder.tokenizer),
            ends=sorted(last_tokens & set(encoder.specials.values())),
        )
        if not summary.predicted:
            raise api.UserError(f"No reply in the split {self.split} begins within data.max_tokens. Raise it.")

        encoder.tokenizer.save_pretrained(assets[self.name])
        (assets[self.name] / _SUMMARY).write_text(json.dumps(summary._asdict()))
        tokens = sum(share.tokens for share in shares)
        return {self.split: api.SplitStats(summary.records, 1, _BYTES_A_TOKEN * tokens)}

    def _encoder(self) -> Encoder:
        return Encoder(api.load_tokenizer(self.recipe.teacher.model), self.recipe.data)

    def preprocessor(self, split: str, assets: api.Assets, device: torch.device) -> api.Preprocessor:
        self.encoder, self.device = self._encoder(), device
        return self

    def process(self, records: Sequence[api.Record], counts: Counter[str]) -> list[api.Sample | None]:
        samples: list[api.Sample | None] = []
        each = self._with_replies(records, counts) if self.generates else [self.encoder(one, counts) for one in records]
        for record, encoded in zip(records, each, strict=True):
            if not self.is_trained:
                encoded["text"] = record.get("text") or "\n".join(one["content"] for one in record["messages"])
            counts["predicted tokens"] += (own := len(predicted(encoded)))
            counts["examples left out, with no token to predict"] += not own
            samples.append(api.Sample(encoded, lengths=(len(encoded["ids"]), own)) if own else None)
        return samples

    @torch.inference_mode()
    def _with_replies(self, records: Sequence[api.Record], counts: Counter[str]) -> list[api.Record]:
        """A prompt that leaves no room for a whole reply goes alone, so that it shortens no other."""
        model, longest = load_teacher(self.recipe, self.device).model, self.recipe.data.max_tokens
        ends, prompts = end_tokens(model, self.encoder.tokenizer), list(map(self.encoder.prompt, records))
        model.generation_config = GenerationConfig(eos_token_id=ends or None, pad_token_id=next(iter(ends), 0))
        roomy = [number for number, ids in enumerate(prompts) if 0 < len(ids) <= longest - self.generates]
        sizes = [len(prompts[number]) + self.generates for number in roomy]
        batches = [[roomy[at] for at in places] for places in api.by_length(sizes, self.recipe.teacher.batch_tokens)]
        batches += [[number] for number, ids in enumerate(prompts) if 0 < longest - len(ids) < self.generates and ids]
        replies: dict[int, list[int]] = defaultdict(list)
        for numbers in batches:
            width = len(prompts[numbers[0]])
            ids = torch.tensor([[-1] * (width - len(prompts[n])) + prompts[n] for n in numbers], device=self.device)
            most = min(self.generates, longest - width)
            written = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=most)
            replies |= dict(zip(numbers, written[:, width:].tolist(), strict=True))
            api.Progress.moved()
        found = []
        for number, (record, prompt) in enumerate(zip(records, prompts, strict=True)):
            end = next((place + 1 for place, token in enumerate(replies[number]) if token in ends), None)
            counts["replies cut before their end"] += end is None
            whole = prompt + replies[number][:end]
            found.append(self.encoder.cut(record, whole, np.arange(len(whole)) >= len(prompt), counts))
        return found


def end_tokens(model: Any, tokenizer: Any, others: Sequence[int] = ()) -> list[int]:
    own = model.generation_config.eos_token_id
    every = [*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id, *others]
    return [token for token in dict.fromkeys(every) if token is not None]
