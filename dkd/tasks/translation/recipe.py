"""The recipe keys of the translation task."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dkd.config import recipe as base
from dkd.config.recipe import Count, Folder, Fraction, Language, Name, Positive, Section, SplitName, Weight, Whole
from dkd.images.model_names import RESNET
from dkd.io.paths import expanded

TextName = Annotated[str, Field(pattern=r"^(\w[\w.+-]*/)*\w[\w.+-]*$")]
"""Like a split's name, but the file may be in a folder under `data.root`."""
Retrieval = Literal["sentence", "phrase", "given"]
SplitPattern = Annotated[str, Field(pattern=r"\{split\}")]


class TranslationDataConfig(base.Data):
    corpus: Literal["sample", "sample-pictures", "multi30k", "multi30k-descriptions", "wmt16"] | None = None
    """Without `data.root`: `sample`, `sample-pictures` or a [public corpus](translation.md#public-corpora)."""
    source: Language = "en"
    """The language to translate from. [Your own data](data.md#sentence-pairs) has the formats of a split's files."""
    target: Language = "de"
    """The language to translate into."""
    train: SplitName = "train"
    """The training split."""
    validation: SplitName = "val"
    """The split that picks the best checkpoint."""
    test: list[SplitName] = Field(default=["test"])
    """The splits that the export is scored on. Unset: `test`, if `data.root` has it."""
    holdout: Count = 1000
    """Where `val` has no file: so many training pairs, and at most 5%, are held out for validation."""
    columns: dict[Literal["source", "target"], Name] = Field(default={})
    """A table's columns, by name or by number from 1, as `data.columns.source=3`. Unset: by its header, or in order."""
    corpora: dict[SplitName, Positive] = Field(default={})
    """More training corpora, each with the times that an epoch has its pairs, as `data.corpora.news=0.5`."""
    max_pairs: Count | None = None
    """Use only the first so many pairs of the training split."""
    exclude_duplicates: bool = False
    """Leave out a training pair that repeats an earlier one exactly."""
    max_length_ratio: Annotated[float, Field(gt=1)] | None = None
    """Leave out a training pair whose longer side has more than so many times the tokens of the other."""
    monolingual: list[TextName] = Field(default=[])
    """Text in the source language, which `teacher.translator` translates as it does the pairs' sources."""
    back_translate: list[TextName] = Field(default=[])
    """Text in the target language, which `teacher.back_translator` translates into the source language."""
    real_weight: Weight = 1
    """The times that an epoch has each real pair."""
    generated_weight: Weight = 1
    """The times that an epoch has each pair that a teacher generated. With 0, none is generated."""
    max_tokens: Annotated[Count, Field(ge=8)] = 128
    """A pair with a longer side is left out of training. A longer line is translated in parts."""
    exclude_overlap: bool = True
    """Leave a pair out of training if either of its sentences is also in a validation or test set."""

    @model_validator(mode="before")
    @classmethod
    def _without_an_absent_test(cls, values: Any) -> Any:
        if isinstance(values, dict) and "test" not in values and (root := values.get("root")):
            names = {path.name.lower().partition(".")[0] for path in expanded(root).glob("*.*")}
            if str(values.get("train", "train")).lower().partition(".")[0] in names and "test" not in names:
                return values | {"test": []}
        return values

    @property
    def real(self) -> dict[str, float]:
        """Every corpus of real training pairs, with its weight."""
        return {self.train: 1.0} | self.corpora

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.root is None and self.corpus is None:
            raise ValueError("set data.root to the folder that holds the corpus")
        if self.source == self.target:
            raise ValueError(f"data.source and data.target are both {self.source}")
        for name in (*self.real, *self.monolingual, *self.back_translate):
            if name in (self.validation, *self.test):
                raise ValueError(f"the training split {name} is also in data.validation or data.test")
        if len(self.columns) == 1:
            raise ValueError("set both data.columns.source and data.columns.target")
        return self


class SeededTeacher(Section):
    width: Count = 48
    """Of the random BERT that `teacher.model=seeded` builds for trials."""
    layers: Count = 2
    """Its layers."""
    words: Whole = 60
    """The commonest words that are pieces of their own; the rest are spelled out."""


