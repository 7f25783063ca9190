"""Writes recipes.md from the recipes' types: python docs/write_recipes.py"""

import json
from pathlib import Path

from dkd import api
from dkd.config.files import leaf_fields
from dkd.config.recipe import Section
from dkd.sweeps.sweep import Plan
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.vqa.recipe import VqaRecipe

PAGE = Path(__file__).with_name("recipes.md")
INTRODUCTION = """\
# Recipes

RECIPE is a YAML file, or the name of a shipped one in `configs/`. Dotted overrides follow it:

```sh
dkd run translation/multi30k-cpu loss.nst=8 train.steps=500 output=runs/short
```

- A file can start from another with `base: NAME` or `base: FILE`.
- Each key's type reads its value, so `1e-4` is a number where one is wanted, and `no` or `$HOME` stays text.
  `null` unsets a key. A list is `[a, b]` or `a,b`.
- Relative paths start from the current folder, but for `base`, which starts from its own file's.
- An unknown key is refused, with the nearest name.

A resume may change the keys marked ↻. What a path or a model's name leads to must stay the same.
"""
SPACE = """\
| `space.KEY` | | Values of a recipe key: a list, or a range with `low`, `high` and perhaps `log: true`. |
| `arms.NAME` | | Recipe keys with their values. Each trial takes one arm. |

Any other key in a [sweep file](sweeps.md) changes its recipe.
"""
TEACHER_TRAIN = """
`teacher.train` has every key of `train`, for the teacher's own run, and 4 epochs unless it is given a length.
"""


def _rows(section: type[Section]) -> list[str]:
    rows, resumable = [], getattr(section, "RESUMABLE", ())
    for key, field in leaf_fields(section):
        default = "required" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
        if not key.startswith("teacher.train."):
            rows.append(f"| `{key}`{' ↻' if key in resumable else ''} | {default} | {field.description} |\n")
    return rows


def page() -> str:
    translation, vqa, method = _rows(TranslationRecipe), _rows(VqaRecipe), _rows(api.Recipe)
    sections = {
        "Every task": [row for row in translation if row in vqa],
        "Translation": [row for row in translation if row not in vqa],
        "VQA": [*(row for row in vqa if row not in translation), TEACHER_TRAIN],
        "Language models": [row for row in _rows(LmRecipe) if not (row in vqa and row in translation)],
        "A task of your own": [row for row in method if not (row in vqa and row in translation)],
        "A sweep": [*_rows(Plan), SPACE],
    }
    tables = (
        f"\n## {name}\n\n| key | default | meaning |\n|---|---|---|\n{''.join(rows)}" for name, rows in sections.items()
    )
    return INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
