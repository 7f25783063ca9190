"""The recipe keys of `task: lm`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from dkd import api

_VALIDATION_TOKENS = "train.validation_tokens"


class Columns(api.Section):
    messages: api.Name = "messages"
    """The column of chats, each a list of messages. Unset: `messages`, `conversations` or `conversation`."""
    prompt: api.Name = "prompt"
    """In a row with no chat, the column of the prompt: text, or messages. Unset: `prompt` or `instruction`."""
    completion: api.Name = "completion"
    """The column of the reply to it. Unset: `completion`, `chosen`, or an instruction's `output` or `response`."""
    text: api.Name = "text"
    """In a row with neither, the column of plain text. All of it counts in the loss."""


class LmDataConfig(api.Data):
    corpus: Literal["sample"] | None = None
    """`sample` generates a corpus and a tiny teacher in `data.root`."""
    columns: Columns = Columns()
    holdout: api.Whole = 0
    """Validate on so many of the training file's first rows, in place of a file of its own."""
    max_examples: api.Count | None = None
    """Train on only the first so many rows after those."""
    max_scored: api.Count | None = None
    """Score only the first so many rows of each other file."""
    max_tokens: int = Field(default=2048, ge=2)
    """A longer example is cut at this length, and counted."""
    as_chat: bool = True
    """Write a prompt and its completion in the tokenizer's chat template, if it has one."""
    ignored_fields: list[api.Name] = Field(default=[])
    """Columns, and fields of messages, to train without. A field that the chat template would drop is refused."""
    exclude_overlap: bool = True
    """Leave out of training any example that has a scored turn's prompt, or a scored plain text."""


class LmTeacherConfig(api.Section):
    model: api.Name
    """Any `transformers` causal model, by hub name or folder. Its tokenizer and chat template are the student's."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """What it computes in: `fp32` or `bf16`."""
    batch_tokens: api.Count = 4096
    """Tokens that it reads at once."""
    top_k: api.Whole | None = 6
    """The likeliest next tokens, whose probabilities are cached exactly. `null` keeps the whole vocabulary."""
    tail_samples: api.Whole = 6
    """Tokens that are drawn from the rest, and stand for it."""
    temperature: api.Positive = 1
    """That of the cached distributions."""
    generate: api.Whole = 0
    """Train on its own greedy replies, of up to so many tokens, in place of each example's last one."""


class Lora(api.Section):
    rank: api.Whole = 0
    """Freeze the student, and train adapters of this rank. The export has them merged in. 0 trains every weight."""
    alpha: api.Positive = 16
    """The adapters' output is scaled by this over the rank."""
    modules: list[api.Name] = Field(default=[])
    """The layers that get one, such as `q_proj`. Empty: every linear layer but the output."""


class LmStudentConfig(api.Section):
    model: api.Name | None = None
    """A causal model with the teacher's vocabulary. Unset: the teacher."""
    layers: list[api.Whole] = Field(default=[])
    """Keep only these of its layers, counted from 0. Empty: all."""
    config: api.Name | None = None
    """In place of those two, a `config.json` of which to make a new model."""
    lora: Lora = Lora()


class LmLoss(api.Section):
    ce: api.Weight = 1
    """Cross-entropy with the text."""
    kl: api.Weight = 1
    """KL(teacher ‖ student), times the square of the temperature."""
    temperature: api.Positive = 1
    """Of `loss.kl`. It must be `teacher.temperature`, unless the whole vocabulary is cached."""
    tail: Literal["sampled", "bucket", "dropped"] = "sampled"
    """The mass outside the top k is spread over the `sampled` tokens, compared as one `bucket`, or `dropped`."""


class LmTrain(api.BaseTrain):
    batch_tokens: api.Count = 8192
    """Tokens in a global batch, prompts included."""
    validation_tokens: api.Count = 4096
    """Tokens that a rank scores at once, in validation and at the end. A longer example goes alone."""


class LmRecipe(api.BaseRecipe):
    RESUMABLE = api.BaseRecipe.RESUMABLE | {"data.corpus", "teacher.model", "teacher.batch_tokens", _VALIDATION_TOKENS}

    data: LmDataConfig = LmDataConfig()  # type: ignore[assignment]
    teacher: LmTeacherConfig
    student: LmStudentConfig = LmStudentConfig()
    loss: LmLoss = LmLoss()
    train: LmTrain

    @property
    def student_start(self) -> str:
        """The model or the configuration that the student is made from."""
        return self.student.config or self.student.model or self.teacher.model

    def affects_evaluation(self, key: str) -> bool:
        return key == _VALIDATION_TOKENS or super().affects_evaluation(key)

    @model_validator(mode="after")
    def _check(self) -> Self:
        teacher, loss = self.teacher, self.loss
        if self.student.config and (self.student.model or self.student.layers or self.student.lora.rank):
            raise ValueError(
                "student.config makes a new model, so unset student.model, student.layers and student.lora"
            )
        if len(set(self.student.layers)) < len(self.student.layers):
            raise ValueError("student.layers names a layer twice")
        if teacher.top_k is None or not loss.kl:
            return self
        if loss.temperature != teacher.temperature:
            raise ValueError(
                f"sparse targets at temperature {teacher.temperature:g} cannot serve loss.temperature="
                f"{loss.temperature:g}; set teacher.temperature to that too, which runs the teacher again"
            )
        if not (teacher.tail_samples if loss.tail == "sampled" else teacher.top_k):
            key = "tail_samples" if loss.tail == "sampled" else "top_k"
            raise ValueError(f"loss.tail={loss.tail} needs teacher.{key} above 0")
        return self
