"""The `data` keys that say where a corpus's splits are. They mean the same in every task."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_serializer, model_validator

from dkd.config.recipe import Data, Name, Positive, SplitName
from dkd.io.documents import SampleBy
from dkd.io.hub_datasets import HubDataset


def _split_patterns(value: object) -> object:
    """Splits a list that is written as `[a, b]` or as `a,b`. A glob's own brackets, as in `[0-3].csv`, stay."""
    if not isinstance(value, str):
        return value
    if value.startswith("[") and value.endswith("]"):
        value = value[1:-1]
    return [item.strip(" '\"") for item in value.split(",") if item.strip()]


def _check_hub_name(value: object) -> object:
    if isinstance(value, str):
        from huggingface_hub.utils import validate_repo_id

        try:
            validate_repo_id(value)
        except ValueError:
            raise ValueError("should be a data set's name, as OWNER/NAME; for a folder, set data.root") from None
    return value


Patterns = Annotated[list[Name], BeforeValidator(_split_patterns), Field(min_length=1)]


class CorpusData(Data):
    """The `data` section of a task that finds its splits with `CorpusFolder.of`."""

    hub: Annotated[Name | None, BeforeValidator(_check_hub_name)] = None
    """A [data set](../guides/data-sets.md) on the Hugging Face Hub, as `openai/gsm8k`, in place of `data.root`."""
    revision: Name | None = None
    """The commit, branch or tag of `data.hub`. Unset: `main`. A branch stays at the commit that was first fetched."""
    subset: Name | None = None
    """The data set's subset, if it has several: a `config_name` in its README, or a folder."""
    files: dict[SplitName, Patterns] = Field(default={})
    """A split's files, folders or globs, as `data.files.train=parts/*.jsonl`. Unset: found by the split's name."""
    layout: Literal["auto", "plain"] = "auto"
    """`auto` finds a split in any [layout](../guides/data-sets.md). `plain` takes only a file named after it."""
    corpora: dict[SplitName, Positive] = Field(default={})
    """More training splits, each with how often its examples come in an epoch, as `data.corpora.news=0.5`."""

    @model_validator(mode="after")
    def _check_location(self) -> Self:
        if self.is_shared_key("hub") and self.hub and self.root:
            raise ValueError("data.hub and data.root are both set; set one of them to null")
        if self.is_shared_key("revision") and self.revision and not self.hub:
            raise ValueError("data.revision has no effect without data.hub")
        return self

    @field_serializer("revision")
    def _serialize_revision(self, revision: Any) -> Any:
        """Writes a fetched branch as its commit, so that a run's recipe names the very data that it trained on."""
        if self.is_shared_key("revision") and self.is_shared_key("hub") and self.hub:
            return HubDataset(self.hub, revision).commit() or revision
        return revision

    def corpus_weights(self, train: str) -> dict[str, float]:
        """Returns the weight of each training split, by name. `train` comes first, with 1 unless it has a weight."""
        return {train: 1.0} | (self.corpora if self.is_shared_key("corpora") else {})

    def refuse_scored_corpora(self, scored: Iterable[str]) -> None:
        """Raises a `ValueError`, for a validator, if `data.corpora` names one of these scored splits."""
        for name in scored:
            if self.is_shared_key("corpora") and name in self.corpora:
                raise ValueError(f"the training split {name} is also in data.validation or data.test")


class TextCorpusData(CorpusData):
    """The `data` section of a task that also reads plain `.txt` files."""

    sample_by: SampleBy = "document"
    """What one example of a `.txt` file is: the whole `document`, a `paragraph` between blank lines, or a `line`."""
