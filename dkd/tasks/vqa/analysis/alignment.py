"""Whether a student gives one question the same state in every language."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, zip_longest
from statistics import fmean

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from dkd.reporting import figures
from dkd.reporting.sections import ReportSection
from dkd.reporting.tables import Cell, Table
from dkd.sdk.data import Record
from dkd.tasks.vqa.analysis.probes import languages_of
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.models.predictor import VqaPredictor
from dkd.tasks.vqa.recipe import ENGLISH

_QUESTIONS, _DRAWN = 200, 10
_MARKERS = "osD^vP*X<>ph"


@dataclass(frozen=True)
class Placed:
    texts: dict[str, list[str]]
    """The same questions in each language. The first language is the one that the others are matched to."""
    states: np.ndarray
    """languages × questions × width, of length 1."""

    def matched(self) -> dict[str, float]:
        """For each other language, the percentage of its questions whose nearest in the first is their own."""
        nearest = (self.states[1:] @ self.states[0].T).argmax(axis=2)
        shares = 100 * (nearest == np.arange(nearest.shape[1])).mean(axis=1)
        return dict(zip(list(self.texts)[1:], shares.tolist(), strict=True))


def place_questions(predictor: VqaPredictor, records: list[Record]) -> Placed | None:
    """All are asked of one image. Asked of their own, they could be matched by the image alone."""
    languages = [one for one in languages_of(records) if any(any(record[text_column(one)]) for record in records)]
    languages.sort(key=lambda language: (language != ENGLISH, language))
    by_image = (zip(*(record[text_column(one)] for one in languages), strict=True) for record in records)
    whole = (versions for turn in zip_longest(*by_image) for versions in turn if versions and all(versions))
    questions = list({versions[0]: versions for versions in whole}.values())[:_QUESTIONS]
    if len(languages) < 2 or len(questions) < 2:
        return None
    texts = dict(zip(languages, map(list, zip(*questions, strict=True)), strict=True))
    batches = predictor.run(records[:1], [[text for one in texts.values() for text in one]], Counter())
    states = torch.cat([outputs.cls[:, -1] for outputs in batches])
    states = torch.nn.functional.normalize(states - states.mean(dim=0), dim=1)
    return Placed(texts, states.unflatten(0, (len(languages), -1)).numpy())


def sections(found: dict[str, Placed | None]) -> Iterator[ReportSection]:
    if not (places := {name: placed for name, placed in found.items() if placed}):
        return
    first, matched = next(iter(places.values())), {name: placed.matched() for name, placed in places.items()}
    languages = list(dict.fromkeys(language for shares in matched.values() for language in shares))
    rows: list[list[Cell]] = [
        [name, *map(shares.get, languages), fmean(shares.values()), 100 / places[name].states.shape[1]]
        for name, shares in matched.items()
    ]
    text = (
        f"t-SNE of the last CLS state, with a colour for each question and a marker for each language. The table says "
        f"how often, in percent, a question's nearest among {first.states.shape[1]} in {next(iter(first.texts))} is "
        "its own, by the cosine of the centred states. All the questions are asked of one image."
    )
    table = Table(["run", *languages, "mean", "by chance"], rows)
    yield ReportSection("alignment", "One question in every language", text, _draw(places), table)
    drawn = range(min(_DRAWN, first.states.shape[1]))
    rows = [[place + 1, language, texts[place]] for place in drawn for language, texts in first.texts.items()]
    table = Table(["number", "language", "question"], rows)
    yield ReportSection("questions", "The questions that are drawn", "", table=table)


def _draw(places: dict[str, Placed]) -> Figure:
    figure, each = figures.panels(len(places), height=4.4)
    markers = dict(zip(dict.fromkeys(one for placed in places.values() for one in placed.texts), cycle(_MARKERS)))
    for axes, (name, placed) in zip(each, places.items(), strict=True):
        states = placed.states[:, :_DRAWN]
        flat = states.reshape(-1, states.shape[2])
        tsne = TSNE(perplexity=min(2 * len(states), len(flat) - 1), init="random", method="exact", random_state=0)
        points = tsne.fit_transform(flat).reshape(*states.shape[:2], 2)
        colours = [f"C{place}" for place in range(states.shape[1])]
        for language, own in zip(placed.texts, points, strict=True):
            axes.scatter(*own.T, c=colours, marker=markers[language], s=45, alpha=0.85, linewidths=0)
        for number, point in enumerate(points[0], 1):
            axes.annotate(number, point, xytext=(5, 5), textcoords="offset points")
        axes.set(title=name, xticks=[], yticks=[])
    figures.legend(figure, [each[0].scatter([], [], c="grey", marker=one) for one in markers.values()], list(markers))
    return figure
