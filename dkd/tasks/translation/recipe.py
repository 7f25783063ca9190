"""The recipe keys of the translation task."""

from types import MappingProxyType
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from dkd.api import (
    BaseCache,
    BaseRecipe,
    BaseTrain,
    CorpusData,
    CorpusFolder,
    Count,
    Folder,
    Fraction,
    LanguageTag,
    Name,
    Section,
    SplitName,
    UserError,
    Weight,
    Whole,
)
from dkd.images.model_names import RESNET
from dkd.tasks.translation.data.files import CorpusFiles

TextName = Annotated[str, Field(pattern=r"^(\w[\w.+-]*/)*\w[\w.+-]*$")]
"""A text's name is like a split's, but its file may be in a folder under `data.root`."""
Retrieval = Literal["sentence", "phrase", "given"]
"""The ways in which a student can find the images for a sentence."""
SplitPattern = Annotated[str, Field(pattern=r"\{split\}")]
"""A file's name in which `{split}` stands for the name of each split."""
TEST = "test"
"""The default test split, which a corpus may lack."""


class TranslationDataConfig(CorpusData):
    """The keys under `data`, which say what text the student trains on and is scored on."""

    corpus: Literal["sample", "sample-pictures", "multi30k", "multi30k-descriptions", "wmt16"] | None = None
    """Without `data.root`: `sample`, `sample-pictures` or [public data](../guides/translation.md#public-corpora)."""
    source: LanguageTag = "en"
    """The language to translate from. [Your own data](../guides/data.md#sentence-pairs) has the files' formats."""
    target: LanguageTag = "de"
    """The language to translate into."""
    train: SplitName = "train"
    """The training split."""
    validation: SplitName = "val"
    """The split that picks the best checkpoint."""
    test: list[SplitName] = Field(default=[TEST])
    """The splits that the export is scored on. Unset: `test`, if the corpus has it."""
    holdout: Count | Literal["auto"] = 1000
    """The training pairs to validate on if `val` has no file: a number, of at most 5% of them, or `auto`."""
    columns: dict[Literal["source", "target"], Name] = Field(default={})
    """A table's columns, by name or by number from 1, as `data.columns.source=3`. Unset: by its header, or in order."""
    max_pairs: Count | None = None
    """Use only this many pairs, from the start of the training split."""
    exclude_duplicates: bool = False
    """Leave out a training pair that repeats an earlier one exactly."""
    max_length_ratio: Annotated[float, Field(gt=1)] | None = None
    """Leave out a training pair whose longer side has more than this many times the tokens of the other."""
    monolingual: list[TextName] = Field(default=[])
    """[Text](../guides/translation.md#monolingual-text) in the source language, for `teacher.translator`."""
    back_translate: list[TextName] = Field(default=[])
    """Text in the target language, which `teacher.back_translator` translates into the source language."""
    max_monolingual: Count | None = None
    """Use only this many lines, from the start of each text in `data.monolingual` and `data.back_translate`."""
    real_weight: Weight = 1
    """How often each real pair comes in an epoch."""
    generated_weight: Weight = 1
    """How often each pair that a teacher generated comes in an epoch. With 0, none is generated."""
    max_tokens: Annotated[Count, Field(ge=8)] = 128
    """The most tokens in a sentence. A longer pair is left out of training; a longer line is translated in parts."""
    exclude_overlap: bool = True
    """Leave a pair out of training if either of its sentences is also in a validation or test set."""
    overlap_by: Literal["sentence", "side"] = "sentence"
    """`sentence` looks for a scored pair's sides and their sentences on either side; `side` for each on its own."""

    @model_validator(mode="before")
    @classmethod
    def _default_to_no_test_split(cls, values: Any) -> Any:
        """Makes `data.test` default to no split where `data.root` has the training split and no `test`."""
        if not isinstance(values, dict) or "test" in values or not values.get("root"):
            return values

        without_test: dict[str, Any] = values | {"test": []}
        try:
            config = cls.model_validate(without_test)
            folder = CorpusFolder.of(config, config.train, [config.validation, TEST])
            files = CorpusFiles(folder, (config.source, config.target))
            lacks_only_test = files.lacks(TEST) and not files.lacks(config.train)
        except (ValidationError, UserError, OSError):  # Validating these keys, or reading the corpus, reports it.
            return values
        return without_test if lacks_only_test else values

    @property
    def real_corpora(self) -> dict[str, float]:
        """The weight of each corpus of real training pairs, by name. The training split comes first."""
        return self.corpus_weights(self.train)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.root or self.hub or self.corpus):
            raise ValueError("set data.root to the folder that holds the corpus, or data.hub to a data set")
        if self.source == self.target:
            raise ValueError(f"data.source and data.target are both {self.source}")
        for name in (*self.real_corpora, *self.monolingual, *self.back_translate):
            if name in (self.validation, *self.test):
                raise ValueError(f"the training split {name} is also in data.validation or data.test")
        if len(self.columns) == 1:
            raise ValueError("set both data.columns.source and data.columns.target")
        return self


