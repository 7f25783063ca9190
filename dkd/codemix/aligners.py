"""Aligns words: statistically, or by a multilingual encoder's states."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError
from tempfile import TemporaryDirectory
from typing import Any

import eflomal
import torch
from torch.nn.functional import normalize, pad
from transformers import AutoConfig, AutoModel, AutoTokenizer

from dkd import __version__
from dkd.codemix import words
from dkd.codemix.links import Links, Pair
from dkd.distributed.workers import Work, Worker, Workers
from dkd.errors import Failure
from dkd.io.lines import read_lines
from dkd.sdk.batching.shapes import by_length
from dkd.sdk.models import hub
from dkd.sdk.models.pretrained import load_weights, loading

ENOUGH_REPEATS = 5
"""How often the English text uses a word, on average, where eflomal becomes the better aligner."""
_STEM = 4
"""eflomal sees a word's first letters only, so that its inflected forms share their counts."""
_LAYER = 9
_ALIKE, _CLEAR, _TYPICAL = 0.15, 0.03, 0.75
"""A link's least cosine; a sure one's lead over the second nearest, and its least share of its sentence's median."""
_AT_A_TIME, _BATCH_TOKENS = 256, 2048


def repeats(pairs: Sequence[Pair]) -> float:
    uses = Counter(word for english in {pair[0] for pair in pairs if pair[1]} for word in words.texts(english.lower()))
    return uses.total() / max(len(uses), 1)


def choose(wanted: str, pairs: Sequence[Pair]) -> str:
    if wanted != "auto":
        return wanted
    return "eflomal" if repeats(pairs) >= ENOUGH_REPEATS else "bert"


def align(pairs: Sequence[Pair], aligner: str, encoder: str, workers: Workers, folder: Path) -> list[str]:
    """A line of links for each pair. A pair that is repeated gets the same."""
    distinct = sorted({pair for pair in pairs if all(pair)}, key=lambda pair: (len(pair[0]), pair))
    if aligner == "eflomal":
        work = Work("align", "pairs", [__version__, _STEM], len(distinct) or 1, lambda _: _by_statistics)
    else:
        shaped_by = [__version__, hub.source(encoder, required=True).digest, _LAYER, _ALIKE, _CLEAR, _TYPICAL]
        work = Work("align", "pairs", shaped_by, _AT_A_TIME, partial(_start, encoder))
    found = dict(zip(distinct, workers.map(work, distinct, folder, Counter()), strict=True))
    return [found.get(pair, "") for pair in pairs]


def _by_statistics(pairs: Sequence[Pair], _: Counter[str]) -> list[str]:
    sides = ((" ".join(words.texts(sentence)) for sentence in side) for side in zip(*pairs, strict=True))
    with TemporaryDirectory() as scratch:
        files = Path(scratch, "forward"), Path(scratch, "backward")
        try:
            eflomal.Aligner(source_prefix_len=_STEM, target_prefix_len=_STEM).align(*sides, *map(str, files))
        except CalledProcessError as error:
            raise Failure(f"eflomal ended with the code {error.returncode}, before it had aligned the words.") from None
        lines = zip(*map(read_lines, files), strict=True)
        return [Links.agreed(Links.parse(one).sure, Links.parse(other).sure).pharaoh() for one, other in lines]


def _start(encoder: str, device: torch.device) -> Worker:
    folder = hub.locate(encoder)
    with loading(encoder, "an encoder for aligning"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.num_hidden_layers = min(config.num_hidden_layers, _LAYER)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer.model_max_length = min(tokenizer.model_max_length, config.max_position_embeddings)
        return partial(_by_states, load_weights(AutoModel, folder, config).to(device).eval(), tokenizer)


def _by_states(model: Any, tokenizer: Any, pairs: Sequence[Pair], _: Counter[str]) -> list[str]:
    sentences = sorted({sentence for pair in pairs for sentence in pair})
    states = dict(zip(sentences, _word_states(model, tokenizer, sentences), strict=True))
    return [nearest(states[english] @ states[other].T).pharaoh() for english, other in pairs]


@torch.inference_mode()
def _word_states(model: Any, tokenizer: Any, sentences: list[str]) -> list[torch.Tensor]:
    """words × width, at length 1. Taking away the sentence's mean takes away its language."""
    split = [words.texts(sentence) for sentence in sentences]
    encoded = tokenizer(split, is_split_into_words=True, truncation=True)
    states: dict[int, torch.Tensor] = {}
    for numbers in by_length(list(map(len, encoded.input_ids)), _BATCH_TOKENS):
        batch = tokenizer.pad({"input_ids": [encoded.input_ids[number] for number in numbers]}, return_tensors="pt")
        for number, pieces in zip(numbers, model(**batch.to(model.device)).last_hidden_state.cpu(), strict=True):
            owners = torch.tensor([-1 if word is None else word for word in encoded.word_ids(number)])
            pieces, owners = pieces[: len(owners)][owners >= 0], owners[owners >= 0]
            sums = pieces.new_zeros(len(split[number]), pieces.shape[1]).index_add_(0, owners, pieces - pieces.mean(0))
            states[number] = normalize(sums)
    return [states[number] for number in range(len(sentences))]


def nearest(cosines: torch.Tensor) -> Links:
    """From English words × the translation's. Two words that are clearly each other's nearest have a sure link."""
    padded = pad(cosines, (0, 1, 0, 1), value=-1)  # So that each word has a second nearest.
    rows, columns = padded[:-1].topk(2, dim=1).values, padded[:, :-1].topk(2, dim=0).values
    alike = cosines > _ALIKE
    sure = alike & (cosines >= rows[:, 1:] + _CLEAR) & (cosines >= columns[1:] + _CLEAR)
    sure &= cosines >= _TYPICAL * cosines[sure].median()
    beside = pad(sure, (1, 1))[:, :-2] | pad(sure, (1, 1))[:, 2:]  # Perhaps the rest of a translation of two words.
    possible = alike & ~sure & (beside | (cosines == rows[:, :1]) | (cosines == columns[:1]))
    return Links(*({(i, j) for i, j in chosen.nonzero().tolist()} for chosen in (sure, possible)))
