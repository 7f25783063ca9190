"""The switches that say when a column is built, and when another cache's work may be taken for it."""

from collections.abc import Sequence


class ColumnOptions:
    """The attributes of a `Column` that tune how the cache job treats it. Most columns leave them as they are."""

    is_cheap: bool = False
    """Whether a stale folder is deleted and built again. If not, a stale folder is refused."""
    remedy: str = "Set cache.dir to a new folder, or delete this one, and run `dkd cache RECIPE`."
    """The advice that ends the message about a stale folder."""
    in_data_stage: bool = False
    """Whether the column is built in the data stage, which comes before a teacher is trained on the cache."""
    needs_numbers: bool = False
    """Whether each record from the columns in `needs` gets the key `number`: its index in the corpus, from 0."""
    is_reusable: bool = False
    """Whether a split's shards may be taken from a neighbouring cache, in place of being computed.

    They are taken if the column there has the same settings and sources, and read just the same bytes of that split.
    """
    needs_assets_of: Sequence[str] = ()
    """The earlier columns whose assets shape this one. A reusable column is reused only if those are the same too."""
