"""Words a verdict: the line that sums it up, and the cautions that follow from its rows."""

from dkd.reporting.progress import format_count
from dkd.runs.verdict import FEW_EXAMPLES, Row, Score, Verdict, format_score

_CLEARLY_FASTER = 1.2
"""Speeds that differ by less than this factor are taken to be the same, since a timing is no more exact."""
_CLEARLY_SMALLER = 0.95
_TELLING_MARGIN = 0.05
"""A split can tell that two models are equal only if their difference is known to this share of the teacher's score."""


def summary_line(verdict: Verdict) -> str:
    """Returns a line such as "93% of the teacher's BLEU, 47 times as fast"."""
    student = verdict.row("student")
    assert student
    teacher = verdict.row("teacher")
    clauses = [_score_clause(verdict, student, teacher)]

    speed_ratio = _speed_ratio(student, teacher)
    if speed_ratio is None:
        return clauses[0]
    if speed_ratio >= _CLEARLY_FASTER:
        clauses.append(f"{_format_ratio(speed_ratio)} times as fast")
    elif speed_ratio <= 1 / _CLEARLY_FASTER:
        clauses.append(f"{_format_ratio(1 / speed_ratio)} times as slow")
    else:
        clauses.append("about as fast")
    return ", ".join(clauses)


def _score_clause(verdict: Verdict, student: Row, teacher: Row | None) -> str:
    metric = verdict.metric
    if metric is None:
        return f"No scores on {verdict.split}"

    score = student.scores[metric]
    stated_score = f"{metric} {score.text(student.examples)}"
    if verdict.reference == "teacher":
        return f"{stated_score} with the teacher's predictions as the answers"
    if not teacher or metric not in teacher.scores:
        return f"{stated_score}, with no teacher's score to compare"

    teacher_score = teacher.scores[metric]
    beside_teacher = f"{stated_score} against the teacher's {teacher_score.text(teacher.examples)}"
    if not verdict.higher_is_better:
        return f"{beside_teacher} (lower is better)"
    if _has_few_examples(student, metric) or score.value < 0 or not _is_clear_of_zero(teacher_score):
        return beside_teacher

    percentage = round(100 * score.value / teacher_score.value)
    if score.value < teacher_score.value:
        percentage = min(percentage, 99)  # Rounding must not make a worse student look equal.
    return f"{percentage}% of the teacher's {metric}"


def _has_few_examples(row: Row, metric: str) -> bool:
    examples = row.scores[metric].examples or row.examples
    return examples is not None and examples < FEW_EXAMPLES


def _is_clear_of_zero(score: Score) -> bool:
    """Returns whether a score is known well enough, beside its size, for a share of it to mean anything."""
    return score.low is not None and score.value > 0 and score.low > score.value / 2


def _speed_ratio(student: Row, teacher: Row | None) -> float | None:
    if not teacher or not teacher.examples_per_second or not student.examples_per_second:
        return None
    return student.examples_per_second / teacher.examples_per_second


def _format_ratio(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.1f}"


def cautions_about_rows(verdict: Verdict, difference: tuple[float, float] | None) -> list[str]:
    """Returns what a reader must know before trusting the student, as whole sentences.

    `difference` is the paired 95% interval of the student's score minus the teacher's, if both have the score.
    """
    student = verdict.row("student")
    assert student
    teacher = verdict.row("teacher")
    cautions = [
        _size_caution(verdict, student, teacher),
        _speed_caution(verdict, student, teacher),
        _training_caution(verdict, student),
        _split_caution(verdict, student, difference),
    ]
    if verdict.reference == "teacher":
        cautions.append(f"{verdict.split} has no gold answers, so the scores show agreement with the teacher only.")
    return [caution for caution in cautions if caution]


def _the_teacher(verdict: Verdict) -> str:
    return "its teacher" if verdict.subject == "student" else "the teacher"


def _size_caution(verdict: Verdict, student: Row, teacher: Row | None) -> str | None:
    if not teacher:
        return None
    no_smaller = f"The {verdict.subject} is no smaller than {_the_teacher(verdict)}"
    if student.parameters and teacher.parameters and student.parameters > _CLEARLY_SMALLER * teacher.parameters:
        return f"{no_smaller}: it has {student.parameters:,} parameters, and the teacher has {teacher.parameters:,}."
    if student.bytes and teacher.bytes and student.bytes > _CLEARLY_SMALLER * teacher.bytes:
        return f"{no_smaller} on disk."
    return None


def _speed_caution(verdict: Verdict, student: Row, teacher: Row | None) -> str | None:
    speed_ratio = _speed_ratio(student, teacher)
    if speed_ratio is not None and speed_ratio < _CLEARLY_FASTER:
        return f"The {verdict.subject} is no faster than {_the_teacher(verdict)} on this device."
    return None


def _training_caution(verdict: Verdict, student: Row) -> str | None:
    initial = verdict.row("initial")
    if not initial or verdict.metric not in initial.scores:
        return None
    gain = student.scores[verdict.metric].value - initial.scores[verdict.metric].value
    has_improved = gain > 0 if verdict.higher_is_better else gain < 0
    return None if has_improved else f"The student's {verdict.metric} is no better than it was before training."


def _split_caution(verdict: Verdict, student: Row, difference: tuple[float, float] | None) -> str | None:
    if verdict.metric is None or student.examples is None:
        return None
    examples = format_count(student.scores[verdict.metric].examples or student.examples, "examples")
    if _has_few_examples(student, verdict.metric):
        return f"With only {examples} of {verdict.split}, the scores are too uncertain to tell much."

    teacher = verdict.row("teacher")
    if not teacher or not difference:
        return None
    low, high = difference
    is_wide = (high - low) / 2 > _TELLING_MARGIN * abs(teacher.scores[verdict.metric].value)
    if low <= 0 <= high and is_wide:
        return (
            f"{examples} are too few to tell the {verdict.subject} from {_the_teacher(verdict)}: its {verdict.metric} "
            f"may be anywhere from {format_score(abs(low))} below the teacher's to {format_score(high)} above."
        )
    return None
