"""The language-model task's command, `dkd generate`, and its part of `dkd export`.

Every `dkd` command imports this module, so it imports whatever is slow inside its functions.
"""

import re
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from dkd.api import Commands, JsonFlag, UserError, print_answers, stdout_to_stderr

_LINE_BREAK = re.compile(r"\r\n|[\r\n]")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

app = typer.Typer()


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help="A run's folder, a model's folder, or a name on the Hub.")],
    file: Annotated[
        Path | None, typer.Argument(help="A text with a prompt on each line, or a table. Default: standard input.")
    ] = None,
    column: Annotated[str | None, typer.Option(help="A table's column of prompts. Default: as in training.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt to open every chat with.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in a reply.")] = 512,
    chat: Annotated[
        bool | None, typer.Option(help="Put each prompt in the model's chat template. Default: as it was trained.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a language model's greedy reply to each prompt, one line each. A pipe is answered as it comes."""
    from dkd.tasks.lm.prompts import open_prompts
    from dkd.tasks.lm.responder import Responder

    with open_prompts(file, column, system) as prompts:
        with stdout_to_stderr():
            responder = Responder.load(model, as_chat=chat, max_new_tokens=max_new_tokens)
        if (system or chat) and not responder.encoder.template:
            raise UserError(
                f"{model} has no chat template. Leave out --system and --chat, or use its instruct version."
            )
        if system and not responder.encoder.settings.as_chat:
            raise UserError("A system prompt needs the chat template. Add --chat, or leave out --system.")

        def answer(records: list[Any], counts: Counter[str]) -> list[str]:
            replies = responder.reply(records, counts)
            return replies if as_json else [_printable(reply, counts) for reply in replies]

        print_answers(prompts.chunks, prompts.total, answer, title="generate", result_name="replies", as_json=as_json)


def _printable(reply: str, counts: Counter[str]) -> str:
    """Returns a reply on one line for a file or a pipe. For a terminal, it keeps its lines and loses any control."""
    if sys.stdout.isatty():
        return _CONTROL_CHARACTER.sub(lambda match: repr(match[0]).strip("'"), reply)

    line, break_count = _LINE_BREAK.subn(r"\\n", reply)
    counts["replies whose line breaks are written as \\n, which --json would keep"] += int(break_count > 0)
    return line


def _write_sample(folder: Path) -> list[Path]:
    from dkd.tasks.lm import sample

    return sample.write(folder)


def _convert_to_gguf(export: Path, out: Path | None, quantization: str | None) -> Path:
    from dkd.tasks.lm.llama_cpp.export import export_gguf

    return export_gguf(export, out, quantization)


commands = Commands(main=app, write_sample=_write_sample, converters={"gguf": _convert_to_gguf})
