"""Packs tiny caches, runs and a sweep, as this version writes them: python -m tests.formats.write FOLDER [NAME]...

Write a new folder for each new format version. An archive that exists never changes. `plugin` needs
examples/classify to be installed.

Each function in `WRITERS` works in an empty current folder, and returns the paths there that go into its archive.
"""

import json
import shutil
import sys
import tarfile
from contextlib import chdir
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
import transformers

from dkd.tasks.translation.data import picture_sample
from dkd.tasks.vqa.models import backbones
from tests.codemix import models
from tests.conftest import column, dkd
from tests.launching import DKD, ROOT, launch

STEPS = 4
MORE = "train.steps=6"
"""The override that makes a stored run resume for two more steps."""
COMMON = ["tracking.uri=none", f"train.steps={STEPS}"]
TINY = {
    "translation": ["student.width=8", "student.feed_forward=8", "cache.store=matrices", "data.max_tokens=24"],
    "vqa": ["teacher.seeded.width=8", "teacher.seeded.feed_forward=8"],
    "lm": ["teacher.model=./corpus/lm/teacher", "student.layers=0", "data.max_examples=32", "data.max_scored=4"],
    "retrieval": ["student.width=8", "student.feed_forward=8", "data.max_tokens=24", "train.log_every=1"],
}
SMALLER_TEACHER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
LM_VARIANTS = {"lora": ["student.lora.rank=2"], "replies": ["teacher.generate=6"]}
TRANSLATOR = [
    *("teacher.translator=./translator", "teacher.model=null", "teacher.beam=1", "teacher.top_k=3"),
    *("teacher.tail_samples=2", "data.max_pairs=40", "data.monolingual=train", "data.back_translate=train"),
    *("loss.kd=1", "loss.nst=0", "decode.beam=1"),
]
BLIP = ["student.blip.layers=1", "student.blip.decoder_layers=1", "student.blip.bridge_width=8"]
BLIP += ["student.text_encoder=./bert", "student.blip.layers_trained=0", "student.blip.decoder_layers_trained=0"]
RUNS = [*TINY, *LM_VARIANTS, "translator", "blip"]
"""The archives that hold a `cache` and a `run`."""
# These three leave cache.dir unset, so that the names of their folders are pinned too.
PLUGIN = [ROOT / "examples/classify/smoke.yaml", *COMMON, "output=run"]
TEACHER = ["vqa/smoke", *COMMON, *TINY["vqa"], "output=run", "teacher.fine_tune=true", "teacher.train.steps=3"]
SWEEP = ["sweeps/smoke", *COMMON, *TINY["translation"], "output=sweep", "trials=2", "asha.after=null"]


def anonymize(member):
    """Returns a tar member without its owner and its time."""
    return member.replace(mtime=0, uname="", gname="", uid=0, gid=0, deep=False)


def run_and_resume(*arguments):
    """Trains `run`, and writes the losses that a resumed copy of it has into `expected.json`."""
    dkd("run", *arguments, "--ranks=1").ok()
    shutil.copytree("run", "resumed")
    dkd("train", "run/recipe.yaml", "output=resumed", MORE, "--ranks=1").ok()
    Path("expected.json").write_text(json.dumps(column(Path("resumed"), "loss")))
    return ["run", "expected.json"]


def write_task(task):
    """Writes the cache and the run of a task's smoke recipe, with tiny models."""
    dkd("data", "sample", "corpus").ok()
    locations = [f"data.root=corpus/{task}", "cache.dir=cache", "output=run"]
    run = run_and_resume(f"{task}/smoke", *locations, *COMMON, *TINY[task])
    if task == "lm":  # Its student is made from the teacher.
        return ["cache", "corpus/lm/teacher", *run]
    return ["cache", *run]


def write_retrieval():
    with mock.patch.object(picture_sample, "SIZES", {"train": 12, "val": 3, "test": 3}):
        picture_sample.write(Path("corpus"))
    locations = ["data.root=corpus", "cache.dir=cache", "output=run"]
    return ["cache", *run_and_resume("translation/retrieval-smoke", *locations, *COMMON, *TINY["retrieval"])]


