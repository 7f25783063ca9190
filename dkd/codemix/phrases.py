"""Finds the English phrases that may be switched: names first, then noun phrases, then adjectives."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import spacy
import torch
from spacy.tokens import Doc
from spacy.tokens import Token as SpacyToken

from dkd import __version__
from dkd.codemix import tagger
from dkd.codemix.columns import BatchColumn, BatchFunction
from dkd.codemix.words import tokenize
from dkd.io.digests import Source
from dkd.sdk.models.loading import explain_load_errors

_NAME_LABELS = ("PERSON", "GPE", "LOC", "ORG")
_NOUN_POS = ("NOUN", "PROPN")
_CONTENT_POS = (*_NOUN_POS, "ADJ", "VERB", "ADV", "NUM")
_FUNCTION_WORDS = "many much more most few less other same such next own several one per".split()  # noqa: SIM905
"""spaCy tags these as adjectives or nouns, but the translation's language supplies them, as it does articles."""
_FIXED_EXPRESSIONS = (
    "in front of",
    "on top of",
    "in order to",
    "per cent",
    "for example",
    "of course",
    "at least",
    "as well",
)
"""Many languages have one word for each of these, so its second word is not switched alone."""
_SENTENCES_PER_BATCH = 2000


class Phrase(NamedTuple):
    """A span of an English sentence, counted in dkd's tokens and not in spaCy's."""

    start: int
    end: int
    preposition: int | None
    """The index of the preposition whose object the phrase is, if there is one."""

    @property
    def sources(self) -> range:
        """The indices of the phrase's English tokens."""
        return range(self.start, self.end)


class Analysis(NamedTuple):
    """What mixing needs to know of an English sentence."""

    phrases: Sequence[Phrase]
    """The candidates for switching, in the order in which they are tried."""
    content_words: Sequence[int]
    """The indices of the tokens that mean something by themselves."""

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> Self:
        phrases, content_words = stored
        return cls([Phrase(*phrase) for phrase in phrases], content_words)


def analyse_sentences(sentences: Iterable[str], model: str, work_folder: Path) -> dict[str, Analysis]:
    """Parses each distinct sentence with the spaCy `model`, and returns the analyses by sentence."""
    distinct_sentences = sorted(set(sentences))
    results = ParseColumn(distinct_sentences, model, work_folder).compute()
    return {sentence: Analysis.from_json(result) for sentence, result in zip(distinct_sentences, results, strict=True)}


class ParseColumn(BatchColumn):
    """Holds the `Analysis` of each English sentence. The mixes of all languages share it."""

    name = "parse"
    title = "Parsed phrases"
    unit = "sentences"

    def __init__(self, sentences: Sequence[str], model: str, work_folder: Path) -> None:
        super().__init__(sentences, _SENTENCES_PER_BATCH, work_folder)
        self.model = model

    def settings(self) -> dict[str, Any]:
        return {"dkd": __version__}

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {"codemix.tagger": Source(tagger.digest(self.model))}

    def load(self, device: torch.device) -> BatchFunction:
        with explain_load_errors(self.model, "spaCy's English model"):
            pipeline = spacy.load(tagger.locate(self.model), exclude=["lemmatizer"])
            if pipeline.lang != "en" or not pipeline.has_pipe("parser"):
                raise ValueError("it does not parse English")

        def analyse_batch(sentences: Sequence[str], item_counts: Sequence[Counter[str]]) -> list[Analysis]:
            return [analyse(doc) for doc in pipeline.pipe(sentences, batch_size=256)]

        return analyse_batch


