"""PLUVR's side of a bank: noun phrases, the region of each, and the variational filter of those regions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from torch import nn
from torch.distributions import Normal, kl_divergence
from transformers import AutoModel

from dkd.api import (
    LanguageCode,
    Progress,
    UserError,
    explain_load_errors,
    fixed_seed,
    load_model,
    load_tokenizer,
    save_model,
)
from dkd.codemix import tagger, tools
from dkd.tasks.translation.retrieval.files import words

_TAGGER = "tagger"
_ENCODER = "phrase_encoder"
_INDEX = "phrases.npz"
_BATCH_SIZE = 256
_HIDDEN_SIZE = 256
_LATENT_SIZE = 64
_MAX_VOCABULARY = 8192

Spans = list[tuple[int, int]]
"""The start and the end of each of a sentence's phrases, in characters."""


def check_tagger(tagger_name: str, language: str) -> None:
    """Refuses a spaCy model that cannot be loaded, or that does not parse the language."""
    _load_parser(tagger_name, language)


def _load_parser(tagger_name: str, language: str | None) -> Any:
    """Loads a spaCy model. If a `language` is given, it refuses a model that cannot parse that language."""
    tools.require(("spacy",))
    import spacy

    with explain_load_errors(tagger_name, "a spaCy model"):
        parser = spacy.load(tagger.locate(tagger_name), exclude=["lemmatizer", "ner"])
    if language and not (LanguageCode(language).related([str(parser.lang)]) and parser.has_pipe("parser")):
        raise UserError(f"{tagger_name} does not parse {language}. Set bank.tagger to a spaCy model that does.")
    return parser


