"""Probes whether a student uses all that it is given, with partial questions, shuffled words and wrong images."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from statistics import fmean

from matplotlib.figure import Figure

from dkd.api import Progress, ReportSection, Table, add_legend, bar_chart, make_panels
from dkd.images.features import REGION_ARRAYS
from dkd.tasks.vqa.data.batch import examples_of
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.accuracy import count_if_few
from dkd.tasks.vqa.metrics.predictions import Prediction, build_prediction, score_answers
from dkd.tasks.vqa.models.predictor import VqaPredictor
from dkd.tasks.vqa.recipe import ENGLISH

_PERCENTAGES = (20, 40, 60, 80, 100)
"""How much of a question's words each partial question has. The last is the whole question."""
_UNSPACED_SCRIPTS = "\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"
_WORD = re.compile(f"[{_UNSPACED_SCRIPTS}]|[^\\s{_UNSPACED_SCRIPTS}]+")
"""Matches one word. Chinese and Japanese have no spaces, so each of their characters counts as a word."""


@dataclass(frozen=True)
class ProbeScore:
    """How a student answered under one probe. Both figures are percentages, as a mean over the languages."""

    accuracy: float | None
    """The accuracy, or None if no question has gold answers."""
    unchanged_percent: float
    """The share of the answers that equal the answer to the whole question about the right image."""
    few_right: str | None = None
    """The right answers as "2 of 3", if the questions are too few for a percentage."""

    @property
    def accuracy_cell(self) -> str | float | None:
        """The accuracy as a table shows it."""
        return self.few_right or self.accuracy


@dataclass(frozen=True)
class ProbeResults:
    """One student's scores under every probe."""

    partial_questions: list[ProbeScore]
    """A score for each of the `_PERCENTAGES`."""
    shuffled_words: ProbeScore
    wrong_images: ProbeScore
    num_images: int

    @property
    def whole_questions(self) -> ProbeScore:
        """The score with no probe applied, since the last of the `_PERCENTAGES` is 100."""
        return self.partial_questions[-1]


def first_words(text: str, percent: int) -> str:
    """Returns the start of the text, up to the end of that percentage of its words, rounded up."""
    words = list(_WORD.finditer(text))
    num_words = math.ceil(len(words) * percent / 100)
    return text[: words[num_words - 1].end()]


def shuffle_words(text: str) -> str:
    """Returns the words of the text in a random order, which depends on the text alone."""
    words = _WORD.findall(text)
    random.Random(text).shuffle(words)
    return " ".join(words)


def languages_of(record: ImageRecord) -> list[str]:
    """Returns the languages that a record has a column of questions for, in the record's order."""
    # With no language, this gives the prefix that the keys of all languages share.
    prefix = text_column("")
    return [key.removeprefix(prefix) for key in record if key.startswith(prefix)]


def english_first(languages: Sequence[str]) -> list[str]:
    """Returns the languages in alphabetical order, but with English first."""
    return sorted(languages, key=lambda language: (language != ENGLISH, language))


def accuracy_by_language(records: Sequence[ImageRecord], predictions: Sequence[Prediction]) -> dict[str, float]:
    """Returns the accuracy in percent, for each language in which some question has gold answers."""
    scored_answers = score_answers(records, predictions)
    return {language: 100 * fmean(answer.score for answer in answers) for language, answers in scored_answers.items()}


def run_probes(predictor: VqaPredictor, records: list[ImageRecord]) -> ProbeResults:
    """Asks every question in part, with its words shuffled, and about the next record's image."""
    rewrites: list[Callable[[str], str]] = [partial(first_words, percent=percent) for percent in _PERCENTAGES]
    rewrites.append(shuffle_words)

    # Each probe has a list of its own, which gets one prediction for each record.
    partial_predictions: list[list[Prediction]] = [[] for _ in _PERCENTAGES]
    shuffled_predictions = []
    wrong_image_predictions = []
    with Progress("probe", "images", len(records)) as progress:
        for index, record in enumerate(records):
            *by_percentage, shuffled_prediction = _predict_rewritten(predictor, record, rewrites)
            for predictions, prediction in zip(partial_predictions, by_percentage, strict=True):
                predictions.append(prediction)
            shuffled_predictions.append(shuffled_prediction)

            next_record = records[(index + 1) % len(records)]
            with_wrong_image = record | {name: next_record[name] for name in REGION_ARRAYS}
            # The one rewrite leaves the questions as they are, so that only the image differs.
            wrong_image_predictions += _predict_rewritten(predictor, with_wrong_image, [lambda text: text])
            progress.advance()

    baseline = partial_predictions[-1]  # The last percentage is 100: the whole question.
    return ProbeResults(
        partial_questions=[_score_probe(records, predictions, baseline) for predictions in partial_predictions],
        shuffled_words=_score_probe(records, shuffled_predictions, baseline),
        wrong_images=_score_probe(records, wrong_image_predictions, baseline),
        num_images=len(records),
    )


