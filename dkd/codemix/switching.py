"""Puts English phrases into one translated sentence, in place of the words that they are aligned with.

A `source` is the index of an English token, and a `target` that of a token of the translation.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dkd.codemix.links import Link, Links, Pair
from dkd.codemix.phrases import Analysis, Phrase
from dkd.codemix.words import Token, tokenize, would_merge

ENGLISH = "en"
_MIN_COMPOUND_LENGTH = 0.65
"""The least length of a compound, as a share of the length of the English words that it translates."""


class MixedSentence(NamedTuple):
    """A sentence with English phrases in it. `tags` has each word's language, or None for a number or a mark."""

    text: str
    words: list[str]
    tags: list[str | None]


class _Switch(NamedTuple):
    """Replaces the `targets` of the translation with the English `sources`."""

    sources: range
    targets: range


class _UnsafeSwitch(Exception):
    """A phrase must be left alone. The message is the reason under which that is counted."""


def mix(pair: Pair, analysis: Analysis, links: Links, language: str, counts: Counter[str]) -> MixedSentence:
    """Returns the translation with every English phrase that can safely be switched put into it.

    `language` is the translation's code, for the words' tags. `counts` is updated with the phrases that were switched,
    and with the phrases and lines that were left alone, by reason.
    """
    english_tokens = tokenize(pair[0])
    translated_tokens = tokenize(pair[1])

    switches = []
    if not translated_tokens:
        counts["empty lines"] += 1
    elif _spelling(english_tokens) == _spelling(translated_tokens):
        counts["untranslated lines"] += 1
        language = ENGLISH  # The "translation" is the English sentence, so its words are tagged as English.
    elif not english_tokens:
        counts["lines with no English"] += 1
    else:
        switches = _AlignedPair(english_tokens, translated_tokens, analysis, links).choose_switches(counts)
    return _apply_switches(pair, english_tokens, translated_tokens, switches, language)


@dataclass
class _AlignedPair:
    """Decides which English phrases go into a translation, and where. The translation's word order stays."""

    english: list[Token]
    translation: list[Token]
    analysis: Analysis
    links: Links

    def choose_switches(self, counts: Counter[str]) -> list[_Switch]:
        """Tries the phrases in order. A phrase that is switched takes over from any earlier ones inside it.

        `counts` is updated with the number of phrases that were switched, and of those left alone, by reason.
        """
        switches: list[_Switch] = []
        for phrase in self.analysis.phrases:
            sources = set(phrase.sources)
            # These switches are not strictly inside the phrase, and so would remain beside it.
            remaining_switches = [switch for switch in switches if not set(switch.sources) < sources]
            if any(sources.intersection(switch.sources) for switch in remaining_switches):
                continue
            try:
                targets = self._find_targets(phrase)
                self._refuse_clashing(targets, remaining_switches)
            except _UnsafeSwitch as reason:
                counts[f"phrases left alone, as {reason}"] += 1
            else:
                switches = [*remaining_switches, _Switch(phrase.sources, targets)]
        counts["phrases switched"] += len(switches)
        return switches

    def _find_targets(self, phrase: Phrase) -> range:
        """Returns the span of the translation that says just what the phrase says, or raises `_UnsafeSwitch`."""
        content_sources = [source for source in self.analysis.content_words if source in phrase.sources]
        # The links of the phrase's content words say where it goes. If it has none, all its tokens count.
        anchor_sources = content_sources or phrase.sources
        linked_targets = [target for source, target in self.links.sure if source in anchor_sources]
        word_targets = [target for target in linked_targets if self.translation[target].text[0].isalnum()]
        if not word_targets:
            raise _UnsafeSwitch("not aligned")
        targets = range(min(word_targets), max(word_targets) + 1)

        self._refuse_doubling(phrase, content_sources, targets)
        self._refuse_losing(phrase, targets)
        english_spelling = _spelling(self.english[phrase.start : phrase.end])
        if english_spelling == _spelling(self.translation[targets.start : targets.stop]):
            raise _UnsafeSwitch("the same in both languages")
        return targets

    def _refuse_doubling(self, phrase: Phrase, content_sources: list[int], targets: range) -> None:
        """Checks that the targets have all that the phrase says. Otherwise the mix would say some of it twice.

        `content_sources` are the indices of the phrase's content words, and `targets` those of the translated tokens
        that the phrase would replace.
        """
        for source in content_sources:
            if not any(self._translates(source, target) for target in targets):
                raise _UnsafeSwitch("not aligned")
        for source, target in self._best_links_of_targets:
            is_left_behind = source in phrase.sources and target not in targets
            if is_left_behind and not _may_be_particle(self.translation[target]):
                raise _UnsafeSwitch("scattered")

    def _translates(self, source: int, target: int) -> bool:
        """Returns whether the target says what the source does.

        Without a sure link, the target must be long enough to be a compound of all its English words, as Mülleimer is.
        """
        if (source, target) in self.links.sure:
            return True
        compound_parts = [part for part in self.analysis.content_words if (part, target) in self._best_links_of_sources]
        if source not in compound_parts:
            return False
        english_length = sum(_length_in_letters(self.english[part]) for part in compound_parts)
        return _length_in_letters(self.translation[target]) >= _MIN_COMPOUND_LENGTH * english_length

    def _refuse_losing(self, phrase: Phrase, targets: range) -> None:
        """Checks that the phrase has all that the targets say. Otherwise the mix would lose some of it."""
        for target in targets:
            token = self.translation[target]
            # A short word with no sure link, such as an article, can be dropped without loss.
            is_filler = target not in self._sure_targets and token.is_word and _may_be_particle(token)
            is_linked_to_phrase = any((source, target) in self._best_links_of_targets for source in phrase.sources)
            if not (is_filler or is_linked_to_phrase):
                raise _UnsafeSwitch("scattered")

        # No target may also translate an English content word outside the phrase.
        for source, target in self._best_links_of_sources:
            if target in targets and source not in phrase.sources and source in self.analysis.content_words:
                raise _UnsafeSwitch("sharing a word")

        # A preposition that has no word of its own may have become the noun's ending.
        if phrase.preposition is not None:
            best_links = self._best_links_of_sources | self._best_links_of_targets
            sources_linked_elsewhere = {source for source, target in best_links if target not in targets}
            if phrase.preposition not in sources_linked_elsewhere:
                raise _UnsafeSwitch("sharing a word")

    def _refuse_clashing(self, targets: range, switches: list[_Switch]) -> None:
        """Checks that no other switch has one of the targets, and that some word of the translation remains."""
        replaced_targets = {target for switch in switches for target in switch.targets}
        if replaced_targets.intersection(targets):
            raise _UnsafeSwitch("sharing a word")
        word_targets = {target for target, token in enumerate(self.translation) if token.is_word}
        if word_targets <= replaced_targets.union(targets):
            raise _UnsafeSwitch("the last words of the translation")

    @cached_property
    def _sure_targets(self) -> set[int]:
        return {target for _, target in self.links.sure}

    @cached_property
    def _best_links_of_sources(self) -> set[Link]:
        """The sure links, and the possible links of the English words that have no sure one."""
        sure_sources = {source for source, _ in self.links.sure}
        fallbacks = {(source, target) for source, target in self.links.possible if source not in sure_sources}
        return self.links.sure | fallbacks

    @cached_property
    def _best_links_of_targets(self) -> set[Link]:
        """The sure links, and the possible links of the translated words that have no sure one."""
        fallbacks = {(source, target) for source, target in self.links.possible if target not in self._sure_targets}
        return self.links.sure | fallbacks


