"""Finds the English phrases that may be switched: names, then noun phrases, then adjectives."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import spacy
from spacy.tokens import Doc
from spacy.tokens import Token as Tagged

from dkd import __version__
from dkd.codemix import tagger, words
from dkd.distributed.workers import Work, Worker, Workers
from dkd.sdk.models.pretrained import loading

_NAMES = ("PERSON", "GPE", "LOC", "ORG")
_NOUNS = ("NOUN", "PROPN")
_CONTENT = (*_NOUNS, "ADJ", "VERB", "ADV", "NUM")
_GRAMMAR = "many much more most few less other same such next own several one per".split()  # noqa: SIM905
"""Tagged as adjectives or nouns, but the frame's language supplies them, as it does articles."""
_FIXED = ("in front of", "on top of", "in order to", "per cent", "for example", "of course", "at least", "as well")
"""Many languages have one word for each of these, so its second word is not switched alone."""
_AT_A_TIME = 2000


class Phrase(NamedTuple):
    """In dkd's tokens."""

    start: int
    end: int
    preposition: int | None
    """Of which the phrase is the object."""


class Analysis(NamedTuple):
    phrases: Sequence[Phrase]
    """In the order in which they are tried."""
    content: Sequence[int]
    """The tokens that mean something by themselves."""

    @classmethod
    def of(cls, stored: Sequence[Any]) -> Self:
        return cls([Phrase(*phrase) for phrase in stored[0]], stored[1])


def analyse(sentences: Sequence[str], model: str, workers: Workers, folder: Path) -> dict[str, Analysis]:
    distinct = sorted(set(sentences))
    work = Work("parse", "sentences", [__version__, tagger.digest(model)], _AT_A_TIME, lambda _: _start(model))
    return dict(zip(distinct, map(Analysis.of, workers.map(work, distinct, folder, Counter())), strict=True))


def _start(model: str) -> Worker:
    with loading(model, "spaCy's English model"):
        pipeline = spacy.load(tagger.locate(model), exclude=["lemmatizer"])
        if pipeline.lang != "en" or not pipeline.has_pipe("parser"):
            raise ValueError("it does not parse English")
    return partial(_analyse_all, pipeline)


def _analyse_all(pipeline: spacy.Language, sentences: Sequence[str], _: Counter[str]) -> list[Analysis]:
    return [analysis(doc) for doc in pipeline.pipe(sentences, batch_size=256)]


def analysis(doc: Doc) -> Analysis:
    for token in doc[1:]:  # The tagger takes the can of `Is the trash can full?` for a verb.
        if token.lower_ == "can" and token.nbor(-1).pos_ == "NOUN" and not any(t.tag_ == "VB" for t in doc[token.i :]):
            token.pos_ = "NOUN"
    ours = words.tokens(doc.text)
    at = {place: number for number, token in enumerate(ours) for place in range(token.start, token.end)}
    phrases = []
    for run in _candidates(doc):
        first, last = run[0].idx, run[-1].idx + len(run[-1]) - 1
        if first in at and last in at:
            heads = (token.head for token in run if token.head.dep_ == "prep" and token.head.lower_ != "of")
            preposition = next((at.get(head.idx) for head in heads if head.i < run[0].i), None)
            phrases.append(Phrase(at[first], at[last] + 1, preposition))
    content = {at[token.idx] for token in doc if token.pos_ in _CONTENT and token.idx in at}
    return Analysis(list(dict.fromkeys(phrases)), sorted(content))


def _candidates(doc: Doc) -> Iterator[list[Tagged]]:
    """The nouns of a phrase follow the whole of it, in case that cannot be switched."""
    for entity in doc.ents:
        if entity.label_ in _NAMES:
            name = [token for token in entity if token.tag_ != "POS"]
            yield from filter(None, [name[entity[0].pos_ == "DET" :]])
    for chunk in doc.noun_chunks:
        yield from (run for run in _runs(chunk, (*_CONTENT, "-")) if run[-1].pos_ in _NOUNS)
    yield from _runs(doc, _NOUNS)
    yield from ([token] for token in doc if token.pos_ == "ADJ" and not _is_grammar(token))


def _runs(tokens: Any, kinds: Sequence[str]) -> Iterator[list[Tagged]]:
    def belongs(token: Tagged) -> bool:
        is_joiner = token.text == "-" and not token.whitespace_
        return "-" in kinds if is_joiner else token.pos_ in kinds and not _is_grammar(token)

    return (list(run) for is_in, run in groupby(tokens, belongs) if is_in)


def _is_grammar(token: Tagged) -> bool:
    around = (token.doc[max(token.i - 1, 0) : token.i + end].text.lower() for end in (1, 2))
    return token.lower_ in _GRAMMAR or token.tag_ in ("WRB", "CD") or any(one in _FIXED for one in around)
