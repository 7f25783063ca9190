"""An image bank as the cache and the export hold it, and what a sentence finds in it."""

import json
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer

from dkd.api import Failure, LanguageCode, UserError, digest
from dkd.images.extractors import load_extractor
from dkd.images.names import ImageNames
from dkd.images.regions import EXTRACTOR, KIND
from dkd.tasks.translation.recipe import Retrieval
from dkd.tasks.translation.retrieval.files import match_key, words
from dkd.tasks.translation.retrieval.fusion import Slots, phrase_tokens
from dkd.tasks.translation.retrieval.phrases import PhraseSearch

FEATURES = "features.npy"
MOMENTS = "moments.npy"
"""The file with the mean and the deviation that standardize each feature."""
NOTHING_FOUND = "sentences with no image"
"""The key, in `counts`, of the number of sentences that retrieved nothing."""

_CONTENTS = "bank.json"
_TOPIC_WORDS = 8
"""A text's topic words are this many of its words, with the highest TF-IDF."""
_SENTENCES_PER_SEARCH = 128


class Hits(NamedTuple):
    """What one sentence retrieved, by slot. The fields' names are those of the arrays in a cache.

    A slot is what attention sees as one item: an image, or all the regions that one phrase found.
    """

    rows: np.ndarray
    """The rows of the bank's features that each slot found, [slots, hits]."""
    weights: np.ndarray
    """A slot's features are the sum of its rows with these weights, [slots, hits]."""
    spans: np.ndarray
    """The first character of each slot's phrase, and the one after its last, [slots, 2]."""

    @staticmethod
    def are_stored_in(record: Mapping[str, Any]) -> bool:
        """Returns whether a record was read from the cache together with its hits."""
        return "rows" in record

    @classmethod
    def stored_in(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Returns the hits among a cached sample's arrays."""
        return cls._make(arrays[name] for name in cls._fields)

    @classmethod
    def of_images(cls, rows: Sequence[int] | np.ndarray) -> Self:
        """Returns hits with a slot for each of these rows of the bank: one whole image, with weight 1 and no phrase."""
        slot_rows = np.array(rows, np.int32).reshape(-1, 1)
        return cls(slot_rows, np.ones(slot_rows.shape, np.float32), np.zeros((len(slot_rows), 2), np.int32))


@dataclass
class Bank:
    """The images that sentences retrieve from. Every field but `folder` is stored under its name in `bank.json`."""

    folder: Path
    way: Retrieval
    """The recipe's `student.retrieval`."""
    language: str
    retrieved: int
    """How many images a sentence retrieves, or how many regions a phrase does."""
    images: list[str]
    captions: list[tuple[int, str]]
    """The captions, each as its image's index and its text."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(folder, **json.loads((folder / _CONTENTS).read_bytes()))

    def save(self) -> None:
        contents = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "folder"}
        (self.folder / _CONTENTS).write_text(json.dumps(contents))

    def contents_digest(self) -> str:
        """Returns a digest of the images' names and captions, which are all of the bank that a search depends on."""
        return digest([self.way, self.language, self.retrieved, self.images, self.captions])

    def copy_to(self, folder: Path) -> None:
        """Copies the bank into an export, and refuses a bank whose files changed since it was loaded.

        Its models are loaded and saved anew, not copied. A symbolic link in a model's folder could otherwise bring an
        unrelated file into the export.
        """
        on_disk = self.load(self.folder)
        if on_disk != self or not np.array_equal(on_disk.features, self.features):
            raise Failure(f"The bank in {self.folder} changed during training. Restore its files, or train anew.")

        folder.mkdir()
        for name in (_CONTENTS, FEATURES, MOMENTS, KIND):
            shutil.copyfile(self.folder / name, folder / name)
        if self.way == "phrase":
            self._phrases.save(folder)
        elif (self.folder / EXTRACTOR).exists():
            load_extractor(str(self.folder / EXTRACTOR)).model.save_pretrained(folder / EXTRACTOR)

    @cached_property
    def features(self) -> np.ndarray:
        """Returns a row for each image or, where phrases retrieve, for each phrase of each image."""
        return np.load(self.folder / FEATURES, mmap_mode="r")

    def standardized(self, features: np.ndarray) -> np.ndarray:
        mean, deviation = self._moments
        return ((features - mean) / deviation).astype(np.float16)

    def slots(self, hits: Hits, tokenizer: Any, sentence: str) -> Slots:
        """Returns the features of a sentence's hits, and the tokens of each slot's phrase."""
        # Each slot is the weighted sum of its hits: [slots, hits] and [slots, hits, size] give [slots, size].
        features = np.einsum("sh,shf->sf", hits.weights, self.features[hits.rows], dtype=np.float32)
        return Slots(features, phrase_tokens(hits.spans, tokenizer, sentence))

    def hits_of(self, images: Sequence[str]) -> Hits:
        """Returns hits that are just these images of the bank."""
        return Hits.of_images([self._image_indices[name] for name in images])

    def search(self, sentences: Sequence[str], own_images: Sequence[Sequence[str]] = ()) -> list[Hits]:
        """Returns what each sentence retrieves.

        No sentence finds its `own_images`, or an image with that sentence as a caption. At inference the bank has no
        image of the sentence itself, so training must not see such an image either.
        """
        # For each sentence, these are the indices of the images that it must not find. `own_images` may be empty.
        hidden_images = [list(self._images_by_caption.get(match_key(sentence), ())) for sentence in sentences]
        for indices, names in zip(hidden_images, own_images, strict=False):
            for name in names:
                indices += [self._image_indices[image] for image in self._names.like(name)]

        search = self._search_by_phrases if self.way == "phrase" else self._search_by_topics
        hits = []
        for start in range(0, len(sentences), _SENTENCES_PER_SEARCH):
            chunk = slice(start, start + _SENTENCES_PER_SEARCH)
            hits += search(sentences[chunk], hidden_images[chunk])
        return hits

    def _search_by_topics(self, sentences: Sequence[str], hidden_images: list[list[int]]) -> list[Hits]:
        """Finds the images that share the most topic words with a sentence. In a tie, rarer words count for more.

        `hidden_images` has, for each sentence, the indices of the images that it must not find.
        """
        tfidf, images_by_word = self._topics
        # Each shared word is one vote, plus a bonus for its rarity. A sentence's bonuses add up to less than one vote.
        votes = 1 + tfidf.idf_ / tfidf.idf_.max() / (_TOPIC_WORDS + 1)
        topic_words = _topic_words(tfidf.transform(sentences))  # [sentences, words]
        scores = (topic_words.multiply(votes) @ images_by_word).toarray()  # [sentences, images]

        hits = []
        for sentence_scores, hidden_rows in zip(scores, hidden_images, strict=True):
            # An image that shares no word scores 0, and is never retrieved.
            hits.append(Hits.of_images(self._best_rows(sentence_scores, hidden_rows, floor=0)))
        return hits

    def _search_by_phrases(self, sentences: Sequence[str], hidden_images: list[list[int]]) -> list[Hits]:
        """Finds, for each noun phrase of a sentence, the regions of the bank's most similar phrases.

        `hidden_images` has, for each sentence, the indices of the images that it must not find.
        """
        image_of_row = self._phrases.index["image"]
        hits = []
        for (spans, similarities), images in zip(self._phrases.compare(sentences), hidden_images, strict=True):
            hidden_rows = np.flatnonzero(np.isin(image_of_row, images))
            best_rows = [self._best_rows(scores, hidden_rows, floor=-np.inf) for scores in similarities]
            # A sentence may have no phrase, or all rows may be hidden. Otherwise each phrase finds equally many rows.
            if best_rows and len(best_rows[0]):
                rows = np.array(best_rows, np.int32)  # [phrases, hits]
                # Dividing by the number of hits makes a slot the mean of its regions, each scaled by its similarity.
                weights = np.take_along_axis(similarities, rows, axis=1) / rows.shape[1]
                hits.append(Hits(rows, weights, np.array(spans, np.int32)))
            else:
                hits.append(Hits.of_images([]))
        return hits

    def _best_rows(self, scores: np.ndarray, hidden_rows: Sequence[int] | np.ndarray, floor: float) -> np.ndarray:
        """Returns the rows with the highest scores above the `floor`, best first. In a tie, the earlier row wins.

        It returns at most `retrieved` rows, and overwrites the scores of the `hidden_rows` so that none is among them.
        """
        scores[hidden_rows] = floor
        count = min(self.retrieved, len(scores))
        threshold = np.partition(scores, -count)[-count]  # This finds the lowest of the best scores without a sort.
        rows = np.flatnonzero((scores > floor) & (scores >= threshold))
        return rows[np.argsort(-scores[rows], kind="stable")[: self.retrieved]]

    @cached_property
    def _topics(self) -> tuple[TfidfVectorizer, csr_array]:
        """Returns the captions' TF-IDF, and a table, [words, images], with 1 where a word is an image's topic."""
        stop_words = ENGLISH_STOP_WORDS if LanguageCode(self.language).related(["en"]) else ()
        tfidf = TfidfVectorizer(analyzer=lambda text: [word for word in words(text) if word not in stop_words])
        image_indices, texts = zip(*self.captions, strict=True)
        if not any(map(tfidf.analyzer, texts)):
            raise UserError("No caption of the bank has a topic word. Check bank.captions.")

        # `caption_images`, [captions, images], has a 1 at each caption's image.
        coordinates = (range(len(texts)), image_indices)
        caption_images = csr_array((np.ones(len(texts)), coordinates), shape=(len(texts), len(self.images)))
        caption_words = _topic_words(tfidf.fit_transform(texts))  # [captions, words]
        return tfidf, (caption_words.T @ caption_images).sign()

    @cached_property
    def _moments(self) -> np.ndarray:
        return np.load(self.folder / MOMENTS)

    @cached_property
    def _phrases(self) -> PhraseSearch:
        return PhraseSearch.load(self.folder)

    @cached_property
    def _image_indices(self) -> dict[str, int]:
        return {image: index for index, image in enumerate(self.images)}

    @cached_property
    def _names(self) -> ImageNames:
        return ImageNames(self.images)

    @cached_property
    def _images_by_caption(self) -> dict[str, list[int]]:
        images_by_caption = defaultdict(list)
        for image_index, caption in self.captions:
            images_by_caption[match_key(caption)].append(image_index)
        return images_by_caption


def _topic_words(weights: Any) -> csr_array:
    """Turns sparse TF-IDF weights, [texts, words], in place into 1 for each text's topic words and 0 for the rest."""
    for start, end in pairwise(weights.indptr):
        # `start:end` spans one text's weights. Sorting twice gives each weight its rank, with 0 for the highest.
        ranks = np.argsort(np.argsort(-weights.data[start:end], kind="stable"))
        weights.data[start:end] = ranks < _TOPIC_WORDS
    return csr_array(weights)
