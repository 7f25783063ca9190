"""Declares the recipe keys `teacher.*` of `task: lm`."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from dkd.api import Count, Name, Positive, Section, Weight, Whole
from dkd.tasks.lm.key_types import FileName, FunctionName, OptionName, OptionValue, Pattern
from dkd.tasks.lm.served.keys import ServerKeys


class Replies(Section):
    """Holds the keys `teacher.replies.*`, which say how the teacher answers the rows that have no reply."""

    max_tokens: Whole = 0
    """The teacher answers each row that has no reply, in up to this many tokens. A reply that is cut is left out."""
    count: Count = 1
    """How many replies are sampled for each training prompt."""
    temperature: Weight | None = None
    """The temperature at which training replies are sampled. 0 is greedy. Unset: the model's own setting."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """Sample only from the likeliest tokens that have this much probability. Unset: the model's own setting."""
    seed: Whole = 0
    """Seeds the sampled replies, together with each one's prompt."""
    valid_json: bool = False
    """Leave out a reply that is not a JSON object or list, with nothing around it."""
    pattern: Pattern | None = None
    """Leave out a reply in which this regular expression finds no match."""
    function: FunctionName | None = None
    """Leave out a reply for which `FILE.py:NAME` or `MODULE:NAME` gives false. It takes `prompt` and `reply`."""

    def sampling_keys(self, *, is_training: bool) -> dict[str, Any]:
        """Returns the temperature and the top p for a split, with None for the model's own setting.

        A scored split is answered greedily, as every model is when it is scored.
        """
        if not is_training or self.temperature == 0:
            return {"temperature": 0.0, "top_p": None}
        return {"temperature": self.temperature, "top_p": self.top_p}

    @model_validator(mode="after")
    def _check(self) -> Self:
        changed_keys = sorted(self.model_dump(exclude_defaults=True))
        if changed_keys and not self.max_tokens:
            raise ValueError(f"teacher.replies.{changed_keys[0]} needs teacher.replies.max_tokens")
        if self.temperature == 0 and self.count > 1:
            raise ValueError("greedy replies are all the same, so teacher.replies.count needs a temperature above 0")
        return self


class LmTeacherConfig(ServerKeys):
    """Holds the keys `teacher.*`."""

    model: Name
    """Any `transformers` causal model, by hub name or folder. With `teacher.url`, the server's name for its model."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """The precision that the teacher computes in: `fp32` or `bf16`."""
    batch_tokens: Count = 4096
    """Tokens in one of the teacher's batches."""
    top_k: Whole | None = 6
    """How many of the likeliest next tokens have their probabilities cached. `null` keeps the whole vocabulary."""
    tail_samples: Whole = 6
    """How many tokens are drawn from outside the top k, to stand for all of that tail."""
    temperature: Positive = 1
    """The temperature of the cached distributions."""
    generate: Whole = 0
    """Replace each example's last reply with the teacher's greedy reply, of up to this many tokens. 0 keeps it."""
    system: Name | None = None
    """A [system prompt](../guides/prompted-teachers.md) that the teacher sees, and the student does not."""
    system_file: FileName | None = None
    """A text file with that system prompt: its name in the corpus's folder, or a path such as `./prompt.txt`."""
    examples: FileName | None = None
    """A table of worked examples that only the teacher sees, named in the same way. It has the corpus's columns."""
    template_options: dict[OptionName, OptionValue] = Field(default={})
    """Variables of the chat template, as `teacher.template_options.enable_thinking=false`."""
    replies: Replies = Replies()

    @property
    def reply_tokens(self) -> int:
        """The most tokens in a reply of the teacher, or 0 if it writes none."""
        return self.generate or self.replies.max_tokens

    @model_validator(mode="after")
    def _check_system(self) -> Self:
        if self.system and self.system_file:
            raise ValueError("teacher.system and teacher.system_file are both set; set one of them to null")
        return self
