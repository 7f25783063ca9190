"""Declares the recipe keys of `task: lm`."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from dkd.api import BaseRecipe, BaseTrain, Count, Data, Name, Positive, Section, Weight, Whole
from dkd.tasks.lm.key_types import FunctionName, compile_pattern
from dkd.tasks.lm.pruning.keys import Prune
from dkd.tasks.lm.round_keys import Rounds
from dkd.tasks.lm.served.keys import SERVER_KEYS
from dkd.tasks.lm.teacher_keys import LmTeacherConfig

_VALIDATION_TOKENS = "train.validation_tokens"
_SCORING_COST_KEYS = {"score.max_new_tokens", "score.max_replies", "score.batch_size", "score.validation_share"}
_VALIDATION_ONLY_KEYS = ("score.validation_share", "score.fallback")
_CONTEXT_FILE_KEYS = {"teacher.system_file", "teacher.examples"}


class Columns(Section):
    """Holds the keys `data.columns.*`, which name the columns of the user's tables."""

    messages: Name = "messages"
    """The column of chats, each a list of messages. Unset: `messages`, `conversations` or `conversation`."""
    prompt: Name = "prompt"
    """The column of the prompt, as text or messages, in a row with no chat. Unset: `prompt` or `instruction`."""
    completion: Name = "completion"
    """The column of the prompt's reply. Unset: `completion`, `chosen`, or an instruction's `output` or `response`."""
    text: Name = "text"
    """The column of plain text, in a row with no chat and no prompt. All of that text counts in the loss."""


class LmDataConfig(Data):
    """Holds the keys `data.*`."""

    corpus: Literal["sample", "snips"] | None = None
    """`sample` generates a corpus and a tiny teacher in `data.root`. `snips` is downloaded, if `data.root` is unset."""
    columns: Columns = Columns()
    holdout: Whole | Literal["auto"] = 0
    """Validate on this many training rows, in place of `val`. With no `val`, 0 takes 5%, and `auto` fits the corpus."""
    holdout_by: Literal["hash", "first"] = "hash"
    """Hold out the rows with the smallest `hash`, whatever their order, or the `first` rows."""
    max_examples: Count | None = None
    """Read only this many rows from the start of the training split, and `data.holdout` more."""
    max_labels: Whole | None = None
    """Only this many training rows keep their own replies, from the start. The others count as having none."""
    max_scored: Count | None = None
    """Score at most this many rows, from the start of each validation or test file."""
    max_tokens: int = Field(default=2048, ge=2)
    """The most tokens in a sequence. A longer chat or completion is cut, and the log counts it."""
    long_text: Literal["windows", "cut"] = "windows"
    """A plain text of more than `data.max_tokens` is split into `windows`, or `cut` after the first of them."""
    as_chat: bool = True
    """Write a prompt and its completion in the tokenizer's chat template, if it has one."""
    ignored_fields: list[Name] = Field(default=[])
    """Columns, and fields of messages, to train without. A field that the chat template would drop is refused."""
    exclude_overlap: bool = True
    """Leave out of training any example that has a scored turn's prompt, or a scored plain text."""

    @model_validator(mode="after")
    def _check_holdout(self) -> Self:
        if self.holdout == "auto" and self.holdout_by == "first":
            raise ValueError("data.holdout=auto needs data.holdout_by=hash")
        return self

    @property
    def holdout_count(self) -> int:
        """The number of rows that the recipe itself holds out, or 0 if it leaves that to the corpus."""
        return 0 if self.holdout == "auto" else self.holdout

    @property
    def training_corpora(self) -> dict[str, float]:
        """The weight of each training corpus, in the cache's order: the training split, and the others by name."""
        weights = self.corpus_weights(self.train)
        return {self.train: weights[self.train]} | dict(sorted(weights.items()))


class Lora(Section):
    """Holds the keys `student.lora.*`."""

    rank: Whole = 0
    """Freeze the student, and train adapters of this rank. The export has them merged in. 0 trains every weight."""
    alpha: Positive = 16
    """The adapters' output is scaled by alpha / rank."""
    modules: list[Name] = Field(default=[])
    """The layers that get an adapter, such as `q_proj`. Empty: every linear layer but the output layer."""


class LmStudentConfig(Section):
    """Holds the keys `student.*`."""

    model: Name | None = None
    """The causal model that the student starts from, or else the teacher. With other tokens it learns only text."""
    tokenizer: Name | None = None
    """The model whose tokenizer and chat template the student gets, if not the teacher's. It then learns only text."""
    default_system: bool = True
    """Whether the student's chat template keeps the system prompt that it adds to a chat without one."""
    layers: list[Whole] = Field(default=[])
    """Keep only these of the model's layers, counted from 0. Empty: all."""
    config: Name | None = None
    """A `config.json` to make a new model from, in place of `student.model` and `student.layers`."""
    quantize: Literal["q4_0"] | None = None
    """Train [through the 4-bit grid](../guides/four-bits.md) of this GGUF type, and export that file too."""
    prune: Prune = Prune()
    lora: Lora = Lora()


