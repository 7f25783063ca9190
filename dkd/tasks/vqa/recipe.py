"""The recipe keys of the VQA task."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dkd.codemix.settings import Codemix, Translate
from dkd.config import recipe as base
from dkd.config.recipe import (
    LAYOUT,
    RESNET,
    SEEDED,
    Count,
    Folder,
    Fraction,
    Language,
    Name,
    Positive,
    Section,
    Weight,
    Whole,
)
from dkd.tasks.vqa.data.questions.column_names import Role
from dkd.tasks.vqa.data.questions.languages import ENGLISH

TRAIN, VALIDATION = "train", "val"
PSEUDO_LABELLED = "accuracy_with_pseudo_labels"
"""The score that takes the teacher's answer for the gold one, where a question has none."""
Architecture = Literal["lxmert", "visualbert", "vl-bert", "blip"]
Pattern = Annotated[str, Field(pattern=r"\{language\}")]
TEACHER_LAYOUT = frozenset(f"teacher.{key}" for key in LAYOUT)
"""The keys of the teacher's training that do not make it another teacher."""


class VqaDataConfig(base.Data):
    corpus: Literal["sample", "xgqa", "vqa1", "vqa2"] | None = None
    """Where `data.root` is unset: `sample`, `xgqa`, `vqa1` or `vqa2`, which dkd gets and keeps under `data/`."""
    train: list[Name] = Field(default=["train.en.jsonl"], min_length=1)
    """The training questions, with any annotation files. Like all files here: from the root, gzipped or not."""
    test: list[Name] = Field(default=["test.en.jsonl"])
    """The same for the test set; `[]` for none."""
    validation: list[Name] = Field(default=[])
    """The same for a validation set of your own. Empty: `holdout` takes one from the training questions."""
    split_by: Literal["image", "question"] = "image"
    """`image`: no split has another's images. `question`: keep the files' own splits, though they share images."""
    columns: dict[Role, Name] = Field(default={})
    """Your files' names for their columns, as `data.columns.image=photo`. See [Your own data](data.md#columns)."""
    test_name: base.SplitName = "test"
    """What the test set is called in results and predictions."""
    languages: list[Language] = Field(default=[ENGLISH], min_length=1)
    """The languages, or mixes such as `en-hi`, to train on and to score."""
    zero_shot: list[Language] = Field(default=[])
    """Languages to score, and not to train on."""
    train_translations: Pattern = "train.{language}.jsonl"
    """The training questions in each language but English."""
    test_translations: Pattern = "test.{language}.jsonl"
    """The test questions in each language but English."""
    validation_translations: Pattern | None = None
    """The questions of `validation` in each language but English. Unset: they are in `train_translations`."""
    complete: list[Language] = Field(default=[])
    """Languages whose training file has only some of the questions, and whose others `translate.model` translates."""
    made: Folder | None = None
    """Where dkd keeps the questions that it makes for a language with no file. Unset: inside the cache's folder."""
    holdout: Annotated[float, Field(gt=0, le=1)] = 0.05
    """The share of the training images that is held out for validation; at least one."""
    holdout_from: Name | None = None
    """A question file. If set, `holdout` is a share of its images, and is drawn from those."""
    regions: list[Name] = Field(default=[])
    """Bottom-up TSV files, or one folder that `dkd data features` wrote. Empty: compute them from `images`."""
    regions_kind: Name = "bottom-up"
    """What made the TSV files' features. A student answers only from features of its own kind."""
    images: Name = "images"
    """The folder of photographs. A question names one by its id, or by its path in this folder."""
    extractor: Name = RESNET
    """A ResNet for a grid of regions, or a DETR for its objects; or `seeded`. A `blip` student has its own."""
    answers: Name | None = None
    """The answer list: a JSON list, a JSON object of places, or a line each. Unset: see [Teachers](vqa.md#teachers)."""
    answer_count: Count = 1
    """Without that file: how many training questions must have an answer for it to be listed."""
    max_words: Count = 20
    """A longer question is cut to this many words, and counted."""

    @property
    def scored(self) -> list[str]:
        return [*self.languages, *self.zero_shot]

    @property
    def image_files(self) -> list[str]:
        """The files of stored regions, or else the folder of photographs."""
        return self.regions or [self.images]

    def score_names(self, languages: list[str] | None = None) -> list[str]:
        """The validation scores that these languages give; by default all that are scored."""
        languages = self.scored if languages is None else languages
        outside = ["accuracy_outside_english"] if languages != [ENGLISH] else []
        return ["accuracy_trained", "accuracy", *outside, *(f"by_language.{one}.accuracy" for one in languages)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.root is None and self.corpus is None:
            raise ValueError("set data.root to the folder that holds the questions")
        if self.test_name in (TRAIN, VALIDATION):
            raise ValueError(f"data.test_name cannot be {self.test_name}, which is another split's name")
        if self.validation and self.holdout_from:
            raise ValueError("data.holdout_from has no effect beside data.validation; set one of them")
        if self.validation_translations and not self.validation:
            raise ValueError("data.validation_translations needs data.validation")
        if twice := [language for language in self.scored if self.scored.count(language) > 1]:
            raise ValueError(f"{twice[0]} is listed twice in data.languages and data.zero_shot")
        return self


class VqaCacheConfig(base.Cache):
    shard_size: Count = 128
    """Images in each shard."""
    text_states: bool = False
    """Store the output of the student's text encoder too, so that training never runs it. It must be wholly frozen."""


class VqaTrainConfig(base.Train):
    batch_size: Count = 32
    """Examples in the global batch. An example is one question in one language."""
    examples_per_image: Count = 4
    """The most examples in a batch that share an image. Sharing saves work, and too much harms learning."""


class TeacherTrain(VqaTrainConfig):
    @model_validator(mode="before")
    @classmethod
    def _four_epochs(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values if values.get("steps") or values.get("epochs") else values | {"epochs": 4}


class SeededLxmert(Section):
    width: Count = 768
    """Of the random LXMERT that `teacher.model=seeded` builds."""
    heads: Count = 12
    """Its attention heads."""
    feed_forward: Count = 3072
    """The inner size of its feed-forward blocks."""
    language_layers: Whole = 9
    """Layers of its language encoder."""
    object_layers: Whole = 5
    """Layers of its object encoder."""
    cross_layers: Count = 5
    """Its cross-modal layers."""
    pretrained_embedding: bool = True
    """Start from the embedding of `teacher.tokenizer`, where that is set, projected by PCA."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"teacher.seeded.width ({self.width}) must be a multiple of its heads ({self.heads})")
        return self


class VqaTeacherConfig(Section):
    model: Name = "unc-nlp/lxmert-base-uncased"
    """An LXMERT, a BLIP or any image-text-to-text model, by hub name or folder; or `seeded` or `seeded-blip`."""
    tokenizer: Name | None = None
    """The model whose tokenizer it takes. Unset: its own; a seeded one reads bytes."""
    fine_tune: bool = True
    """Train an LXMERT on the English questions first. Otherwise it is used as it is, like every other teacher."""
    prompt: Annotated[str, Field(pattern=r"\{question\}")] = "{question} Answer with one word or a short phrase."
    """What an image-text-to-text model is asked."""
    check_accuracy: bool = True
    """Stop if an unchanged teacher scores as if the answers' language or list, or the features, were wrong."""
    output: Folder | None = None
    """The folder of that run. Unset: inside the cache's, named after the teacher's settings."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1
    """Seeds the teacher and its training, so that students of any `seed` share it."""
    dropout: Fraction = 0.1
    """Dropout in that training."""
    answer_embedding: Name | None = None
    """As `student.answer_embedding`, for that training."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """What the teacher computes in for the cache."""
    batch_size: Count = 256
    """Questions in each of a rank's batches, in the cache job."""
    seeded: SeededLxmert = SeededLxmert()
    train: TeacherTrain = TeacherTrain()


class BlipStudentConfig(Section):
    bridge_width: Count = 512
    """Of the transformer layer between the text encoder and BLIP's layers."""
    bridge_steps: Whole = 750
    """Steps in which the bridge first learns BLIP's word embeddings from English text, in the cache job."""
    layers: Count | None = None
    """Keep only so many of the question encoder's layers, evenly spaced. Unset: all."""
    layers_trained: Whole = 0
    """How many of its top layers train."""
    decoder_layers: Count | None = None
    """Keep only so many of the answer decoder's layers, evenly spaced. Unset: all."""
    decoder_layers_trained: Whole = 0
    """How many of its top layers train."""
    patch_grid: Count | None = None
    """Average the patches into a grid with so many on a side. Unset: BLIP's own 24."""


class VqaStudentConfig(Section):
    architecture: Architecture = "lxmert"
    """`lxmert`; `blip`, with BLIP's own layers; or the baselines `visualbert` and `vl-bert`, on `text_encoder`."""
    checkpoint: Name | None = None
    """A BLIP to start from in place of the teacher; or a VisualBERT or a VL-BERT's file, made from `text_encoder`."""
    start: Literal["objects", "base"] = "objects"
    """`objects`: the teacher's object encoder, and new cross-modal layers and head. `base`: all of `teacher.model`."""
    text_encoder: Name | None = "google-bert/bert-base-multilingual-cased"
    """A BERT, DistilBERT, RoBERTa or XLM-R; or `seeded`. `null`: LXMERT's own, which needs `start=base`."""
    text_layers: Count | None = None
    """Keep only the first so many of its layers. Unset: all."""
    text_layers_trained: Whole | None = 4
    """How many of its top layers train. `null`: all, and the embedding."""
    object_layers_trained: Whole | None = 2
    """The same for the object encoder."""
    dropout: Fraction = 0.1
    """On the states and the attention of every layer that trains."""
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
        elif self.blip != BlipStudentConfig():
            raise ValueError("the keys under student.blip need student.architecture=blip")
        elif self.checkpoint and (not self.is_single_stream or self.text_layers):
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
        """`start`, which says something only of an LXMERT."""
        return self.start if self.architecture == "lxmert" else None


class VqaLossConfig(Section):
    cls: Weight = 1
    """The weight of the MSE of the CLS states."""
    object: Weight = 1
    """The weight of the MSE of the CLS token's raw scores for the regions."""
    pred: Weight = 1
    """The weight of the loss against the teacher's answer probabilities."""
    nll: Weight = 1
    """The weight of the loss against the gold scores."""
    cls_layers: list[Count] = Field(default=[1, 4])
    """The cross-modal layers of `cls`, counted from 1; `[]` is all."""
    cls_heads: list[Count] = Field(default=[1, 4, 5])
    """Its heads. Head j is the j-th slice of the state."""
    object_layers: list[Count] = Field(default=[])
    """The cross-modal layers of `object`."""
    object_heads: list[Count] = Field(default=[])
    """Its heads."""
    languages: dict[Language, Positive] = Field(default={})
    """A weight for all the terms of a language's examples, as `loss.languages.de=2`. Any other language has 1."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.pred or self.nll):
            raise ValueError("loss.pred and loss.nll are both 0, so nothing would train the answer head")
        return self

    def weights(self) -> dict[str, float]:
        return {term: weight for term in ("cls", "object", "pred", "nll") if (weight := getattr(self, term))}

    def refuse_out_of_range(self, layers: int, heads: int) -> None:
        for term in {"cls", "object"} & self.weights().keys():
            for kind, last in (("layers", layers), ("heads", heads)):
                if max(chosen := getattr(self, f"{term}_{kind}"), default=0) > last:
                    raise ValueError(
                        f"loss.{term}_{kind} has {max(chosen)}, and the teacher has {last} cross-modal {kind}. "
                        f"Choose from 1 to {last}"
                    )


class VqaRecipe(base.Recipe):
    RESUMABLE = (
        base.Recipe.RESUMABLE
        | {f"data.{key}" for key in ("corpus", "train", "test", "train_translations", "test_translations")}
        | {f"data.{key}" for key in ("holdout_from", "regions", "images", "extractor", "answers", "complete", "made")}
        | {f"translate.{key}" for key in Translate.model_fields}
        | {f"codemix.{key}" for key in Codemix.model_fields}
        | {"data.validation", "data.validation_translations"}
        | {"teacher.output", "teacher.batch_size", "teacher.check_accuracy", *TEACHER_LAYOUT}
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
    def _check(self) -> Self:
        if strangers := [language for language in self.loss.languages if language not in self.data.languages]:
            raise ValueError(f"loss.languages has {strangers[0]}, which is not in data.languages")
        if self.data.complete and not self.translate.model:
            raise ValueError("data.complete needs a translate.model. Set one, or set data.complete=[]")
        if mixes := [language for language in self.data.complete if language.partition("-")[0] == ENGLISH]:
            raise ValueError(f"data.complete has {mixes[0]}, which is not translated. List the other language of a mix")
        if self.cache.text_states and (self.student.text_encoder is None or self.student.text_layers_trained != 0):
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
        if self.blip and (self.cache.text_states or self.data.extractor != RESNET):
            raise ValueError(
                "a blip student has BLIP's image encoder, and reads two layers of its text encoder. Leave "
                "data.extractor and cache.text_states unset, or start from the recipe vqa/photos"
            )
        if self.blip not in (None, self.teacher.model) and (self.loss.cls or self.loss.object):
            raise ValueError(
                "loss.cls and loss.object compare the teacher's layers with the student's copy of them. Set both to 0, "
                "or leave student.checkpoint unset"
            )
        return self

    @property
    def blip(self) -> str | None:
        """The BLIP that the student inherits its layers from."""
        return self.student.checkpoint or self.teacher.model if self.student.architecture == "blip" else None

    @property
    def extractor(self) -> str:
        return self.blip or self.data.extractor

    @property
    def teacher_adds_answers(self) -> bool:
        """To the answer list. It does so for a baseline too, which then has the same list."""
        return self.train.metric == PSEUDO_LABELLED and not (self.data.answers or self.teacher.fine_tune)

    @property
    def has_pseudo_labels(self) -> bool:
        """Whether validation has the teacher's answers."""
        return self.train.metric == PSEUDO_LABELLED and self.needs_teacher

    def affects_evaluation(self, key: str) -> bool:
        if key in ("data.answers", "data.answer_count"):  # The export has its own list.
            return False
        return key in ("train.precision", "cache.dtype") or super().affects_evaluation(key)

    @property
    def needs_teacher(self) -> bool:
        return self.student.starts_from == "objects" or self.loss.weights().keys() != {"nll"}
