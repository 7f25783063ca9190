"""The commands of the VQA task. Every `dkd` command imports this module, so torch is imported only inside them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from dkd.api import (
    Commands,
    JsonFlag,
    PublicCorpus,
    RanksOption,
    UserError,
    print_cache_summary,
    print_result,
    start_ranks,
    stdout_to_stderr,
)
from dkd.tasks.vqa import language_commands

main_commands = typer.Typer()
score_commands = typer.Typer()
data_commands = typer.Typer()
data_commands.add_typer(language_commands.app)

ColumnOption = Annotated[
    list[str] | None,
    typer.Option(metavar="ROLE=NAME", help="The name of a column, as in data.columns. It may be repeated."),
]


@main_commands.command()
def answer(
    model: Annotated[Path, typer.Argument(help="An exported student, or its run's folder.")],
    image: Annotated[str | None, typer.Argument(help="A photograph. With --regions, its id will do.")] = None,
    question: Annotated[str | None, typer.Argument(help="The question, in any language.")] = None,
    questions: Annotated[Path | None, typer.Option(help="A file of questions, in place of IMAGE and QUESTION.")] = None,
    images: Annotated[
        Path | None, typer.Option(help="The folder of that file's photographs. Default: `images`, beside the file.")
    ] = None,
    column: ColumnOption = None,
    regions: Annotated[Path | None, typer.Option(help="Stored features: a TSV file, or a folder of them.")] = None,
    kind: Annotated[str, typer.Option(help="What made a TSV file's features, as in data.regions_kind.")] = "bottom-up",
    top: Annotated[int, typer.Option(min=1, help="How many answers to print.")] = 5,
    picture: Annotated[
        Path | None, typer.Option(help="Draw where the student looked, into this file, or folder with --questions.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer a question about an image, or a file of questions."""
    asks_a_file = questions is not None and image is None
    asks_one_question = question is not None and not (questions or images or column)
    if not (asks_a_file or asks_one_question):
        raise UserError("Give a photograph and a question, or else --questions FILE with any --images and --column.")

    from dkd.api import Export, local_device
    from dkd.images.features import stored_regions
    from dkd.tasks.vqa.data.questions.column_names import parse_columns
    from dkd.tasks.vqa.models.inference import ask, ask_file

    export = Export.find(model)
    stored_features = stored_regions([regions], kind) if regions else None
    if questions:
        image_source = stored_features or images or questions.parent / "images"
        rows = ask_file(export, questions, parse_columns(column or []), image_source, picture, local_device())
        lines = [f"{row['question_id']}\t{row['answer']}" for row in rows]
        print_result(rows, "\n".join(lines), as_json=as_json)
    else:
        result = ask(export, str(image), str(question), stored_features, top, picture, local_device())
        lines = [f"{candidate['probability']:.3f}  {candidate['answer']}" for candidate in result["answers"]]
        print_result(result, "\n".join(lines), as_json=as_json)


@score_commands.command()
def vqa(
    predictions: Annotated[Path, typer.Argument(help="A file with each question's id, and its prediction or answer.")],
    annotations: Annotated[Path, typer.Argument(help="The gold answers, in any format that a recipe reads.")],
    partial: Annotated[bool, typer.Option("--partial", help="Leave out questions that have no prediction.")] = False,
    column: ColumnOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compute the official VQA accuracy, overall and by answer type."""
    from dkd.tasks.vqa.data.questions.column_names import parse_columns
    from dkd.tasks.vqa.metrics.scoring import score_file

    scores = score_file(predictions, annotations, parse_columns(column or []), partial=partial, for_people=not as_json)
    print_result(scores, as_json=as_json)


@data_commands.command()
def features(
    images: Annotated[Path, typer.Argument(help="A folder of photographs, as the questions name them.")],
    out: Annotated[Path | None, typer.Option(help="The folder to write. Default: caches/NAME-features.")] = None,
    extractor: Annotated[str, typer.Option(help="A ResNet, DETR or BLIP: a name or a folder.")] = "microsoft/resnet-50",
    ranks: RanksOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compute the regions of each photograph. An earlier folder is finished, repaired or brought up to date."""
    start_ranks(ranks)

    from dkd.api import Model, run_on_main_process
    from dkd.images.features import FeaturesColumn
    from dkd.images.model_names import is_seeded
    from dkd.images.photographs import Photographs
    from dkd.images.updating import build_feature_folder
    from dkd.tasks.vqa.recipe import VqaCacheConfig

    folder = (out or Path("caches", f"{images.resolve().name}-features")).resolve()
    cache_settings = VqaCacheConfig()
    with stdout_to_stderr():
        if not is_seeded(extractor):
            run_on_main_process(Model(extractor, needs_tokenizer=False).fetch)
        column = FeaturesColumn(Photographs(images, extractor), cache_settings.dtype)
        build_feature_folder(column, folder, cache_settings)
    print_cache_summary(folder, as_json=as_json)


def _write_sample(folder: Path) -> list[Path]:
    from dkd.tasks.vqa.data import sample

    return sample.write(folder)


def _public_corpora() -> Mapping[str, PublicCorpus]:
    from dkd.tasks.vqa.data import public

    return public.CORPORA


commands = Commands(
    main=main_commands,
    data=data_commands,
    score=score_commands,
    write_sample=_write_sample,
    corpora=_public_corpora,
)
