"""Splits a sentence in any script into words and punctuation marks, and remembers where each of them stands."""

from typing import NamedTuple

import regex
import rjieba

UNSPACED_SCRIPTS = ("Jpan", "Khmr", "Laoo", "Mymr", "Thai", "Tibt")
"""The scripts that put no spaces between words, and for which dkd has no dictionary."""

# A vowel sign is a mark and not a letter, so `\w+` of the standard library would cut most Hindi words apart.
_LETTERS = r"[[\p{L}\p{M}\p{N}\u00ad\u200c\u200d]--\p{Han}]+"
_CHINESE = regex.compile(r"\p{Han}")
_LETTERS_PATTERN = regex.compile(_LETTERS, regex.VERSION1)
_TOKEN = regex.compile(
    rf"""(?P<chinese>\p{{Han}}+)
    | (?:[cdjlmnst]|\p{{L}}*qu)['’](?=\p{{L}}{{2}}|[aày])  # The l' of l'homme.
    | ['’]s\b
    | {_LETTERS} (?: (?: [-‐‑] | ['’](?!s\b) | (?<=\d)[.,:](?=\d) ) {_LETTERS} )*  # T-shirt, don't and 2.5 are whole.
    | [^\s\x1c-\x1f]""",
    regex.VERSION1 | regex.VERBOSE | regex.IGNORECASE,
)


class Token(NamedTuple):
    """A word, a number or a punctuation mark, which is `sentence[start:end]`."""

    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_word(self) -> bool:
        """Whether the token has a letter. Numbers and punctuation have none, and belong to no language."""
        return any(map(str.isalpha, self.text))

    @property
    def is_chinese(self) -> bool:
        return _CHINESE.match(self.text) is not None


def tokenize(sentence: str) -> list[Token]:
    """Returns the sentence's tokens, which together hold all of it but its spaces."""
    tokens = []
    for match in _TOKEN.finditer(sentence):
        if match["chinese"]:
            # With its HMM, jieba would guess at new words, and join 包 and 是.
            for word, offset, _ in rjieba.tokenize(match[0], hmm=False):
                tokens.append(Token(word, match.start() + offset))
        else:
            tokens.append(Token(match[0], match.start()))
    return tokens


def token_texts(sentence: str) -> list[str]:
    """Returns the text of each of the sentence's tokens."""
    return [token.text for token in tokenize(sentence)]


def would_merge(left: str, right: str) -> bool:
    """Returns whether `left + right` would run two words together. Chinese words need no space between them."""
    return bool(_LETTERS_PATTERN.match(left[-1:]) and _LETTERS_PATTERN.match(right[:1]))
