"""The recipe keys of the VQA task. Each key's docstring is its description in the manual."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dkd.api import (
    LAYOUT_KEYS,
    SEEDED,
    BaseCache,
    BaseRecipe,
    BaseTrain,
    CorpusData,
    Count,
    Folder,
    Fraction,
    LanguageTag,
    Name,
    Positive,
    Section,
    SplitName,
    Weight,
    Whole,
)
from dkd.codemix.settings import Codemix, Translate
from dkd.images.model_names import RESNET
from dkd.tasks.vqa.data.questions.column_names import Role
from dkd.tasks.vqa.data.questions.languages import ENGLISH

# The names of two splits. The third is named by `data.test_name`.
TRAIN = "train"
VALIDATION = "val"

DEFAULT_TRAIN = ["train.en.jsonl"]
DEFAULT_TEST = ["test.en.jsonl"]

PSEUDO_LABELLED = "accuracy_with_pseudo_labels"
"""The score that takes the teacher's answer for the gold one, where a question has none."""
TEACHER_LAYOUT = frozenset(f"teacher.{key}" for key in LAYOUT_KEYS)
"""The keys that say how the teacher's training is spread over devices. They are no part of its identity."""

Architecture = Literal["lxmert", "visualbert", "vl-bert", "blip"]
LanguagePattern = Annotated[str, Field(pattern=r"\{language\}")]
"""A file's name, in which `{language}` stands for a language's code."""
_DEFAULT_TEACHER_EPOCHS = 4


