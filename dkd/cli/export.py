"""The command that converts an exported student for another runtime. Each task brings its own converters."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from dkd.cli.plugins import Plugins
from dkd.commands.options import JsonFlag
from dkd.commands.output import print_result, stdout_to_stderr
from dkd.commands.plugin import Converter
from dkd.errors import UserError

app = typer.Typer()


@app.command()
def export(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(help="An exported student, or its run's folder.")],
    out: Annotated[
        Path | None, typer.Option(help="A new folder or .gguf file. Default for GGUF: RUN/model-TYPE.gguf.")
    ] = None,
    runtime: Annotated[
        str | None, typer.Option("--format", help="gguf for a language model, or ctranslate2 for a translator.")
    ] = None,
    quantize: Annotated[
        str | None,
        typer.Option(help="The weights' type. GGUF: f16 (default), bf16, f32, q8_0 or q4_0. CTranslate2: int8."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert a language model for llama.cpp, or a translator for CTranslate2. `dkd evaluate` takes the result."""
    from dkd.sdk.models.exports import Export
    from dkd.sdk.models.origins import note_origin

    source = Export.find(model)
    # A stock model's folder names no task, so there `--format` alone chooses the converter.
    is_stock_model = bool(runtime) and not Export.exists_in(source) and (source / "config.json").is_file()
    task = None if is_stock_model else Export.task_of(source)
    converters = _converters(context.obj, task)
    if not converters:
        raise UserError(f"{source} is a {task} model, which dkd converts for no other runtime. Use it as it is.")

    runtime = runtime or next(iter(converters))
    if runtime not in converters:
        raise UserError(f"--format is {runtime}. For {source}, give {' or '.join(converters)}.")

    with stdout_to_stderr():
        converted = converters[runtime](source, out, quantize)
        note_origin(converted, source)

    files = list(converted.iterdir()) if converted.is_dir() else [converted]
    size = sum(path.stat().st_size for path in files)
    result = {"model": str(converted), "format": runtime, "bytes": size}
    print_result(result, f"{converted}: {decimal(size)}", as_json=as_json)


def _converters(plugins: Plugins, task: str | None) -> dict[str, Converter]:
    """Returns a task's converters by format, or those of every task."""
    converters: dict[str, Converter] = {}
    for name, commands in plugins.commands.items():
        if task in (None, name):
            converters = dict(commands.converters) | converters
    return converters
