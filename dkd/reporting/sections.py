"""A section of an HTML report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dkd.reporting.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image


@dataclass(frozen=True)
class ReportSection:
    name: str
    """Of its files."""
    title: str
    text: str
    figure: "Figure | None" = None
    table: Table | None = None
    pictures: "Sequence[Sequence[tuple[Image, str]]]" = field(default_factory=list)
    """Rows of pictures, each with its caption."""
