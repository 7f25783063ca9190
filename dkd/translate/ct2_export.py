"""Writes a student as a CTranslate2 model, with its tokenizer and model card, for `dkd export`."""

import json
import shutil
from pathlib import Path

import torch

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.lines import read_text
from dkd.io.storage import atomic_write
from dkd.translate.ct2 import Ct2Export, Engine
from dkd.translate.ct2_conversion import convert
from dkd.translate.line_translator import language_token
from dkd.translate.seq2seq import Seq2Seq
from dkd.translate.translator import Translator

_MAX_EXAMPLES = 100
_SCORES_HEADING = """## Scores before conversion

These scores, sizes and speeds are those of the `transformers` export that this model was made from, and not of this
CTranslate2 model in {quantization}. `dkd evaluate` measures this one.
"""
_USAGE = """## Use

This is a CTranslate2 model, in {quantization}. `dkd translate FOLDER` runs it, and so does this:

```python
import ctranslate2
from tokenizers import Tokenizer

model, tokenizer = ctranslate2.Translator(FOLDER), Tokenizer.from_file(f"{{FOLDER}}/tokenizer.json")
tokens = tokenizer.encode("A dog runs on the beach.").tokens
(result,) = model.translate_batch([tokens]{prefix}, beam_size={beam}, max_decoding_length={max_length})
print(tokenizer.decode([tokenizer.token_to_id(token) for token in result.hypotheses[0]]))
```
"""


def export(source: Path, out: Path, quantization: str) -> None:
    """Converts the export in `source` into `out`, which must be new or empty, or already hold this very model."""
    student = Translator.load(source, torch.device("cpu"))
    generation_config = student.model.generation_config
    description = Ct2Export(
        targets=student.targets,
        runtime="ctranslate2",
        quantization=quantization,
        beam=generation_config.num_beams or 1,
        length_penalty=1 if generation_config.length_penalty is None else generation_config.length_penalty,
        max_tokens=student.max_tokens,
        suppressed=student.tokenizer.convert_ids_to_tokens(generation_config.suppress_tokens),
    )

    with atomic_write(out) as scratch:
        convert(source, scratch, quantization, student.max_tokens)
        _check_translations(source, student, scratch, quantization)

        shutil.copyfile(source / "tokenizer.json", scratch / "tokenizer.json")
        description.save(scratch)
        (scratch / "README.md").write_text(_model_card(source / "README.md", description), encoding="utf-8")

        # This check comes last because it compares `out` with the finished files, which are about to replace it.
        if _would_lose_files(out, scratch):
            raise UserError(f"{out} holds other files, which would be lost. Give --out a new folder.")


def _check_translations(source: Path, student: Translator, converted: Path, quantization: str) -> None:
    """Refuses a conversion that does not translate as the export in `source` does.

    Where that export is still in its run, the check uses the first sentences of the run's validation set.

    `student` is the loaded export, and `converted` is the folder of its conversion.
    """
    examples = []
    references = source.parent / "references" / "val.json.gz"
    if references.exists():
        pairs = json.loads(read_text(references))
        examples = [pair["source"] for pair in pairs[:_MAX_EXAMPLES]]

    original = Seq2Seq(str(source.resolve()), student.source_language, student.targets[0])
    mistranslated = original.mistranslated_by(Engine(converted, torch.get_num_threads()), examples)
    if mistranslated:
        remedy = "Export it without --quantize." if quantization != "float32" else "Use the export as it is."
        raise UserError(f"Under CTranslate2 this student would translate {mistranslated[:60]!r} otherwise. {remedy}")


def _would_lose_files(out: Path, replacement: Path) -> bool:
    """Returns whether `out` is a file, or has an entry that is not in the folder `replacement` with the same bytes."""
    if not out.is_dir():
        return out.is_file()

    for path in out.iterdir():
        new_path = replacement / path.name
        if not (path.is_file() and new_path.is_file()) or digests.of_file(path) != digests.of_file(new_path):
            return True
    return False


def _model_card(original_card: Path, description: Ct2Export) -> str:
    """Returns the original export's card, which then says whose scores it has, and how to use CTranslate2."""
    head = ""
    if original_card.exists():
        head, _, _ = original_card.read_text(encoding="utf-8").partition("## Use\n")
        heading = _SCORES_HEADING.format(quantization=description.quantization)
        head = head.replace("\n## Scores\n", f"\n{heading}", 1)

    # A student that writes several languages must be told which one, so the card's example passes a target prefix.
    prefix_argument = ""
    if len(description.targets) > 1:
        prefix_argument = f', [["{language_token(description.targets[0])}"]]'
    usage = _USAGE.format(
        quantization=description.quantization,
        prefix=prefix_argument,
        beam=description.beam,
        max_length=description.max_tokens - 1,  # CTranslate2 raises an error at a position that the model lacks.
    )
    return head + usage
