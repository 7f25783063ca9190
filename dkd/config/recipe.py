"""The typed recipe: the keys that every task has. A task subclasses the sections to add its own."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

from dkd.io.paths import expand_user
from dkd.io.urls import without_secrets


def _refuse_empty_or_url(value: object) -> object:
    if value == "":
        raise ValueError("should name a folder")
    if "://" in str(value):
        raise ValueError("should be a folder on this machine, not a URL; mount it or copy it here")
    return value


def _make_absolute(path: Path) -> Path:
    return expand_user(path).resolve()


def _parse_folder_or_url(value: object) -> Path | str:
    """Returns a URL as a `str` and a folder as an absolute `Path`, so that the type tells them apart."""
    if "://" in str(value):
        return str(value)
    return TypeAdapter(Folder).validate_python(value)


def _serialize_folder_or_url(value: Path | str) -> str:
    if isinstance(value, str):
        return without_secrets(value)
    return str(value)


# The types of recipe keys.
Whole = Annotated[int, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
Weight = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Folder = Annotated[Path, BeforeValidator(_refuse_empty_or_url), AfterValidator(_make_absolute)]
FolderOrUrl = Annotated[
    Path | str,
    pydantic.PlainValidator(_parse_folder_or_url),
    pydantic.PlainSerializer(_serialize_folder_or_url, when_used="json"),
]
Bytes = pydantic.ByteSize
Name = Annotated[str, Field(min_length=1)]
SplitName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]
LanguageTag = Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")]

SEEDED = "seeded"
"""The name that stands for a model with random weights, which are drawn from a fixed seed."""


class Section(BaseModel):
    """A group of recipe keys. It is frozen, and refuses unknown keys. A key's docstring is its description."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True, use_attribute_docstrings=True
    )

    @classmethod
    def is_shared_key(cls, name: str) -> bool:
        """Returns whether the section has this key from dkd, and not from a task of another package.

        Such a task may have had a key by that name, with its own meaning, before dkd did.
        """
        for section_type in cls.__mro__:
            if name in inspect.get_annotations(section_type):
                return section_type.__module__.startswith("dkd.")
        return False

    def flat(self) -> dict[str, Any]:
        """Returns every value as JSON would hold it, under its dotted key."""
        return flatten(self.model_dump(mode="json"))

    def keys_at_default(self) -> set[str]:
        """Returns the dotted keys that have their default values.

        A cache or a run that was stored before such a key existed was made as that default says, so it still matches.
        """
        changed_values = flatten(self.model_dump(mode="json", exclude_defaults=True))
        return self.flat().keys() - changed_values.keys()


class Data(Section):
    root: Folder | None = None
    """The folder that holds the corpus. dkd only reads it."""


class Cache(Section):
    dir: FolderOrUrl | None = None
    """The cache's folder, or the fsspec URL of a finished cache. By default it is a folder under `caches/`."""
    stage: Folder | None = None
    """A folder on each node's own disk. Training copies the cache there first, and reads the copy."""
    dtype: Literal["float16", "float32"] = "float16"
    """The type that the teacher's outputs are stored in: `float16` or `float32`."""
    shard_size: Count = 1000
    """The number of records that go into each shard."""
    reuse: bool = True
    """Whether to take the teacher's outputs from nearby caches, for the inputs that those have too."""
    teacher_records: Whole = 2000
    """The most records of a scored split that the teacher predicts, for the table that ends a run. 0 means none."""
    pinned: bool = False
    """Train on the finished cache in `cache.dir` as it is, even if the corpus or the teacher has changed since."""
    device_map: Literal["auto", "sequential"] | None = None
    """Spreads the teacher over a node's GPUs, then the host's memory and the disk: `auto` (evenly) or `sequential`."""
    max_gpu_memory: Bytes | None = None
    """How much of the teacher `cache.device_map` may put on a GPU, as `60GB`. By default: 80% of what is free."""
    max_host_memory: Bytes | None = None
    """How much of the teacher may go in the host's memory. What is left over is read from the disk in each pass."""

    @model_validator(mode="after")
    def _check_placement(self) -> Self:
        has_memory_limit = self.max_gpu_memory is not None or self.max_host_memory is not None
        if has_memory_limit and not self.device_map:
            raise ValueError("cache.max_gpu_memory and cache.max_host_memory need cache.device_map=auto")
        return self

    @property
    def url(self) -> str | None:
        """The cache's URL, or None if it is in a local folder."""
        return self.dir if isinstance(self.dir, str) else None


