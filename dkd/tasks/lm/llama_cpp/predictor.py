"""Has a GGUF file write its replies in `llama-server`, so that `dkd evaluate` shows what quantizing has cost."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import gguf
import torch

from dkd.api import ModelInfo, Progress, Record, UserError, first_line
from dkd.tasks.lm.llama_cpp.server import LlamaServer, MalformedReply
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import Prediction, row_text
from dkd.tasks.lm.student_template import load_student_encoder
from dkd.tasks.lm.tokens import Encoder
from dkd.tasks.lm.turns import ScoredTurn, last_turn, limit_for

_SLOTS = 4
"""The replies that the server writes at once. This is its own default."""


@dataclass(frozen=True)
class GgufPredictor:
    """Gives the server the prompts' tokens as training had them. It has no perplexity, since the server gives none."""

    server: LlamaServer
    encoder: Encoder
    recipe: LmRecipe
    context_length: int
    info: ModelInfo

    @classmethod
    def load(cls, path: Path, recipe: LmRecipe, device: torch.device) -> Self:
        """Starts a server, which ends when the predictor is dropped. The file must have the recipe's tokenizer."""
        encoder = load_student_encoder(recipe)
        try:
            header = gguf.GGUFReader(path)
            architecture = header.fields["general.architecture"].contents()
            context_length = header.fields[f"{architecture}.context_length"].contents()
            file_type = gguf.LlamaFileType(header.fields["general.file_type"].contents())
            tokens = header.fields[gguf.Keys.Tokenizer.LIST].contents()
        except (ValueError, LookupError) as error:
            raise UserError(f"{path} is not a whole GGUF model ({first_line(error)}). Export it again.") from None
        if not _has_tokens_of(encoder.tokenizer, tokens):
            raise UserError(f"{path} has other tokens than this recipe's student. Score it --on its own run.")

        longest_sequence = recipe.data.max_tokens + limit_for(recipe.data.max_tokens, recipe)
        context_length = min(context_length, longest_sequence)
        options = ["--parallel", _SLOTS, "--ctx-size", _SLOTS * context_length, "--threads", torch.get_num_threads()]
        if device.type == "cpu":
            options += ["--device", "none"]

        parameter_count = sum(int(tensor.n_elements) for tensor in header.tensors)
        runtime = f"llama.cpp {file_type.name.partition('_')[2].lower()}"  # The name is like MOSTLY_Q8_0.
        info = ModelInfo(parameter_count, path.stat().st_size, runtime)
        return cls(LlamaServer(path, options), encoder, recipe, context_length, info)

    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[Prediction]:
        """Returns each record's greedy reply. A record with no prompt has an empty prediction."""
        turns = [self._turn(record, counts) for record in records]
        with ThreadPoolExecutor(_SLOTS) as pool:
            replies = list(pool.map(self._reply_ids, turns))

        counts["replies scored as empty, which llama-server withholds since they are not UTF-8"] += replies.count(None)
        predictions = []
        for turn, reply_ids in zip(turns, replies, strict=True):
            predictions.append(turn.prediction(reply_ids or [], self.encoder) if turn else {})
        return predictions

    def predict_without_writing(self, records: Sequence[Record], counts: Counter[str]) -> list[Prediction]:
        """Returns empty predictions, for records that are outside their split's sample."""
        return [{} for _ in records]

    def _turn(self, record: Record, counts: Counter[str]) -> ScoredTurn | None:
        """Returns the turn to reply to, in a sequence of the cache or in a row of the corpus."""
        if "ids" in record:
            return last_turn(record, self.encoder, self.recipe)
        sequences = self.encoder.sequences(record, counts)
        if not sequences:
            return None
        return last_turn(sequences[-1] | {"text": row_text(record)}, self.encoder, self.recipe)

    def _reply_ids(self, turn: ScoredTurn | None) -> list[int] | None:
        """Returns the tokens of a turn's reply, or None if the server withholds them."""
        if not turn or len(turn.prompt_ids) >= self.context_length:
            return []
        limit = min(turn.limit, self.context_length - len(turn.prompt_ids))

        # A prompt that the server remembered would be quicker when the same records are timed.
        settings = {"temperature": 0, "repeat_penalty": 1, "cache_prompt": False, "return_tokens": True}
        Progress.moved()
        try:
            return self.server.post("/completion", prompt=turn.prompt_ids, n_predict=limit, **settings)["tokens"]
        except MalformedReply:
            return None


def _has_tokens_of(tokenizer: Any, tokens: list[str]) -> bool:
    """Returns whether a file's tokens have the tokenizer's ids. llama.cpp's converter writes some ▁ as spaces."""
    for token, token_id in tokenizer.get_vocab().items():
        if token_id < len(tokens) and tokens[token_id] not in (token, token.replace("▁", " ")):
            return False
    return True