class SeededTeacher(Section):
    """The keys under `teacher.seeded`, which shape the random BERT that `teacher.model=seeded` builds for trials."""

    width: Count = 48
    """The width of the random BERT that `teacher.model=seeded` builds for trials."""
    layers: Count = 2
    """The number of layers in that BERT."""
    words: Whole = 60
    """How many of the commonest words are whole pieces in its tokenizer. Other words are spelled out."""


class TranslationTeacherConfig(Section):
    """The keys under `teacher`. A recipe may have a translator, a text encoder, both or neither."""

    translator: Name | None = None
    """A translation model to learn from: T5, Marian, M2M-100, NLLB or a dkd export, by hub name or folder."""
    back_translator: Name | None = None
    """The model that translates `data.back_translate`. Unset: `teacher.translator`."""
    prefix: str | None = None
    """The text, which may be empty, to put before each sentence if the `translator`'s files name no languages."""
    beam: Count = 4
    """The beam size of the teachers' translations, for training and for the teacher's own scores."""
    quantize: Literal["int8"] | None = "int8"
    """The type in which CTranslate2 runs a translating teacher on a CPU. `null`: fp32."""
    top_k: Whole | None = 8
    """How many of the likeliest next tokens are stored exactly for `loss.kd`. `null` stores all."""
    tail_samples: Count = 8
    """How many tokens are drawn from outside the top k, so that `loss.kd` is unbiased."""
    model: Name | None = "sentence-transformers/clip-ViT-B-32-multilingual-v1"
    """The text encoder for NST, by hub name or folder; `seeded`; or `null` for none."""
    encoder_only: bool = False
    """Let `teacher.model` be a translation model whose decoder nothing uses."""
    embedding: str | None = Field(default="google-bert/bert-base-multilingual-cased", min_length=1)
    """The model whose embedding students start from. It needs the teacher's vocabulary; `null` is the teacher."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """What the teacher computes in: `fp32`, or `bf16`, which is quicker where the hardware has it."""
    batch_tokens: Count = 2048
    """The number of tokens in one of the teacher's batches on one rank, padding included."""
    seeded: SeededTeacher = SeededTeacher()


class TranslationCacheConfig(BaseCache):
    """The keys under `cache`."""

    store: Literal["embeddings", "matrices", "text"] = "embeddings"
    """What to store: the teacher's token `embeddings`, the far smaller `matrices` that NST needs, or only `text`."""


class TranslationStudentConfig(Section):
    """The keys under `student`, which is a Transformer with an encoder and a decoder."""

    width: Count = 512
    """The size of the embedding and of every layer."""
    layers: Count = 6
    """The number of layers in the encoder, and by default in the decoder too."""
    decoder_layers: Count | None = None
    """The number of layers in the decoder, if it differs. One or two layers translate much faster."""
    vocabulary_size: Annotated[int, Field(ge=400)] | None = None
    """Train a BPE vocabulary of this size. Unset: a teacher's pieces, and 8,000 where there is none to take."""
    trim_vocabulary: bool = True
    """Keep only those of the translator's pieces that the training text has. This applies with `loss.kd`."""
    start: Folder | None = None
    """An earlier export, or its run, whose weights and tokenizer the student starts from."""
    heads: Count = 8
    """The number of attention heads."""
    feed_forward: Count = 2048
    """The inner size of the feed-forward blocks."""
    dropout: Fraction = 0.1
    """The dropout rate on the embedding, and on each block's output."""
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
    """A [baseline](../guides/baselines.md) that reads `bank` images, found by `sentence` or `phrase`, or `given`."""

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
    """The keys under `bank`, which describe the images that a student with `student.retrieval` reads."""

    images: Name = "images"
    """The folder of photographs for `student.retrieval`. It and the files below are found from `data.root`."""
    features: list[Name] = Field(default=[])
    """Stored features in place of photographs: bottom-up TSV files, or one folder that `dkd data features` wrote."""
    captions: Name | None = None
    """A table with the columns `image` and `caption`. Unset: the training sources, with their `own_images`."""
    own_images: SplitPattern = "{split}.images"
    """The file that names each sentence's own image, one a line. The scored splits' images are not in the bank."""
    given: SplitPattern = "{split}.given"
    """The file that `given` retrieval reads. It has a line for each sentence, with tabs between its images."""
    extractor: Name = RESNET
    """A ResNet or a DETR that computes the photographs' features; or `seeded`."""
    retrieved: Count = 5
    """The number of images retrieved for a sentence, or of regions for a phrase."""
    phrase_encoder: Name | None = "google-bert/bert-base-uncased"
    """The text encoder with which `phrase` retrieval compares phrases. `null` compares their letters."""
    tagger: Name = "en_core_web_sm"
    """The spaCy model that finds noun phrases for `phrase` retrieval."""
    filter_steps: Count = 2000
    """The number of steps in which the cache job trains the variational filter of `phrase` retrieval."""


