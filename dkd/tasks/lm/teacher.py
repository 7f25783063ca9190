"""The cache: for each split, a column of tokens and one of the teacher's next-token distributions."""

import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from dkd import api
from dkd.tasks.lm.data import REPLY, LmData, prompt_of
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.tokens import Encoder, predicted, refuse_other_tokenizer

IDS, PROBS, SIZES = "target_ids", "target_probs", "sizes.json"
"""`PROBS` is tokens × (the top k, the rest of the mass, the entropy), or the whole vocabulary's log-probabilities."""
SCORED_TOP_K = SCORED_SAMPLES = 64


class LmTeacher(api.TeacherSpec):
    def __init__(self, recipe: LmRecipe, data: LmData) -> None:
        self.recipe, self.train = recipe, data.splits.train
        self.tokens = {split: TokensColumn(recipe, data, split) for split in (self.train, *data.splits.evaluated)}
        self.targets = {split: TargetsColumn(recipe, tokens) for split, tokens in self.tokens.items()}
        if not recipe.loss.kl:
            del self.targets[self.train]

    def columns(self) -> list[api.Column]:
        return [*self.tokens.values(), *self.targets.values()]

    def cache_name(self) -> tuple[str, object]:
        root, teacher = self.recipe.data.root, Path(self.recipe.teacher.model).name
        return f"{root.name if root else 'lm'}-{teacher}", "lm"

    def models(self) -> list[api.Model]:
        return [api.Model(self.recipe.teacher.model)]


def refuse_other_student(recipe: LmRecipe, tokenizer: Any) -> None:
    name, layers = recipe.student_start, recipe.student.layers
    if recipe.student.model:
        refuse_other_tokenizer(name, api.load_tokenizer(name), tokenizer)
    _refuse_longer(name, recipe.data.max_tokens)
    if layers and max(layers) >= (depth := api.load_config(name).get_text_config().num_hidden_layers):
        raise api.UserError(f"student.layers has {max(layers)}, and the layers of {name} are 0 to {depth - 1}.")


def _refuse_longer(name: str, longest: int) -> None:
    if (most := getattr(api.load_config(name).get_text_config(), "max_position_embeddings", longest)) < longest:
        raise api.UserError(f"data.max_tokens is {longest}, and {name} reads {most}. Lower it.")


