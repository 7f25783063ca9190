"""The typed recipe: the keys that every task has. A task subclasses the sections to add its own."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

from dkd.io.paths import expanded
from dkd.io.urls import without_secrets


def is_seeded(name: str) -> bool:
    return name in (SEEDED, SEEDED_BLIP)


def _local(value: object) -> object:
    if value == "":
        raise ValueError("should name a folder")
    if "://" in str(value):
        raise ValueError("should be a folder on this machine, not a URL; mount it or copy it here")
    return value


Whole = Annotated[int, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
Weight = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Folder = Annotated[Path, BeforeValidator(_local), AfterValidator(lambda path: expanded(path).resolve())]
FolderOrUrl = Annotated[
    Path | str,
    pydantic.PlainValidator(
        lambda value: str(value) if "://" in str(value) else TypeAdapter(Folder).validate_python(value)
    ),
    pydantic.PlainSerializer(lambda one: without_secrets(one) if isinstance(one, str) else str(one), when_used="json"),
]
Bytes = pydantic.ByteSize
Name = Annotated[str, Field(min_length=1)]
SplitName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]
Language = Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")]

SEEDED = "seeded"
"""In place of a model's name: a random one, drawn from a fixed seed."""
SEEDED_BLIP = f"{SEEDED}-blip"
"""The same for a tiny BLIP."""
RESNET = "microsoft/resnet-50"


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True, use_attribute_docstrings=True
    )

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump(mode="json"))

    def keys_at_default(self) -> set[str]:
        """Stored work that does not know one of these keys was made as its default says."""
        return self.flat().keys() - flatten(self.model_dump(mode="json", exclude_defaults=True)).keys()


class Data(Section):
    root: Folder | None = None
    """The folder that holds the corpus. dkd only reads it."""


class Cache(Section):
    dir: FolderOrUrl | None = None
    """A folder, or the fsspec URL of a finished cache. Unset: under `caches/`, named after its settings."""
    stage: Folder | None = None
    """A folder on each node's own disk. Training copies the cache there first, and reads the copy."""
    dtype: Literal["float16", "float32"] = "float16"
    """The type that the teacher's outputs are stored in: `float16` or `float32`."""
    shard_size: Count = 1000
    """Samples in each shard."""
    device_map: Literal["auto", "sequential"] | None = None
    """Spread the teacher over a node's GPUs, evenly (`auto`) or `sequential`ly, and then the host's memory and disk."""
    max_gpu_memory: Bytes | None = None
    """With `cache.device_map`, the teacher's weights on each GPU, as `60GB`. Unset: 80% of what is free."""
    max_host_memory: Bytes | None = None
    """The same in the host's memory. What is left over is read from the disk in each pass."""

    @model_validator(mode="after")
    def _check_placement(self) -> Self:
        if (self.max_gpu_memory is not None or self.max_host_memory is not None) and not self.device_map:
            raise ValueError("cache.max_gpu_memory and cache.max_host_memory need cache.device_map=auto")
        return self

    @property
    def url(self) -> str | None:
        return self.dir if isinstance(self.dir, str) else None


