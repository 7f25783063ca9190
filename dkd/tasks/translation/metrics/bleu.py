"""Computes BLEU in both of its conventions, and chrF, all with sacreBLEU."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import regex
from langcodes import Language
from sacrebleu.metrics import BLEU, CHRF
from sacremoses import MosesDetokenizer, MosesPunctNormalizer, MosesTokenizer

from dkd.api import UserError, log


class _ScriptTokenizer(NamedTuple):
    """One of sacreBLEU's tokenizers for scripts that the default one cannot split into words."""

    name: str
    scripts: tuple[str, ...]
    """The ISO 15924 codes of the scripts that need this tokenizer."""
    letter_pattern: str
    """A regular expression for one letter of any of the `scripts`."""


_DEFAULT_TOKENIZER = "13a"
_SCRIPT_TOKENIZERS = [
    # Japanese and Korean come before Chinese, because their text has Chinese characters too.
    _ScriptTokenizer("ja-mecab", ("Jpan", "Hira", "Kana", "Hrkt"), r"[\p{Hiragana}\p{Katakana}]"),
    _ScriptTokenizer("ko-mecab", ("Kore", "Hang"), r"[\p{Hangul}]"),
    _ScriptTokenizer("zh", ("Hans", "Hant", "Hani"), r"[\p{Han}]"),
    _ScriptTokenizer(
        "char", ("Thai", "Laoo", "Khmr", "Mymr", "Tibt", "Yiii"), r"[\p{Line_Break=Complex_Context}\p{Tibetan}\p{Yi}]"
    ),
]
_MIN_SCRIPT_SHARE = 0.25
"""A text is taken to be in a script if more than this share of its letters are."""
_LINES_TO_DETECT_SCRIPT = 1000

_SIGN_OF_TOKENISED = re.compile(r" \.$|&quot; | &quot;|&apos; | &apos;")
_SIGN_OF_UNTOKENISED = re.compile(r"\w\.$")
_MAX_NGRAM_ORDER = 4
_CHRF = CHRF()


