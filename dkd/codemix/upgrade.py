"""Finds what earlier releases generated, so that no model is asked for it again.

Two things have changed since dkd 0.2:

- A model's digest covers other files, so a folder of finished questions would now have another name.
- A step's results are now a column. They were loose pieces, in `WORK_FOLDER/STEP/DIGEST.json`, one for each batch.

The old files are only read. They stay where they are, for any older dkd that shares the folder.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from dkd.io import digests
from dkd.io.storage import JsonDocument
from dkd.sdk.models import hub
from dkd.sdk.teacher import Column

_OLD_VERSIONS = ("0.1.0", "0.3.0.dev0")
"""Every `dkd.__version__` that named pieces. Release 0.2 still called itself 0.1.0."""


def digest_in_use(compute_digest: Callable[[], str], has_folder: Callable[[str], bool]) -> str:
    """Returns the digest that names a folder of generated questions.

    That is today's digest, unless only the digest of dkd 0.2 has a folder.

    `compute_digest` is called once for each release's way of digesting a model. `has_folder` says whether there is a
    folder for a digest.
    """
    digests_tried = []
    for digest in hub.digests_across_releases(compute_digest):
        if has_folder(digest):
            return digest
        digests_tried.append(digest)
    return digests_tried[0]  # Today's digest comes first.


class _Piece(JsonDocument):
    """The file in which an earlier release stored the results of one batch."""

    results: list[Any]
    counts: dict[str, int]


class _Naming(NamedTuple):
    """One way in which a release named a step's pieces."""

    prefix: list[object]
    """What was hashed before the batch's items."""
    is_by_whole_lines: bool = False
    """Whether the model was given a line of several sentences at once, and so may have dropped some of them."""


class OldPieces:
    """The batches of a column that an earlier release has computed in the same work folder."""

    def __init__(self, column: Column, work_folder: Path) -> None:
        self.column = column
        self.folder = work_folder / column.name

    def find(self, items: Sequence[Any]) -> list[tuple[Any, dict[str, int]]] | None:
        """Returns the result and the counts of each of a batch's items, if a piece has them.

        A piece has only the sum of its items' counts, which the first item gets.
        """
        for naming in self._namings:
            # Earlier releases named a piece by the first 32 digits of this digest.
            path = self.folder / f"{digests.of_values([naming.prefix, *items])[:32]}.json"
            if not path.exists():
                continue
            # The model of that release may have dropped sentences from such a line, so the batch is translated again.
            if naming.is_by_whole_lines and _has_line_of_several_sentences(items):
                continue
            piece = _Piece.read(path)
            return [(result, {} if index else piece.counts) for index, result in enumerate(piece.results)]
        return None

    @cached_property
    def _namings(self) -> list[_Naming]:
        """Every way in which an earlier release may have named this step's pieces."""
        if not self.folder.is_dir():
            return []
        return list(chain.from_iterable(hub.digests_across_releases(self._list_namings)))

    def _list_namings(self) -> list[_Naming]:
        """Returns the namings of the column's step. They include its model's digest, which differs by release."""
        settings = self.column.settings()
        model_digests = [source.digest for source in self.column.sources(required=True).values()]

        if self.column.name == "translate":
            prefix = [*model_digests, settings["language"], settings["translate.beam"]]
            return [_Naming([*prefix, "by sentence"]), _Naming(prefix, is_by_whole_lines=True)]
        if self.column.name in ("align", "parse"):
            parameters = settings.get("parameters", {}).values()
            return [_Naming([version, *model_digests, *parameters]) for version in _OLD_VERSIONS]
        return []


def _has_line_of_several_sentences(lines: Sequence[str]) -> bool:
    from dkd.translate.sentences import split_sentences

    return any(len(split_sentences(line, "en")) > 1 for line in lines)