class LmLoss(Section):
    """Holds the keys `loss.*`."""

    ce: Weight = 1
    """The weight of the cross-entropy with the text."""
    kl: Weight = 1
    """The weight of KL(teacher ‖ student), which is also multiplied by the square of the temperature."""
    temperature: Positive = 1
    """The temperature of `loss.kl`. It must equal `teacher.temperature`, unless the whole vocabulary is cached."""
    tail: Literal["sampled", "bucket", "dropped"] = "sampled"
    """The mass outside the top k is spread over the `sampled` tokens, compared as one `bucket`, or `dropped`."""


class LmScore(Section):
    """Holds the keys `score.*`, which say how a model's replies are written and scored."""

    metric: Literal["exact_match", "json_f1", "answer", "chrf", "function"] | None = None
    """The [task's score](../guides/replies.md), which picks the checkpoint. Unset: `function` or `answer`, if set."""
    pattern: Name | None = None
    """A regular expression whose last match in a reply is its `answer`. With a group, that group is the answer."""
    function: FunctionName | None = None
    """Your own score from 0 to 1, as `FILE.py:NAME` or `MODULE:NAME`. It takes `prompt`, `reply` and `reference`."""
    fallback: Literal["kl", "perplexity"] = "kl"
    """What picks the best checkpoint if there is no task's score. A student with no teacher goes by `perplexity`."""
    max_new_tokens: Count | None = None
    """The most tokens in a scored reply. Unset: 256, doubled until that is 1.5 times the example's own reply."""
    max_replies: Count | Literal["all"] | None = None
    """The most examples of a split that get replies at a run's end, or `all`. Unset: 256 to 2,000, by the corpus."""
    batch_size: Count = 32
    """The examples that a rank scores at a time. They share one batch if they fit in `train.validation_tokens`."""
    validation_share: Positive = 0.2
    """A validation writes at most this many tokens of replies for each token of training since the last one."""

    @property
    def task_metric(self) -> str | None:
        """The name of the score that measures the user's task, or None if the recipe gives none."""
        if self.metric:
            return self.metric
        if self.function:
            return "function"
        return "answer" if self.pattern else None

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        if compile_pattern(pattern or "").groups > 1:
            raise ValueError("should have at most one group; write the others as (?:...)")
        return pattern

    @model_validator(mode="after")
    def _check_metric(self) -> Self:
        if self.metric == "answer" and not self.pattern:
            raise ValueError("score.metric=answer needs score.pattern")
        if self.metric == "function" and not self.function:
            raise ValueError("score.metric=function needs score.function")
        return self


class LmTrain(BaseTrain):
    """Holds the keys `train.*`."""

    batch_tokens: Count = 8192
    """Tokens in a global batch, prompts included."""
    validation_tokens: Count = 4096
    """Tokens in a rank's batch for validation and the final scores. A longer example is a batch by itself."""