def analyse(doc: Doc) -> Analysis:
    """Finds the phrases and the content words of a sentence that spaCy has parsed."""
    _retag_can_as_noun(doc)

    # spaCy splits a sentence in another way than dkd does, so their tokens are matched by character.
    # This maps a character's offset to the index of dkd's token there. A space is in no token.
    token_index_at: dict[int, int] = {}
    for index, token in enumerate(tokenize(doc.text)):
        token_index_at.update(dict.fromkeys(range(token.start, token.end), index))

    phrases = []
    for span in _candidate_spans(doc):
        first_offset = span[0].idx
        last_offset = span[-1].idx + len(span[-1]) - 1
        if first_offset not in token_index_at or last_offset not in token_index_at:
            continue
        preposition = _governing_preposition(span)
        phrase = Phrase(
            start=token_index_at[first_offset],
            end=token_index_at[last_offset] + 1,
            preposition=None if preposition is None else token_index_at.get(preposition.idx),
        )
        if phrase not in phrases:
            phrases.append(phrase)

    content_starts = [token.idx for token in doc if token.pos_ in _CONTENT_POS]
    content_words = {token_index_at[start] for start in content_starts if start in token_index_at}
    return Analysis(phrases, sorted(content_words))


def _retag_can_as_noun(doc: Doc) -> None:
    """Corrects the tagger, which takes the `can` of `Is the trash can full?` for a verb."""
    for token in doc[1:]:
        if token.lower_ == "can" and token.nbor(-1).pos_ == "NOUN":
            # "VB" tags a verb in its base form, which the modal `can` needs after it.
            is_followed_by_verb = any(later.tag_ == "VB" for later in doc[token.i :])
            if not is_followed_by_verb:
                token.pos_ = "NOUN"


def _governing_preposition(span: list[SpacyToken]) -> SpacyToken | None:
    """Returns the preposition before the span that has one of its words for an object. `of` does not count."""
    for token in span:
        head = token.head
        if head.dep_ == "prep" and head.lower_ != "of" and head.i < span[0].i:
            return head
    return None


def _candidate_spans(doc: Doc) -> Iterator[list[SpacyToken]]:
    """Yields the spans in the order in which they are tried. A noun phrase's bare nouns come later, as a fallback."""
    for entity in doc.ents:
        if entity.label_ in _NAME_LABELS:
            name = [token for token in entity if token.tag_ != "POS"]  # That is the possessive 's.
            if entity[0].pos_ == "DET":
                name = name[1:]
            if name:
                yield name

    for chunk in doc.noun_chunks:
        for span in _runs_of(chunk, _CONTENT_POS, across_hyphens=True):
            if span[-1].pos_ in _NOUN_POS:
                yield span

    yield from _runs_of(doc, _NOUN_POS, across_hyphens=False)

    for token in doc:
        if token.pos_ == "ADJ" and not _is_function_word(token):
            yield [token]


def _runs_of(
    tokens: Iterable[SpacyToken], parts_of_speech: Sequence[str], *, across_hyphens: bool
) -> Iterator[list[SpacyToken]]:
    """Yields each longest run of tokens that have one of these parts of speech, and are no function words.

    With `across_hyphens`, a hyphen that has no space after it continues the run, as in `T-shirt`.
    """

    def belongs(token: SpacyToken) -> bool:
        if token.text == "-" and not token.whitespace_:
            return across_hyphens
        return token.pos_ in parts_of_speech and not _is_function_word(token)

    for is_run, group in groupby(tokens, belongs):
        if is_run:
            yield list(group)


def _is_function_word(token: SpacyToken) -> bool:
    """Returns whether the word stays in the translation's language, whatever its part of speech."""
    if token.lower_ in _FUNCTION_WORDS or token.tag_ in ("WRB", "CD"):  # Those tags are for `how` and for numbers.
        return True
    # The second word of a fixed expression counts too, as `course` in `of course` or `front` in `in front of`.
    start = max(token.i - 1, 0)
    with_previous = token.doc[start : token.i + 1].text.lower()
    with_previous_and_next = token.doc[start : token.i + 2].text.lower()
    return with_previous in _FIXED_EXPRESSIONS or with_previous_and_next in _FIXED_EXPRESSIONS