def _length_in_letters(token: Token) -> int:
    """Returns the token's length, counting a Chinese character as four letters, since it says about as much."""
    return 4 * len(token.text) if token.is_chinese else len(token.text)


def _may_be_particle(token: Token) -> bool:
    """Returns whether the token is no word, or is short enough to be an article, a postposition or a particle."""
    max_length = 1 if token.is_chinese else 3
    return len(token.text) <= max_length or not token.is_word


def _spelling(tokens: list[Token]) -> str:
    """Returns the letters and digits of the tokens, without case."""
    text = "".join(token.text for token in tokens).casefold()
    return "".join(filter(str.isalnum, text))


def _apply_switches(
    pair: Pair, english_tokens: list[Token], translated_tokens: list[Token], switches: list[_Switch], language: str
) -> MixedSentence:
    """Writes the mixed sentence. Each part of it keeps the spacing that it had in its own sentence."""
    english, translation = pair
    text = ""
    words = []
    tags = []

    def append(piece: str, tokens: list[Token], tag: str) -> None:
        nonlocal text
        text = f"{text} {piece}" if would_merge(text, piece) else text + piece
        for token in tokens:
            words.append(token.text)
            tags.append(tag if token.is_word else None)

    # These two mark how far the translation has been copied or replaced, in tokens and in characters.
    next_target = 0
    next_character = 0
    for sources, targets in sorted(switches, key=lambda switch: switch.targets.start):
        text_before = translation[next_character : translated_tokens[targets.start].start]
        append(text_before, translated_tokens[next_target : targets.start], language)

        phrase_tokens = english_tokens[sources.start : sources.stop]
        append(english[phrase_tokens[0].start : phrase_tokens[-1].end], phrase_tokens, ENGLISH)

        next_target = targets.stop
        next_character = translated_tokens[targets[-1]].end
    append(translation[next_character:], translated_tokens[next_target:], language)
    return MixedSentence(text, words, tags)