def _load(recipe: LmRecipe, words: int, device: torch.device) -> CausalModel:
    name, dtype = recipe.teacher.model, api.DTYPES[recipe.teacher.precision]

    def load() -> CausalModel:
        return CausalModel(api.load_model(AutoModelForCausalLM, name, dtype=dtype, device=device), name, words, device)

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
        """Every example is encoded once here, so that a chat which the template refuses is found at once."""
        encoder, records, tokens, counted = self._encoder(), 0, 0, 0
        self._check(encoder.tokenizer)
        for record in self.read(self.split):
            if self.generates:
                length, own = len(encoder.prompt(record)) + self.generates, self.generates
            else:
                length, own = len((encoded := encoder(record, Counter()))["ids"]), len(predicted(encoded))
            records, tokens, counted = records + 1, tokens + length, counted + own
            api.Progress.moved()
        if not counted:
            raise api.UserError(f"No reply in the split {self.split} begins within data.max_tokens. Raise it.")
        encoder.tokenizer.save_pretrained(assets[self.name])
        (assets[self.name] / SIZES).write_text(json.dumps([records, counted, len(encoder.tokenizer)]))
        return {self.split: api.SplitStats(records, 1, 7 * tokens)}

    def _check(self, tokenizer: Any) -> None:
        """A student's model that is not on this machine is checked when it trains."""
        teacher, student = self.recipe.teacher.model, self.recipe.student.model
        if not tokenizer.is_fast:
            raise api.UserError(f"The tokenizer of {teacher} gives no offsets. Save it with a tokenizer.json.")
        _refuse_longer(teacher, self.recipe.data.max_tokens)
        if not student or api.source_of_model(student, required=False, weights=False).digest:
            refuse_other_student(self.recipe, tokenizer)
        if self.generates:
            self.data.check_evaluated()

    def _encoder(self) -> Encoder:
        return Encoder(api.load_tokenizer(self.recipe.teacher.model), self.recipe.data)

    def preprocessor(self, split: str, assets: api.Assets, device: torch.device) -> api.Preprocessor:
        self.encoder, self.device = self._encoder(), device
        return self

    def process(self, records: Sequence[api.Record], counts: Counter[str]) -> list[api.Sample | None]:
        samples: list[api.Sample | None] = []
        replied = self._with_replies(records, counts) if self.generates else [(record, True) for record in records]
        for record, is_finished in replied:
            encoded = self.encoder(record, counts, is_finished=is_finished)
            if not self.is_trained:
                encoded["text"] = record.get("text") or "\n".join(one["content"] for one in record["messages"])
            counts["predicted tokens"] += (own := len(predicted(encoded)))
            counts["examples left out, with no token to predict"] += not own
            samples.append(api.Sample(encoded, lengths=(len(encoded["ids"]), own)) if own else None)
        return samples

    @torch.inference_mode()
    def _with_replies(self, records: Sequence[api.Record], counts: Counter[str]) -> list[tuple[api.Record, bool]]:
        """With whether each reply has ended."""
        tokenizer, longest = self.encoder.tokenizer, self.recipe.data.max_tokens
        model, prompts = _load(self.recipe, len(tokenizer), self.device).model, list(map(self.encoder.prompt, records))
        ends = np.ravel([model.generation_config.eos_token_id or []]).astype(int).tolist()
        ends += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        model.generation_config = GenerationConfig(eos_token_id=ends or None, pad_token_id=next(iter(ends), 0))
        replies: dict[int, list[int]] = defaultdict(list)
        fitting = [number for number, ids in enumerate(prompts) if 0 < len(ids) < longest]
        for places in api.by_length(
            [len(prompts[n]) + self.generates for n in fitting], self.recipe.teacher.batch_tokens
        ):
            own = [prompts[fitting[place]] for place in places]
            ids = torch.tensor([[-1] * (len(own[0]) - len(one)) + one for one in own], device=self.device)
            most = min(self.generates, longest - len(own[0]))
            written = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=most)
            replies |= dict(zip((fitting[place] for place in places), written[:, len(own[0]) :].tolist(), strict=True))
            api.Progress.moved()
        found = []
        for number, record in enumerate(records):
            end = next((place for place, token in enumerate(replies[number]) if token in ends), None)
            counts["replies cut before their end"] += end is None
            reply = {"role": REPLY, "content": tokenizer.decode(replies[number][:end], skip_special_tokens=True)}
            found.append((record | {"messages": [*prompt_of(record), reply]}, end is not None))
        return found