class TranslationTeacherConfig(Section):
    translator: Name | None = None
    """A translation model to learn from: T5, Marian, M2M-100, NLLB or a dkd export, by hub name or folder."""
    back_translator: Name | None = None
    """The model that translates `data.back_translate`. Unset: `teacher.translator`."""
    prefix: str | None = None
    """Text before each sentence, which may be empty, for a `translator` whose files do not name its languages."""
    beam: Count = 4
    """The beam size of the teachers' translations."""
    quantize: Literal["int8"] | None = "int8"
    """The type in which CTranslate2 generates them on a CPU. `null`: fp32."""
    top_k: Whole | None = 8
    """For `loss.kd`: the likeliest next tokens that are stored exactly. `null` stores all."""
    tail_samples: Count = 8
    """For `loss.kd`: the tokens that are drawn from the rest, so that the loss is unbiased."""
    model: Name | None = "sentence-transformers/clip-ViT-B-32-multilingual-v1"
    """The text encoder for NST, by hub name or folder; `seeded`; or `null` for none."""
    encoder_only: bool = False
    """Let `teacher.model` be a translation model whose decoder nothing uses."""
    embedding: str | None = Field(default="google-bert/bert-base-multilingual-cased", min_length=1)
    """The model whose embedding students start from. It needs the teacher's vocabulary; `null` is the teacher."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """What the teacher computes in: `fp32`, or `bf16`, which is quicker where the hardware has it."""
    batch_tokens: Count = 2048
    """Tokens in each of a rank's batches, with padding."""
    seeded: SeededTeacher = SeededTeacher()


class TranslationCacheConfig(base.Cache):
    store: Literal["embeddings", "matrices", "text"] = "embeddings"
    """The teacher's token `embeddings`; the far smaller `matrices` that NST needs; or only the `text`."""


class TranslationStudentConfig(Section):
    width: Count = 512
    """The size of the embedding and of every layer."""
    layers: Count = 6
    """In the encoder, and again in the decoder."""
    decoder_layers: Count | None = None
    """Another depth for the decoder. One or two layers translate much faster."""
    vocabulary_size: Annotated[int, Field(ge=400)] | None = None
    """Train a BPE vocabulary of this size. Unset: a teacher's pieces, and 8,000 where there is none to take."""
    trim_vocabulary: bool = True
    """For `loss.kd`: keep only those of the translator's pieces that the training text has."""
    start: Folder | None = None
    """An earlier export, or its run, whose weights and tokenizer the student starts from."""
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
    """Start from the embedding that goes with the teacher's pieces, projected by PCA, and not from random ones."""
    freeze_embedding: bool = False
    """Do not train the shared embedding."""
    nst_head: bool = False
    """Pass the encoder's output through a small head for NST. The export drops it."""
    retrieval: Retrieval | None = None
    """A [baseline](baselines.md) that also reads images from `bank`, found by `sentence` or by `phrase`, or `given`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads or self.width < 4:
            raise ValueError(
                f"student.width ({self.width}) must be a multiple of student.heads ({self.heads}), and at least 4"
            )
        if self.start and self.vocabulary_size:
            raise ValueError("student.start brings its own vocabulary; leave student.vocabulary_size unset")
        return self


class BankConfig(Section):
    images: Name = "images"
    """The folder of photographs for `student.retrieval`. It and the files below are found from `data.root`."""
    features: list[Name] = Field(default=[])
    """In its place: bottom-up TSV files, or one folder that `dkd data features` wrote."""
    captions: Name | None = None
    """A table with the columns `image` and `caption`. Unset: the training sources, with their `own_images`."""
    own_images: SplitPattern = "{split}.images"
    """Each sentence's own image, a line each. Those of the scored splits are left out of the bank."""
    given: SplitPattern = "{split}.given"
    """For `given`: a line for each sentence, with tabs between its images."""
    extractor: Name = RESNET
    """A ResNet or a DETR that computes the photographs' features; or `seeded`."""
    retrieved: Count = 5
    """The images that a sentence takes, or the regions that a phrase does."""
    phrase_encoder: Name | None = "google-bert/bert-base-uncased"
    """For `phrase`: the text encoder by which phrases are alike. `null` compares their letters."""
    tagger: Name = "en_core_web_sm"
    """For `phrase`: the spaCy model that finds noun phrases."""
    filter_steps: Count = 2000
    """For `phrase`: the steps in which the cache job trains the variational filter."""


