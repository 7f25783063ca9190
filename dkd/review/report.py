"""Writes a report's sections as figures, tables and one HTML page that needs no other file."""

import base64
import io
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from PIL.Image import Image

from dkd.errors import UserError
from dkd.io.storage import atomic
from dkd.reporting.sections import ReportSection

REPORT = "report.html"
_MARK = '<meta name="generator" content="dkd">'
_HEAD = f"""<!doctype html>
<meta charset="utf-8">
{_MARK}
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body {{ font: 16px/1.5 system-ui, "Noto Sans", sans-serif; color: #222; background: white; max-width: 60em;
  margin: 2em auto; padding: 0 1em }}
h2 {{ margin-top: 2em; font-size: 1.25em }}
img {{ max-width: 100% }}
section {{ overflow-x: auto }}
table {{ border-collapse: collapse; margin: 1em 0; font-size: 0.9em }}
th, td {{ padding: 0.2em 0.7em; text-align: left; vertical-align: top; border-bottom: 1px solid #e4e4e4 }}
th {{ border-bottom-color: #222 }}
.number {{ text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }}
.pictures {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(13em, 1fr)); gap: 1em; margin: 2em 0 }}
figure {{ margin: 0 }}
figcaption {{ font-size: 0.9em; white-space: pre-line }}
</style>"""


def refuse_other_folder(folder: Path) -> None:
    page = folder / REPORT
    if folder.exists() and any(folder.iterdir()) and not (page.exists() and _MARK.encode() in page.read_bytes()):
        raise UserError(f"{folder} is not a report of dkd's. Move it away.")


def write_report(folder: Path, title: str, sections: Sequence[ReportSection]) -> Path:
    with atomic(folder) as scratch:
        scratch.mkdir()
        lines = [line for section in sections for line in _section(section, scratch)]
        page = [_HEAD, f"<title>{escape(title)}</title>", f"<h1>{escape(title)}</h1>", *lines]
        (scratch / REPORT).write_text("\n".join(page) + "\n", encoding="utf-8")
        for path in _users_files(folder):
            if (scratch / path.name).exists():
                raise UserError(f"{path} is not from the last report, and this one would replace it. Move it away.")
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, scratch / path.name, symlinks=True)
            else:
                shutil.copy2(path, scratch, follow_symlinks=False)
    return folder / REPORT


def _users_files(folder: Path) -> list[Path]:
    """Those that the last report did not write."""
    page = (folder / REPORT).read_text(encoding="utf-8") if (folder / REPORT).exists() else ""
    sections = re.findall(r'<section id="([^"]+)">', page)
    own = {REPORT, *(f"{name}.{kind}" for name in sections for kind in ("png", "svg", "csv", "tex"))}
    return [path for path in folder.glob("*") if path.name not in own]


def _section(section: ReportSection, folder: Path) -> Iterator[str]:
    path = folder / section.name
    yield f'<section id="{section.name}"><h2>{escape(section.title)}</h2><p>{escape(section.text)}</p>'
    if section.figure:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # The SVG is right.
            section.figure.savefig(path.with_suffix(".png"), dpi=150)
            section.figure.savefig(path.with_suffix(".svg"), metadata={"Date": None})
        yield _image("svg+xml", path.with_suffix(".svg").read_bytes(), section.title)
    if section.table and section.table.rows:
        # Excel takes a CSV file without a BOM for the system's code page.
        path.with_suffix(".csv").write_text(section.table.csv() + "\r\n", encoding="utf-8-sig", newline="")
        path.with_suffix(".tex").write_text(section.table.latex() + "\n", encoding="utf-8")
        yield section.table.html()
    for row in section.pictures:
        yield f'<div class="pictures">{"".join(_picture(*picture) for picture in row)}</div>'
    yield "</section>"


def _picture(image: Image, caption: str) -> str:
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return f"<figure>{_image('jpeg', file.getvalue(), '')}<figcaption>{escape(caption)}</figcaption></figure>"


def _image(kind: str, content: bytes, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'
