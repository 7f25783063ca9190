"""The commands of the VQA task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from dkd.commands.options import AsJson, RankCount, start_ranks
from dkd.commands.output import describe_cache, describe_scores, report, stdout_to_stderr
from dkd.commands.plugin import Commands
from dkd.errors import UserError
from dkd.io.download import Public
from dkd.tasks.vqa import language_commands

app = typer.Typer()
score = typer.Typer()
data = typer.Typer()
data.add_typer(language_commands.app)

Columns = Annotated[
    list[str] | None, typer.Option(metavar="ROLE=NAME", help="A column's name, as in data.columns; may be repeated.")
]


@app.command()
def answer(
    model: Annotated[Path, typer.Argument(help="An exported student, or its run's folder.")],
    image: Annotated[str | None, typer.Argument(help="A photograph; with --regions, that or its id.")] = None,
    question: Annotated[str | None, typer.Argument(help="In any language.")] = None,
    questions: Annotated[Path | None, typer.Option(help="A file of questions, in place of those two.")] = None,
    images: Annotated[Path | None, typer.Option(help="Its photographs. Default: `images`, beside it.")] = None,
    column: Columns = None,
    regions: Annotated[Path | None, typer.Option(help="Stored features: a TSV file, or a folder of them.")] = None,
    kind: Annotated[str, typer.Option(help="What made a TSV file's features, as in data.regions_kind.")] = "bottom-up",
    top: Annotated[int, typer.Option(min=1, help="How many answers to print.")] = 5,
    picture: Annotated[Path | None, typer.Option(help="Draw where it looked: a file, or a folder for many.")] = None,
    as_json: AsJson = False,
) -> None:
    """Answer a question about an image, or a file of questions."""
    if (image is not None if questions else question is None) or (not questions and (images or column)):
        raise UserError("Give a photograph and a question, or else --questions FILE with any --images and --column.")
    from dkd.distributed.devices import local_device
    from dkd.images.features import stored_regions
    from dkd.sdk.models.exports import find_export
    from dkd.tasks.vqa.data.questions.column_names import parse_columns
    from dkd.tasks.vqa.models.inference import ask, ask_file

    stored = stored_regions([regions], kind) if regions else None
    if questions:
        source = stored or images or questions.parent / "images"
        rows = ask_file(find_export(model), questions, parse_columns(column or []), source, picture, local_device())
        report(rows, as_json, lambda _: (f"{one['question_id']}\t{one['answer']}" for one in rows))
        return
    result = ask(find_export(model), str(image), str(question), stored, top, picture, local_device())
    report(result, as_json, lambda _: (f"{one['probability']:.3f}  {one['answer']}" for one in result["answers"]))


@score.command()
def vqa(
    predictions: Annotated[Path, typer.Argument(help="An id and a prediction, or an answer, for each question.")],
    annotations: Annotated[Path, typer.Argument(help="The gold answers, in any format that a recipe reads.")],
    partial: Annotated[bool, typer.Option("--partial", help="Leave out questions that have no prediction.")] = False,
    column: Columns = None,
    as_json: AsJson = False,
) -> None:
    """The official VQA accuracy, overall and by answer type."""
    from dkd.tasks.vqa.data.questions.column_names import parse_columns
    from dkd.tasks.vqa.metrics.scoring import score_file

    report(score_file(predictions, annotations, parse_columns(column or []), partial=partial), as_json, describe_scores)


@data.command()
def features(
    images: Annotated[Path, typer.Argument(help="A folder of photographs, as the questions name them.")],
    out: Annotated[Path | None, typer.Option(help="For the features. Default: caches/NAME-features.")] = None,
    extractor: Annotated[str, typer.Option(help="A ResNet, DETR or BLIP: a name or a folder.")] = "microsoft/resnet-50",
    ranks: RankCount = None,
    as_json: AsJson = False,
) -> None:
    """Compute the regions of each photograph. Finishes or repairs an earlier folder."""
    from dkd.cache.build import build_columns
    from dkd.cache.inspection import summarize
    from dkd.cache.joined import CacheColumns
    from dkd.config.recipe import is_seeded
    from dkd.distributed.ranks import join
    from dkd.images.features import FeaturesColumn
    from dkd.images.photographs import Photographs
    from dkd.sdk.models import hub
    from dkd.tasks.vqa.recipe import VqaCacheConfig

    folder = out or Path("caches", f"{images.resolve().name}-features")
    built, cache = CacheColumns(folder.resolve()), VqaCacheConfig()
    options = [f"--out={built.folder}", f"--extractor={extractor}", *(["--json"] if as_json else [])]
    start_ranks(ranks, ["data", "features", *options, "--", str(images)])
    with stdout_to_stderr():
        if not is_seeded(extractor):
            join().on_main(lambda: hub.fetch(extractor, tokenizer=False))
        build_columns([FeaturesColumn(Photographs(images, extractor), cache.dtype)], built, cache, join())
    report(summarize(built.folder, built.manifests), as_json, describe_cache)


def _write_sample(folder: Path) -> list[Path]:
    from dkd.tasks.vqa.data import sample

    return sample.write(folder)


def _corpora() -> Mapping[str, Public]:
    from dkd.tasks.vqa.data import public

    return public.CORPORA


commands = Commands(main=app, data=data, score=score, write_sample=_write_sample, corpora=_corpora)
