"""The switches that say when a column is built, and when another cache's work may be taken for it."""

from collections.abc import Sequence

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
