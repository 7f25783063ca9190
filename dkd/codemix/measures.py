"""Measures how mixed a text is, and how close it is to the mixes that people wrote."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean

from rapidfuzz.distance import LCSseq
from sacrebleu.metrics import BLEU, TER

from dkd.codemix.words import token_texts

Tags = Sequence[str | None]
"""The language of each token of a sentence. Numbers and punctuation have None."""


def code_mixing_index(tags: Tags) -> float:
    """Returns a sentence's CMI: 100 · (1 − words in the commonest language / words that have a language)."""
    words_by_language = Counter(tag for tag in tags if tag)
    if not words_by_language:
        return 0
    return 100 * (1 - max(words_by_language.values()) / words_by_language.total())


def switch_point_fraction(tags: Tags) -> float:
    """Returns a sentence's SPF: 100 · switch points / boundaries between words that have a language."""
    languages = [tag for tag in tags if tag]
    is_switch = [left != right for left, right in pairwise(languages)]
    return 100 * fmean(is_switch or [0])


def mixedness(tags_by_sentence: Sequence[Tags]) -> dict[str, float]:
    """Returns the percentage of sentences that are mixed, and the mean CMI and SPF. Empty sentences do not count."""
    # If every sentence is empty, a single empty one stands in, so that the means are 0 and not an error.
    sentences = [tags for tags in tags_by_sentence if tags] or [[]]
    is_mixed = [len({tag for tag in tags if tag}) > 1 for tags in sentences]
    return {
        "mixed_percent": 100 * fmean(is_mixed),
        "cmi": fmean(code_mixing_index(tags) for tags in sentences),
        "spf": fmean(switch_point_fraction(tags) for tags in sentences),
    }


def closeness(outputs: Sequence[str], references_by_person: Sequence[Mapping[int, str]]) -> dict[str, float]:
    """Returns BLEU, ROUGE-L and TER against each person's mixes, averaged over the people.

    A person may have mixed only some of the sentences, so each mapping is keyed by the index in `outputs`.
    """
    scores_by_person = []
    for references in references_by_person:
        judged_outputs = [outputs[index] for index in references]
        scores_by_person.append(_score(judged_outputs, list(references.values())))
    if not scores_by_person:
        return {}
    return {name: fmean(scores[name] for scores in scores_by_person) for name in scores_by_person[0]}


def _score(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Scores on dkd's tokens, since sacreBLEU would take a Chinese sentence, or a word and its danda, for one token."""
    output_tokens = [token_texts(sentence) for sentence in outputs]
    reference_tokens = [token_texts(sentence) for sentence in references]

    rouge_l = []
    for output, reference in zip(output_tokens, reference_tokens, strict=True):
        longest_common = LCSseq.similarity(output, reference)
        # This is the F1 score of the longest common subsequence.
        rouge_l.append(2 * longest_common / (len(output) + len(reference)))

    spaced_outputs = [" ".join(tokens) for tokens in output_tokens]
    spaced_references = [" ".join(tokens) for tokens in reference_tokens]
    return {
        "bleu": BLEU(tokenize="none", force=True).corpus_score(spaced_outputs, [spaced_references]).score,
        "rouge_l": 100 * fmean(rouge_l),
        "ter": TER().corpus_score(spaced_outputs, [spaced_references]).score,
    }
