"""Adds `dkd tag`. Every `dkd` command imports this module, so it imports torch only inside the function."""

from collections import Counter
from pathlib import Path

import typer

from dkd import api

app = typer.Typer()


@app.command()
def tag(model: Path, sentence: str, as_json: api.JsonFlag = False) -> None:
    """Tag each word of a sentence with an exported tagger."""
    from dkd_tagger.student import TaggerModel

    words = sentence.split()
    if not words:
        raise api.UserError("The sentence has no words.")
    tagger = TaggerModel.load(api.Export.find(model))
    (tags,) = tagger.predict([{"words": words}], Counter())
    api.print_result({"tags": tags}, " ".join(tags), as_json=as_json)


commands = api.Commands(main=app)
