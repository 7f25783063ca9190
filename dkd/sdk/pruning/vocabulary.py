"""Trims a BPE tokenizer to the tokens that some data uses. The data keeps its tokens, and any text can be written."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
from tokenizers import Tokenizer

from dkd.errors import UserError
from dkd.io.tables import read_json
from dkd.sdk.models.loading import load_tokenizer
from dkd.sdk.models.saving import save_tokenizer

_IDS_FILE = "trimmed-ids.npz"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_SENTENCEPIECE_SPACE = "▁"
_TOKEN_ID_SUFFIXES = ("_token_id", "_token_index")
_TOKEN_LIST_SETTINGS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")


@dataclass(frozen=True)
class TrimmedVocabulary:
    """A trimmed tokenizer, and how its ids relate to those of the tokenizer that it was cut from."""

    tokenizer: Any
    kept_ids: np.ndarray
    """The original id of each token."""
    new_ids: np.ndarray
    """For each original id, the token that now begins its text. That is the same token, if it was kept."""

    @staticmethod
    def check(tokenizer: Any, name: str) -> None:
        """Refuses a tokenizer that cannot be trimmed. `name` is what the message calls its model."""
        model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
        marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if model["type"] != "BPE" or marks_words:
            raise UserError(f"Only a byte-level or SentencePiece BPE can be trimmed, and {name} has another tokenizer.")

    @classmethod
    def write(cls, tokenizer: Any, used_ids: Collection[int], folder: Path) -> Self:
        """Saves in `folder` a tokenizer with these tokens, their merges, and every byte and added token."""
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        token_by_id = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
        kept_tokens = _tokens_to_keep(definition, [token_by_id[token_id] for token_id in used_ids])
        kept_ids = sorted(token_id for token_id, token in token_by_id.items() if token in kept_tokens)
        new_id_by_token = {token_by_id[token_id]: new_id for new_id, token_id in enumerate(kept_ids)}
        trimmed = Tokenizer.from_str(json.dumps(_with_only(definition, new_id_by_token)))

        new_ids = np.zeros(max(token_by_id) + 1, np.int64)
        for token_id, token in token_by_id.items():
            is_kept = token in new_id_by_token
            new_ids[token_id] = new_id_by_token[token] if is_kept else trimmed.model.tokenize(token)[0].id

        save_tokenizer(tokenizer, folder)
        trimmed.save(str(folder / "tokenizer.json"))
        _remove_other_copies_of_vocabulary(folder)
        np.savez(folder / _IDS_FILE, kept_ids=kept_ids, new_ids=new_ids)
        return cls.read(folder)

    @classmethod
    def read(cls, folder: Path) -> Self:
        with np.load(folder / _IDS_FILE) as ids:
            return cls(load_tokenizer(folder), ids["kept_ids"], ids["new_ids"])

    def encode_again(self, ids: Sequence[int], original_tokenizer: Any) -> list[int]:
        """Returns the trimmed tokenizer's ids for the text of some original ids, which have no added token."""
        new_ids = self.new_ids[list(ids)]
        if np.array_equal(self.kept_ids[new_ids], ids):
            return new_ids.tolist()

        options = {"add_special_tokens": False, "split_special_tokens": True}
        text = original_tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if original_tokenizer.encode(text, **options) == list(ids):
            return self.tokenizer.encode(text, **options)

        # These ids are not those of a whole text, as when they begin inside a character. So each is split by itself.
        split_ids = []
        for token_id, token in zip(ids, original_tokenizer.convert_ids_to_tokens(ids), strict=True):
            if self.kept_ids[self.new_ids[token_id]] == token_id:
                split_ids.append(int(self.new_ids[token_id]))
            else:
                split_ids += [piece.id for piece in self.tokenizer.backend_tokenizer.model.tokenize(token)]
        return split_ids

    def renumber_settings(self, settings: Any) -> None:
        """Gives the special tokens in a model's configuration, or its generation settings, their new ids."""
        new_id_by_old = {old_id: new_id for new_id, old_id in enumerate(self.kept_ids.tolist())}
        for key, value in list(vars(settings).items()):
            if key.endswith(_TOKEN_ID_SUFFIXES) and isinstance(value, list):
                setattr(settings, key, [new_id_by_old[old_id] for old_id in value if old_id in new_id_by_old])
            elif key.endswith(_TOKEN_ID_SUFFIXES):
                setattr(settings, key, new_id_by_old.get(value))
            elif key in _TOKEN_LIST_SETTINGS:
                setattr(settings, key, None)


