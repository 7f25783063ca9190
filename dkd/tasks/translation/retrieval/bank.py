"""An image bank as the cache and the export hold it, and what a sentence finds in it."""

import json
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer

from dkd.config.languages import LanguageCode
from dkd.errors import Failure, UserError
from dkd.images.extractors import load_extractor
from dkd.images.names import ImageNames
from dkd.images.regions import EXTRACTOR, KIND
from dkd.tasks.translation.recipe import Retrieval
from dkd.tasks.translation.retrieval.files import letters, words
from dkd.tasks.translation.retrieval.fusion import Slots, phrase_tokens
from dkd.tasks.translation.retrieval.phrases import PhraseSearch

FEATURES, MOMENTS, _CONTENTS = "features.npy", "moments.npy", "bank.json"
NOTHING_FOUND = "sentences with no image"
_TOPIC_WORDS, _AT_A_TIME = 8, 128


class Hits(NamedTuple):
    """A slot is what attention sees as one item: an image, or all the regions that one phrase found."""

    rows: np.ndarray
    """slots × hits, of the bank's features"""
    weights: np.ndarray
    """The same. A slot is the weighted sum of its rows."""
    spans: np.ndarray
    """slots × 2: the characters of its phrase."""

    @classmethod
    def stored_in(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls._make(arrays[name] for name in cls._fields)

    @classmethod
    def of_images(cls, rows: Sequence[int] | np.ndarray) -> Self:
        slots = np.array(rows, np.int32).reshape(-1, 1)
        return cls(slots, np.ones(slots.shape, np.float32), np.zeros((len(slots), 2), np.int32))


@dataclass
class Bank:
    folder: Path
    way: Retrieval
    language: str
    retrieved: int
    images: list[str]
    captions: list[tuple[int, str]]
    """Each after its image's place."""

    def save(self) -> None:
        (self.folder / _CONTENTS).write_text(json.dumps({k: v for k, v in vars(self).items() if k != "folder"}))

    def copy_to(self, folder: Path) -> None:
        """Its models are saved anew, so that no link in a stranger's cache brings another file along."""
        if (now := self.load(self.folder)) != self or not np.array_equal(now.features, self.features):
            raise Failure(f"The bank in {self.folder} changed during training. Restore its files, or train anew.")
        folder.mkdir()
        for name in (_CONTENTS, FEATURES, MOMENTS, KIND):
            shutil.copyfile(self.folder / name, folder / name)
        if self.way == "phrase":
            self._phrases.save(folder)
        elif (self.folder / EXTRACTOR).exists():
            load_extractor(str(self.folder / EXTRACTOR)).model.save_pretrained(folder / EXTRACTOR)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(folder, **json.loads((folder / _CONTENTS).read_bytes()))

    @cached_property
    def features(self) -> np.ndarray:
        """A row for each image; with `phrase`, for each phrase of each image."""
        return np.load(self.folder / FEATURES, mmap_mode="r")

    def standardized(self, features: np.ndarray) -> np.ndarray:
        mean, deviation = self._moments
        return ((features - mean) / deviation).astype(np.float16)

    def slots(self, hits: Hits, tokenizer: Any, sentence: str) -> Slots:
        features = np.einsum("sh,shf->sf", hits.weights, self.features[hits.rows], dtype=np.float32)
        return features, phrase_tokens(hits.spans, tokenizer, sentence)

    def named(self, images: Sequence[str]) -> Hits:
        return Hits.of_images([self._places[name] for name in images])

    def search(self, sentences: Sequence[str], own: Sequence[Sequence[str]] = ()) -> list[Hits]:
        """No sentence finds its `own` images, or one that has it as a caption: in training, as in use, it has none."""
        hidden = [list(self._captioned.get(letters(sentence), ())) for sentence in sentences]
        for places, names in zip(hidden, own, strict=False):
            places += [self._places[image] for name in names for image in self._names.like(name)]
        find = self._by_phrases if self.way == "phrase" else self._by_topics
        chunks = (slice(start, start + _AT_A_TIME) for start in range(0, len(sentences), _AT_A_TIME))
        return [hits for chunk in chunks for hits in find(sentences[chunk], hidden[chunk])]

    def _by_topics(self, sentences: Sequence[str], hidden: list[list[int]]) -> list[Hits]:
        """The images that the most of a sentence's topic words lead to. Of those, the rarer words' come first."""
        tfidf, table = self._topics
        votes = 1 + tfidf.idf_ / tfidf.idf_.max() / (_TOPIC_WORDS + 1)
        each = zip((_topic_words(tfidf.transform(sentences)).multiply(votes) @ table).toarray(), hidden, strict=True)
        return [Hits.of_images(self._best(scores, places, least=0)) for scores, places in each]

    def _by_phrases(self, sentences: Sequence[str], hidden: list[list[int]]) -> list[Hits]:
        found, image_of_row = [], self._phrases.index["image"]
        for (spans, similarities), places in zip(self._phrases.compare(sentences), hidden, strict=True):
            own = np.flatnonzero(np.isin(image_of_row, places))
            best = [self._best(scores, own, least=-np.inf) for scores in similarities]
            if best and len(best[0]):
                weights = np.take_along_axis(similarities, rows := np.array(best, np.int32), axis=1) / len(best[0])
                found.append(Hits(rows, weights, np.array(spans, np.int32)))
            else:
                found.append(Hits.of_images([]))
        return found

    def _best(self, scores: np.ndarray, hidden: Sequence[int] | np.ndarray, least: float) -> np.ndarray:
        """The rows with the highest scores above the `least`. Of equal ones, the first."""
        scores[hidden] = least
        rows = np.flatnonzero(
            (scores > least) & (scores >= np.partition(scores, k := -min(self.retrieved, len(scores)))[k])
        )
        return rows[np.argsort(-scores[rows], kind="stable")[: self.retrieved]]

    @cached_property
    def _topics(self) -> tuple[TfidfVectorizer, csr_array]:
        """With a table of words × images."""
        stop_words = ENGLISH_STOP_WORDS if LanguageCode(self.language).related(["en"]) else ()
        tfidf = TfidfVectorizer(analyzer=lambda text: [word for word in words(text) if word not in stop_words])
        places, texts = zip(*self.captions, strict=True)
        if not any(map(tfidf.analyzer, texts)):
            raise UserError("No caption of the bank has a topic word. Check bank.captions.")
        shows = csr_array((np.ones(len(places)), (range(len(places)), places)), (len(places), len(self.images)))
        return tfidf, (_topic_words(tfidf.fit_transform(texts)).T @ shows).sign()

    @cached_property
    def _moments(self) -> np.ndarray:
        return np.load(self.folder / MOMENTS)

    @cached_property
    def _phrases(self) -> PhraseSearch:
        return PhraseSearch.load(self.folder)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {image: place for place, image in enumerate(self.images)}

    @cached_property
    def _names(self) -> ImageNames:
        return ImageNames(self.images)

    @cached_property
    def _captioned(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, caption in self.captions:
            places[letters(caption)].append(place)
        return places


def _topic_words(weights: Any) -> csr_array:
    """texts × words: 1 for each text's words of the highest TF-IDF."""
    for start, end in pairwise(weights.indptr):
        weights.data[start:end] = np.argsort(np.argsort(-weights.data[start:end], kind="stable")) < _TOPIC_WORDS
    return csr_array(weights)
