"""Measures whether a student gives one question the same hidden state in every language."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, cycle, zip_longest
from statistics import fmean

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from dkd.api import ReportSection, Table, add_legend, make_panels
from dkd.tasks.vqa.analysis.probes import english_first, languages_of
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.models.predictor import VqaPredictor

_MAX_QUESTIONS = 200
_MAX_DRAWN_QUESTIONS = 10
_MARKERS = "osD^vP*X<>ph"


@dataclass(frozen=True)
class ParallelQuestions:
    """The same questions in several languages, with a student's last CLS state for each."""

    texts: dict[str, list[str]]
    """The questions, by language. The first language is the reference, which the others are matched to."""
    states: np.ndarray
    """The centred states, scaled to unit length, of shape [languages, questions, width]."""

    @property
    def num_questions(self) -> int:
        return self.states.shape[1]

    def match_rates(self) -> dict[str, float]:
        """Returns, by language, the percentage of questions that are matched.

        A question is matched if the nearest question in the reference language is its translation.
        """
        similarities = self.states[1:] @ self.states[0].T  # [other languages, questions, reference questions]
        is_matched = similarities.argmax(axis=2) == np.arange(self.num_questions)
        percentages = 100 * is_matched.mean(axis=1)
        other_languages = list(self.texts)[1:]
        return dict(zip(other_languages, percentages.tolist(), strict=True))


def encode_parallel_questions(predictor: VqaPredictor, records: list[ImageRecord]) -> ParallelQuestions | None:
    """Runs the student on the questions that exist in every language.

    Returns None if there are fewer than two languages, or fewer than two such questions.

    All the questions are asked of one image. Asked of their own images, they could be matched by the image alone.
    """
    languages = []
    for language in english_first(languages_of(records[0])):
        if any(any(record[text_column(language)]) for record in records):
            languages.append(language)

    questions = _collect_parallel_questions(records, languages)[:_MAX_QUESTIONS]
    if len(languages) < 2 or len(questions) < 2:
        return None
    texts = {}
    for language in languages:
        texts[language] = [translations[language] for translations in questions]

    all_texts = list(chain.from_iterable(texts.values()))
    # The first record gives the one image. The count of unknown tokens is not needed.
    batches = predictor.run(records[:1], [all_texts], Counter())
    states = torch.cat([outputs.cls_states[:, -1] for outputs in batches])  # [languages * questions, width]
    states = torch.nn.functional.normalize(states - states.mean(dim=0), dim=1)
    return ParallelQuestions(texts, states.unflatten(0, (len(languages), -1)).numpy())


def _collect_parallel_questions(records: list[ImageRecord], languages: list[str]) -> list[dict[str, str]]:
    """Returns the distinct questions that have a text in all the languages, each as its texts by language.

    The images take turns: every image's first question comes before any image's second.
    """
    questions_by_image = []
    for record in records:
        text_columns = [record[text_column(language)] for language in languages]
        questions_by_image.append(zip(*text_columns, strict=True))

    by_reference_text = {}
    for translations in chain.from_iterable(zip_longest(*questions_by_image)):
        # `zip_longest` gives None for an image that has run out of questions.
        if translations and all(translations):
            by_reference_text[translations[0]] = dict(zip(languages, translations, strict=True))
    return list(by_reference_text.values())


def alignment_sections(questions_by_run: Mapping[str, ParallelQuestions]) -> Iterator[ReportSection]:
    """Yields a section that compares the runs' alignment, and one that lists the questions in its figure."""
    if not questions_by_run:
        return
    first_run = next(iter(questions_by_run.values()))
    reference_language = next(iter(first_run.texts))

    text = (
        "t-SNE of the last CLS state, with a colour for each question and a marker for each language. The table says "
        f"how often, in percent, a question's nearest among {first_run.num_questions} in {reference_language} is "
        "its own, by the cosine of the centred states. All the questions are asked of one image."
    )
    figure = _draw_tsne(questions_by_run)
    yield ReportSection("alignment", "One question in every language", text, figure, _match_table(questions_by_run))

    rows: list[list[str | int]] = []
    for index in range(min(_MAX_DRAWN_QUESTIONS, first_run.num_questions)):
        for language, texts in first_run.texts.items():
            rows.append([index + 1, language, texts[index]])
    table = Table(["number", "language", "question"], rows)
    yield ReportSection("questions", "The questions that are drawn", "", table=table)


def _match_table(questions_by_run: Mapping[str, ParallelQuestions]) -> Table:
    """Returns each run's match rate in each language, beside their mean and the rate of a random guess."""
    rates_by_run = {name: questions.match_rates() for name, questions in questions_by_run.items()}
    languages = list(dict.fromkeys(chain.from_iterable(rates_by_run.values())))

    rows = []
    for name, rates in rates_by_run.items():
        language_cells = [rates.get(language) for language in languages]
        by_chance = 100 / questions_by_run[name].num_questions
        rows.append([name, *language_cells, fmean(rates.values()), by_chance])
    return Table(["run", *languages, "mean", "by chance"], rows)


def _draw_tsne(questions_by_run: Mapping[str, ParallelQuestions]) -> Figure:
    """Draws the first questions' states in a panel for each run, with a colour a question and a marker a language."""
    figure, all_axes = make_panels(len(questions_by_run), height=4.4)
    languages = dict.fromkeys(chain.from_iterable(questions.texts for questions in questions_by_run.values()))
    markers = dict(zip(languages, cycle(_MARKERS)))

    for axes, (name, questions) in zip(all_axes, questions_by_run.items(), strict=True):
        points = _project_with_tsne(questions.states[:, :_MAX_DRAWN_QUESTIONS])  # [languages, questions, 2]
        colours = [f"C{index}" for index in range(points.shape[1])]
        for language, language_points in zip(questions.texts, points, strict=True):
            x, y = language_points.T
            axes.scatter(x, y, c=colours, marker=markers[language], s=45, alpha=0.85, linewidths=0)
        for label, point in enumerate(points[0], start=1):
            axes.annotate(label, point, xytext=(5, 5), textcoords="offset points")
        axes.set(title=name, xticks=[], yticks=[])

    # These empty plots exist only to give the legend a grey marker for each language.
    legend_handles = [all_axes[0].scatter([], [], c="grey", marker=marker) for marker in markers.values()]
    add_legend(figure, legend_handles, list(markers))
    return figure


def _project_with_tsne(states: np.ndarray) -> np.ndarray:
    """Projects states of shape [languages, questions, width] to points of shape [languages, questions, 2]."""
    num_languages, num_questions, width = states.shape
    # A point's expected neighbours are its translations. t-SNE needs a perplexity below the number of points.
    perplexity = min(2 * num_languages, num_languages * num_questions - 1)
    tsne = TSNE(perplexity=perplexity, init="random", method="exact", random_state=0)
    return tsne.fit_transform(states.reshape(-1, width)).reshape(num_languages, num_questions, 2)
