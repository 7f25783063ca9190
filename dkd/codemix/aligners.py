"""Aligns the words of sentence pairs, either statistically or by a multilingual encoder's hidden states."""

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
from transformers import AutoModel

from dkd import __version__
from dkd.codemix.columns import BatchColumn, BatchFunction
from dkd.codemix.links import Link, Links, Pair
from dkd.codemix.words import token_texts
from dkd.errors import Failure
from dkd.io.digests import Source
from dkd.io.lines import read_lines
from dkd.sdk.batching.padding import by_length
from dkd.sdk.models import hub
from dkd.sdk.models.loading import explain_load_errors, load_config, load_model, load_tokenizer

MIN_USES_FOR_EFLOMAL = 5
"""eflomal becomes the better aligner where the English text uses a word this often, on average."""
_STEM_LENGTH = 4
"""eflomal sees only a word's first letters, so that its inflected forms share their counts."""

_ENCODER_LAYER = 9
"""The layer whose hidden states are compared."""
_MIN_COSINE = 0.15
"""Two words have a link only if their cosine is above this."""
_MIN_LEAD = 0.03
"""A sure link's cosine exceeds each of its two words' second-best cosine by at least this much."""
_MIN_SHARE_OF_MEDIAN = 0.75
"""A sure link's cosine is at least this share of the median of its sentence's sure links."""
_PAIRS_PER_BATCH = 256
_TOKENS_PER_FORWARD_PASS = 2048


def mean_uses_of_a_word(pairs: Sequence[Pair]) -> float:
    """Returns the ratio of tokens to distinct tokens, over the distinct English sentences that have a translation."""
    sentences = {english for english, translation in pairs if translation}
    uses: Counter[str] = Counter()
    for sentence in sentences:
        uses.update(token_texts(sentence.lower()))
    return uses.total() / max(len(uses), 1)


def choose_aligner(requested: str, pairs: Sequence[Pair]) -> str:
    """Returns `eflomal` or `bert`. If `auto` is requested, the amount of text decides."""
    if requested != "auto":
        return requested
    return "eflomal" if mean_uses_of_a_word(pairs) >= MIN_USES_FOR_EFLOMAL else "bert"


def align(pairs: Sequence[Pair], aligner: str, encoder: str, work_folder: Path) -> list[str]:
    """Returns each pair's links in Pharaoh format. Equal pairs get equal links. A pair with an empty side has none."""
    complete_pairs = {pair for pair in pairs if all(pair)}
    # Pairs of about the same length share a batch, which then needs little padding.
    distinct_pairs = sorted(complete_pairs, key=lambda pair: (len(pair[0]), pair))

    column: BatchColumn
    if aligner == "eflomal":
        column = EflomalColumn(distinct_pairs, work_folder)
    else:
        column = EncoderColumn(distinct_pairs, encoder, work_folder)

    alignments = dict(zip(distinct_pairs, column.compute(), strict=True))
    return [alignments.get(pair, "") for pair in pairs]


class EflomalColumn(BatchColumn):
    """Holds the links that eflomal finds. It learns from the whole text, so that is one batch, reused only whole."""

    name = "align"
    title = "Word alignments"
    unit = "pairs"
    is_reusable = False

    def __init__(self, pairs: Sequence[Pair], work_folder: Path) -> None:
        super().__init__(pairs, len(pairs), work_folder)

    def settings(self) -> dict[str, Any]:
        return {"dkd": __version__, "codemix.aligner": "eflomal", "parameters": {"stem length": _STEM_LENGTH}}

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {}

    def load(self, device: torch.device) -> BatchFunction:
        return _align_with_eflomal


def _align_with_eflomal(pairs: Sequence[Pair], item_counts: Sequence[Counter[str]]) -> list[str]:
    """Aligns in both directions. A link is sure if both have it, and possible if only one does."""
    english_lines = (" ".join(token_texts(english)) for english, _ in pairs)
    translated_lines = (" ".join(token_texts(translation)) for _, translation in pairs)
    aligner = eflomal.Aligner(source_prefix_len=_STEM_LENGTH, target_prefix_len=_STEM_LENGTH)

    with TemporaryDirectory() as scratch:
        forward_path = Path(scratch, "forward")
        backward_path = Path(scratch, "backward")
        try:
            aligner.align(english_lines, translated_lines, str(forward_path), str(backward_path))
        except CalledProcessError as error:
            raise Failure(f"eflomal ended with the code {error.returncode}, before it had aligned the words.") from None

        alignments = []
        for forward_line, backward_line in zip(read_lines(forward_path), read_lines(backward_path), strict=True):
            forward = Links.parse(forward_line).sure
            backward = Links.parse(backward_line).sure
            links = Links(sure=forward & backward, possible=forward ^ backward)
            alignments.append(links.to_pharaoh())
    return alignments