class Train(Section):
    """The `train` section that every task has. A task subclasses it to add the size of a batch."""

    steps: Count | None = None
    """How long to train, in optimizer steps. Setting this clears `epochs`."""
    epochs: Count | None = None
    """How long to train, in passes over the corpus. Setting this clears `steps`."""
    start_from: Folder | None = None
    """An earlier run, finished or not, whose weights the student starts from. Its optimizer's state is not taken."""
    shuffle_shards: Count = 64
    """How many shards are shuffled together, or more if 8 batches need more. Fewer shards keep reads more local."""
    lr: Positive = 1e-4
    """The peak learning rate of Adam."""
    warmup_steps: Whole | Literal["auto"] = 0
    """The number of steps over which the learning rate rises to its peak. `auto` fits it to the run's length."""
    warmup_ratio: Fraction = 0
    """The warm-up as a share of the run, which suits a corpus of any size. Setting this clears `warmup_steps`."""
    schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = "constant"
    """The learning rate after the warm-up: `constant`, `inverse_sqrt`, or `linear` or `cosine` down to 0."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    """Adam's decay rates."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    weight_decay: Weight = 0
    """Decoupled weight decay, on every trainable parameter."""
    clip_norm: Weight = 1
    """The largest global gradient norm; 0 turns clipping off."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`fp32`, `bf16`, `fp16` (on a GPU), or `auto`: bf16 where the hardware has it, and otherwise fp32."""
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 2
    """The ZeRO stage: 1 shards the optimizer's state across ranks, 2 also the gradients, and 3 also the weights."""
    offload_optimizer: bool = False
    """Keep the optimizer's state in the host's memory."""
    offload_parameters: bool = False
    """Keep each rank's shard of the weights in the host's memory too. It needs ZeRO-3."""
    activation_checkpointing: bool = False
    """Run each layer again in the backward pass, and keep only its inputs. It takes about a third more time."""
    max_gathered: Bytes | None = None
    """A rank's budget for gathered weights in scoring, as `20GB`. By default: half a GPU's free memory, or 64 MiB."""
    overlap_reduction: bool = False
    """Send gradients while others are computed, at ZeRO-2. It suits slow links, and adds a wait for the GPU."""
    accumulation: Count = 1
    """How many micro-batches a rank splits its share of a batch into. It saves memory, and changes no result."""
    workers: Whole | None = None
    """The number of loader processes a rank, or 0. By default: 1 on a CPU, and up to 8 spare cores with a GPU."""
    compile: bool = False
    """Fuse each layer's operations with `torch.compile`. It delays the first step, and is for GPUs."""
    cuda_graphs: bool = False
    """Compile each whole pass and replay it as a CUDA graph, with no kernel launches. It needs `train.compile`."""
    fixed_shapes: bool | None = None
    """Pad batches to a few fixed shapes. By default this is on with a GPU, and with `train.compile`."""
    validate_every: Count | Literal["auto"] | None = None
    """The steps between validations, or `auto` for 4 to 20 in all, or `null` for one an epoch. A run ends with one."""
    patience: Count | None = None
    """Stop after this many validations without a better score. By default a run never stops early."""
    metric: Name | None = None
    """The validation score that picks the best checkpoint, such as `chrf`. By default it is the task's first."""
    export: Literal["best", "last"] = "best"
    """The step to export and score: the one with the `best` validation score, or the `last`."""
    export_precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The type of the exported weights: `fp32`, `bf16` or `fp16`. The final scores are those of that export."""
    score_before: bool = True
    """Whether the last table also scores a pretrained student as it was before training, which can take long."""
    checkpoint_every: Count = 1000
    """The number of steps between checkpoints. A new best score and the last step are always saved."""
    keep_checkpoints: Count = 3
    """How many of the latest checkpoints to keep, beside the best."""
    log_every: Count = 10
    """The number of steps between lines of `metrics.jsonl`."""
    profile_steps: list[Count] = Field(default=[])
    """The steps for which the main rank writes a profiler trace, under `traces/`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.steps is None) == (self.epochs is None):  # Both are set, or neither is.
            raise ValueError("set one of train.steps and train.epochs")
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("set one of train.warmup_steps and train.warmup_ratio")
        if self.offload_optimizer and self.zero_stage == 0:
            raise ValueError("train.offload_optimizer needs train.zero_stage 1, 2 or 3")
        if self.offload_parameters and self.zero_stage < 3:
            raise ValueError("train.offload_parameters needs train.zero_stage=3")
        if self.overlap_reduction and self.zero_stage < 2:
            raise ValueError("train.overlap_reduction needs train.zero_stage 2 or 3")
        if self.cuda_graphs and self.zero_stage == 3:
            raise ValueError("train.cuda_graphs needs train.zero_stage 0, 1 or 2")
        can_replay = self.compile and self.accumulation == 1 and self.fixed_shapes is not False
        if self.cuda_graphs and not can_replay:
            raise ValueError("train.cuda_graphs needs train.compile=true, train.accumulation=1 and fixed shapes")
        if self.schedule == "inverse_sqrt" and not (self.warmup_steps or self.warmup_ratio):
            raise ValueError("train.schedule=inverse_sqrt needs train.warmup_steps or train.warmup_ratio above 0")
        return self


