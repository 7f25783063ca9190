"""Puts English phrases into one translated sentence, in place of the words that they are aligned with."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dkd.codemix import words
from dkd.codemix.links import Link, Links, Pair
from dkd.codemix.phrases import Analysis, Phrase
from dkd.codemix.words import Token

ENGLISH = "en"
_COMPOUND = 0.65
"""The least length of a compound, as a share of its English words'."""


class Mixed(NamedTuple):
    text: str
    words: list[str]
    tags: list[str | None]


class _Unsafe(Exception):
    """Why a phrase is left alone."""


def mix(pair: Pair, analysis: Analysis, links: Links, language: str, counts: Counter[str]) -> Mixed:
    english, other = map(words.tokens, pair)
    if not other:
        counts["empty lines"] += 1
    elif _spelling(english) == _spelling(other):
        counts["untranslated lines"] += 1
        language = ENGLISH
    elif not english:
        counts["lines with no English"] += 1
    else:
        return _write(pair, english, other, _Frame(english, other, analysis, links).switches(counts), language)
    return _write(pair, english, other, {}, language)


@dataclass
class _Frame:
    """The translation, whose order stays."""

    english: list[Token]
    other: list[Token]
    analysis: Analysis
    links: Links

    def switches(self, counts: Counter[str]) -> dict[range, range]:
        """For each place in the translation, the English that goes there. A phrase takes over those inside it."""
        chosen: dict[range, range] = {}
        for phrase in self.analysis.phrases:
            source = range(phrase.start, phrase.end)
            others = {place: one for place, one in chosen.items() if not set(one) < set(source)}
            if any(set(one) & set(source) for one in others.values()):
                continue
            try:
                place = self._place(phrase)
                taken = {number for one in others for number in one}
                if taken & set(place):
                    raise _Unsafe("sharing a word")
                if all(n in taken or n in place for n, token in enumerate(self.other) if token.is_word):
                    raise _Unsafe("the last words of the translation")
            except _Unsafe as reason:
                counts[f"phrases left alone, as {reason}"] += 1
            else:
                chosen = others | {place: source}
        counts["phrases switched"] += len(chosen)
        return chosen

    def _place(self, phrase: Phrase) -> range:
        source, sure = range(phrase.start, phrase.end), self.links.sure
        meaning = [i for i in self.analysis.content if i in source] or list(source)
        if not (found := [j for i, j in sure if i in meaning and self.other[j].text[0].isalnum()]):
            raise _Unsafe("not aligned")
        place = range(min(found), max(found) + 1)
        self._refuse_doubling(source, place)
        self._refuse_losing(phrase, place)
        if _spelling(self.english[source.start : source.stop]) == _spelling(self.other[place.start : place.stop]):
            raise _Unsafe("the same in both languages")
        return place

    def _refuse_doubling(self, source: range, place: range) -> None:
        """All that the phrase says must be in the place that it takes."""
        for i in self.analysis.content:
            if i in source and not any(self._holds(j, i) for j in place):
                raise _Unsafe("not aligned")
        if any(i in source and j not in place and not _is_slight(self.other[j]) for i, j in self._of_other):
            raise _Unsafe("scattered")

    def _holds(self, j: int, i: int) -> bool:
        """With no sure link, it must be long enough for a compound of its English words, as Mülleimer is."""
        if (i, j) in self.links.sure:
            return True
        parts = [part for part in self.analysis.content if (part, j) in self._of_english]
        return i in parts and _letters(self.other[j]) >= _COMPOUND * sum(_letters(self.english[n]) for n in parts)

    def _refuse_losing(self, phrase: Phrase, place: range) -> None:
        """All that the place says must be in the phrase."""
        source = range(phrase.start, phrase.end)
        for j in place:
            linked = [i for i, other in self._of_other if other == j]
            is_unlinked = all(j != other for _, other in self.links.sure)
            is_filler = is_unlinked and self.other[j].is_word and _is_slight(self.other[j])
            if not (is_filler or any(i in source for i in linked)):
                raise _Unsafe("scattered")
        if any(j in place and i not in source and i in self.analysis.content for i, j in self._of_english):
            raise _Unsafe("sharing a word")
        # A preposition that has no word of its own may have become the noun's ending.
        elsewhere = {i for i, j in self._of_english | self._of_other if j not in place}
        if phrase.preposition is not None and phrase.preposition not in elsewhere:
            raise _Unsafe("sharing a word")

    @cached_property
    def _of_english(self) -> set[Link]:
        """Each English word's sure links, or else its possible ones."""
        settled = {i for i, _ in self.links.sure}
        return self.links.sure | {(i, j) for i, j in self.links.possible if i not in settled}

    @cached_property
    def _of_other(self) -> set[Link]:
        settled = {j for _, j in self.links.sure}
        return self.links.sure | {(i, j) for i, j in self.links.possible if j not in settled}


def _letters(token: Token) -> int:
    """A Chinese character says about as much as four."""
    return len(token.text) * (4 if token.is_chinese else 1)


def _is_slight(token: Token) -> bool:
    """Short enough to be taken for an article, a postposition or a particle."""
    return len(token.text) <= (1 if token.is_chinese else 3) or not token.is_word


def _spelling(tokens: list[Token]) -> str:
    return "".join(letter for token in tokens for letter in token.text.casefold() if letter.isalnum())


def _write(pair: Pair, english: list[Token], other: list[Token], switches: dict[range, range], language: str) -> Mixed:
    text, written = "", 0
    tagged = [[(token, language)] for token in other]
    for place, source in sorted(switches.items(), key=lambda switch: switch[0].start):
        text = _joined(text, pair[1][written : other[place[0]].start])
        text = _joined(text, pair[0][english[source[0]].start : english[source[-1]].end])
        written = other[place[-1]].end
        for number in place:
            tagged[number] = [(english[i], ENGLISH) for i in source] if number == place.start else []
    flat = [one for some in tagged for one in some]
    tags = [tag if token.is_word else None for token, tag in flat]
    return Mixed(_joined(text, pair[1][written:]), [token.text for token, _ in flat], tags)


def _joined(left: str, right: str) -> str:
    return f"{left} {right}" if words.would_merge(left, right) else left + right
