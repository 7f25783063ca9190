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

from dkd.codemix import tagger, tools
from dkd.config.languages import LanguageCode
from dkd.errors import UserError
from dkd.reporting.progress import Progress
from dkd.sdk.models.initialization import fixed_seed
from dkd.sdk.models.loading import explain_load_errors, load_model, load_tokenizer
from dkd.sdk.models.saving import save_model
from dkd.tasks.translation.retrieval.files import words

_TAGGER, _ENCODER, _INDEX = "tagger", "phrase_encoder", "phrases.npz"
_HIDDEN, _LATENT, _BATCH, _MOST_WORDS = 256, 64, 256, 8192
Spans = list[tuple[int, int]]


@dataclass
class PhraseSearch:
    parser: Any
    tokenizer: Any
    encoder: Any
    """None compares phrases by their letters."""
    index: dict[str, np.ndarray] = field(default_factory=dict)
    """The `vectors` of the distinct phrases, and the `phrase` and the `image` of each of the bank's rows."""

    @classmethod
    def of(cls, tagger_name: str, encoder: str | None, language: str | None = None) -> Self:
        tools.require(("spacy",))
        import spacy

        with explain_load_errors(tagger_name, "a spaCy model"):
            parser = spacy.load(tagger.locate(tagger_name), exclude=["lemmatizer", "ner"])
        if language and not (LanguageCode(language).related([str(parser.lang)]) and parser.has_pipe("parser")):
            raise UserError(f"{tagger_name} does not parse {language}. Set bank.tagger to a spaCy model that does.")
        if not encoder:
            return cls(parser, None, None)
        tokenizer = load_tokenizer(encoder, role="a text encoder")
        return cls(parser, tokenizer, load_model(AutoModel, encoder, new="pooler", role="a text encoder"))

    @classmethod
    def load(cls, folder: Path) -> Self:
        search = cls.of(str(folder / _TAGGER), str(folder / _ENCODER) if (folder / _ENCODER).exists() else None)
        search.index = dict(np.load(folder / _INDEX))
        return search

    def save(self, folder: Path) -> None:
        self.parser.to_disk(folder / _TAGGER)
        np.savez(folder / _INDEX, allow_pickle=False, **self.index)
        if self.encoder:
            save_model(self.encoder, folder / _ENCODER)
            self.tokenizer.save_pretrained(folder / _ENCODER)

    def spans(self, sentences: Sequence[str]) -> Iterator[Spans]:
        for parsed in self.parser.pipe(sentences, batch_size=_BATCH):
            Progress.moved()
            yield [(one.start_char, one.end_char) for one in parsed.noun_chunks if one.root.pos_ != "PRON"]

    @torch.no_grad()
    def embed(self, phrases: Sequence[str]) -> np.ndarray:
        """Of unit length: the mean of the encoder's states."""
        if not self.encoder:
            return (
                HashingVectorizer(analyzer="char_wb", ngram_range=(3, 4), n_features=1024, dtype=np.float32)
                .transform(phrases)
                .toarray()
            )
        sums = []
        for start in range(0, len(phrases), _BATCH):
            text = self.tokenizer(
                phrases[start : start + _BATCH], padding=True, truncation=True, max_length=32, return_tensors="pt"
            )
            sums.append((self.encoder(**text)[0] * text.attention_mask[..., None]).sum(dim=1))
            Progress.moved()
        return nn.functional.normalize(torch.cat(sums)).numpy()

    def compare(self, sentences: Sequence[str]) -> Iterator[tuple[Spans, np.ndarray]]:
        """Each sentence's phrases, and their cosines with the phrase of each of the bank's rows."""
        spans = list(self.spans(sentences))
        phrases = [text[start:end].lower() for text, own in zip(sentences, spans, strict=True) for start, end in own]
        cosines = self.embed(phrases or [""]) @ self.index["vectors"].T
        for own, end in zip(spans, np.cumsum([len(own) for own in spans]), strict=True):
            yield own, cosines[end - len(own) : end][:, self.index["phrase"]]

    def fill(
        self, captions: list[tuple[int, str]], pooled: np.ndarray, regions: Iterator[tuple[int, np.ndarray]], steps: int
    ) -> np.ndarray:
        """Index the captions' phrases, given each image's `regions` and their mean. Returns the bank's features."""
        parsed = zip(captions, self.spans([text for _, text in captions]), strict=True)
        rows = sorted({(image, text[start:end].lower()) for (image, text), spans in parsed for start, end in spans})
        if not (rows := [(image, phrase) for image, phrase in rows if words(phrase)]):
            raise UserError("No caption of the bank has a noun phrase. Check bank.captions.")
        distinct = sorted({phrase for _, phrase in rows}, key=lambda phrase: (len(phrase), phrase))
        places = {phrase: place for place, phrase in enumerate(distinct)}
        image, phrase = np.array([(image, places[phrase]) for image, phrase in rows]).T
        self.index = {"vectors": self.embed(distinct), "phrase": phrase, "image": image}
        counts = CountVectorizer(analyzer=words, max_features=_MOST_WORDS, dtype=np.float32).fit_transform(distinct)
        return _filtered(ground(rows, pooled, regions), self.index["vectors"], counts, phrase, steps)