class TranslationLossConfig(Section):
    ce: Weight = 1
    """The weight of cross-entropy, in each direction."""
    nst: Weight = 2
    """The weight of NST, on each side that the encoder reads."""
    kd: Weight = 0
    """The weight of the KL divergence from the translator's next-token distributions, from source to target."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.ce or self.nst or self.kd):
            raise ValueError("loss.ce and loss.nst are both 0, so there is nothing to learn")
        return self


class TranslationTrainConfig(base.Train):
    batch_tokens: Count = 4096
    """Tokens in the global batch, over all ranks and micro-batches, without padding."""
    nst_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of the steps over which NST's weight falls from `loss.nst` to 0. With `null` it stays."""
    real_only: Fraction = 0
    """The share of the steps, at the end, that have real pairs alone."""


class Decode(Section):
    beam: Count = 5
    """The export's beam size, which the final scores use."""
    validation_beam: Count = 1
    """The beam size of validations during training."""
    length_penalty: float = 1
    """A hypothesis's log-probability is divided by its length to this power."""


class TranslationRecipe(base.Recipe):
    RESUMABLE = base.Recipe.RESUMABLE | {"data.corpus", "teacher.model", "teacher.embedding", "teacher.batch_tokens"}
    RESUMABLE |= {"teacher.encoder_only", "teacher.translator", "teacher.back_translator"}
    RESUMABLE |= {f"bank.{key}" for key in BankConfig.model_fields} - {"bank.retrieved", "bank.filter_steps"}

    data: TranslationDataConfig
    teacher: TranslationTeacherConfig = TranslationTeacherConfig()
    cache: TranslationCacheConfig = TranslationCacheConfig()
    student: TranslationStudentConfig = TranslationStudentConfig()
    bank: BankConfig = BankConfig()
    loss: TranslationLossConfig = TranslationLossConfig()
    train: TranslationTrainConfig
    decode: Decode = Decode()

    @model_validator(mode="after")
    def _check(self) -> Self:
        data, teacher, loss = self.data, self.teacher, self.loss
        if loss.nst and not teacher.model:
            raise ValueError("loss.nst needs a teacher.model. Name one, or set loss.nst=0")
        if not teacher.translator and (loss.kd or (data.monolingual and data.generated_weight)):
            raise ValueError(f"{'loss.kd' if loss.kd else 'data.monolingual'} needs a teacher.translator")
        if data.back_translate and data.generated_weight and not (teacher.back_translator or teacher.translator):
            raise ValueError("data.back_translate needs a teacher.back_translator")
        if teacher.back_translator and not data.back_translate:
            raise ValueError("teacher.back_translator has nothing to translate. List some text in data.back_translate")
        if loss.kd and self.student.vocabulary_size:
            raise ValueError("loss.kd needs the translator's vocabulary; leave student.vocabulary_size unset")
        if not (data.real_weight or self.generates):
            raise ValueError("data.real_weight is 0 and no pair is generated, so there is nothing to train on")
        return self

    @model_validator(mode="after")
    def _check_retrieval(self) -> Self:
        if not (way := self.student.retrieval):
            return self
        if self.student.bidirectional:
            raise ValueError("student.retrieval finds images for the source language; set student.bidirectional=false")
        if self.train.fixed_shapes or self.train.cuda_graphs:
            raise ValueError("student.retrieval has no fixed shapes; unset train.fixed_shapes and train.cuda_graphs")
        if not (self.loss.ce or self.loss.kd):
            raise ValueError("only the decoder reads the images of student.retrieval; set loss.ce above 0")
        if way == "given" and (self.data.corpora or self.generates):
            raise ValueError(
                "student.retrieval=given has images for data.train alone; unset data.corpora, and set "
                "data.generated_weight=0"
            )
        return self

    @property
    def generates(self) -> bool:
        return bool(self.data.generated_weight and (self.teacher.translator or self.data.back_translate))

    def affects_evaluation(self, key: str) -> bool:
        scored = ("root", "corpus", "source", "target", "validation", "test", "holdout", "columns")
        if key.startswith("data."):
            return key.split(".")[1] in scored
        if key.startswith("bank."):
            return key.split(".")[1] in ("images", "features", "own_images", "given")
        return key != "decode.validation_beam" and super().affects_evaluation(key)