def _predict_rewritten(
    predictor: VqaPredictor, record: ImageRecord, rewrites: Sequence[Callable[[str], str]]
) -> list[Prediction]:
    """Returns a prediction for each way to rewrite the record's questions.

    Many questions begin alike, so each distinct text is asked only once.
    """
    image_examples = examples_of(record, languages_of(record))
    texts_by_rewrite = []
    for rewrite in rewrites:
        texts_by_rewrite.append([rewrite(example.text) for example in image_examples])

    distinct_texts = sorted(set().union(*texts_by_rewrite), key=lambda text: (len(text), text))
    answer_ids = predictor.best_answer_ids([record], [distinct_texts], Counter())
    answers = {text: predictor.answers[answer_id] for text, answer_id in zip(distinct_texts, answer_ids, strict=True)}

    predictions = []
    for texts in texts_by_rewrite:
        predictions.append(build_prediction(record, image_examples, [answers[text] for text in texts]))
    return predictions


def _score_probe(records: list[ImageRecord], predictions: list[Prediction], baseline: list[Prediction]) -> ProbeScore:
    """Returns a probe's accuracy, and the share of its answers that are the same as without the probe.

    Both lists have one prediction for each record. The `predictions` were made under the probe. The `baseline` has the
    student's answers to the unchanged questions about the right images.
    """
    is_unchanged: dict[str, list[bool]] = defaultdict(list)
    for prediction, baseline_prediction in zip(predictions, baseline, strict=True):
        for language, answers in prediction.items():
            for answer, baseline_answer in zip(answers, baseline_prediction[language], strict=True):
                is_unchanged[language].append(answer == baseline_answer)
    unchanged_percent = 100 * fmean(fmean(flags) for flags in is_unchanged.values())

    accuracies = accuracy_by_language(records, predictions)
    accuracy = fmean(accuracies.values()) if accuracies else None
    scores = [answer.score for answer in chain.from_iterable(score_answers(records, predictions).values())]
    return ProbeScore(accuracy, unchanged_percent, count_if_few(scores) if scores else None)


def probe_sections(results_by_run: Mapping[str, ProbeResults]) -> Iterator[ReportSection]:
    """Yields a section for each probe, which compares the runs."""
    num_images = next(iter(results_by_run.values())).num_images
    scope = f"Each figure is a mean over the languages, on {num_images:,} images."
    baseline_scores = {name: results.whole_questions for name, results in results_by_run.items()}

    text = f"A student that answers from the first words alone does not change its mind as more arrive. {scope}"
    figure, table = _compare_partial_questions(results_by_run)
    yield ReportSection("partial", "Partial questions", text, figure, table)

    text = f"A student that uses the order of the words loses accuracy without it. {scope}"
    probe_scores = {name: results.shuffled_words for name, results in results_by_run.items()}
    figure, table = _compare_with_baseline(baseline_scores, probe_scores, labels=["in order", "shuffled"])
    yield ReportSection("shuffled", "Shuffled words", text, figure, table)

    # With one image, the next image is the right one, and the probe would show nothing.
    if num_images > 1:
        text = f"Each question is asked about the next image. A student that looks loses accuracy. {scope}"
        probe_scores = {name: results.wrong_images for name, results in results_by_run.items()}
        figure, table = _compare_with_baseline(baseline_scores, probe_scores, labels=["its own", "another"])
        yield ReportSection("images", "Wrong images", text, figure, table)


def _compare_partial_questions(results_by_run: Mapping[str, ProbeResults]) -> tuple[Figure, Table]:
    """Returns a plot and a table of each run's scores against how much of the question it was given."""
    figure, (accuracy_axes, unchanged_axes) = make_panels(2)
    lines = []
    rows: list[list[str | float | None]] = []
    for name, results in results_by_run.items():
        scores = results.partial_questions
        lines += accuracy_axes.plot(_PERCENTAGES, [score.accuracy for score in scores], marker="o")
        unchanged_axes.plot(_PERCENTAGES, [score.unchanged_percent for score in scores], marker="o")
        for percent, score in zip(_PERCENTAGES, scores, strict=True):
            rows.append([name, percent, score.accuracy_cell, score.unchanged_percent])

    x_label = "share of the question's words (%)"
    accuracy_axes.set(xlabel=x_label, xticks=_PERCENTAGES, ylabel="accuracy", ylim=(0, None))
    unchanged_axes.set(xlabel=x_label, xticks=_PERCENTAGES, ylabel="unchanged answers (%)", ylim=(0, None))
    add_legend(figure, lines, list(results_by_run))
    return figure, Table(["run", "words (%)", "accuracy", "unchanged (%)"], rows)


def _compare_with_baseline(
    baseline_scores: Mapping[str, ProbeScore], probe_scores: Mapping[str, ProbeScore], labels: list[str]
) -> tuple[Figure, Table]:
    """Returns a bar chart and a table of each run's accuracy without and with a probe, which the `labels` name."""
    accuracies = {}
    rows = []
    for name, score in probe_scores.items():
        accuracies[name] = [baseline_scores[name].accuracy, score.accuracy]
        rows.append([name, baseline_scores[name].accuracy_cell, score.accuracy_cell, score.unchanged_percent])
    return bar_chart(labels, accuracies, "accuracy"), Table(["run", *labels, "unchanged (%)"], rows)
