"""Converts a `transformers` translator to CTranslate2: a teacher for the cache job, or a student for `dkd export`."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from ctranslate2.converters import TransformersConverter

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.storage import atomic
from dkd.models.ct2 import Ct2Description
from dkd.models.exports import DESCRIPTION
from dkd.models.line_translator import Description, language_token
from dkd.models.translator import Translator

_USAGE = """## Use

This is a CTranslate2 model, in {quantization}. Any scores above are those of the `transformers` export that it was
made from. `dkd translate FOLDER` runs it, and so does this:

```python
import ctranslate2
from tokenizers import Tokenizer

model, tokenizer = ctranslate2.Translator(FOLDER), Tokenizer.from_file(f"{{FOLDER}}/tokenizer.json")
(result,) = model.translate_batch([tokenizer.encode("A dog runs on the beach.").tokens]{prefix}, beam_size={beam})
print(tokenizer.decode([tokenizer.token_to_id(token) for token in result.hypotheses[0]]))
```
"""


class _Converter(TransformersConverter):
    def __init__(self, source: Path, positions: int | None) -> None:
        super().__init__(str(source))
        self.positions = positions

    def load_model(self, *arguments: Any, **options: Any) -> Any:
        model = super().load_model(*arguments, **options | {"dtype": torch.float32, "weights_only": True})
        if model.config.model_type == "m2m_100":
            # The stock converter starts positions at 2. transformers starts them after the padding id, which was 0 in
            # students of format 1 caches.
            for stack in (model.model.encoder, model.model.decoder):
                table = stack.embed_positions
                table.offset = model.config.pad_token_id + 1
                table.weights = table.weights[: self.positions and table.offset + self.positions]
        return model


def convert(source: Path, target: Path, quantization: str, positions: int | None = None) -> None:
    """It keeps so many `positions`, or all. It raises `ValueError` for a model that CTranslate2 does not take."""
    _Converter(source, positions).convert(str(target), quantization=quantization)
    if (source / DESCRIPTION).exists() and len(Description.of(source).targets) > 1:  # Each request names its language.
        config = json.loads((target / "config.json").read_bytes()) | {"decoder_start_token": None}
        (target / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def export(source: Path, out: Path, quantization: str) -> None:
    """`out` must be new or empty, unless it already holds this very model."""
    student = Translator.load(source, torch.device("cpu"))
    search = student.model.generation_config
    description = Ct2Description(
        targets=student.targets,
        runtime="ctranslate2",
        quantization=quantization,
        beam=search.num_beams or 1,
        length_penalty=1 if search.length_penalty is None else search.length_penalty,
        max_tokens=student.max_tokens,
        suppressed=student.tokenizer.convert_ids_to_tokens(search.suppress_tokens),
    )
    with atomic(out) as scratch:
        convert(source, scratch, quantization, student.max_tokens)
        shutil.copyfile(source / "tokenizer.json", scratch / "tokenizer.json")
        description.write(scratch / DESCRIPTION)
        (scratch / "README.md").write_text(_card(source / "README.md", description), encoding="utf-8")
        if out.is_file() or (out.is_dir() and not _digests(out).items() <= _digests(scratch).items()):
            raise UserError(f"{out} holds other files, which would be lost. Give --out a new folder.")


def _digests(folder: Path) -> dict[str, str | None]:
    return {path.name: digests.of_file(path) if path.is_file() else None for path in folder.iterdir()}


def _card(original: Path, description: Ct2Description) -> str:
    made_from = original.read_text(encoding="utf-8").partition("## Use\n")[0] if original.exists() else ""
    prefix = f', [["{language_token(description.targets[0])}"]]' if len(description.targets) > 1 else ""
    return made_from + _USAGE.format(quantization=description.quantization, prefix=prefix, beam=description.beam)
