"""Whether a student uses all that it is given: its answers to parts of a question, shuffled words and wrong images."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from matplotlib.figure import Figure

from dkd.images.features import ARRAYS
from dkd.reporting import figures
from dkd.reporting.progress import Progress
from dkd.reporting.sections import ReportSection
from dkd.reporting.tables import Table
from dkd.sdk.data import Record
from dkd.tasks.vqa.data.batch import examples
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.metrics.accuracy import Gold
from dkd.tasks.vqa.models.predictor import Prediction, VqaPredictor

SHARES = (20, 40, 60, 80, 100)
_UNSPACED = "\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
"""Chinese and Japanese have no spaces, so each of their characters counts as one."""
Change = Callable[[str], str]


def first_words(text: str, percent: int) -> str:
    words = list(_WORD.finditer(text))
    return text[: words[math.ceil(len(words) * percent / 100) - 1].end()]


def shuffled(text: str) -> str:
    words = _WORD.findall(text)
    random.Random(text).shuffle(words)
    return " ".join(words)


def languages_of(records: Sequence[Record]) -> list[str]:
    prefix = text_column("")
    return [key.removeprefix(prefix) for key in records[0] if key.startswith(prefix)]


def accuracies(records: Sequence[Record], predictions: Sequence[Prediction]) -> dict[str, float]:
    points = defaultdict[str, list[float]](list)
    for record, prediction in zip(records, predictions, strict=True):
        golds = {question["id"]: question["gold"] for question in record["questions"]}
        for language, answers in prediction.items():
            points[language] += [Gold(*gold).of(a["answer"]) for a in answers if (gold := golds[a["question_id"]])]
    return {language: 100 * fmean(earned) for language, earned in points.items() if earned}


@dataclass(frozen=True)
class Response:
    """In percent, as a mean over the languages."""

    accuracy: float | None
    unchanged: float
    """The answers that are the same as to the whole question."""


@dataclass(frozen=True)
class Behaviour:
    partial: list[Response]
    """To each of the `SHARES`."""
    shuffled: Response
    wrong_image: Response
    images: int


def behaviour(predictor: VqaPredictor, records: list[Record]) -> Behaviour:
    changes: list[Change] = [*(partial(first_words, percent=share) for share in SHARES), shuffled]
    by_image = []
    with Progress("probe", "images", len(records)) as progress:
        for record, other in zip(records, [*records[1:], records[0]], strict=True):
            misled = record | {name: other[name] for name in ARRAYS}
            by_image.append([*_answer(predictor, record, changes), *_answer(predictor, misled, [str])])
            progress.advance()
    answers = [list(given) for given in zip(*by_image, strict=True)]
    *parts, mixed, wrong_image = (_response(records, given, answers[len(SHARES) - 1]) for given in answers)
    return Behaviour(parts, mixed, wrong_image, len(records))


def _answer(predictor: VqaPredictor, record: Record, changes: list[Change]) -> list[Prediction]:
    """After each change. Many questions begin alike, and each text is asked once."""
    asked = examples(record, languages_of([record]))
    texts = sorted({change(one.text) for one in asked for change in changes}, key=lambda text: (len(text), text))
    best = [place for out in predictor.run([record], [texts], Counter()) for place in out.logits.argmax(dim=1).tolist()]
    answers = {text: predictor.answers[place] for text, place in zip(texts, best, strict=True)}
    predictions: list[Prediction] = [{} for _ in changes]
    for change, prediction in zip(changes, predictions, strict=True):
        for one in asked:
            answer = {"question_id": record["questions"][one.question]["id"], "answer": answers[change(one.text)]}
            prediction.setdefault(one.language, []).append(answer)
    return predictions


def _response(records: list[Record], given: list[Prediction], whole: list[Prediction]) -> Response:
    same = defaultdict[str, list[bool]](list)
    for one, other in zip(given, whole, strict=True):
        for language, answers in one.items():
            same[language] += [first == second for first, second in zip(answers, other[language], strict=True)]
    scores = accuracies(records, given).values()
    return Response(fmean(scores) if scores else None, 100 * fmean(map(fmean, same.values())))


def sections(behaviours: dict[str, Behaviour]) -> Iterator[ReportSection]:
    images = next(iter(behaviours.values())).images
    scope = f"Each figure is a mean over the languages, on {images:,} images."
    figure, (left, right) = figures.panels(2)
    lines = []
    for found in behaviours.values():
        lines += left.plot(SHARES, [response.accuracy for response in found.partial], marker="o")
        right.plot(SHARES, [response.unchanged for response in found.partial], marker="o")
    for axes, measure in ((left, "accuracy"), (right, "unchanged answers (%)")):
        axes.set(xlabel="share of the question's words (%)", xticks=SHARES, ylabel=measure, ylim=(0, None))
    figures.legend(figure, lines, list(behaviours))
    rows = [
        [name, share, r.accuracy, r.unchanged]
        for name, b in behaviours.items()
        for share, r in zip(SHARES, b.partial, strict=True)
    ]
    text = f"A student that answers from the first words alone does not change its mind as more arrive. {scope}"
    table = Table(["run", "words (%)", "accuracy", "unchanged (%)"], rows)
    yield ReportSection("partial", "Partial questions", text, figure, table)

    text = f"A student that uses the order of the words loses accuracy without it. {scope}"
    loss = _loss(behaviours, "in order", "shuffled", lambda b: b.shuffled)
    yield ReportSection("shuffled", "Shuffled words", text, *loss)
    if images > 1:
        text = f"Each question is asked about the next image. A student that looks loses accuracy. {scope}"
        loss = _loss(behaviours, "its own", "another", lambda b: b.wrong_image)
        yield ReportSection("images", "Wrong images", text, *loss)


def _loss(
    behaviours: dict[str, Behaviour], before: str, after: str, response: Callable[[Behaviour], Response]
) -> tuple[Figure, Table]:
    pairs = {name: [found.partial[-1].accuracy, response(found).accuracy] for name, found in behaviours.items()}
    rows = [[name, *pairs[name], response(found).unchanged] for name, found in behaviours.items()]
    return figures.bars([before, after], pairs, "accuracy"), Table(["run", before, after, "unchanged (%)"], rows)
