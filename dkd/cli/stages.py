"""The commands that take a recipe through its stages."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dkd.cli.arguments import OverridesArgument, RecipeArgument
from dkd.cli.formatting import cache_lines, evaluation_lines, tracking_lines
from dkd.commands.options import JsonFlag, RanksOption
from dkd.commands.output import is_main_process, print_result, stdout_to_stderr
from dkd.commands.ranks import start_ranks
from dkd.config.stages import Stage
from dkd.errors import UserError

if TYPE_CHECKING:
    from dkd.sdk.task import Task

app = typer.Typer()


@app.command()
def run(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    stages: Annotated[list[Stage] | None, typer.Option("--stage", help="Run only this stage. May be repeated.")] = None,
    ranks: RanksOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run every stage, from the downloads to a scored student. What is already done is skipped."""
    _run_stages(stages or list(Stage), recipe, overrides or [], ranks, as_json=as_json)


@app.command()
def fetch(recipe: RecipeArgument, overrides: OverridesArgument = None, as_json: JsonFlag = False) -> None:
    """Download every model and file that a recipe needs."""
    _run_stages([Stage.FETCH], recipe, overrides or [], num_ranks=1, as_json=as_json)


@app.command()
def cache(
    recipe: RecipeArgument, overrides: OverridesArgument = None, ranks: RanksOption = None, as_json: JsonFlag = False
) -> None:
    """Run the teacher once and store its outputs, after training it if need be. Finishes or repairs a cache."""
    _run_stages([Stage.DATA, Stage.TEACHER, Stage.CACHE], recipe, overrides or [], ranks, as_json=as_json)


@app.command()
def train(
    recipe: RecipeArgument, overrides: OverridesArgument = None, ranks: RanksOption = None, as_json: JsonFlag = False
) -> None:
    """Train the student from the cache, export it and score it. Resumes an earlier run."""
    _run_stages([Stage.TRAIN], recipe, overrides or [], ranks, as_json=as_json)


def _run_stages(
    requested_stages: Sequence[Stage], recipe: str, overrides: list[str], num_ranks: int | None, *, as_json: bool
) -> None:
    """Runs each requested stage that the recipe has, and prints the last stage's result."""
    from dkd import pipeline
    from dkd.distributed.ranks import join
    from dkd.sdk.registry import load_task

    task = load_task(recipe, overrides)
    pipeline.check_before_stages(requested_stages, task)
    if Stage.FETCH in requested_stages:
        pipeline.fetch(task)

    stages = [stage for stage in pipeline.computing_stages(task) if stage in requested_stages]
    if not stages:
        if Stage.CACHE in requested_stages and task.recipe.cache.pinned:
            raise UserError("With cache.pinned=true, the cache is only read. Leave that out to build or repair it.")
        if Stage.CACHE in requested_stages:
            raise UserError("A cache at a URL is only read. Build it with cache.dir=FOLDER, and upload that.")
        has_fetched = Stage.FETCH in requested_stages
        text = "All that the recipe needs is here." if has_fetched else "This recipe has no such work."
        print_result({"stages": list(requested_stages)}, text, as_json=as_json)
        return

    # The ranks are given only the stages that compute, because this process has done the downloading.
    options = [f"--stage={stage}" for stage in stages]
    if as_json:
        options.append("--json")
    # If this starts other processes as the ranks, it exits when they do. So only a rank goes on from here.
    start_ranks(num_ranks, ["run", *options, "--", recipe, *overrides])

    with stdout_to_stderr():
        ranks = join()
        with ranks.watchdog.within(task.recipe.timeouts):
            result = pipeline.run_stages(stages, task, ranks)
    if is_main_process():
        print_result(result, _format_stage_result(stages[-1], task, result), as_json=as_json)


def _format_stage_result(stage: Stage, task: "Task[Any]", result: dict[str, Any]) -> str:
    """Returns the scores of the model that a stage trained, or else where the cache that it built is."""
    from dkd.sdk.models.exports import MODEL
    from dkd.sdk.registry import teacher_task

    trained_task = None
    if stage == Stage.TRAIN:
        trained_task = task
    elif stage == Stage.TEACHER:
        trained_task = teacher_task(task)
    if trained_task is None:
        return "\n".join(cache_lines(result))

    recipe = trained_task.recipe
    whereabouts = [
        f"The model of step {result['best_step']:,} is in {recipe.output / MODEL}",
        *tracking_lines(recipe.tracking, recipe.output),
    ]
    return "\n".join(evaluation_lines(result, whereabouts))
