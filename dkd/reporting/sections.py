"""The section of an HTML report, which is how a task adds its own findings to `dkd analyze`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dkd.reporting.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image


@dataclass(frozen=True)
class ReportSection:
    """A heading and a paragraph, followed by a figure, a table and pictures, each of which is optional."""

    name: str
    """The section's id in the page, and the stem of its files: NAME.png, NAME.svg, NAME.csv and NAME.tex."""
    title: str
    text: str
    """The paragraph under the title, as plain text."""
    figure: "Figure | None" = None
    table: Table | None = None
    pictures: "Sequence[Sequence[tuple[Image, str]]]" = field(default_factory=list)
    """Rows of pictures, in which each picture is paired with its caption."""
    cautions: Sequence[str] = ()
    """Sentences that stand out under the paragraph."""
    footnote: str = ""
    """Small print to end the section with."""
