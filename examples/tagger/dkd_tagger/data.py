"""Reads the corpus: a table for each split, whose `words` and `tags` are separated by spaces."""

from collections.abc import Iterator
from pathlib import Path

from dkd import api
from dkd_tagger.recipe import Recipe


def identify(record: api.Record) -> api.OverlapKeys:
    return api.OverlapKeys([" ".join(record["words"])])


class TaggerData(api.DataSpec):
    def __init__(self, recipe: Recipe) -> None:
        self.folder = api.CorpusFolder(recipe.data.root)
        self.splits = api.Splits("train", "val", recipe.data.test)
        self.overlap_keys = identify

    def read(self, split: str) -> Iterator[api.Record]:
        for row, location in api.read_table(self.folder.table(split)):
            words = str(row.get("words", "")).split()
            tags = str(row.get("tags", "")).split()
            if not words:
                raise api.UserError(f"{location} has no `words`.")
            if split == self.splits.train:
                yield {"words": words}
            elif len(tags) == len(words):
                yield {"words": words, "tags": tags}
            else:
                raise api.UserError(f"{location} has {len(words)} words and {len(tags)} `tags`.")

    def files(self) -> list[Path]:
        return [self.folder.table(split) for split in (self.splits.train, *self.splits.evaluated)]

    def sources(self, split: str, *, required: bool) -> dict[str, api.Source]:
        path = self.folder.table(split) if required else self.folder.find_table(split)
        return {split: api.source_of_file(path)}
