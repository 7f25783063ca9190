"""Writes a report's sections as figures, as tables, and as one HTML page that needs no other file."""

import base64
import io
import re
import shutil
import warnings
from collections.abc import Sequence
from html import escape
from pathlib import Path

from PIL.Image import Image

from dkd.errors import UserError
from dkd.io.storage import atomic_write
from dkd.reporting.sections import ReportSection

REPORT = "report.html"
_SECTION_FILE_TYPES = ("png", "svg", "csv", "tex")
_GENERATOR_TAG = '<meta name="generator" content="dkd">'
"""The tag by which dkd knows a page that it wrote, and may replace."""
_HEAD = f"""<!doctype html>
<meta charset="utf-8">
{_GENERATOR_TAG}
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
tr:has(+ tr > td:first-child:empty) td {{ border-bottom: 0 }}
#verdict h2 {{ margin-top: 0.5em }}
#verdict table {{ font-size: 1em }}
#teacher td:nth-child(2) {{ color: #666; white-space: nowrap }}
#teacher td:nth-child(3) {{ overflow-wrap: anywhere }}
.caution {{ margin: 0.3em 0; padding: 0.2em 0.7em; background: #fff6e0; border-left: 3px solid #e0a000 }}
.footnote {{ color: #666; font-size: 0.85em }}
.number {{ text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }}
.pictures {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(13em, 1fr)); gap: 1em; margin: 2em 0 }}
figure {{ margin: 0 }}
figcaption {{ font-size: 0.9em; white-space: pre-line }}
</style>"""


def refuse_other_folder(folder: Path) -> None:
    """Refuses a folder that holds files but no report of dkd's."""
    if not folder.exists() or not any(folder.iterdir()):
        return
    page = folder / REPORT
    if not page.exists() or _GENERATOR_TAG.encode() not in page.read_bytes():
        raise UserError(f"{folder} is not a report of dkd's. Move it away.")


def write_report(folder: Path, title: str, sections: Sequence[ReportSection]) -> Path:
    """Replaces the report in a folder, and returns the path of its page. Files that the user added are kept."""
    with atomic_write(folder) as new_folder:
        new_folder.mkdir()
        lines = [_HEAD, f"<title>{escape(title)}</title>", f"<h1>{escape(title)}</h1>"]
        for section in sections:
            lines += _write_section(section, new_folder)
        (new_folder / REPORT).write_text("\n".join(lines) + "\n", encoding="utf-8")

        for path in _files_added_by_user(folder):
            if (new_folder / path.name).exists():
                raise UserError(f"{path} is not from the last report, and this one would replace it. Move it away.")
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, new_folder / path.name, symlinks=True)
            else:
                shutil.copy2(path, new_folder, follow_symlinks=False)
    return folder / REPORT


def _files_added_by_user(folder: Path) -> list[Path]:
    """Returns what a folder holds besides its last report. The sections in that page say which files are dkd's."""
    page = folder / REPORT
    page_text = page.read_text(encoding="utf-8") if page.exists() else ""
    report_files = {REPORT}
    for section_name in re.findall(r'<section id="([^"]+)">', page_text):
        report_files.update(f"{section_name}.{file_type}" for file_type in _SECTION_FILE_TYPES)
    return [path for path in folder.glob("*") if path.name not in report_files]


def _write_section(section: ReportSection, folder: Path) -> list[str]:
    """Writes a section's figure and table as files, and returns the section's lines of HTML."""
    path = folder / section.name
    lines = [f'<section id="{section.name}"><h2>{escape(section.title)}</h2>']
    if section.text:
        lines.append(f"<p>{escape(section.text)}</p>")
    lines += [f'<p class="caution">{escape(caution)}</p>' for caution in section.cautions]

    if section.figure:
        with warnings.catch_warnings():
            # matplotlib's font lacks many scripts. The SVG is still right, because its viewer sets the text.
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
            section.figure.savefig(path.with_suffix(".png"), dpi=150)
            section.figure.savefig(path.with_suffix(".svg"), metadata={"Date": None})
        lines.append(_inline_image("svg+xml", path.with_suffix(".svg").read_bytes(), section.title))

    if section.table and section.table.rows:
        # Excel takes a CSV file without a BOM for the system's code page.
        path.with_suffix(".csv").write_text(section.table.csv() + "\r\n", encoding="utf-8-sig", newline="")
        path.with_suffix(".tex").write_text(section.table.latex() + "\n", encoding="utf-8")
        lines.append(section.table.html())

    for row in section.pictures:
        pictures = "".join(_captioned_picture(image, caption) for image, caption in row)
        lines.append(f'<div class="pictures">{pictures}</div>')

    if section.footnote:
        lines.append(f'<p class="footnote">{escape(section.footnote)}</p>')
    lines.append("</section>")
    return lines


def _captioned_picture(image: Image, caption: str) -> str:
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=85)
    image_tag = _inline_image("jpeg", jpeg.getvalue(), alt_text="")
    return f"<figure>{image_tag}<figcaption>{escape(caption)}</figcaption></figure>"


def _inline_image(media_subtype: str, content: bytes, alt_text: str) -> str:
    """Returns an `<img>` tag that holds its image, so that the page needs no other file."""
    encoded_content = base64.b64encode(content).decode()
    return f'<img alt="{escape(alt_text)}" src="data:image/{media_subtype};base64,{encoded_content}">'
