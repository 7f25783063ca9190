"""`dkd export`: a student as a CTranslate2 model, with its tokenizer and model card."""

import json
import shutil
from pathlib import Path

import torch

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.lines import read_text
from dkd.io.storage import atomic
from dkd.sdk.models.exports import DESCRIPTION
from dkd.translate.ct2 import Ct2Description, Engine
from dkd.translate.ct2_conversion import convert
from dkd.translate.line_translator import language_token
from dkd.translate.seq2seq import Seq2Seq
from dkd.translate.translator import Translator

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
        _refuse_other_translations(source, student, scratch, quantization)
        shutil.copyfile(source / "tokenizer.json", scratch / "tokenizer.json")
        description.write(scratch / DESCRIPTION)
        (scratch / "README.md").write_text(_card(source / "README.md", description), encoding="utf-8")
        if out.is_file() or (out.is_dir() and not _digests(out).items() <= _digests(scratch).items()):
            raise UserError(f"{out} holds other files, which would be lost. Give --out a new folder.")


def _refuse_other_translations(source: Path, student: Translator, converted: Path, quantization: str) -> None:
    """It tries the first sentences of the run's validation set, where the export is still in its run."""
    references = source.parent / "references" / "val.json.gz"
    examples = [pair["source"] for pair in json.loads(read_text(references))[:100]] if references.exists() else []

    stock = Seq2Seq(str(source.resolve()), student.source_language, student.targets[0])
    if wrong := stock.mistranslated_by(Engine(converted, torch.get_num_threads()), examples):
        remedy = "Export it without --quantize." if quantization != "float32" else "Use the export as it is."
        raise UserError(f"Under CTranslate2 this student would translate {wrong[:60]!r} otherwise. {remedy}")


def _digests(folder: Path) -> dict[str, str | None]:
    return {path.name: digests.of_file(path) if path.is_file() else None for path in folder.iterdir()}


def _card(original: Path, description: Ct2Description) -> str:
    made_from = original.read_text(encoding="utf-8").partition("## Use\n")[0] if original.exists() else ""
    prefix = f', [["{language_token(description.targets[0])}"]]' if len(description.targets) > 1 else ""
    return made_from + _USAGE.format(quantization=description.quantization, prefix=prefix, beam=description.beam)
