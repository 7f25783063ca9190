"""Writes reference/recipes.md from the recipes' types: python docs/write_recipes.py"""

import json
from pathlib import Path

from dkd import api
from dkd.config.files import leaf_fields
from dkd.config.recipe import Section
from dkd.sweeps.sweep import Plan
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.vqa.recipe import VqaRecipe

PAGE = Path(__file__).parent / "reference/recipes.md"
INTRODUCTION = """\
# Recipe keys

RECIPE is a YAML file, or the name of a shipped one in `configs/`. Dotted overrides follow it:

```sh
dkd run translation/multi30k-cpu loss.nst=8 train.steps=500 output=runs/short
```

- A file can start from another with `base: NAME` or `base: FILE`.
- Each key's type reads its value, so `1e-4` is a number where one is wanted, and `no` or `$HOME` stays text.
  `null` unsets a key. A list is `[a, b]` or `a,b`.
- Relative paths start from the current folder. Only `base` starts from the folder of the file that has it.
- An unknown key is refused, with the nearest name.

A resume may change the keys marked ↻. What a path or a model's name leads to must stay the same.
"""
SPACE = """\
| `space.KEY` | | Values of a recipe key: a list, or a range with `low`, `high` and perhaps `log: true`. |
| `arms.NAME` | | Recipe keys with their values. Each trial takes one arm. |

Any other key in a [sweep file](../guides/sweeps.md) changes its recipe.
"""
TEACHER_TRAIN = """
`teacher.train` has every key of `train`, for the teacher's own run, and 4 epochs unless it is given a length.
"""


def table_rows(section: type[Section]) -> list[str]:
    """Returns a row of a Markdown table for each of the section's keys."""
    resumable_keys = getattr(section, "RESUMABLE", ())
    rows = []
    for key, field in leaf_fields(section):
        if key.startswith("teacher.train."):
            continue
        mark = " ↻" if key in resumable_keys else ""
        default = "required"
        if not field.is_required():
            value = json.dumps(field.default).strip('"')
            default = f"`{value}`"
        rows.append(f"| `{key}`{mark} | {default} | {field.description} |\n")
    return rows


def page() -> str:
    """Returns the whole page. A key that translation and VQA describe alike is listed once, under "Every task"."""
    translation_rows = table_rows(TranslationRecipe)
    vqa_rows = table_rows(VqaRecipe)
    common_rows = [row for row in translation_rows if row in vqa_rows]

    def without_common(rows: list[str]) -> list[str]:
        return [row for row in rows if row not in common_rows]

    sections = {
        "Every task": common_rows,
        "Translation": without_common(translation_rows),
        "VQA": [*without_common(vqa_rows), TEACHER_TRAIN],
        "Language models": without_common(table_rows(LmRecipe)),
        "A task of your own": without_common(table_rows(api.Recipe)),
        "A sweep": [*table_rows(Plan), SPACE],
    }
    text = INTRODUCTION
    for title, rows in sections.items():
        text += f"\n## {title}\n\n| key | default | meaning |\n|---|---|---|\n"
        text += "".join(rows)
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
