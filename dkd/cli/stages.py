"""The commands that take a recipe through its stages."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dkd.commands.options import AsJson, Overrides, RankCount, RecipeName, start_ranks
from dkd.commands.output import Result, describe_cache, describe_evaluation, describe_tracking, report, stdout_to_stderr
from dkd.config.stages import Stage
from dkd.errors import UserError

if TYPE_CHECKING:
    from dkd.config.recipe import Recipe

app = typer.Typer()


@app.command()
def run(
    recipe: RecipeName,
    overrides: Overrides = None,
    stage: Annotated[list[Stage] | None, typer.Option(help="Only this stage; may be repeated.")] = None,
    ranks: RankCount = None,
    as_json: AsJson = False,
) -> None:
    """Every stage, from the downloads to a scored student, skipping what is done."""
    _run(stage or list(Stage), recipe, overrides or [], ranks, as_json)


@app.command()
def fetch(recipe: RecipeName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Download every model and file that a recipe needs."""
    _run([Stage.FETCH], recipe, overrides or [], 1, as_json)


@app.command()
def cache(recipe: RecipeName, overrides: Overrides = None, ranks: RankCount = None, as_json: AsJson = False) -> None:
    """Run the teacher once and write its outputs, training it first if need be. Finishes or repairs a cache."""
    _run([Stage.DATA, Stage.TEACHER, Stage.CACHE], recipe, overrides or [], ranks, as_json)


@app.command()
def train(recipe: RecipeName, overrides: Overrides = None, ranks: RankCount = None, as_json: AsJson = False) -> None:
    """Train the student from the cache, export it and score it. Resumes an earlier run."""
    _run([Stage.TRAIN], recipe, overrides or [], ranks, as_json)


@app.command()
def inspect(
    place: Annotated[str, typer.Argument(metavar="CACHE", help="A cache's folder or URL.")],
    verify: Annotated[bool, typer.Option("--verify", help="Check every byte.")] = False,
    examples: Annotated[int, typer.Option(min=0, help="How many of each column's examples to show.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Show a cache's contents, sizes and counts, and its first examples as text."""
    from dkd.cache.examples import first_examples
    from dkd.cache.inspection import damaged_files, read_columns, summarize
    from dkd.cache.remote import Remote

    folder = Remote(place) if "://" in place else Path(place)
    columns = read_columns(folder)
    if verify and (damaged := [str(Path(n, file)) for n in columns for file in damaged_files(folder / n, columns[n])]):
        raise UserError(f"Damaged or missing in {folder}: {', '.join(damaged)}. Run `dkd cache RECIPE` to rebuild.")
    summary = summarize(folder, columns, first_examples(folder, columns, examples))
    report(summary | {"verified": verify}, as_json, describe_cache)


def _run(stages: Sequence[Stage], recipe: str, overrides: list[str], count: int | None, as_json: bool) -> None:
    from dkd import pipeline
    from dkd.distributed.ranks import join
    from dkd.sdk.registry import load_task, teacher_task

    task = load_task(recipe, overrides)
    pipeline.check_before(stages, task)
    if Stage.FETCH in stages:
        pipeline.fetch(task)
    if not (work := [stage for stage in pipeline.computing_stages(task) if stage in stages]):
        if Stage.CACHE in stages:
            raise UserError("A cache at a URL is only read. Build it with cache.dir=FOLDER, and upload that.")
        done = "All that the recipe needs is here." if Stage.FETCH in stages else "This recipe has no such work."
        report({"stages": list(stages)}, as_json, lambda _: iter([done]))
        return
    options = [f"--stage={stage}" for stage in work] + (["--json"] if as_json else [])
    start_ranks(count, ["run", *options, "--", recipe, *overrides])
    with stdout_to_stderr(), join().watchdog.within(task.recipe.timeouts):
        result = pipeline.run_stages(work, task, join())
    trained = {Stage.TEACHER: teacher_task(task), Stage.TRAIN: task}.get(work[-1])
    report(result, as_json, partial(_describe_run, trained.recipe) if trained else describe_cache)


def _describe_run(recipe: "Recipe", results: Result) -> Iterator[str]:
    from dkd.sdk.models.exports import MODEL

    yield from describe_evaluation(results)
    yield f"\nThe model of step {results['best_step']:,} is in {recipe.output / MODEL}"
    yield from describe_tracking(recipe.tracking, recipe.output)