class EncoderColumn(BatchColumn):
    """Holds the links between words whose hidden states in a multilingual encoder are nearest."""

    name = "align"
    title = "Word alignments"
    unit = "pairs"

    def __init__(self, pairs: Sequence[Pair], encoder: str, work_folder: Path) -> None:
        super().__init__(pairs, _PAIRS_PER_BATCH, work_folder)
        self.encoder = encoder

    def settings(self) -> dict[str, Any]:
        parameters = {
            "layer": _ENCODER_LAYER,
            "least cosine": _MIN_COSINE,
            "least lead": _MIN_LEAD,
            "least share of the median": _MIN_SHARE_OF_MEDIAN,
        }
        return {"dkd": __version__, "codemix.aligner": "bert", "parameters": parameters}

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {"codemix.encoder": hub.source(self.encoder, required=required)}

    def load(self, device: torch.device) -> BatchFunction:
        role = "an encoder for aligning"
        config = load_config(self.encoder, role=role)
        tokenizer = load_tokenizer(self.encoder, role=role)
        with explain_load_errors(self.encoder, role):  # Another kind of model lacks these settings.
            # The later layers are not loaded, so the last hidden states are those of the layer that is compared.
            config.num_hidden_layers = min(config.num_hidden_layers, _ENCODER_LAYER)
            tokenizer.model_max_length = min(tokenizer.model_max_length, config.max_position_embeddings)
            model = load_model(AutoModel, self.encoder, config=config, new="pooler", role=role).to(device).eval()
        return partial(_align_with_encoder, model, tokenizer)


def _align_with_encoder(
    model: Any, tokenizer: Any, pairs: Sequence[Pair], item_counts: Sequence[Counter[str]]
) -> list[str]:
    sentences = sorted({sentence for pair in pairs for sentence in pair})
    embeddings = _embed_words(model, tokenizer, sentences)

    alignments = []
    for english, translation in pairs:
        cosines = embeddings[english] @ embeddings[translation].T  # [English words, translated words]
        alignments.append(link_nearest_words(cosines).to_pharaoh())
    return alignments


@torch.inference_mode()
def _embed_words(model: Any, tokenizer: Any, sentences: list[str]) -> dict[str, torch.Tensor]:
    """Returns a unit vector for each word of each sentence, as [words, hidden size], by the sentence."""
    sentence_words = [token_texts(sentence) for sentence in sentences]
    encoded = tokenizer(sentence_words, is_split_into_words=True, truncation=True)
    lengths = [len(input_ids) for input_ids in encoded.input_ids]

    embeddings = {}
    for indices in by_length(lengths, _TOKENS_PER_FORWARD_PASS):
        batch = tokenizer.pad({"input_ids": [encoded.input_ids[index] for index in indices]}, return_tensors="pt")
        hidden_states = model(**batch.to(model.device)).last_hidden_state.cpu()  # [sentences, pieces, hidden size]
        for index, piece_states in zip(indices, hidden_states, strict=True):
            num_words = len(sentence_words[index])
            embeddings[sentences[index]] = _pool_pieces(piece_states, encoded.word_ids(index), num_words)
    return embeddings


def _pool_pieces(piece_states: torch.Tensor, word_ids: list[int | None], num_words: int) -> torch.Tensor:
    """Sums the states of each word's subword pieces into a unit vector, and returns [words, hidden size].

    `word_ids` has the index of each piece's word, or None for a special token.
    """
    positions = [position for position, word_id in enumerate(word_ids) if word_id is not None]
    word_of_piece = torch.tensor([word_ids[position] for position in positions], dtype=torch.long)
    piece_states = piece_states[positions]  # [pieces, hidden size]

    centered_states = piece_states - piece_states.mean(0)  # The mean mostly encodes the sentence's language.
    word_states = piece_states.new_zeros(num_words, piece_states.shape[1])  # [words, hidden size]
    word_states.index_add_(0, word_of_piece, centered_states)
    return normalize(word_states)


def link_nearest_words(cosines: torch.Tensor) -> Links:
    """Links words by their `cosines`, which are [English words, translated words].

    Two words that are clearly each other's nearest have a sure link. A word has a possible link to its nearest, and
    to the neighbours of the word that it is surely linked to.
    """
    padded = pad(cosines, (0, 1, 0, 1), value=-1)  # Now every word has a second nearest.
    row_top2 = padded[:-1].topk(2, dim=1).values  # [English words, 2]
    column_top2 = padded[:, :-1].topk(2, dim=0).values  # [2, translated words]
    is_similar = cosines > _MIN_COSINE

    leads_its_row = cosines >= row_top2[:, 1:] + _MIN_LEAD
    leads_its_column = cosines >= column_top2[1:] + _MIN_LEAD
    is_sure = is_similar & leads_its_row & leads_its_column
    # A link that is much weaker than the sentence's other sure links is not sure after all.
    is_sure &= cosines >= _MIN_SHARE_OF_MEDIAN * cosines[is_sure].median()

    # An English word may be translated by two words, of which only one has the sure link.
    padded_sure = pad(is_sure, (1, 1))
    is_beside_sure = padded_sure[:, :-2] | padded_sure[:, 2:]
    is_nearest = (cosines == row_top2[:, :1]) | (cosines == column_top2[:1])
    is_possible = is_similar & ~is_sure & (is_beside_sure | is_nearest)

    return Links(_links_where(is_sure), _links_where(is_possible))


def _links_where(mask: torch.Tensor) -> set[Link]:
    return {(source, target) for source, target in mask.nonzero().tolist()}