class LmRecipe(BaseRecipe):
    """Holds every key of a recipe for distilling a causal language model."""

    RESUMABLE = (
        BaseRecipe.RESUMABLE
        | {"data.corpus", "teacher.model", "teacher.batch_tokens", _VALIDATION_TOKENS}
        | _SCORING_COST_KEYS
        | _CONTEXT_FILE_KEYS
        | SERVER_KEYS
    )
    EARLIER_DEFAULTS: ClassVar[Mapping[str, str]] = {
        **BaseRecipe.EARLIER_DEFAULTS,
        "data.holdout_by": "first",
        "data.long_text": "cut",
        "score.fallback": "perplexity",
    }

    data: LmDataConfig = LmDataConfig()
    teacher: LmTeacherConfig
    student: LmStudentConfig = LmStudentConfig()
    loss: LmLoss = LmLoss()
    score: LmScore = LmScore()
    train: LmTrain
    rounds: Rounds = Rounds()

    @property
    def has_teacher(self) -> bool:
        """Whether the student learns from the teacher. Otherwise it only gets the teacher's tokenizer."""
        return bool(self.loss.kl or self.teacher.reply_tokens)

    @property
    def has_served_targets(self) -> bool:
        """Whether the student learns from a server's top k, as far as that gives them in the student's tokens."""
        return bool(self.teacher.url and self.teacher.top_k and self.loss.kl)

    @property
    def student_start(self) -> str:
        """Returns the name of the model, or of the configuration, that the student is made from."""
        return self.student.config or self.student.model or self.teacher.model

    def affects_evaluation(self, key: str) -> bool:
        if key in _VALIDATION_ONLY_KEYS or key.startswith("rounds."):
            return False
        return key == _VALIDATION_TOKENS or super().affects_evaluation(key)

    @model_validator(mode="after")
    def _check_student(self) -> Self:
        student = self.student
        if student.config and (student.model or student.layers or student.lora.rank):
            raise ValueError(
                "student.config makes a new model, so unset student.model, student.layers and student.lora"
            )
        if len(set(student.layers)) < len(student.layers):
            raise ValueError("student.layers names a layer twice")
        return self

    @model_validator(mode="after")
    def _check_pruning(self) -> Self:
        student = self.student
        if student.config and student.prune.is_on:
            raise ValueError("student.config makes a new model, so there is nothing for student.prune to cut")
        if student.layers and student.prune.needs_importance:
            raise ValueError("student.layers goes only with student.prune.vocabulary; set student.prune.layers instead")
        has_bucket = self.loss.tail == "bucket" and self.teacher.top_k
        if student.prune.vocabulary and self.loss.kl and has_bucket:
            raise ValueError(
                "a trimmed vocabulary lacks some of the top k that loss.tail=bucket compares; choose another "
                "loss.tail, or loss.kl=0"
            )
        return self

    @model_validator(mode="after")
    def _check_quantizing(self) -> Self:
        if not self.student.quantize:
            return self
        if self.student.lora.rank:
            raise ValueError("student.quantize trains every weight on its grid, so set student.lora.rank=0")
        if self.train.export_precision != "fp32":
            raise ValueError("student.quantize needs train.export_precision=fp32, which keeps the weights on its grid")
        if self.train.precision == "fp16":
            raise ValueError("student.quantize needs a train.precision of bf16 or fp32")
        return self

    @model_validator(mode="after")
    def _check_rounds(self) -> Self:
        rounds = self.rounds
        if not rounds.count and not rounds.number:
            return self
        if self.teacher.url or self.student.tokenizer or not self.loss.kl:
            raise ValueError(
                "in a round the teacher scores the student's own tokens, which needs loss.kl above 0, and neither "
                "teacher.url nor student.tokenizer"
            )
        if rounds.count and (self.cache.url or self.cache.pinned):
            raise ValueError("each round adds to the cache, so rounds.count needs one in a folder that is not pinned")
        if rounds.number and (rounds.count or self.loss.ce or not self.train.start_from):
            raise ValueError(
                "rounds.number makes this the recipe of a single round, which needs train.start_from, loss.ce=0 and "
                "rounds.count=0"
            )
        return self

    @model_validator(mode="after")
    def _check_replies(self) -> Self:
        """Refuses `teacher.generate`, which replaces every reply with a greedy one, beside a key that it ignores."""
        teacher = self.teacher
        if self.data.max_labels == 0 and not teacher.reply_tokens:
            raise ValueError("data.max_labels=0 leaves no replies to learn from; set teacher.replies.max_tokens")

        is_set = {
            "teacher.replies.max_tokens": teacher.replies.max_tokens,
            "teacher.system": teacher.system,
            "teacher.system_file": teacher.system_file,
            "teacher.examples": teacher.examples,
            "teacher.template_options": teacher.template_options,
            "teacher.url": teacher.url,
            "student.tokenizer": self.student.tokenizer,
            "student.default_system": not self.student.default_system,
            "data.max_labels": self.data.max_labels is not None,
        }
        set_keys = [key for key, value in is_set.items() if value]
        if teacher.generate and set_keys:
            raise ValueError(
                f"teacher.generate does not go with {set_keys[0]}; set teacher.generate=0 and "
                f"teacher.replies.max_tokens={teacher.generate}, with data.max_labels=0 to replace every reply"
            )
        return self

    @model_validator(mode="before")
    @classmethod
    def _default_to_bucket(cls, values: Any) -> Any:
        """Gives a served teacher's recipe `loss.tail=bucket` by default, since a server draws nothing from its tail."""
        teacher = values.get("teacher") if isinstance(values, dict) else None
        if isinstance(teacher, dict) and teacher.get("url") and isinstance(values.get("loss", {}), dict):
            return values | {"loss": {"tail": "bucket"} | values.get("loss", {})}
        return values

    @model_validator(mode="after")
    def _check_served_teacher(self) -> Self:
        """Refuses what a server cannot give: it only generates, and tells of a few tokens at temperature 1."""
        teacher = self.teacher
        if not teacher.url:
            return self
        if not teacher.replies.max_tokens:
            raise ValueError("a served teacher teaches by its replies, so teacher.url needs teacher.replies.max_tokens")
        if teacher.top_k is None:
            raise ValueError("a server gives only its likeliest tokens, so set teacher.top_k to a number")
        if self.has_served_targets and self.loss.tail != "bucket":
            raise ValueError("a server's top k need loss.tail=bucket")
        if self.has_served_targets and (teacher.temperature != 1 or self.loss.temperature != 1):
            raise ValueError("a server's top k need teacher.temperature=1 and loss.temperature=1")
        return self

    @model_validator(mode="after")
    def _check_sparse_targets(self) -> Self:
        """Refuses a `loss.kl` that the cached targets cannot serve. The whole vocabulary can serve any."""
        teacher = self.teacher
        loss = self.loss
        if teacher.top_k is None or not loss.kl or teacher.url:
            return self

        if loss.temperature != teacher.temperature:
            raise ValueError(
                f"sparse targets at temperature {teacher.temperature:g} cannot serve loss.temperature="
                f"{loss.temperature:g}; set teacher.temperature to that too, which runs the teacher again"
            )
        if loss.tail == "sampled" and not teacher.tail_samples:
            raise ValueError("loss.tail=sampled needs teacher.tail_samples above 0")
        if loss.tail != "sampled" and not teacher.top_k:
            raise ValueError(f"loss.tail={loss.tail} needs teacher.top_k above 0")
        return self
