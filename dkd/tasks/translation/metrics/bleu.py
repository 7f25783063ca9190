"""BLEU in both of its conventions, and chrF, all by sacreBLEU."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import regex
from langcodes import Language
from sacrebleu.metrics import BLEU, CHRF
from sacremoses import MosesDetokenizer, MosesPunctNormalizer, MosesTokenizer

from dkd.errors import UserError
from dkd.reporting.progress import log

_MOSES_LIKE = "13a"
_SCRIPTS = {
    "ja-mecab": (("Jpan", "Hira", "Kana", "Hrkt"), r"\p{Hiragana}\p{Katakana}"),
    "ko-mecab": (("Kore", "Hang"), r"\p{Hangul}"),
    "zh": (("Hans", "Hant", "Hani"), r"\p{Han}"),
    "char": (("Thai", "Laoo", "Khmr", "Mymr", "Tibt", "Yiii"), r"\p{Line_Break=Complex_Context}\p{Tibetan}\p{Yi}"),
}
"""For each of sacreBLEU's tokenizers: the ISO 15924 codes of the scripts that need it, and their letters."""
_SHARE_OF_A_SCRIPT, _LINES_TO_LOOK_AT = 0.25, 1000
_TOKENISED, _UNTOKENISED = re.compile(r" \.$|&quot; | &quot;|&apos; | &apos;"), re.compile(r"\w\.$")


class Scorer:
    """`bleu` is cased sacreBLEU. `bleu_lc_tok` is lower-cased and Moses-tokenised, as in Multi30k papers."""

    def __init__(self, code: str, references: Sequence[str]) -> None:
        language = _language(code)
        self.language, self.tokenizer = language.language or code, _tokenizer(language, references)
        try:
            self.cased = BLEU(tokenize=self.tokenizer, force=True)
        except RuntimeError as error:  # The word splitter for Japanese or Korean is missing, and the message names it.
            raise UserError(" ".join(str(error).split())) from None
        self.pretokenized = BLEU(tokenize="none", force=True)

    def score(self, hypotheses: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        lowered = self.lower_and_tokenize(hypotheses), [self.lower_and_tokenize(references)]
        return {
            "bleu": self.cased.corpus_score(hypotheses, [references]).score,
            "bleu_lc_tok": self.pretokenized.corpus_score(*lowered).score,
            "chrf": CHRF().corpus_score(hypotheses, [references]).score,
            "signature": str(self.cased.get_signature()),
        }

    def lower_and_tokenize(self, lines: Sequence[str]) -> list[str]:
        """Moses finds no words where there are no spaces, so there sacreBLEU's tokenizer stands in."""
        lowered = [line.lower() for line in lines]
        if self.tokenizer != _MOSES_LIKE:
            return list(map(self.cased.tokenizer, lowered))
        normalizer, tokenizer = MosesPunctNormalizer(self.language), MosesTokenizer(self.language)
        if is_tokenised(lines):
            return list(map(tokenizer.escape_xml, map(MosesDetokenizer().unescape_xml, lowered)))
        return [tokenizer.tokenize(normalizer.normalize(line), return_str=True) for line in lowered]


def score(hypotheses: Sequence[str], references: Sequence[str], language: str) -> dict[str, Any]:
    return Scorer(language, references).score(hypotheses, references)


def is_tokenised(lines: Sequence[str]) -> bool:
    lines = [line.rstrip() for line in lines]
    return sum(bool(_TOKENISED.search(line)) for line in lines) > sum(bool(_UNTOKENISED.search(one)) for one in lines)


def warn_if_tokenised(lines: Sequence[str], name: object) -> None:
    if is_tokenised(lines):
        log.warning(
            f"{name} is tokenised. `bleu_lc_tok` takes its tokens as they are, but `bleu` and `chrf` can be compared "
            "with other people's only for untokenised text."
        )


def _language(code: str) -> Language:
    """From any spelling, such as `zh-CN`, `zho_Hans` or `cmn`. A file's suffix may also name no language at all."""
    for tag in (code, re.split(r"[-_]", code)[0]):
        with suppress(ValueError):
            return Language.get(tag).prefer_macrolanguage()
    return Language.make()


def _tokenizer(language: Language, references: Sequence[str]) -> str:
    """By the language's script, or else by that of the text."""
    script, text = language.maximize().script, "".join(references[:_LINES_TO_LOOK_AT])
    least = _SHARE_OF_A_SCRIPT * sum(map(str.isalpha, text))
    by_code = (name for name, (scripts, _) in _SCRIPTS.items() if script in scripts)
    by_text = (name for name, (_, letters) in _SCRIPTS.items() if len(regex.findall(f"[{letters}]", text)) > least)
    return next(by_code, None) or next(by_text, _MOSES_LIKE)


def bleu_statistics(bleu: BLEU, hypotheses: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """sentences × (both lengths, the matches of each order, the n-grams of each order)"""
    each = (bleu.corpus_score([line], [[reference]]) for line, reference in zip(hypotheses, references, strict=True))
    return np.array([[one.sys_len, one.ref_len, *one.counts, *one.totals] for one in each])


def corpus_bleu(rows: np.ndarray) -> float:
    length, reference_length, *grams = rows.sum(axis=0).tolist()
    return BLEU.compute_bleu(grams[:4], grams[4:], length, reference_length, smooth_method="exp").score
