"""The recipe keys of the translation task."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dkd.config.recipe import Cache, Count, Data, Fraction, Language, Recipe, Section, SplitName, Train, Weight, Whole


class TranslationDataConfig(Data):
    corpus: Literal["sample", "multi30k", "wmt16"] | None = None
    """Where `data.root` is unset: `sample`, `multi30k` or `wmt16`, which dkd gets and keeps under `data/`."""
    source: Language = "en"
    """The language to translate from. A split is the files `SPLIT.LANGUAGE`, each gzipped or not."""
    target: Language = "de"
    """The language to translate into."""
    train: SplitName = "train"
    """The training split."""
    validation: SplitName = "val"
    """The split that picks the best checkpoint."""
    test: list[SplitName] = Field(default=["test"])
    """The splits that the export is scored on."""
    max_tokens: Annotated[Count, Field(ge=8)] = 128
    """A pair with a longer side is left out of training. A longer line is translated in parts."""
    exclude_overlap: bool = True
    """Leave a pair out of training if either of its sentences is also in a validation or test set."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.root is None and self.corpus is None:
            raise ValueError("set data.root to the folder that holds the corpus")
        if self.source == self.target:
            raise ValueError(f"data.source and data.target are both {self.source}")
        if self.train in (self.validation, *self.test):
            raise ValueError(f"the training split {self.train} is also in data.validation or data.test")
        return self


class SeededTeacher(Section):
    width: Count = 48
    """Of the random BERT that `teacher.model=seeded` builds for trials."""
    layers: Count = 2
    """Its layers."""
    words: Whole = 60
    """The commonest words that are pieces of their own; the rest are spelled out."""


class TranslationTeacherConfig(Section):
    model: str = Field(default="sentence-transformers/clip-ViT-B-32-multilingual-v1", min_length=1)
    """Any Hugging Face text encoder, by hub name or folder; or `seeded`."""
    embedding: str | None = Field(default="google-bert/bert-base-multilingual-cased", min_length=1)
    """The model whose embedding students start from. It needs the teacher's vocabulary; `null` is the teacher."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """What the teacher computes in: `fp32`, or `bf16`, which is quicker where the hardware has it."""
    batch_tokens: Count = 2048
    """Tokens in each of a rank's batches, with padding."""
    seeded: SeededTeacher = SeededTeacher()


class TranslationCacheConfig(Cache):
    store: Literal["embeddings", "matrices", "text"] = "embeddings"
    """The teacher's token `embeddings`; the far smaller `matrices` that NST needs; or only the `text`."""


class TranslationStudentConfig(Section):
    width: Count = 512
    """The size of the embedding and of every layer."""
    layers: Count = 6
    """In the encoder, and again in the decoder."""
    heads: Count = 8
    """Attention heads."""
    feed_forward: Count = 2048
    """The inner size of the feed-forward blocks."""
    dropout: Fraction = 0.1
    """On the embedding, and on each block's output."""
    label_smoothing: Fraction = 0.1
    """The share of each target that is spread over the vocabulary."""
    bidirectional: bool = True
    """Train on each pair in both directions."""
    pretrained_embedding: bool = True
    """Start from the rows of `teacher.embedding`, projected by PCA, and not from random ones."""
    freeze_embedding: bool = False
    """Do not train the shared embedding."""
    nst_head: bool = False
    """Pass the encoder's output through a small head for NST. The export drops it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads or self.width < 4:
            raise ValueError(
                f"student.width ({self.width}) must be a multiple of student.heads ({self.heads}), and at least 4"
            )
        return self


class TranslationLossConfig(Section):
    ce: Weight = 1
    """The weight of cross-entropy, in each direction."""
    nst: Weight = 2
    """The weight of NST, on each side that the encoder reads."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.ce or self.nst):
            raise ValueError("loss.ce and loss.nst are both 0, so there is nothing to learn")
        return self


class TranslationTrainConfig(Train):
    batch_tokens: Count = 4096
    """Tokens in the global batch, over all ranks and micro-batches, without padding."""
    nst_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of the steps over which NST's weight falls from `loss.nst` to 0. With `null` it stays."""


class Decode(Section):
    beam: Count = 5
    """The export's beam size, which the final scores use."""
    validation_beam: Count = 1
    """The beam size of validations during training."""
    length_penalty: float = 1
    """A hypothesis's log-probability is divided by its length to this power."""


class TranslationRecipe(Recipe):
    RESUMABLE = Recipe.RESUMABLE | {"data.corpus", "teacher.model", "teacher.embedding", "teacher.batch_tokens"}

    data: TranslationDataConfig
    teacher: TranslationTeacherConfig = TranslationTeacherConfig()
    cache: TranslationCacheConfig = TranslationCacheConfig()
    student: TranslationStudentConfig = TranslationStudentConfig()
    loss: TranslationLossConfig = TranslationLossConfig()
    train: TranslationTrainConfig
    decode: Decode = Decode()

    def affects_evaluation(self, key: str) -> bool:
        of_training = ("data.train", "data.max_tokens", "data.exclude_overlap", "decode.validation_beam")
        return key not in of_training and super().affects_evaluation(key)