def shrink_teacher(folder):
    """Replaces the language model in a folder by a smaller one with random weights."""
    config = transformers.AutoConfig.from_pretrained(folder, **SMALLER_TEACHER)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def write_lm_variant(name):
    dkd("data", "sample", "corpus").ok()
    shrink_teacher("corpus/lm/teacher")

    locations = ["data.root=corpus/lm", "cache.dir=cache", "output=run"]
    run = run_and_resume("lm/smoke", *locations, *COMMON, *TINY["lm"], *LM_VARIANTS[name])
    return ["cache", "corpus/lm/teacher", *run]


def train_a_translator():
    """Trains a student for long enough to end its sentences, and leaves its export in `translator`."""
    dkd("data", "sample", "corpus").ok()
    keys = ["data.root=corpus/translation", "tracking.uri=none", "output=first", "train.steps=120"]
    dkd("run", "translation/smoke", *keys, "student.width=16", "student.feed_forward=16", "--ranks=1").ok()
    shutil.copytree("first/model", "translator")


def write_translator():
    """Writes a cache of a translator's generated pairs, both ways, and of its distributions, with a run on it."""
    train_a_translator()
    for path in Path("corpus/translation").glob("train.*"):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:40]))

    locations = ["data.root=corpus/translation", "cache.dir=cache", "output=run"]
    return ["cache", *run_and_resume("translation/smoke", *locations, *COMMON, *TINY["translation"], *TRANSLATOR)]


def write_blip():
    dkd("data", "sample", "corpus").ok()
    tokenizer = backbones.load_text_tokenizer("seeded")
    tokenizer.save_pretrained("bert")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **shape)).save_pretrained("bert")

    locations = ["data.root=corpus/vqa", "cache.dir=cache", "output=run"]
    return ["cache", "bert", *run_and_resume("vqa/smoke-blip", *locations, *COMMON, *BLIP)]


def write_ctranslate2():
    """Writes a CTranslate2 export, and its translations of `test.en` as `expected.de`."""
    train_a_translator()
    dkd("export", "first", "--format=ctranslate2", "--out=converted").ok()
    shutil.copy("corpus/translation/test.en", "test.en")
    Path("expected.de").write_text(dkd("translate", "converted", "test.en").ok().out)
    return ["converted", "test.en", "expected.de"]


