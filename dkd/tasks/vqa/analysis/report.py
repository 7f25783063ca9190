"""Assembles the report on VQA students: their languages, their behaviour, their alignment and their attention."""

from collections.abc import Iterator, Sequence
from itertools import chain

import torch

from dkd.api import AnalyzedRun, ReportSection, Table, bar_chart, log
from dkd.tasks.vqa.analysis.alignment import alignment_sections, encode_parallel_questions
from dkd.tasks.vqa.analysis.attention import attention_section
from dkd.tasks.vqa.analysis.probes import accuracy_by_language, probe_sections, run_probes
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.metrics.accuracy import count_if_few
from dkd.tasks.vqa.metrics.predictions import score_answers
from dkd.tasks.vqa.models.predictor import VqaExport, VqaPredictor
from dkd.tasks.vqa.teachers.column import TeacherColumn


def report_sections(
    runs: Sequence[AnalyzedRun], teacher_column: TeacherColumn | None, corpus: Corpus, device: torch.device
) -> Iterator[ReportSection]:
    """Yields the sections of the report. They compare all the `runs`, but attention is drawn for the first alone."""
    yield from _language_sections(runs)

    probe_results = {}
    parallel_questions = {}
    attention_sections = []
    for run in runs:
        log.info(f"Asking {run.name} partial and shuffled questions, and about wrong images.")
        records, assets = run.inputs()
        predictor = VqaPredictor.load(run.model, device)

        probe_results[run.name] = run_probes(predictor, records)
        questions = encode_parallel_questions(predictor, records)
        if questions is not None:
            parallel_questions[run.name] = questions
        # The section is drawn now, while this run's student is loaded, and is yielded last.
        if run is runs[0]:
            attention_sections.append(attention_section(predictor, teacher_column, assets, records, corpus))

    yield from probe_sections(probe_results)
    yield from alignment_sections(parallel_questions)
    yield from attention_sections


def _language_sections(runs: Sequence[AnalyzedRun]) -> Iterator[ReportSection]:
    """Yields the section with each run's accuracy in each language, unless no question has gold answers."""
    accuracies = {run.name: accuracy_by_language(run.records, run.predictions) for run in runs}
    trained_languages = {run.name: VqaExport.of(run.model).languages for run in runs}
    languages = list(dict.fromkeys(chain.from_iterable(accuracies.values())))
    if not languages:
        return

    series = {}
    rows = []
    for run in runs:
        name = run.name
        run_accuracies = accuracies[name]
        cells: dict[str, str | float] = {}
        for language, answers in score_answers(run.records, run.predictions).items():
            cells[language] = count_if_few([answer.score for answer in answers]) or run_accuracies[language]

        series[name] = [run_accuracies.get(language) for language in languages]
        zero_shot = [language for language in run_accuracies if language not in trained_languages[name]]
        rows.append([name, *map(cells.get, languages), ", ".join(zero_shot) or None])
    table = Table(["run", *languages, "zero-shot"], rows)

    trained_by_any_run = set(chain.from_iterable(trained_languages.values()))
    labels = [language if language in trained_by_any_run else f"{language}\n(zero-shot)" for language in languages]
    figure = bar_chart(labels, series, "accuracy")

    text = "A zero-shot language is scored and not trained on. The recipe lists them in data.zero_shot."
    yield ReportSection("languages", "Languages", text, figure, table.without_empty_columns())
