"""Describes a tokenizer as one of llama.cpp's two kinds, byte-level BPE and SentencePiece, or refuses it.

The source is the `tokenizers` pipeline that the student was trained with. llama.cpp has no such pipeline, only names
for the ones that it knows, so each step of it must be recognised.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import gguf
from gguf import TokenType

from dkd.tasks.lm.llama_cpp.errors import Unwritable

_Json = dict[str, Any]

_SPACE = "▁"
"""SentencePiece's sign for a space."""
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_QWEN_2_WORDS = _LLAMA_3_WORDS.replace(r"\p{N}{1,3}", r"\p{N}")
_PRE_TOKENIZERS = {
    (("GPT-2's words",), False): "gpt-2",
    (("digits", "GPT-2's words"), False): "smollm",
    ((_QWEN_2_WORDS, "bytes"), False): "qwen2",
    ((_LLAMA_3_WORDS, "bytes"), True): "llama-bpe",
    ((_LLAMA_3_WORDS, "bytes"), False): "smaug-bpe",
}
"""llama.cpp's names, by the steps that split a text, and by whether a word that is a token skips the merges."""
_MERGE_THAT_NEVER_APPLIES = f"{_SPACE} {_SPACE}"
"""llama.cpp needs a list of merges, and `gguf` writes no empty list. No byte is written as this character."""


class SpacePrefix(Enum):
    """Where a SentencePiece tokenizer puts a space before text. A segment is the text between added tokens."""

    NOWHERE = auto()
    EVERY_SEGMENT = auto()
    SEGMENTS_WITH_NONE = auto()
    START_OF_TEXT = auto()


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's tokens, in the order of their ids, and the rules that split a text into them."""

    tokens: list[str]
    types: list[TokenType]
    pre_tokenizer: str | None = None
    """llama.cpp's name for how a byte-level tokenizer finds words. SentencePiece has none."""
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    """SentencePiece merges the two neighbours that make the token with the highest score."""
    space_prefix: SpacePrefix = SpacePrefix.NOWHERE

    @classmethod
    def of(cls, tokenizer: Any, embedding_rows: int) -> "Vocabulary":
        """Describes a `transformers` tokenizer, or raises `Unwritable`. Tokens that have no embedding are left out."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise Unwritable("its tokenizer has no tokenizer.json")
        pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
        model = pipeline["model"]
        if model["type"] != "BPE":
            raise Unwritable(f"its tokenizer is a {model['type']}, and dkd writes only BPE")
        for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if model.get(setting):
                raise Unwritable(f"its tokenizer has {setting}, which llama.cpp's does not")

        tokens, types = _list_tokens(pipeline, embedding_rows)
        if model["byte_fallback"]:
            scores = _scores_from_merges(model, tokens, types)
            return cls(tokens, types, scores=scores, space_prefix=_space_prefix(pipeline))
        merges = [" ".join(pair) for pair in model["merges"]] or [_MERGE_THAT_NEVER_APPLIES]
        return cls(tokens, types, _pre_tokenizer_name(pipeline), merges)

    def write_metadata(self, writer: gguf.GGUFWriter) -> None:
        """Adds the tokens and their rules to a file's header."""
        writer.add_vocab_size(len(self.tokens))
        writer.add_tokenizer_model("gpt2" if self.pre_tokenizer else "llama")
        writer.add_tokenizer_pre(self.pre_tokenizer or "default")
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.pre_tokenizer:
            writer.add_token_merges(self.merges)
        else:
            writer.add_token_scores(self.scores)


def _list_tokens(pipeline: _Json, embedding_rows: int) -> tuple[list[str], list[TokenType]]:
    """Returns the text and the type of each id."""
    model = pipeline["model"]
    is_sentencepiece = model["byte_fallback"]
    entries = {}
    for token, token_id in model["vocab"].items():
        is_byte = is_sentencepiece and _BYTE_TOKEN.fullmatch(token)
        entries[token_id] = (token, TokenType.BYTE if is_byte else TokenType.NORMAL)

    for added in pipeline["added_tokens"]:
        token = added["content"]
        for setting in ("lstrip", "rstrip", "single_word"):
            if added[setting]:
                raise Unwritable(f"its token {token!r} has {setting}, which a GGUF file cannot say")
        # Gemma adds its runs of spaces, but a text's own spaces reach those tokens only through the merges.
        if is_sentencepiece and not token.strip(_SPACE) and token in model["vocab"]:
            continue
        entries[added["id"]] = (token, TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED)

    tokens = []
    types = []
    for token_id in range(min(max(entries) + 1, embedding_rows)):
        token, token_type = entries.get(token_id, (f"[PAD{token_id}]", TokenType.UNUSED))
        tokens.append(token)
        types.append(token_type)
    if len(set(tokens)) < len(tokens):
        raise Unwritable("two of its tokens have the same text")
    return tokens, types