def write_faulty_chats():
    """Writes a corpus and a cache for each of `CHATS`, and a LoRA run on a base model. Only dkd 0.2 gets them wrong."""
    dkd("data", "sample", "corpus").ok()
    shutil.copytree("corpus/lm/teacher", "teacher")
    shrink_teacher("teacher")
    shutil.copytree("teacher", "base")
    Path("base/generation_config.json").write_text('{"eos_token_id": 0}')

    for name, rows in CHATS.items():
        Path("chats", name).mkdir(parents=True)
        Path("chats", name, "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        dkd("cache", *chats_recipe(name), "--ranks=1").ok()
    shutil.copytree("teacher", "rewriting")
    template = Path("teacher/chat_template.jinja").read_text()
    Path("rewriting/chat_template.jinja").write_text(template.replace("{{ one.content }}", _LAST_REPLY_THINKS))
    dkd("cache", *chats_recipe("turns"), *REWRITING, "--ranks=1").ok()
    return ["teacher", "base", "rewriting", "chats", "caches", *run_and_resume(*chats_recipe("sound"), *LORA_ON_A_BASE)]


def chats_recipe(name):
    locations = [f"data.root=chats/{name}", f"cache.dir=caches/{name}", "output=run", "teacher.model=./teacher"]
    return ["lm/smoke", *locations, "data.corpus=null", "data.test=[]", "data.holdout=1", "student.layers=[]", *COMMON]


def _chat(*texts, **last_message_fields):
    """Returns a chat in which the user and the assistant take turns."""
    roles = cycle(["user", "assistant"])
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    messages[-1].update(last_message_fields)
    return {"messages": messages}


CHATS = {
    "sound": [_chat("1?", "One."), _chat("2?", "Two.", "3?", "Three."), {"prompt": "4?", "completion": "Four."}],
    "metadata": [_chat("1?", "One."), _chat("2?", "Two.", language="en")],
    "weight": [_chat("1?", "One."), _chat("2?", "Two."), _chat("3?", "Four.", weight=0)],
    "turns": [_chat("1?", "One."), _chat("2?", "Two.", "3?", "Three."), _chat("4?", "Four.", "?" * 99, "Long.")],
    "reasoning": [_chat("1?", "One."), _chat("2?", "Two.", reasoning_content="Count.")],
    "spelled": [_chat("1?", "One."), _chat("What is <|end|>?", "A token.")],
    "leak": [_chat("1?", "One."), _chat("2?", "Two."), _chat("1?", "One.", "Thanks.", "Welcome.")],
}
_LAST_REPLY_THINKS = "{{ 'Hm. ' if loop.last and one.role == 'assistant' }}{{ one.content }}"
REWRITING = ["teacher.model=./rewriting", "cache.dir=caches/rewriting", "data.max_tokens=80"]
LORA_ON_A_BASE = ["student.model=./base", "student.lora.rank=2"]


def write_faulty_translations():
    """Writes the caches of a Marian teacher that was converted wrongly, and of one given lines of two sentences."""
    models.save_tuned_marian(Path("marian"))
    Path("corpus").mkdir()
    sides = {"en": list(models.TUNED_PAIRS), "de": list(models.TUNED_PAIRS.values())}
    for language, lines in sides.items():
        Path(f"corpus/train.{language}").write_text("".join(f"{line}\n" for line in lines[1:]))
        Path(f"corpus/val.{language}").write_text(f"{lines[0]}\n")
    Path("corpus/more.en").write_text("we go\n")
    dkd("cache", *translations_recipe("marian"), "--ranks=1").ok()

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("marian")
    model.get_decoder().embed_tokens.weight.data[model.config.pad_token_id] = 0
    shutil.copytree("marian", "sound")
    models.learn_tuned_pairs(model, transformers.AutoTokenizer.from_pretrained("marian"), keeps_zero_start=True)
    model.save_pretrained("sound")
    Path("corpus/two.en").write_text("we go? I see\nit rains? we go\nI see? two wait\n")
    dkd("cache", *translations_recipe("sound", "two"), "--ranks=1").ok()
    return ["marian", "sound", "corpus", "caches"]


def translations_recipe(teacher, text="more"):
    locations = ["data.root=corpus", "data.test=[]", f"cache.dir=caches/{teacher}", f"teacher.translator=./{teacher}"]
    only_translator = [
        "teacher.model=null",
        "loss.nst=0",
        "teacher.beam=1",
        "decode.beam=1",
        f"data.monolingual={text}",
    ]
    return ["translation/smoke", *locations, *only_translator, "output=run", *COMMON, "student.vocabulary_size=400"]


def write_plugin():
    launch([sys.executable, ROOT / "examples/classify/make_smoke.py"]).ok()
    return ["data", "caches", *run_and_resume(*PLUGIN)]


def write_teacher():
    return ["caches", *run_and_resume(*TEACHER)]


def write_sweep():
    launch([*DKD, "sweep", *SWEEP]).ok()
    shutil.rmtree("sweep/analysis")
    return ["caches", "sweep"]


WRITERS = {
    "translation": partial(write_task, "translation"),
    "vqa": partial(write_task, "vqa"),
    "lm": partial(write_task, "lm"),
    "retrieval": write_retrieval,
    "plugin": write_plugin,
    "teacher": write_teacher,
    "sweep": write_sweep,
    "lora": partial(write_lm_variant, "lora"),
    "replies": partial(write_lm_variant, "replies"),
    "translator": write_translator,
    "blip": write_blip,
    "ctranslate2": write_ctranslate2,
    "faulty-chats": write_faulty_chats,
    "faulty-translations": write_faulty_translations,
}


def pack(names, archive):
    """Packs these paths, after making the paths inside their files relative, so that they can be unpacked anywhere."""
    for path in Path().rglob("*"):
        if path.suffix in (".yaml", ".log", ".md") or path.name in ("results.json", "run.json"):
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    with tarfile.open(archive, "x:xz") as tar:
        for name in names:
            tar.add(name, filter=anonymize)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(exist_ok=True)
    for name in sys.argv[2:] or WRITERS:
        with TemporaryDirectory() as scratch, chdir(scratch):
            pack(WRITERS[name](), folder / f"{name}.tar.xz")