def _tokens_to_keep(definition: Mapping[str, Any], used_tokens: Collection[str]) -> set[str]:
    model = definition["model"]
    kept_tokens = {token["content"] for token in definition["added_tokens"]} | {model.get("unk_token")}
    if model.get("byte_fallback"):
        kept_tokens |= {token for token in model["vocab"] if _BYTE_TOKEN.fullmatch(token)} | {_SENTENCEPIECE_SPACE}
    else:  # In a byte-level vocabulary, each byte is one character.
        kept_tokens |= {token for token in model["vocab"] if len(token) == 1}

    rank_by_pair = {tuple(pair): rank for rank, pair in enumerate(model["merges"])}
    for token in set(used_tokens) - kept_tokens:
        kept_tokens |= {token} | _steps_towards(token, rank_by_pair)
    return kept_tokens


def _steps_towards(token: str, rank_by_pair: Mapping[tuple[str, ...], int]) -> set[str]:
    """Returns the characters of a token, and every piece that BPE makes of them on its way to that token."""
    pieces = list(token)
    steps = set(pieces)
    while True:
        merges = [(rank_by_pair[pair], index) for index, pair in enumerate(pairwise(pieces)) if pair in rank_by_pair]
        if not merges:
            return steps
        _, index = min(merges)
        pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]
        steps.add(pieces[index])


def _with_only(definition: Mapping[str, Any], new_ids: Mapping[str, int]) -> dict[str, Any]:
    """Returns the content of a `tokenizer.json` that has only the tokens of `new_ids`, under those ids."""
    model = definition["model"]
    # An added token is listed in the vocabulary too, or `tokenizers` would number it after the others.
    last_id = max(new_id for token, new_id in new_ids.items() if token in model["vocab"])
    vocab = {token: new_id for token, new_id in new_ids.items() if new_id <= last_id}
    merges = [[left, right] for left, right in model["merges"] if {left, right, left + right} <= vocab.keys()]

    return {
        **definition,
        "model": model | {"vocab": vocab, "merges": merges},
        "added_tokens": [token | {"id": new_ids[token["content"]]} for token in definition["added_tokens"]],
        "post_processor": _renumbered(definition["post_processor"], new_ids),
        "padding": None,
    }


def _renumbered(processor: Mapping[str, Any] | None, new_ids: Mapping[str, int]) -> dict[str, Any] | None:
    """Returns a post-processor that adds the same special tokens as this one, under their new ids."""
    if processor is None:
        return None
    renumbered = dict(processor)
    if "processors" in processor:
        renumbered["processors"] = [_renumbered(inner, new_ids) for inner in processor["processors"]]
    if "special_tokens" in processor:
        renumbered["special_tokens"] = {
            name: entry | {"ids": [new_ids[token] for token in entry["tokens"]]}
            for name, entry in processor["special_tokens"].items()
        }
    for role in {"cls", "sep"} & processor.keys():
        token, _ = processor[role]
        renumbered[role] = [token, new_ids[token]]
    return renumbered


def _remove_other_copies_of_vocabulary(folder: Path) -> None:
    """Leaves only `tokenizer.json` to give a token's id, since the other files have the original ones."""
    for name in ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"):
        (folder / name).unlink(missing_ok=True)
    settings = read_json(folder / "tokenizer_config.json")
    settings.pop("added_tokens_decoder", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