class Tracking(Section):
    uri: str = Field(default="sqlite:///mlflow.db", min_length=1)
    """Any MLflow tracking URI, or `none`."""
    experiment: str = Field(default="dkd", min_length=1)
    """The MLflow experiment."""
    required: bool = True
    """Refuse to begin a run if the tracking server does not answer. If false, the run is sent once it answers."""

    @property
    def is_off(self) -> bool:
        return self.uri.lower() == "none"

    @property
    def database(self) -> Path | None:
        """The file of an embedded SQLite store, or None for any other store."""
        if not self.uri.startswith("sqlite:///"):
            return None
        return expand_user(self.uri.removeprefix("sqlite:///")).resolve()

    def resolved(self) -> Self:
        """Returns these settings with an absolute path to any SQLite file, so that they work from any folder."""
        if self.database is None:
            return self
        return self.model_copy(update={"uri": f"sqlite:///{self.database}"})

    @pydantic.field_serializer("uri")
    def _serialize_uri(self, uri: str) -> str:
        """Leaves out any password, so that no copy of the recipe holds one."""
        return without_secrets(uri)


class Timeouts(Section):
    silence: Positive = 120
    """The job ends if a rank does not answer for this many seconds."""
    stall: Positive = 900
    """The job ends if it finishes no step, shard or batch of predictions for this many seconds."""


LAYOUT_KEYS = frozenset(
    {
        "train.zero_stage",
        "train.offload_optimizer",
        "train.offload_parameters",
        "train.accumulation",
        "train.workers",
        "train.activation_checkpointing",
        "train.max_gathered",
        "train.overlap_reduction",
        "train.compile",
        "train.cuda_graphs",
        "train.fixed_shapes",
        "train.log_every",
        "train.checkpoint_every",
        "train.keep_checkpoints",
        "train.profile_steps",
    }
)
"""The keys that change how training is carried out, and not what the student learns."""
ENDING_KEYS = frozenset({"train.steps", "train.epochs", "train.patience", "train.export", "train.export_precision"})
"""The keys that say where training ends, and which step it exports."""
_ENVIRONMENT_KEYS = frozenset(
    {
        "output",
        "data.root",
        "cache.dir",
        "cache.stage",
        "cache.reuse",
        "cache.teacher_records",
        "cache.pinned",
        "cache.device_map",
        "cache.max_gpu_memory",
        "cache.max_host_memory",
        "timeouts.silence",
        "timeouts.stall",
        "tracking.uri",
        "tracking.experiment",
        "tracking.required",
    }
)
"""The keys that describe the machine and where things are kept on it."""
_TRAINING_SECTIONS = ("task", "output", "seed", "train", "loss", "teacher", "student", "cache", "tracking")


class Recipe(Section):
    """The keys that every task's recipe has. A task subclasses it, and its sections, to add keys."""

    RESUMABLE: ClassVar[frozenset[str]] = LAYOUT_KEYS | ENDING_KEYS | _ENVIRONMENT_KEYS | {"train.score_before"}
    """The keys that a resumed run may change. The cache's fingerprint still checks the content that a path leads to."""

    EARLIER_DEFAULTS: ClassVar[Mapping[str, Any]] = MappingProxyType({"data.layout": "plain"})
    """Keys whose defaults differ from what dkd did before it had them, each with the value that it then went by.

    A run or a sweep that began without such a key keeps that value, unless the user sets another.
    """

    task: str
    """The task: `translation`, `vqa`, `lm`, or the name of one that another package registers."""
    output: Folder
    """The run folder."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1
    """Seeds the student's weights, the batch order and dropout."""
    data: Data = Data()
    cache: Cache = Cache()
    train: Train
    tracking: Tracking = Tracking()
    timeouts: Timeouts = Timeouts()

    @classmethod
    def earlier_defaults(cls) -> dict[str, Any]:
        """Returns those of the `EARLIER_DEFAULTS` that are keys of this recipe."""
        defaults = {}
        for key, value in cls.EARLIER_DEFAULTS.items():
            section_name, _, name = key.partition(".")
            section_type: Any = cls.model_fields[section_name].annotation
            if section_type.is_shared_key(name):
                defaults[key] = value
        return defaults

    def keys_at_default(self) -> set[str]:
        """Counts a key of `EARLIER_DEFAULTS` if it has that value, since that is how an older run was made."""
        values = self.flat()
        earlier_defaults = self.earlier_defaults()
        unchanged_keys = {key for key, value in earlier_defaults.items() if values[key] == value}
        return (super().keys_at_default() - earlier_defaults.keys()) | unchanged_keys

    def learning_settings(self) -> dict[str, Any]:
        """Returns the keys that decide what a student learns from a given cache, with their values."""
        # A resumed run may also change where training ends, but those keys do change what the student learns.
        keys_with_no_effect = self.RESUMABLE - ENDING_KEYS
        return {key: value for key, value in self.flat().items() if key not in keys_with_no_effect}

    def affects_evaluation(self, key: str) -> bool:
        """Returns whether `dkd evaluate` uses this key. It refuses to override any other."""
        # These are in sections for training, but scoring also reads the cache and gathers weights.
        if key in ("cache.dir", "cache.teacher_records", "train.max_gathered"):
            return True
        section = key.partition(".")[0]
        return section not in _TRAINING_SECTIONS


def flatten(tree: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of nested dictionaries, under their dotted keys."""
    leaves: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict):
            leaves |= flatten(value, f"{key}.")
        else:
            leaves[key] = value
    return leaves


def nest(leaves: dict[str, Any]) -> dict[str, Any]:
    """Turns dotted keys back into nested dictionaries. It is the inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for key, value in leaves.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return tree