@dataclass
class PhraseSearch:
    """Finds a sentence's noun phrases, and compares them with those of the bank's captions."""

    parser: Any
    tokenizer: Any
    encoder: Any
    """The text encoder of phrases. If it is None, phrases are compared by their character n-grams."""
    index: dict[str, np.ndarray] = field(default_factory=dict)
    """The arrays that `phrases.npz` stores. A *row* of the bank is one phrase of one image.

    - `vectors`, [distinct_phrases, size], has each phrase's embedding.
    - `phrase` has each row's index in `vectors`.
    - `image` has each row's index in `Bank.images`.
    """

    @classmethod
    def of(cls, tagger_name: str, encoder: str | None, language: str | None = None) -> Self:
        """Loads the parser and any encoder, with an empty index. A parser must be for the `language`, if given."""
        parser = _load_parser(tagger_name, language)
        if not encoder:
            return cls(parser, None, None)
        tokenizer = load_tokenizer(encoder, role="a text encoder")
        return cls(parser, tokenizer, load_model(AutoModel, encoder, new="pooler", role="a text encoder"))

    @classmethod
    def load(cls, folder: Path) -> Self:
        encoder = str(folder / _ENCODER) if (folder / _ENCODER).exists() else None
        search = cls.of(str(folder / _TAGGER), encoder)
        search.index = dict(np.load(folder / _INDEX))
        return search

    def save(self, folder: Path) -> None:
        self.parser.to_disk(folder / _TAGGER)
        np.savez(folder / _INDEX, allow_pickle=False, **self.index)
        if self.encoder:
            save_model(self.encoder, folder / _ENCODER)
            self.tokenizer.save_pretrained(folder / _ENCODER)

    def spans(self, sentences: Sequence[str]) -> Iterator[Spans]:
        """Yields each sentence's noun phrases, apart from pronouns."""
        for parsed in self.parser.pipe(sentences, batch_size=_BATCH_SIZE):
            Progress.moved()
            yield [(chunk.start_char, chunk.end_char) for chunk in parsed.noun_chunks if chunk.root.pos_ != "PRON"]

    @torch.no_grad()
    def embed(self, phrases: Sequence[str]) -> np.ndarray:
        """Returns a vector of unit length for each phrase: the mean of the encoder's states, or its hashed n-grams."""
        if not self.encoder:
            vectorizer = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 4), n_features=1024, dtype=np.float32)
            return vectorizer.transform(phrases).toarray()

        sums = []
        for start in range(0, len(phrases), _BATCH_SIZE):
            batch = phrases[start : start + _BATCH_SIZE]
            inputs = self.tokenizer(batch, padding=True, truncation=True, max_length=32, return_tensors="pt")
            hidden_states = self.encoder(**inputs)[0]  # [phrases, tokens, width]
            sums.append((hidden_states * inputs.attention_mask[..., None]).sum(dim=1))
            Progress.moved()
        # A sum has the same direction as the mean, so it need not be divided before it is normalized.
        return nn.functional.normalize(torch.cat(sums)).numpy()

    def compare(self, sentences: Sequence[str]) -> Iterator[tuple[Spans, np.ndarray]]:
        """Yields each sentence's phrases, and their cosines with the bank's, as [phrases, bank_rows]."""
        spans_by_sentence = list(self.spans(sentences))
        phrases = []
        for sentence, spans in zip(sentences, spans_by_sentence, strict=True):
            phrases += _phrases_at(sentence, spans)
        # `embed` needs at least one phrase. If there is none, it gets an empty one, whose row is never read.
        cosines = self.embed(phrases or [""]) @ self.index["vectors"].T  # [phrases, distinct_phrases]

        start = 0
        for spans in spans_by_sentence:
            # Indexing by `phrase` gives each row of the bank the column of its distinct phrase.
            yield spans, cosines[start : start + len(spans)][:, self.index["phrase"]]
            start += len(spans)

    def build_index(
        self, captions: list[tuple[int, str]], pooled: np.ndarray, regions: Iterator[tuple[int, np.ndarray]], steps: int
    ) -> np.ndarray:
        """Indexes the captions' phrases, and returns the bank's features, with a row for each phrase of each image.

        Args:
            captions: Each caption's image and text.
            pooled: The mean of each image's regions, as [images, size].
            regions: Yields each image's index and its regions.
            steps: How long the filter of the regions trains.
        """
        distinct_rows: set[tuple[int, str]] = set()
        for (image, text), spans in zip(captions, self.spans([text for _, text in captions]), strict=True):
            distinct_rows.update((image, phrase) for phrase in _phrases_at(text, spans) if words(phrase))
        rows = sorted(distinct_rows)
        if not rows:
            raise UserError("No caption of the bank has a noun phrase. Check bank.captions.")

        # In order of length, the phrases need little padding when they are embedded in batches.
        phrases = sorted({phrase for _, phrase in rows}, key=lambda phrase: (len(phrase), phrase))
        phrase_indices = {phrase: index for index, phrase in enumerate(phrases)}
        image_of_row, phrase_of_row = np.array([(image, phrase_indices[phrase]) for image, phrase in rows]).T
        self.index = {"vectors": self.embed(phrases), "phrase": phrase_of_row, "image": image_of_row}

        vectorizer = CountVectorizer(analyzer=words, max_features=_MAX_VOCABULARY, dtype=np.float32)
        word_counts = vectorizer.fit_transform(phrases)
        return _filter_regions(ground(rows, pooled, regions), self.index["vectors"], word_counts, phrase_of_row, steps)


def _phrases_at(text: str, spans: Spans) -> list[str]:
    return [text[start:end].lower() for start, end in spans]


def ground(rows: list[tuple[int, str]], pooled: np.ndarray, regions: Iterator[tuple[int, np.ndarray]]) -> np.ndarray:
    """Returns the features of the region that each row's phrase describes, as [rows, size].

    A row is an image's index and a phrase. The phrase's last word is taken to be its noun. Of the image's regions, the
    row gets the region that is most like the mean of all the images with that noun.

    `pooled`, [images, size], has the mean of each image's regions. `regions` yields each image's index and its regions,
    [regions, size].
    """
    last_words = [words(phrase)[-1] for _, phrase in rows]
    images_by_word = defaultdict(list)
    rows_by_image = defaultdict(list)
    for row, (image, _) in enumerate(rows):
        images_by_word[last_words[row]].append(image)
        rows_by_image[image].append(row)
    mean_by_word = {word: pooled[images].mean(axis=0, dtype=np.float32) for word, images in images_by_word.items()}

    row_regions = np.empty((len(rows), pooled.shape[1]), np.float16)
    for image, features in regions:
        for row in rows_by_image[image]:
            row_regions[row] = features[np.argmax(features @ mean_by_word[last_words[row]])]
    return row_regions


