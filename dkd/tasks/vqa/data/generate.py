"""Makes the files that a recipe's languages lack. Only then are the language tools imported."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from dkd.codemix import tagger, tools
from dkd.errors import UserError
from dkd.io.storage import write_new
from dkd.reporting.progress import figure, log
from dkd.sdk.models import hub
from dkd.tasks.vqa.data import sentences
from dkd.tasks.vqa.data.generated import FILES, MIX, REPORT, GeneratedCorpus, Report
from dkd.tasks.vqa.data.questions.reader import Question
from dkd.tasks.vqa.recipe import TRAIN, VALIDATION

if TYPE_CHECKING:
    from dkd.distributed.workers import Workers

Generated = tuple[dict[Path, bytes], Report]
_PIECES = "pieces"


def fetch(corpus: GeneratedCorpus) -> None:
    """Refuses a language that has no file and cannot be made."""
    for language in corpus.foreign:
        if not (sides := corpus.sides(language)) or corpus.lacks(language)[0] not in sides:
            corpus.translation_files(language)
    for language in corpus.to_generate():
        absent, remedies = corpus.sides(language), []
        if own := corpus.partial(language):
            absent = absent[1:]
            log.info(f"dkd translates the training questions that {own} lacks.")
            remedies += [f"take {language} out of data.complete"]
        if missing := " and ".join(str(corpus.root / corpus.names(language)[side]) for side in absent):
            log.info(f"dkd's own questions in {language} stand in for {missing}, which it did not find.")
            remedies += [f"put the questions in {language} in {missing}"]
        try:
            _fetch_tools(corpus, language)
        except UserError as error:
            raise UserError(f"{error}\nOr {', and '.join(remedies)}.") from None


def _fetch_tools(corpus: GeneratedCorpus, language: str) -> None:
    _require(language)
    if language.startswith(MIX):
        from dkd.codemix import mixing

        mixing.fetch(language.removeprefix(MIX), corpus.codemix, encoder=bool(corpus.models(language)))
    else:
        from dkd.codemix.translators import Model

        Model(language, corpus.translate).fetch()


def _require(language: str) -> None:
    tools.require(tools.TO_MIX if language.startswith(MIX) else tools.TO_TRANSLATE)
    from dkd.codemix import codes

    codes.check(language.removeprefix(MIX))


def inputs(corpus: GeneratedCorpus) -> Iterator[Path]:
    for language in corpus.to_generate():
        yield from map(hub.locate, corpus.models(language))
        if language.startswith(MIX):
            yield tagger.locate(corpus.codemix.tagger)


def generate_missing(corpus: GeneratedCorpus, workers: "Workers") -> None:
    for language in corpus.to_generate():
        with workers.ranks.together():
            folder = corpus.folder(language)
        if not workers.ranks.on_main(folder.exists):
            _require(language)
            files, report = (_mixed if language.startswith(MIX) else _translated)(corpus, language, workers)
            workers.once(folder, partial(_write, files, report))
            figures = "; ".join(f"{what}: {figure(n)}" for what, n in (report.scores | report.counts).items())
            log.info(f"The questions in {language} are in {folder}: {figures}")


def _write(files: dict[Path, bytes], report: Report, folder: Path) -> None:
    write_new({folder / name: content for name, content in files.items()}, "dkd's")
    report.write(folder / REPORT)


def _english(corpus: GeneratedCorpus, side: int) -> list[Question]:
    splits = ([TRAIN, VALIDATION], [corpus.data.test_name])[side]
    questions = (one for split in splits for about in corpus.splits[split].values() for one in about)
    return sorted((one for one in questions if one.is_english), key=lambda question: question.key)


def _stretches(sides: dict[int, list[Question]]) -> Iterator[tuple[Path, list[Question], slice]]:
    """Each file, with its questions and their place in the list of both."""
    start = 0
    for side, questions in sides.items():
        yield Path(FILES[side]), questions, slice(start, start := start + len(questions))


def _translated(corpus: GeneratedCorpus, language: str, workers: "Workers") -> Generated:
    from dkd.codemix.translators import Model

    sides, counts = {side: _english(corpus, side) for side in corpus.sides(language)}, Counter[str]()
    everything, own = [one for questions in sides.values() for one in questions], corpus.own_texts(language)
    english = sentences.texts(one for one in everything if one.key not in own)
    new = Model(language, corpus.translate).translate(english, workers, corpus.home / _PIECES, counts)
    counts += sentences.unusual(english, new) + Counter({"your own translations": len(everything) - len(english)})
    remaining = iter(new)
    written = [own.get(one.key) or next(remaining) for one in everything]
    files = {name: sentences.content(name, questions, written[part]) for name, questions, part in _stretches(sides)}
    return files, Report(scores={}, counts=counts)


def _mixed(corpus: GeneratedCorpus, language: str, workers: "Workers") -> Generated:
    """Both files are aligned as one text, which uses no answer."""
    from dkd.codemix import measures, mixing, notes

    frame, sides, pairs, counts = language.removeprefix(MIX), {}, [], Counter[str]()
    for side in corpus.sides(language):
        texts = corpus.texts(frame, (TRAIN, corpus.data.test_name)[side])
        sides[side] = [question for question in _english(corpus, side) if question.key in texts]
        pairs += [(question.text or "", texts[question.key]) for question in sides[side]]
    mixer, files = mixing.Mixer(frame, corpus.codemix, workers, corpus.home / _PIECES), {}
    mixed = mixer.mix(pairs, alignments := mixer.align(pairs), counts)
    for name, questions, part in _stretches(sides):
        files[name] = sentences.content(name, questions, [one.text for one in mixed[part]])
        files |= notes.contents(name, [one.id for one in questions], pairs[part], alignments[part], mixed[part])
    return files, Report(scores=measures.mixedness([one.tags for one in mixed]), counts=+counts)