class VqaDataConfig(CorpusData):
    """The keys under `data`."""

    corpus: Literal["sample", "xgqa", "vqa1", "vqa2"] | None = None
    """The corpus that dkd gets and keeps under `data/` if `data.root` is unset: `sample`, `xgqa`, `vqa1` or `vqa2`."""
    train: list[Name] = Field(default=DEFAULT_TRAIN, min_length=1)
    """The training questions, with any annotations: [files, globs or splits](../guides/vqa.md#published-data-sets)."""
    test: list[Name] = Field(default=DEFAULT_TEST)
    """The test questions, named as in `data.train`. `[]` means that there is no test set."""
    validation: list[Name] = Field(default=[])
    """The validation questions. Empty: the data set's own split, or else `data.holdout` takes some from training."""
    split_by: Literal["image", "question"] = "image"
    """What two splits must not share. `image`: an image. `question`: only a question, which keeps the files' splits."""
    columns: dict[Role, Name] = Field(default={})
    """Your names for the columns, as `data.columns.image=photo`. See [Your own data](../guides/data.md#columns)."""
    test_name: SplitName = "test"
    """The name of the test set in results and predictions."""
    languages: list[LanguageTag] = Field(default=[ENGLISH], min_length=1)
    """The languages, or mixes such as `en-hi`, to train on and to score."""
    zero_shot: list[LanguageTag] = Field(default=[])
    """The languages to score without training on them."""
    train_translations: LanguagePattern = "train.{language}.jsonl"
    """The file of the training questions in each language but English."""
    test_translations: LanguagePattern = "test.{language}.jsonl"
    """The file of the test questions in each language but English."""
    validation_translations: LanguagePattern | None = None
    """The file of `data.validation` in each language but English. Unset: they are in `data.train_translations`."""
    complete: list[LanguageTag] = Field(default=[])
    """The languages whose training file has only some of the questions. `translate.model` translates the others."""
    made: Folder | None = None
    """The folder for the questions that dkd generates for a language with no file. Unset: `made/` in the cache."""
    holdout: Annotated[float, Field(gt=0, le=1)] | Literal["auto"] = 0.05
    """The share of the training images that is held out for validation, or `auto`. At least one image is."""
    holdout_from: Name | None = None
    """A question file. If it is set, only its images are held out, and `data.holdout` is a share of those."""
    regions: list[Name] = Field(default=[])
    """Stored features: bottom-up TSV files, or a folder from `dkd data features`. Empty: extract from `data.images`."""
    regions_kind: Name = "bottom-up"
    """A name for what made the TSV files' features. A student answers only from features of its own kind."""
    images: Name = "images"
    """The folder of photographs. A question names one by its id, or by its path in this folder."""
    extractor: Name = RESNET
    """What finds regions: a ResNet (a grid), a DETR (objects) or `seeded` (random weights). `blip` has its own."""
    answers: Name | None = None
    """A file of answers: a JSON list or index, or a line each. Unset: see [Teachers](../guides/vqa.md#teachers)."""
    answer_count: Count = 1
    """The fewest training questions that must have an answer for it to be listed, if `data.answers` is unset."""
    max_words: Count = 20
    """The most words in a question. A longer one is cut, and counted."""

    @model_validator(mode="before")
    @classmethod
    def _let_hub_replace_corpus(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("hub"):
            return values | {"corpus": None}
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.root is None and self.corpus is None and self.hub is None:
            raise ValueError("set data.root to the folder that holds the questions, or data.hub to a data set")
        if self.test_name in (TRAIN, VALIDATION):
            raise ValueError(f"data.test_name cannot be {self.test_name}, which is another split's name")
        for name in self.other_corpora:
            if name in (*self.train, *self.validation, *self.test):
                raise ValueError(f"data.corpora has {name}, which is also in data.train, data.validation or data.test")
        if self.validation and self.holdout_from:
            raise ValueError("data.holdout_from has no effect beside data.validation; set one of them")
        if self.validation_translations and not self.validation:
            raise ValueError("data.validation_translations needs data.validation")
        for language in self.scored:
            if self.scored.count(language) > 1:
                raise ValueError(f"{language} is listed twice in data.languages and data.zero_shot")
        return self

    @property
    def other_corpora(self) -> list[str]:
        """The names in `data.corpora`, in order, apart from `train`, which gives the weight of `data.train`."""
        return sorted(self.corpora.keys() - {TRAIN})

    @property
    def scored(self) -> list[str]:
        """The languages that are scored: those that are trained on, and then the zero-shot ones."""
        return [*self.languages, *self.zero_shot]

    @property
    def image_files(self) -> list[str]:
        """The files of stored regions, or else the folder of photographs."""
        return self.regions or [self.images]

    def score_names(self, languages: list[str] | None = None) -> list[str]:
        """Returns the names of the validation scores that these languages give. By default, all scored ones count."""
        if languages is None:
            languages = self.scored
        names = ["accuracy_trained", "accuracy"]
        if languages != [ENGLISH]:
            names.append("accuracy_outside_english")
        return names + [f"by_language.{language}.accuracy" for language in languages]


class VqaCacheConfig(BaseCache):
    """The keys under `cache`."""

    shard_size: Count = 128
    """The number of images in each shard."""
    text_states: bool = False
    """Store the output of the student's text encoder too, so that training never runs it. It must be wholly frozen."""


class VqaTrainConfig(BaseTrain):
    """The keys under `train`."""

    batch_size: Count = 32
    """The number of examples in the global batch. An example is one question in one language."""
    examples_per_image: Count = 4
    """The most examples in a batch that share an image. Sharing saves work, and too much of it harms learning."""


class TeacherTrain(VqaTrainConfig):
    """The keys under `teacher.train`. Unlike a student's, this training has a default length."""

    @model_validator(mode="before")
    @classmethod
    def _set_default_length(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("steps") or values.get("epochs"):
            return values
        return values | {"epochs": _DEFAULT_TEACHER_EPOCHS}


class SeededLxmert(Section):
    """The keys under `teacher.seeded`, which give the shape of a random LXMERT."""

    width: Count = 768
    """The hidden size of the random LXMERT that `teacher.model=seeded` builds."""
    heads: Count = 12
    """The number of attention heads in each layer."""
    feed_forward: Count = 3072
    """The inner size of each feed-forward block."""
    language_layers: Whole = 9
    """The number of layers in the language encoder."""
    object_layers: Whole = 5
    """The number of layers in the object encoder."""
    cross_layers: Count = 5
    """The number of cross-modal layers."""
    pretrained_embedding: bool = True
    """Start from the embedding of `teacher.tokenizer`, where that is set, projected by PCA."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"teacher.seeded.width ({self.width}) must be a multiple of its heads ({self.heads})")
        return self


class VqaTeacherConfig(Section):
    """The keys under `teacher`."""

    model: Name = "unc-nlp/lxmert-base-uncased"
    """An LXMERT, BLIP or image-text-to-text model, by hub name or folder. `seeded`, `seeded-blip`: random weights."""
    tokenizer: Name | None = None
    """The model whose tokenizer the teacher takes. Unset: its own, or bytes for a teacher with random weights."""
    fine_tune: bool = True
    """Fine-tune an LXMERT on the English questions first. No other kind of teacher can be fine-tuned."""
    prompt: Annotated[str, Field(pattern=r"\{question\}")] = "{question} Answer with one word or a short phrase."
    """The prompt of an image-text-to-text model, in which `{question}` stands for the question."""
    check_accuracy: bool = True
    """Stop if a teacher that is not fine-tuned scores as if the answers' language or list, or features, were wrong."""
    output: Folder | None = None
    """The folder of the run that fine-tunes the teacher. Unset: inside the cache, named after its settings."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1
    """The seed of the teacher and of its training. Students of any `seed` therefore share one teacher."""
    dropout: Fraction = 0.1
    """The dropout rate in the teacher's fine-tuning."""
    answer_embedding: Name | None = None
    """The text encoder that starts the teacher's answer head, as `student.answer_embedding` does the student's."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """The precision in which the teacher computes the cache: `fp32` or `bf16`."""
    batch_size: Count = 256
    """The number of questions in each of a rank's batches, in the cache job."""
    seeded: SeededLxmert = SeededLxmert()
    train: TeacherTrain = TeacherTrain()


class BlipStudentConfig(Section):
    """The keys under `student.blip`."""

    bridge_width: Count = 512
    """The hidden size of the bridge, which is a transformer layer between the text encoder and BLIP's layers."""
    bridge_steps: Whole = 750
    """The steps in which the bridge first learns BLIP's word embeddings from English text, in the cache job."""
    layers: Count | None = None
    """Keep only this many of the question encoder's layers, evenly spaced. Unset: all."""
    layers_trained: Whole = 0
    """The number of the question encoder's top layers that train."""
    decoder_layers: Count | None = None
    """Keep only this many of the answer decoder's layers, evenly spaced. Unset: all."""
    decoder_layers_trained: Whole = 0
    """The number of the answer decoder's top layers that train."""
    patch_grid: Count | None = None
    """Average the image's patches into a grid with this many on a side. Unset: BLIP's own 24."""


class VqaStudentConfig(Section):
    """The keys under `student`."""

    architecture: Architecture = "lxmert"
    """The network: `lxmert`; `blip`, with BLIP's own layers; or the baselines `visualbert` and `vl-bert`."""
    checkpoint: Name | None = None
    """A BLIP to start from in place of the teacher; or a VisualBERT or a VL-BERT's file, made from `text_encoder`."""
    start: Literal["objects", "base"] = "objects"
    """What an LXMERT starts from. `objects`: only the teacher's object encoder. `base`: all of `teacher.model`."""
    text_encoder: Name | None = "google-bert/bert-base-multilingual-cased"
    """A BERT, DistilBERT, RoBERTa or XLM-R; or `seeded` (random weights). `null`: LXMERT's own, with `start=base`."""
    text_layers: Count | None = None
    """Keep only this many of the text encoder's first layers. Unset: all."""
    text_layers_trained: Whole | None = 4
    """The number of the text encoder's top layers that train. `null`: all of them, and the embedding."""
    object_layers_trained: Whole | None = 2
    """The number of the object encoder's top layers that train. `null`: the whole encoder."""
    dropout: Fraction = 0.1
    """The dropout rate on the hidden states and the attention of every layer that trains."""
    answer_embedding: Name | None = None
    """A text encoder whose embedding of each answer's words starts the head's last layer. It helps with little data."""
    blip: BlipStudentConfig = BlipStudentConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.text_encoder is None and (self.start != "base" or self.text_layers):
            raise ValueError("student.text_encoder=null needs student.start=base, and student.text_layers unset")
        if self.architecture != "lxmert" and self.text_encoder is None:
            raise ValueError(f"student.architecture={self.architecture} needs a BERT as student.text_encoder")

        if self.architecture == "blip":
            if self.answer_embedding:
                raise ValueError("a blip student's head starts from BLIP's own. Leave student.answer_embedding unset")
            return self

        if self.blip != BlipStudentConfig():
            raise ValueError("the keys under student.blip need student.architecture=blip")
        if self.checkpoint and (not self.is_single_stream or self.text_layers):
            raise ValueError(
                "student.checkpoint needs student.architecture=visualbert or vl-bert with student.text_layers unset, "
                "or blip"
            )
        return self

    @property
    def is_single_stream(self) -> bool:
        """Whether one BERT reads both the words and the regions."""
        return self.architecture in ("visualbert", "vl-bert")

    @property
    def starts_from(self) -> str | None:
        """The value of `start` for an LXMERT, and None for the other architectures, which ignore that key."""
        return self.start if self.architecture == "lxmert" else None


class VqaLossConfig(Section):
    """The keys under `loss`."""

    cls: Weight = 1
    """The weight of the MSE between the student's and the teacher's CLS states."""
    object: Weight = 1
    """The weight of the MSE between their CLS tokens' raw attention scores for the regions."""
    pred: Weight = 1
    """The weight of the loss against the teacher's answer probabilities."""
    nll: Weight = 1
    """The weight of the loss against the gold scores."""
    cls_layers: list[Count] = Field(default=[1, 4])
    """The cross-modal layers that `loss.cls` compares, counted from 1. `[]` means all."""
    cls_heads: list[Count] = Field(default=[1, 4, 5])
    """The heads that `loss.cls` compares, counted from 1. Head j is the j-th slice of the state. `[]` means all."""
    object_layers: list[Count] = Field(default=[])
    """The cross-modal layers that `loss.object` compares, counted from 1. `[]` means all."""
    object_heads: list[Count] = Field(default=[])
    """The heads that `loss.object` compares, counted from 1. `[]` means all."""
    languages: dict[LanguageTag, Positive] = Field(default={})
    """A weight for all the terms of a language's examples, as `loss.languages.de=2`. Any other language has 1."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.pred or self.nll):
            raise ValueError("loss.pred and loss.nll are both 0, so nothing would train the answer head")
        return self

    def weights(self) -> dict[str, float]:
        """Returns the weight of each term that is on."""
        weights = {"cls": self.cls, "object": self.object, "pred": self.pred, "nll": self.nll}
        return {term: weight for term, weight in weights.items() if weight}

    def refuse_out_of_range(self, layers: int, heads: int) -> None:
        """Raises `ValueError` if a term that is on names a layer or a head beyond the teacher's numbers of them."""
        if self.cls:
            _check_choice("cls", "layers", self.cls_layers, layers)
            _check_choice("cls", "heads", self.cls_heads, heads)
        if self.object:
            _check_choice("object", "layers", self.object_layers, layers)
            _check_choice("object", "heads", self.object_heads, heads)


def _check_choice(term: str, kind: str, chosen: list[int], num_available: int) -> None:
    """Refuses a layer or head in `chosen`, counted from 1, that is above `num_available`.

    `term` and `kind` name the recipe key for the message: `cls` and `layers` stand for `loss.cls_layers`.
    """
    if max(chosen, default=0) > num_available:
        raise ValueError(
            f"loss.{term}_{kind} has {max(chosen)}, and the teacher has {num_available} cross-modal {kind}. "
            f"Choose from 1 to {num_available}"
        )


_DATA_KEYS_THAT_ONLY_FEED_THE_CACHE = (
    "corpus",
    "hub",
    "revision",
    "subset",
    "files",
    "layout",
    "train",
    "validation",
    "test",
    "train_translations",
    "validation_translations",
    "test_translations",
    "complete",
    "made",
    "holdout_from",
    "regions",
    "images",
    "extractor",
    "answers",
)
"""A run may resume with other values of these, since the cache's fingerprint shows whether the data is the same."""


class VqaRecipe(BaseRecipe):
    """A recipe that has `task: vqa`."""

    RESUMABLE = (
        BaseRecipe.RESUMABLE
        | {f"data.{key}" for key in _DATA_KEYS_THAT_ONLY_FEED_THE_CACHE}
        | {f"translate.{key}" for key in Translate.model_fields}
        | {f"codemix.{key}" for key in Codemix.model_fields}
        | {"teacher.output", "teacher.batch_size", "teacher.check_accuracy"}
        | TEACHER_LAYOUT
    )

    data: VqaDataConfig
    translate: Translate = Translate()
    codemix: Codemix = Codemix()
    teacher: VqaTeacherConfig = VqaTeacherConfig()
    cache: VqaCacheConfig = VqaCacheConfig()
    student: VqaStudentConfig = VqaStudentConfig()
    loss: VqaLossConfig = VqaLossConfig()
    train: VqaTrainConfig

    @model_validator(mode="after")
    def _check_languages(self) -> Self:
        for language in self.loss.languages:
            if language not in self.data.languages:
                raise ValueError(f"loss.languages has {language}, which is not in data.languages")

        if self.data.complete and not self.translate.model:
            raise ValueError("data.complete needs a translate.model. Set one, or set data.complete=[]")
        for language in self.data.complete:
            if language.partition("-")[0] == ENGLISH:
                raise ValueError(
                    f"data.complete has {language}, which is not translated. List the other language of a mix"
                )
        return self

    @model_validator(mode="after")
    def _check_student(self) -> Self:
        has_frozen_text_encoder = self.student.text_encoder is not None and self.student.text_layers_trained == 0
        if self.cache.text_states and not has_frozen_text_encoder:
            raise ValueError(
                "cache.text_states needs a student.text_encoder with student.text_layers_trained=0. To train its "
                "layers, set cache.text_states=false"
            )
        if self.student.is_single_stream and (self.loss.cls or self.loss.object or self.cache.text_states):
            raise ValueError(
                f"a {self.student.architecture} has no cross-modal layers and no text encoder of its own. Set "
                "loss.cls=0, loss.object=0 and cache.text_states=false"
            )
        if self.teacher.model == SEEDED:
            self.loss.refuse_out_of_range(self.teacher.seeded.cross_layers, self.teacher.seeded.heads)
        return self

    @model_validator(mode="after")
    def _check_blip(self) -> Self:
        if self.blip is None:
            return self
        if self.cache.text_states or self.data.extractor != RESNET:
            raise ValueError(
                "a blip student has BLIP's image encoder, and reads two layers of its text encoder. Leave "
                "data.extractor and cache.text_states unset, or start from the recipe vqa/photos"
            )
        if self.blip != self.teacher.model and (self.loss.cls or self.loss.object):
            raise ValueError(
                "loss.cls and loss.object compare the teacher's layers with the student's copy of them. Set both to 0, "
                "or leave student.checkpoint unset"
            )
        return self

    @property
    def blip(self) -> str | None:
        """The name of the BLIP that the student inherits its layers from, or None for any other architecture."""
        if self.student.architecture != "blip":
            return None
        return self.student.checkpoint or self.teacher.model

    @property
    def extractor(self) -> str:
        """The name of the model that turns a photograph into regions."""
        return self.blip or self.data.extractor

    @property
    def needs_teacher(self) -> bool:
        """Whether the student uses the teacher, for its object encoder or for a distillation term."""
        return self.student.starts_from == "objects" or self.loss.weights().keys() != {"nll"}

    @property
    def teacher_adds_answers(self) -> bool:
        """Whether the teacher's free answers join the answer list.

        This holds even where the student does not use the teacher, so that a baseline gets the same list.
        """
        return self.train.metric == PSEUDO_LABELLED and not (self.data.answers or self.teacher.fine_tune)

    @property
    def has_pseudo_labels(self) -> bool:
        """Whether validation takes the teacher's answer where a question has no gold one."""
        return self.train.metric == PSEUDO_LABELLED and self.needs_teacher

    def affects_evaluation(self, key: str) -> bool:
        if key in ("data.answers", "data.answer_count"):  # The export has its own answer list.
            return False
        return key in ("train.precision", "cache.dtype") or super().affects_evaluation(key)