class _RegionFilter(nn.Module):
    """A conditional VAE that rebuilds a phrase's words from its region v and a latent z."""

    def __init__(self, region_size: int, phrase_size: int, vocab_size: int) -> None:
        super().__init__()
        # The prior and the posterior each give a mean and a deviation for every dimension of z, hence the 2.
        self.prior = nn.Linear(region_size, 2 * _LATENT_SIZE)
        self.posterior = nn.Linear(region_size + phrase_size, 2 * _LATENT_SIZE)
        self.decoder = nn.Linear(_LATENT_SIZE + region_size, _HIDDEN_SIZE)
        self.output = nn.Linear(_HIDDEN_SIZE, vocab_size)

    def encode(self, regions: torch.Tensor, phrase_vectors: torch.Tensor) -> Normal:
        """Returns q(z | v, phrase)."""
        return _normal(self.posterior(torch.cat([regions, phrase_vectors], dim=1)))

    def decoder_state(self, latents: torch.Tensor, regions: torch.Tensor) -> torch.Tensor:
        return self.decoder(torch.cat([latents, regions], dim=1)).tanh()

    def loss(
        self, regions: torch.Tensor, phrase_vectors: torch.Tensor, word_counts: torch.Tensor, kl_weight: float
    ) -> torch.Tensor:
        """Returns −log p(words | z, v) + kl_weight · KL(q(z | v, phrase) ‖ p(z | v)), summed over the batch."""
        posterior = self.encode(regions, phrase_vectors)
        log_probs = self.output(self.decoder_state(posterior.rsample(), regions)).log_softmax(dim=1)
        reconstruction = -(log_probs * word_counts).sum()
        return reconstruction + kl_weight * kl_divergence(posterior, _normal(self.prior(regions))).sum()


def _normal(parameters: torch.Tensor) -> Normal:
    """Reads each row as the means and then the raw deviations of a Gaussian. The deviations are kept above 0."""
    return Normal(parameters[:, :_LATENT_SIZE], nn.functional.softplus(parameters[:, _LATENT_SIZE:]) + 1e-3)


def _filter_regions(
    regions: np.ndarray, phrase_vectors: np.ndarray, word_counts: Any, phrase_of_row: np.ndarray, steps: int
) -> np.ndarray:
    """Trains a `_RegionFilter`, and returns its decoder's states: the part of each region that predicts the phrase.

    `regions`, [rows, size], has a region for each row of the bank. `phrase_of_row` has each row's index in
    `phrase_vectors`, [phrases, phrase_size], and in the sparse `word_counts`, [phrases, vocab_size].
    """

    def read_rows(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.from_numpy(regions[rows]).float(), torch.from_numpy(phrase_vectors[phrase_of_row[rows]])

    with fixed_seed(0), torch.enable_grad(), Progress("filter", "steps", steps) as progress:
        model = _RegionFilter(regions.shape[1], phrase_vectors.shape[1], word_counts.shape[1])
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
        for step in range(steps):
            rows = torch.randint(len(regions), (_BATCH_SIZE,)).numpy()
            batch_regions, batch_vectors = read_rows(rows)
            batch_counts = torch.from_numpy(word_counts[phrase_of_row[rows]].toarray())
            # The weight rises from 0 to 1 over the first half of the steps, or the decoder would never learn to read z.
            kl_weight = min(1, 2 * step / steps)

            optimizer.zero_grad()
            model.loss(batch_regions, batch_vectors, batch_counts, kl_weight).backward()
            optimizer.step()
            progress.advance()

    # Every row now goes through the trained filter, with the posterior's mean in place of a sample.
    states = []
    with torch.no_grad():
        for rows in np.array_split(np.arange(len(regions)), 1 + len(regions) // _BATCH_SIZE):
            batch_regions, batch_vectors = read_rows(rows)
            states.append(model.decoder_state(model.encode(batch_regions, batch_vectors).mean, batch_regions))
    return torch.cat(states).half().numpy()