class Train(Section):
    steps: Count | None = None
    """How long to train, in optimizer steps. Setting this clears `epochs`."""
    epochs: Count | None = None
    """How long to train, in passes over the corpus. Setting this clears `steps`."""
    shuffle_shards: Count = 64
    """Shards that are shuffled together, or as many as fill 8 batches. Fewer keep reads more local."""
    lr: Positive = 1e-4
    """The peak learning rate of Adam."""
    warmup_steps: Whole = 0
    """Steps over which the rate rises to its peak."""
    warmup_ratio: Fraction = 0
    """The same as a share of the run, which suits a corpus of any size. Setting either clears the other."""
    schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = "constant"
    """The rate after the warm-up: `constant`, `inverse_sqrt`, or `linear` or `cosine` down to 0."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    """Adam's decay rates."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    weight_decay: Weight = 0
    """Decoupled weight decay, on every trained weight."""
    clip_norm: Weight = 1
    """The largest global gradient norm; 0 turns clipping off."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`fp32`, `bf16`, `fp16` (on a GPU), or `auto`: bf16 where the hardware has it, and otherwise fp32."""
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 2
    """What DeepSpeed divides among ranks: 1 the optimizer's state, 2 gradients too, 3 weights too."""
    offload_optimizer: bool = False
    """Keep the optimizer's state in the host's memory."""
    offload_parameters: bool = False
    """At ZeRO-3, keep a rank's part of the weights in the host's memory too."""
    activation_checkpointing: bool = False
    """Run each layer again in the backward pass, and keep only its inputs. It takes about a third more time."""
    max_gathered: Bytes | None = None
    """The weights that a rank may hold to predict, as `20GB`. Unset: half a GPU's free memory, or 64 MiB."""
    overlap_reduction: bool = False
    """At ZeRO-2, send gradients while others are computed. It suits slow links, and adds a wait for the GPU."""
    accumulation: Count = 1
    """Micro-batches into which a rank splits its share of a batch. It saves memory, and changes no result."""
    workers: Whole | None = None
    """Processes a rank that read batches ahead, or 0. Unset: 1 on a CPU; with a GPU, its spare cores, up to 8."""
    compile: bool = False
    """Fuse each layer's operations with `torch.compile`. It delays the first step, and is for GPUs."""
    cuda_graphs: bool = False
    """With `train.compile`, compile each whole pass and replay it as a CUDA graph, with no kernel launches."""
    fixed_shapes: bool | None = None
    """Pad batches to a few fixed shapes. Unset: on a GPU, and with `train.compile`."""
    validate_every: Count | None = None
    """Steps between validations. Unset: after each epoch. The last step is always validated."""
    patience: Count | None = None
    """Stop after this many validations without a better score. Unset: never stop early."""
    metric: Name | None = None
    """The validation score that picks the best checkpoint, such as `chrf`. Unset: the task's usual one."""
    export: Literal["best", "last"] = "best"
    """The step to export and score: the one with the `best` validation score, or the `last`."""
    export_precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The type of the exported weights: `fp32`, `bf16` or `fp16`. The final scores are those of that export."""
    checkpoint_every: Count = 1000
    """Steps between checkpoints. A new best score and the last step are always saved."""
    keep_checkpoints: Count = 3
    """How many of the latest checkpoints to keep, beside the best."""
    log_every: Count = 10
    """Steps between lines of `metrics.jsonl`."""
    profile_steps: list[Count] = Field(default=[])
    """Steps of which the main rank writes a profiler trace, under `traces/`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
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
        if self.cuda_graphs and not (self.compile and self.accumulation == 1 and self.fixed_shapes is not False):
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
    """Refuse to begin a run whose server does not answer. Otherwise it is sent the run once it does."""

    @property
    def is_off(self) -> bool:
        return self.uri.lower() == "none"

    @property
    def database(self) -> Path | None:
        """The file of an embedded SQLite store."""
        path = self.uri.removeprefix("sqlite:///")
        return expanded(path).resolve() if path != self.uri else None

    def resolved(self) -> Self:
        """The same store, from any folder."""
        return self.model_copy(update={"uri": f"sqlite:///{self.database}"}) if self.database else self

    @pydantic.field_serializer("uri")
    def _shown(self, uri: str) -> str:
        """A copy of the recipe holds no password."""
        return without_secrets(uri)


class Timeouts(Section):
    silence: Positive = 120
    """Seconds after which a rank that does not answer ends the job."""
    stall: Positive = 900
    """Seconds after which a job ends in which no step, shard or batch of predictions gets done."""


LAYOUT = frozenset(
    {"train.zero_stage", "train.offload_optimizer", "train.accumulation", "train.workers"}
    | {"train.offload_parameters", "train.activation_checkpointing", "train.max_gathered"}
    | {"train.overlap_reduction", "train.compile", "train.cuda_graphs", "train.fixed_shapes"}
    | {"train.log_every", "train.checkpoint_every", "train.keep_checkpoints", "train.profile_steps"}
)
"""The keys that change how training is carried out, and not what it learns."""
ENDING = frozenset({"train.steps", "train.epochs", "train.patience", "train.export", "train.export_precision"})
"""The keys that say where training ends, and which step it leaves."""


class Recipe(Section):
    RESUMABLE: ClassVar[frozenset[str]] = (
        LAYOUT
        | {"output", "data.root", "cache.dir", "cache.stage", "timeouts.silence", "timeouts.stall"}
        | {"cache.device_map", "cache.max_gpu_memory", "cache.max_host_memory"}
        | {"tracking.uri", "tracking.experiment", "tracking.required"}
        | ENDING
    )
    """The keys that a resume may change. What a path leads to is held by the cache's fingerprint."""

    task: str
    """The method."""
    output: Folder
    """The run folder."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1
    """Seeds the student's weights, the batch order and dropout."""
    data: Data = Data()
    cache: Cache = Cache()
    train: Train
    tracking: Tracking = Tracking()
    timeouts: Timeouts = Timeouts()

    def method(self) -> dict[str, Any]:
        """The keys that decide what a student learns from a given cache."""
        return {key: value for key, value in self.flat().items() if key not in self.RESUMABLE - ENDING}

    def affects_evaluation(self, key: str) -> bool:
        """Whether `dkd evaluate` would use another value of this key."""
        of_training = ("task", "output", "seed", "train", "loss", "teacher", "student", "cache", "tracking")
        return key in ("cache.dir", "train.max_gathered") or key.partition(".")[0] not in of_training


def flatten(tree: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves of nested mappings, under their dotted keys."""
    leaves: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        leaves |= flatten(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return leaves


def nest(leaves: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for key, value in leaves.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return tree
