"""Splits a line into its sentences, which a translator takes one at a time."""

import regex
import sentencex

from dkd.config import languages

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_CLOSING = r"""["'\p{Pi}\p{Pf})）」』]*"""
_END_BEFORE_A_SPACE = regex.compile(rf"[\p{{Sentence_Terminal}}…;]{_CLOSING}\Z")
_END_THAT_NEEDS_NO_SPACE = regex.compile(rf"[。！？｡។။།]{_CLOSING}\Z")
_END_AFTER_AN_UNSPACED_WORD = regex.compile(rf"{_UNSPACED}[!?．]+{_CLOSING}\Z")
_LETTER_OR_DIGIT = regex.compile(r"[\p{L}\p{N}]")
_LOOK_BACK = 16


def split_sentences(line: str, language: str) -> list[str]:
    """Returns them without the space around them. In a script that has spaces, a sentence ends only at one."""
    code = (languages.base(language) if languages.is_code(language) else None) or language

    groups: list[list[str]] = []
    for piece in sentencex.segment(code, line):
        if not groups or _is_boundary(groups[-1][-1], piece):
            groups.append([])
        groups[-1].append(piece)

    sentences = ["".join(group).strip() for group in groups]
    if "".join("".join(sentences).split()) != "".join(line.split()):  # No text may be lost.
        sentences = [line.strip()]
    return list(filter(None, sentences))


def _is_boundary(before: str, after: str) -> bool:
    """sentencex also cuts inside `README.TXT` and `%s.%s`."""
    if not (_LETTER_OR_DIGIT.search(before) and _LETTER_OR_DIGIT.search(after)):
        return False

    end = before.rstrip()[-_LOOK_BACK:]
    if before[-1:].isspace() or after[:1].isspace():
        return bool(_END_BEFORE_A_SPACE.search(end))
    if _END_THAT_NEEDS_NO_SPACE.search(end):
        return True
    return bool(_END_AFTER_AN_UNSPACED_WORD.search(end) and regex.match(_UNSPACED, after))