@dataclass
class TargetsColumn(api.Column, api.Preprocessor):
    """Those of a scored split are the same for every student: many entries, at temperature 1, in fp32."""

    recipe: LmRecipe
    tokens: TokensColumn

    def __post_init__(self) -> None:
        teacher, self.split, self.needs = self.recipe.teacher, self.tokens.split, {self.tokens.name: ()}
        self.top_k, self.samples, self.temperature = teacher.top_k, teacher.tail_samples, teacher.temperature
        if self.top_k is None:
            self.samples, self.temperature = 0, 1
        if not self.tokens.is_trained:
            self.top_k, self.samples, self.temperature = SCORED_TOP_K, SCORED_SAMPLES, 1
            self.is_cheap, self.dtypes = True, {PROBS: "float32"}
        self.name = f"targets-{api.digest([self.tokens.name, self.settings()])[:6]}.{self.split}"

    def settings(self) -> dict[str, Any]:
        values = self.top_k, self.samples, float(self.temperature), self.recipe.teacher.precision
        keys = ("top_k", "tail_samples", "temperature", "precision")
        return {f"teacher.{key}": value for key, value in zip(keys, values, strict=True)}

    def sources(self, *, required: bool) -> dict[str, api.Source]:
        return {"teacher.model": api.source_of_model(self.recipe.teacher.model, required=required)}

    def scan(self, assets: api.Assets) -> dict[str, api.SplitStats]:
        records, tokens, words = json.loads((assets[self.tokens.name] / SIZES).read_bytes())
        size = np.dtype(self.dtypes.get(PROBS, self.recipe.cache.dtype)).itemsize
        each = size * words if self.top_k is None else size * (self.top_k + 2) + 4 * (self.top_k + self.samples)
        return {self.split: api.SplitStats(records, 3, tokens * each)}

    def preprocessor(self, split: str, assets: api.Assets, device: torch.device) -> api.Preprocessor:
        _, _, self.words = json.loads((assets[self.tokens.name] / SIZES).read_bytes())
        self.device = device
        return self

    @torch.inference_mode()
    def process(self, records: Sequence[api.Record], counts: Counter[str]) -> list[api.Sample | None]:
        """The draws are seeded by the example's tokens, so that they do not depend on the ranks."""
        teacher, blocks = _load(self.recipe, self.words, self.device), defaultdict[int, list[Any]](list)
        for numbers in api.by_length([len(record["ids"]) for record in records], self.recipe.teacher.batch_tokens):
            for place, logits in teacher.logits([records[number] for number in numbers], self.device):
                own = blocks[number := numbers[place]]
                seed = zlib.crc32(np.array(records[number]["ids"], np.int64).tobytes(), len(own))
                own.append(self._arrays((logits[:, : self.words] / self.temperature).log_softmax(dim=1), seed))
        joined = (
            {name: np.concatenate([one[name] for one in own]) for name in own[0]} for _, own in sorted(blocks.items())
        )
        return [api.Sample({}, arrays) for arrays in joined]

    def _arrays(self, log_probs: torch.Tensor, seed: int) -> dict[str, np.ndarray]:
        if self.top_k is None or self.top_k + self.samples >= self.words:
            dtype = self.dtypes.get(PROBS, self.recipe.cache.dtype)
            return {
                PROBS: log_probs.clamp(min=-1e4).cpu().numpy().astype(dtype),
                IDS: np.empty((len(log_probs), 0), np.uint16),
            }
        ids, probs, entropy = api.sparsify(log_probs, self.top_k, self.samples, seed)
        rest = probs[:, self.top_k :].sum(1) if self.samples else (1 - probs.sum(1)).clamp(min=0)
        values = torch.cat([probs[:, : self.top_k], rest[:, None], entropy[:, None]], dim=1)
        return {
            PROBS: values.cpu().numpy(),
            IDS: ids.cpu().numpy().astype(np.uint16 if self.words <= 1 << 16 else np.int32),
        }


def targets_of(
    arrays: Sequence[Mapping[str, np.ndarray]], tail: str = "sampled", temperature: float = 1
) -> tuple[api.SparseTargets, torch.Tensor | None]:
    """From some samples' arrays. With the mass outside the ids, where that is one bucket."""
    ids = torch.from_numpy(np.concatenate([one[IDS] for one in arrays]).astype(np.int64))
    values = torch.from_numpy(np.concatenate([one[PROBS] for one in arrays])).float()
    if not ids.shape[1]:
        log_probs = (values / temperature).log_softmax(dim=1)
        return api.SparseTargets(ids, probs := log_probs.exp(), -(probs * log_probs).sum(dim=1)), None
    head, rest, entropy = values[:, :-2], values[:, -2], values[:, -1]
    if tail == "sampled":
        samples = ids.shape[1] - head.shape[1]
        return api.SparseTargets(
            ids, torch.cat([head, (rest[:, None] / samples).expand(-1, samples)], 1), entropy
        ), None
    ids, entropy_of = ids[:, : head.shape[1]], torch.special.entr
    if tail == "bucket":
        return api.SparseTargets(ids, head, entropy_of(head).sum(dim=1) + entropy_of(rest)), rest
    head = head / head.sum(dim=1, keepdim=True)
    return api.SparseTargets(ids, head, entropy_of(head).sum(dim=1)), None