class TranslationLossConfig(Section):
    """The keys under `loss`, each of which is the weight of one term."""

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


class TranslationTrainConfig(BaseTrain):
    """The keys under `train`."""

    batch_tokens: Count = 4096
    """The number of tokens in the global batch, over all ranks and micro-batches, without padding."""
    nst_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of the steps over which NST's weight falls from `loss.nst` to 0. `null` keeps it constant."""
    real_only: Fraction = 0
    """The share of the steps, at the end, that train on real pairs only."""


class Decode(Section):
    """The keys under `decode`, which set the search for the student's translations."""

    beam: Count = 5
    """The export's beam size, which the final scores use."""
    validation_beam: Count = 1
    """The beam size of validations during training."""
    length_penalty: float = 1
    """A hypothesis's log-probability is divided by its length to this power."""


class TranslationRecipe(BaseRecipe):
    """A recipe of the translation task."""

    # These keys may change when a run is resumed. Most only say where something is, and the cache checks its content.
    RESUMABLE = BaseRecipe.RESUMABLE | {
        "data.corpus",
        "teacher.model",
        "teacher.embedding",
        "teacher.batch_tokens",
        "teacher.encoder_only",
        "teacher.translator",
        "teacher.back_translator",
        "bank.images",
        "bank.features",
        "bank.captions",
        "bank.own_images",
        "bank.given",
        "bank.extractor",
        "bank.phrase_encoder",
        "bank.tagger",
    }

    EARLIER_DEFAULTS = MappingProxyType({**BaseRecipe.EARLIER_DEFAULTS, "data.overlap_by": "side"})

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
        """Refuses keys of different sections that do not go together."""
        data = self.data
        teacher = self.teacher
        loss = self.loss

        if loss.nst and not teacher.model:
            raise ValueError("loss.nst needs a teacher.model. Name one, or set loss.nst=0")
        if loss.kd and not teacher.translator:
            raise ValueError("loss.kd needs a teacher.translator")
        if data.monolingual and data.generated_weight and not teacher.translator:
            raise ValueError("data.monolingual needs a teacher.translator")
        if data.back_translate and data.generated_weight and not (teacher.back_translator or teacher.translator):
            raise ValueError("data.back_translate needs a teacher.back_translator")
        if teacher.back_translator and not data.back_translate:
            raise ValueError("teacher.back_translator has nothing to translate. List some text in data.back_translate")
        if loss.kd and self.student.vocabulary_size:
            raise ValueError("loss.kd needs the translator's vocabulary; leave student.vocabulary_size unset")
        if not (data.real_weight or self.generates_pairs):
            raise ValueError("data.real_weight is 0 and no pair is generated, so there is nothing to train on")
        return self

    @model_validator(mode="after")
    def _check_retrieval(self) -> Self:
        """Refuses what a student that retrieves images cannot do."""
        if not self.student.retrieval:
            return self

        if self.data.hub:
            raise ValueError("student.retrieval reads its images from a folder; set data.root in place of data.hub")
        if self.student.bidirectional:
            raise ValueError("student.retrieval finds images for the source language; set student.bidirectional=false")
        if self.train.fixed_shapes or self.train.cuda_graphs:
            raise ValueError("student.retrieval has no fixed shapes; unset train.fixed_shapes and train.cuda_graphs")
        if not (self.loss.ce or self.loss.kd):
            raise ValueError("only the decoder reads the images of student.retrieval; set loss.ce above 0")
        if self.student.retrieval == "given" and (self.data.corpora or self.generates_pairs):
            raise ValueError(
                "student.retrieval=given has images for data.train alone; unset data.corpora, and set "
                "data.generated_weight=0"
            )
        return self

    @property
    def generates_pairs(self) -> bool:
        """Whether a teacher translates any text into further training pairs."""
        has_text_to_translate = self.teacher.translator or self.data.back_translate
        return bool(self.data.generated_weight and has_text_to_translate)

    @property
    def learns_from_translator(self) -> bool:
        """Whether the student learns from `teacher.translator`, by its translations or by its distributions."""
        return bool(self.teacher.translator and (self.data.generated_weight or self.loss.kd))

    def affects_evaluation(self, key: str) -> bool:
        """Returns whether `dkd evaluate` uses this recipe key, and so lets the user override it."""
        if key.startswith("data."):
            name = key.split(".")[1]
            finds_files = name in ("root", "corpus", "hub", "revision", "subset", "files", "layout")
            return finds_files or name in ("source", "target", "validation", "test", "holdout", "columns")
        if key.startswith("bank."):
            name = key.split(".")[1]
            return name in ("images", "features", "own_images", "given")
        if key == "decode.validation_beam":
            return False
        return super().affects_evaluation(key)
