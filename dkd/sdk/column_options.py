"""The switches that say when a column is built, when another cache's work may be taken for it, and how it is logged."""

from collections.abc import Collection, Mapping, Sequence

from dkd.sdk.stored_column import StoredColumn


class ColumnOptions:
    """The attributes of a `Column` that tune how the cache job treats it. Most columns leave them as they are."""

    is_cheap: bool = False
    """Whether `build_cache` deletes a stale folder and builds it again, where it would otherwise refuse it.

    A recipe's cache job does neither. It makes a new version of the cache.
    """
    remedy: str = "Set cache.dir to a new folder, or delete this one, and run `dkd cache RECIPE`."
    """The advice that ends the message of `build_cache` about a stale folder."""
    in_data_stage: bool = False
    """Whether the column is built in the data stage, which comes before a teacher is trained on the cache."""
    needs_numbers: bool = False
    """Whether each record from the columns in `needs` gets the key `number`: its index in the corpus, from 0."""
    is_reusable: bool = False
    """Whether the job takes outputs from nearby columns that have the same `teacher_identity`.

    A plain `Preprocessor` is then given only the records that none of them has in the same split. A
    `ReusingPreprocessor` says for itself which part of a record the teacher reads.
    """
    needs_assets_of: Sequence[str] = ()
    """The earlier columns whose assets shape this one. A plain `Preprocessor`'s samples are reused only with those."""
    earlier_columns: Sequence[StoredColumn] = ()
    """The finished columns nearby that outputs may be taken from, which the job sets before it calls `scan`.

    `scan` and `check` can learn from them what they would otherwise run the teacher to find out.
    """
    title: str = ""
    """What the log calls the column, such as "The teacher's tags". By default it uses the column's name."""
    unit: str = "records"
    """What the log counts the column's work in, in the plural."""
    routine_counts: Collection[str] = ()
    """The counts that tell of nothing lost or unusual. A column that has no others is logged only if it took work."""
    shows_example: bool = True
    """Whether the log shows the first record of a new column that reads the corpus, and is not cheap."""
    announces_cost: bool = False
    """Whether the job first adds up the `cost` of the inputs that have no output yet, and logs it."""

    def describe_cost(self, totals: Mapping[str, int]) -> str:
        """Returns the sentence that tells of the sums of `ReusingPreprocessor.cost`, if the column `announces_cost`."""
        amounts = ", ".join(f"{total:,} {unit}" for unit, total in totals.items())
        return f"{self.title or 'The teacher'} will take {amounts}."

    def count_units(self, records: int) -> int:
        """Returns how many of `unit` there are in so many records. Override it if a record holds several."""
        return records
