"""The commands that take a recipe through its stages."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dkd.cli.options import AsJson, Overrides, RankCount, RecipeName, start_ranks
from dkd.cli.report import Result, chatter_to_stderr, describe_cache, describe_evaluation, describe_tracking, report
from dkd.errors import Failure, Stopped, UserError
from dkd.progress import log
from dkd.stages import Stage, computing_stages

if TYPE_CHECKING:
    from dkd.ranks import Ranks
    from dkd.recipe import Recipe
    from dkd.task import Part, Task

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
    as_json: AsJson = False,
) -> None:
    """Show a cache's contents, sizes and counts."""
    from dkd.cache.inspection import damaged_files, read_parts, summarize
    from dkd.cache.remote import Remote

    folder = Remote(place) if "://" in place else Path(place)
    parts = read_parts(folder)
    if verify and (damaged := [str(Path(n, file)) for n in parts for file in damaged_files(folder / n, parts[n])]):
        raise UserError(f"Damaged or missing in {folder}: {', '.join(damaged)}. Run `dkd cache RECIPE` to rebuild.")
    report(summarize(folder, parts) | {"verified": verify}, as_json, describe_cache)


def _run(stages: Sequence[Stage], recipe: str, overrides: list[str], count: int | None, as_json: bool) -> None:
    from dkd.ranks import join
    from dkd.recipe_files import load_task
    from dkd.training.run_folder import RunFolder

    task = load_task(recipe, overrides)
    if stages != [Stage.TRAIN] and not task.recipe.cache.url:
        task.check_columns()
    if Stage.TRAIN in stages:  # Now, and not after hours of caching.
        RunFolder(task.recipe.output).refuse_other_run(task.recipe)
        task.check_scores()
    if Stage.FETCH in stages:
        task.fetch()
    if not (work := [stage for stage in computing_stages(task) if stage in stages]):
        if Stage.CACHE in stages:
            raise UserError("A cache at a URL is only read. Build it with cache.dir=FOLDER, and upload that.")
        done = "All that the recipe needs is here." if Stage.FETCH in stages else "This recipe has no such work."
        report({"stages": list(stages)}, as_json, lambda _: iter([done]))
        return
    options = [f"--stage={stage}" for stage in work] + ["--json"] * as_json
    start_ranks(count, ["run", *options, "--", recipe, *overrides])
    with chatter_to_stderr(), join().watch.within(task.recipe.timeouts):
        result = _work(work, task, join())
    trained = {Stage.TEACHER: task.teacher_training(), Stage.TRAIN: task}.get(work[-1])
    report(result, as_json, partial(_describe_run, trained.recipe) if trained else describe_cache)


def _work(stages: Sequence[Stage], task: "Task[Any]", ranks: "Ranks") -> Result:
    """Returns the last stage's result."""
    from dkd.cache.build import build_parts
    from dkd.cache.inspection import summarize
    from dkd.cache.joined import Parts
    from dkd.training.run_folder import RunFolder
    from dkd.training.store import open_store
    from dkd.workers import Workers

    built, teacher = Parts(task.cache_folder()), task.teacher_training()
    if len(stages) > 1 and Stage.TRAIN in stages:
        ranks.on_main(lambda: RunFolder(task.recipe.output).refuse_other_data(task))
    if asked := len(stages) > 1 and bool({Stage.TEACHER, Stage.TRAIN} & set(stages)):
        ranks.on_main(lambda: bool(open_store(task.recipe)))  # Now, and not after hours of caching.

    def build(parts: list["Part"]) -> Result:
        build_parts(parts, built, task.recipe.cache, ranks)
        return summarize(built.folder, built.manifests)

    def train(student: "Task[Any]") -> Result:
        from dkd.training.job import train_student

        return train_student(student, ranks, is_shared=student is teacher, store_answered=asked)

    if Stage.DATA in stages or Stage.CACHE in stages:
        task.prepare(Workers(ranks))
    if Stage.DATA in stages:
        result = build([part for part in task.parts() if not part.runs_teacher])
        ranks.on_main(lambda: task.check_data(built.assets))
    if Stage.TEACHER in stages and teacher:
        build(teacher.parts())
        log.info(f"The teacher's own run is {teacher.recipe.output}")
        try:
            result = train(teacher)
        except Stopped:
            raise
        except Failure as error:
            raise type(error)(
                f"{error}\nIn the teacher's run, the keys are teacher.train.* and teacher.output."
            ) from None
    if Stage.CACHE in stages:
        result = build(task.parts())
    return train(task) if Stage.TRAIN in stages else result


def _describe_run(recipe: "Recipe", results: Result) -> Iterator[str]:
    from dkd.exports import MODEL

    yield from describe_evaluation(results)
    yield f"\nThe model of step {results['best_step']:,} is in {recipe.output / MODEL}"
    yield from describe_tracking(recipe.tracking, recipe.output)