class Scorer:
    """Scores translations into one language, with the tokenizer that its script needs.

    `bleu` is cased sacreBLEU. `bleu_lc_tok` is lower-cased and Moses-tokenised, as in Multi30k papers.
    """

    def __init__(self, code: str, references: Sequence[str]) -> None:
        """Chooses the tokenizer by the language's `code`, or else by the script that the `references` are in."""
        language = _parse_language(code)
        self.language = language.language or code
        self.tokenizer_name = _choose_tokenizer(language, references)

        try:
            # `force` silences sacreBLEU's own warning about text that looks tokenised.
            self.cased = BLEU(tokenize=self.tokenizer_name, force=True)
        except RuntimeError as error:  # The word splitter for Japanese or Korean is missing, and the message names it.
            raise UserError(" ".join(str(error).split())) from None
        self.pretokenized = BLEU(tokenize="none", force=True)

    def score(self, hypotheses: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        """Returns the three scores of a corpus, and sacreBLEU's signature for `bleu`."""
        tokenized_hypotheses = self.lower_and_tokenize(hypotheses)
        tokenized_references = self.lower_and_tokenize(references)
        return {
            "bleu": self.cased.corpus_score(hypotheses, [references]).score,
            "bleu_lc_tok": self.pretokenized.corpus_score(tokenized_hypotheses, [tokenized_references]).score,
            "chrf": _CHRF.corpus_score(hypotheses, [references]).score,
            "signature": str(self.cased.get_signature()),
        }

    def lower_and_tokenize(self, lines: Sequence[str]) -> list[str]:
        """Prepares lines for `bleu_lc_tok`. Text that is tokenised already keeps its tokens."""
        lowered_lines = [line.lower() for line in lines]
        if self.tokenizer_name != _DEFAULT_TOKENIZER:
            # Moses finds no words where there are no spaces, so sacreBLEU's tokenizer stands in.
            return [self.cased.tokenizer(line) for line in lowered_lines]

        tokenizer = MosesTokenizer(self.language)
        if is_tokenised(lines):
            # Such text may or may not have Moses' escapes, such as `&apos;`. Either way it gets them once.
            detokenizer = MosesDetokenizer()
            return [tokenizer.escape_xml(detokenizer.unescape_xml(line)) for line in lowered_lines]

        normalizer = MosesPunctNormalizer(self.language)
        return [tokenizer.tokenize(normalizer.normalize(line), return_str=True) for line in lowered_lines]


def score(hypotheses: Sequence[str], references: Sequence[str], language: str) -> dict[str, Any]:
    """Returns `Scorer.score` for translations into `language`."""
    return Scorer(language, references).score(hypotheses, references)


def is_tokenised(lines: Sequence[str]) -> bool:
    """Returns whether more lines show Moses' tokenisation, such as a space before the full stop, than its absence."""
    stripped_lines = [line.rstrip() for line in lines]
    tokenised_count = sum(1 for line in stripped_lines if _SIGN_OF_TOKENISED.search(line))
    untokenised_count = sum(1 for line in stripped_lines if _SIGN_OF_UNTOKENISED.search(line))
    return tokenised_count > untokenised_count


def warn_if_tokenised(lines: Sequence[str], name: object) -> None:
    """Warns that scores on the file or split called `name` are not comparable, if its lines are tokenised."""
    if is_tokenised(lines):
        log.warning(
            f"{name} is tokenised. `bleu_lc_tok` takes its tokens as they are, but `bleu` and `chrf` can be compared "
            "with other people's only for untokenised text."
        )


def bleu_statistics(bleu: BLEU, hypotheses: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """Returns a row of counts for each sentence, so that `corpus_bleu` can score any selection of sentences.

    A row has the hypothesis's length, the reference's length, the matching n-grams of each order, and then the
    hypothesis's n-grams of each order.
    """
    rows = []
    for hypothesis, reference in zip(hypotheses, references, strict=True):
        sentence = bleu.corpus_score([hypothesis], [[reference]])
        rows.append([sentence.sys_len, sentence.ref_len, *sentence.counts, *sentence.totals])
    return np.array(rows)


def corpus_bleu(rows: np.ndarray) -> float:
    """Returns the corpus BLEU of the sentences that have these rows of `bleu_statistics`."""
    hypothesis_length, reference_length, *ngram_counts = rows.sum(axis=0).tolist()
    matches = ngram_counts[:_MAX_NGRAM_ORDER]
    totals = ngram_counts[_MAX_NGRAM_ORDER:]
    return BLEU.compute_bleu(matches, totals, hypothesis_length, reference_length, smooth_method="exp").score


def chrf_statistics(hypotheses: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """Returns a row of counts for each sentence, so that `corpus_chrf` can score any selection of sentences."""
    # sacreBLEU has no public way to these counts. Its own bootstrap gets them by the same two calls as this module.
    return np.array(_CHRF._extract_corpus_statistics(hypotheses, [references]))


def corpus_chrf(rows: np.ndarray) -> float:
    """Returns the corpus chrF of the sentences that have these rows of `chrf_statistics`."""
    return _CHRF._compute_score_from_stats(rows.sum(axis=0).tolist()).score


def _parse_language(code: str) -> Language:
    """Parses any spelling of a language, such as `zh-CN`, `zho_Hans` or `cmn`.

    If the whole code is no valid tag, its first part is tried. A code may also be a file's suffix that names no
    language, and the result is then the undetermined language.
    """
    first_part = re.split(r"[-_]", code)[0]
    for tag in (code, first_part):
        with suppress(ValueError):
            return Language.get(tag).prefer_macrolanguage()
    return Language.make()


def _choose_tokenizer(language: Language, references: Sequence[str]) -> str:
    """Returns the name of sacreBLEU's tokenizer for the language's usual script, or else for the text's script."""
    script = language.maximize().script
    for tokenizer in _SCRIPT_TOKENIZERS:
        if script in tokenizer.scripts:
            return tokenizer.name

    text = "".join(references[:_LINES_TO_DETECT_SCRIPT])
    letter_count = sum(character.isalpha() for character in text)
    for tokenizer in _SCRIPT_TOKENIZERS:
        if len(regex.findall(tokenizer.letter_pattern, text)) > _MIN_SCRIPT_SHARE * letter_count:
            return tokenizer.name
    return _DEFAULT_TOKENIZER