def _steps(stage: _Json | None) -> list[_Json]:
    """Returns the steps of a pipeline's normalizer or pre-tokenizer, with any sequences flattened."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    steps = []
    for member in stage.get("normalizers") or stage.get("pretokenizers") or ():
        steps += _steps(member)
    return steps


def _matches(step: _Json, **settings: Any) -> bool:
    return settings.items() <= step.items()


def _unknown_step(step: _Json) -> Unwritable:
    return Unwritable(f"its tokenizer has a step that llama.cpp's does not: {json.dumps(step)[:200]}")


# Byte-level BPE


def _pre_tokenizer_name(pipeline: _Json) -> str:
    """Returns llama.cpp's name for the way in which a byte-level tokenizer splits a text into words."""
    for step in _steps(pipeline["normalizer"]):
        # Every Qwen has NFC, and llama.cpp has not. That changes no text whose accents are composed, as nearly all are.
        if step["type"] != "NFC":
            raise _unknown_step(step)

    splits = []
    for step in _steps(pipeline["pre_tokenizer"]):
        if _matches(step, type="ByteLevel", add_prefix_space=False):
            splits.append("GPT-2's words" if step["use_regex"] else "bytes")
        elif _matches(step, type="Digits", individual_digits=True):
            splits.append("digits")
        elif _matches(step, type="Split", behavior="Isolated", invert=False) and "Regex" in step["pattern"]:
            splits.append(step["pattern"]["Regex"])
        else:
            raise _unknown_step(step)

    name = _PRE_TOKENIZERS.get((tuple(splits), pipeline["model"]["ignore_merges"]))
    if not name:
        raise Unwritable("its tokenizer splits words as none of Llama 3, Qwen, SmolLM and GPT-2 does")
    return name


# SentencePiece


def _space_prefix(pipeline: _Json) -> SpacePrefix:
    """Returns where the tokenizer adds a space. It must do nothing else to a text but mark the spaces."""
    prefix = SpacePrefix.NOWHERE
    marks_spaces = False
    for step in _steps(pipeline["normalizer"]) + _steps(pipeline["pre_tokenizer"]):
        if _matches(step, type="Prepend", prepend=_SPACE):
            prefix = SpacePrefix.EVERY_SEGMENT
        elif _matches(step, type="Replace", pattern={"String": " "}, content=_SPACE):
            marks_spaces = True
        elif _matches(step, type="Metaspace", replacement=_SPACE, split=False) and prefix == SpacePrefix.NOWHERE:
            marks_spaces = True
            schemes = {"always": SpacePrefix.SEGMENTS_WITH_NONE, "first": SpacePrefix.START_OF_TEXT}
            prefix = schemes.get(step["prepend_scheme"], SpacePrefix.NOWHERE)
        elif marks_spaces and _matches(step, type="Split", pattern={"String": " "}, invert=False):
            continue  # Gemma splits at spaces when none is left.
        else:
            raise _unknown_step(step)

    if not marks_spaces:
        raise Unwritable(f"its tokenizer falls back to bytes as SentencePiece does, but has no {_SPACE} for a space")
    if prefix == SpacePrefix.EVERY_SEGMENT and any(added["normalized"] for added in pipeline["added_tokens"]):
        raise Unwritable("its tokenizer finds some added tokens only after a space")
    return prefix


def _scores_from_merges(model: _Json, tokens: list[str], types: list[TokenType]) -> list[float]:
    """Returns scores with which llama.cpp makes the tokens in the order of the tokenizer's merges."""
    if types.count(TokenType.BYTE) < 256 - _single_byte_tokens(tokens):
        raise Unwritable("its tokenizer lacks tokens for some bytes")
    pieces = {token for token, token_type in zip(tokens, types, strict=True) if token_type == TokenType.NORMAL}
    _check_every_pair_merges(pieces, {tuple(pair) for pair in model["merges"]})

    first_ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(model["merges"]):
        first_ranks.setdefault(left + right, rank)
    return [-float(first_ranks.get(token, len(model["merges"]))) for token in tokens]


def _single_byte_tokens(tokens: list[str]) -> int:
    """Counts the bytes that have no token such as <0x09>, and need none, since they are tokens themselves."""
    known = set(tokens)
    return sum(chr(byte) in known and f"<0x{byte:02X}>" not in known for byte in range(128))


def _check_every_pair_merges(pieces: Collection[str], merges: Collection[tuple[str, ...]]) -> None:
    """Refuses merges that do not come from SentencePiece. It joins any two pieces that make a third."""
    for piece in pieces:
        for cut in range(1, len(piece)):
            left = piece[:cut]
            right = piece[cut:]
            if left in pieces and right in pieces and (left, right) not in merges:
                raise Unwritable(f"llama.cpp would join its tokens {left!r} and {right!r}, and its tokenizer does not")
