"""Words the cache job's log: one line for each column that took work, or that left something out.

The columns' stored names, and the steps of the job, are logged only as details.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from dkd.cache.examples import LOSS_END, LOSS_START, examples_of
from dkd.cache.format import Manifest
from dkd.cache.joined import CacheColumns
from dkd.reporting.progress import SECONDS_WORTH_A_LINE, format_count, format_duration, format_number, log
from dkd.sdk.teacher import Column

_DIGEST_IN_NAME = re.compile(r"-[0-9a-f]{6}\b")


@dataclass
class ColumnWork:
    """What a job did to build, finish or repair a column."""

    seconds: float = 0
    reuse_totals: Counter[str] = field(default_factory=Counter)
    """How many of the teacher's outputs were "reused" and "computed". It is empty if the column is not reusable."""


def title_of(column: Column) -> str:
    """Returns what the log calls a column: its `title`, or else its name without any digest."""
    if column.title:
        return column.title
    words = re.sub(r"[._]", " ", _DIGEST_IN_NAME.sub("", column.name)) or "cache"
    return words[0].upper() + words[1:]


def log_column(column: Column, manifest: Manifest, work: ColumnWork | None) -> None:
    """Logs a finished column, unless there is nothing to tell. `work` is None if the job found it finished."""
    _log_details(column.name, manifest, work)

    counts = _counts_by_reason(manifest)
    has_notable_counts = any(reason not in column.routine_counts for reason in counts)
    took_work = work is not None and (bool(work.reuse_totals) or work.seconds >= SECONDS_WORTH_A_LINE)
    if not has_notable_counts and not took_work:
        return

    sample_count = sum(split.samples for split in manifest.splits.values())
    line = f"{title_of(column)}: {format_count(column.count_units(sample_count), column.unit)}"
    if work and took_work:
        line += f" in {format_duration(work.seconds)}"
    if work and work.reuse_totals:
        line += f" ({_describe_reuse(work.reuse_totals)})"

    for reason, counts_by_split in counts.items():
        if len(manifest.splits) == 1:
            amounts = [format_number(count) for count in counts_by_split.values()]
        else:
            amounts = [f"{format_number(count)} in {split}" for split, count in counts_by_split.items()]
        line += f"; {reason}: {', '.join(amounts)}"
    log.info(line)


def log_first_example(built: CacheColumns, column: Column) -> None:
    """Shows a column's first record as text, so that the user can check how the corpus was read."""
    for example in examples_of(built, column.name, count=1):
        if LOSS_START in example:
            log.info(f"The first example, with {LOSS_START}what is in the loss{LOSS_END} marked: {example}")
        else:
            log.info(f"The first {column.unit.removesuffix('s')}: {example}")


def _counts_by_reason(manifest: Manifest) -> dict[str, dict[str, float]]:
    """Returns each reason's count in each split. A tally of 0 is left out, and a mean of 0.0 is not."""
    counts: dict[str, dict[str, float]] = defaultdict(dict)
    for split_name, split in manifest.splits.items():
        for reason, count in split.counts.items():
            if count or isinstance(count, float):
                counts[reason][split_name] = count
    return counts


def _describe_reuse(totals: Counter[str]) -> str:
    return f"reused {totals['reused']:,}, computed {totals['computed']:,}"


def _log_details(column_name: str, manifest: Manifest, work: ColumnWork | None) -> None:
    if work and work.reuse_totals:
        log.debug(f"{column_name or 'cache'}: {_describe_reuse(work.reuse_totals)}")
    for split_name, split in manifest.splits.items():
        counts = "".join(f"; {reason}: {format_number(count)}" for reason, count in split.counts.items())
        log.debug(f"{column_name} {split_name}: {split.samples:,} samples{counts}".lstrip())