def ground(rows: list[tuple[int, str]], pooled: np.ndarray, regions: Iterator[tuple[int, np.ndarray]]) -> np.ndarray:
    """Each phrase's region: the one of its image that is most like all the images with that phrase's last word."""
    images_of, rows_of = defaultdict(list), defaultdict(list)
    for row, (image, phrase) in enumerate(rows):
        images_of[words(phrase)[-1]].append(image)
        rows_of[image].append(row)
    typical = {word: pooled[images].mean(axis=0, dtype=np.float32) for word, images in images_of.items()}
    chosen = np.empty((len(rows), pooled.shape[1]), np.float16)
    for image, features in regions:
        for row in rows_of[image]:
            chosen[row] = features[np.argmax(features @ typical[words(rows[row][1])[-1]])]
    return chosen


def _filtered(regions: np.ndarray, vectors: np.ndarray, counts: Any, phrase: np.ndarray, steps: int) -> np.ndarray:
    """Trains a conditional VAE to rebuild each phrase's words from its region v and a latent z.

    Returns the state that the decoder makes of the two, which keeps of a region what tells of its phrase.
    """
    size = regions.shape[1]

    def encode(rows: np.ndarray) -> tuple[torch.Tensor, Normal]:
        v = torch.from_numpy(regions[rows]).float()
        return v, normal(posterior(torch.cat([v, torch.from_numpy(vectors[phrase[rows]])], dim=1)))

    def normal(both: torch.Tensor) -> Normal:
        return Normal(both[:, :_LATENT], nn.functional.softplus(both[:, _LATENT:]) + 1e-3)

    with fixed_seed(0), torch.enable_grad(), Progress("filter", "steps", steps) as progress:
        prior, posterior = nn.Linear(size, 2 * _LATENT), nn.Linear(size + vectors.shape[1], 2 * _LATENT)
        state, output = nn.Linear(_LATENT + size, _HIDDEN), nn.Linear(_HIDDEN, counts.shape[1])
        optimizer = torch.optim.Adam(nn.ModuleList([prior, posterior, state, output]).parameters(), lr=3e-4)
        for step in range(steps):
            v, q = encode(rows := torch.randint(len(regions), (_BATCH,)).numpy())
            log_p = output(state(torch.cat([q.rsample(), v], dim=1)).tanh()).log_softmax(dim=1)
            rebuilding = -(log_p * torch.from_numpy(counts[phrase[rows]].toarray())).sum()
            optimizer.zero_grad()
            # The KL's weight rises from 0, or the decoder would never learn to read z.
            (rebuilding + min(1, 2 * step / steps) * kl_divergence(q, normal(prior(v))).sum()).backward()
            optimizer.step()
            progress.advance()
    with torch.no_grad():
        encoded = map(encode, np.array_split(np.arange(len(regions)), 1 + len(regions) // _BATCH))
        return torch.cat([state(torch.cat([q.mean, v], dim=1)).tanh() for v, q in encoded]).half().numpy()
