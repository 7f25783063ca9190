"""The sides of the language model's contest. It has GSM8K and SmolLM2, or else their lengths and shapes."""

import json
import random
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import transformers

from dkd.cache.layout import cache_folder
from dkd.io.tables import read_table
from dkd.sdk.models import hub
from dkd.tasks.lm.tokens import Encoder, predicted
from speed import made_up, peer
from speed.ours import FOR_EVER, Job
from speed.setting import Setting
from speed.turns import Side, done_lines

TRL = "trl==1.21.0"
EXAMPLES_A_BATCH = 8
_EXAMPLES_A_SHARD, _SHARDS, _WORDS = 16, 8, 49_152
_PROMPT, _REPLY = (4.5, 0.25), (4.7, 0.45)  # The mean and deviation of the logarithms of their tokens.
_TEACHER = {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}
_STUDENT = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
_TINY = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


def install_trl() -> Path:
    return peer.install(TRL, f"transformers=={transformers.__version__}")


def write_real(setting: Setting, gsm8k: Path) -> None:
    """The teacher is the 360M model, and the student the first six layers of the 135M one."""
    (folder := setting.folder / "lm").mkdir()
    rows = (json.dumps({"prompt": row["question"], "completion": row["answer"]}) for row, _ in read_table(gsm8k))
    for split, size in ("train", _EXAMPLES_A_SHARD * _SHARDS), ("val", 1):
        (folder / f"{split}.jsonl").write_text("\n".join(islice(rows, size)))
    for name, weights, changes in ("teacher", "360M", {}), ("student", "135M", {"num_hidden_layers": 6}):
        hub.fetch(model := f"HuggingFaceTB/SmolLM2-{weights}-Instruct")
        transformers.AutoModelForCausalLM.from_pretrained(hub.locate(model), **changes).save_pretrained(folder / name)
        transformers.AutoTokenizer.from_pretrained(hub.locate(model)).save_pretrained(folder / name)


def write(setting: Setting) -> None:
    """Random models and text of the same sizes."""
    (folder := setting.folder / "lm").mkdir()
    chance = np.random.default_rng(0)

    def text(length: tuple[float, float]) -> str:
        return "".join(f"{made_up.word(n)} " for n in chance.integers(40_000, size=round(chance.lognormal(*length))))

    for split, rows in ("train", _EXAMPLES_A_SHARD * _SHARDS), ("val", 1):
        lines = (json.dumps({"prompt": text(_PROMPT), "completion": text(_REPLY)}) for _ in range(rows))
        (folder / f"{split}.jsonl").write_text("\n".join(lines))
    torch.manual_seed(0)
    for name, shape, layers in ("teacher", _TEACHER, 32), ("student", _STUDENT, 6):
        shape = _TINY if setting.is_tiny else shape
        config = transformers.LlamaConfig(
            vocab_size=_WORDS, num_hidden_layers=layers, tie_word_embeddings=True, **shape
        )
        made_up.save(folder / name, transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))


def job(setting: Setting, *overrides: str) -> Job:
    folder = setting.folder / "lm"
    own = [
        *(f"data.root={folder}", "data.test=[]", "data.corpus=null", "data.max_tokens=1024", "loss.ce=0"),
        *(f"teacher.model={folder / 'teacher'}", f"student.model={folder / 'student'}", "student.layers=[]"),
        *(f"cache.dir={folder / 'cache'}", f"cache.shard_size={_EXAMPLES_A_SHARD}", "train.lr=2e-5"),
        *(f"teacher.precision={setting.precision}", f"train.precision={setting.precision}"),
    ]
    return Job(setting, "lm/smoke", [*own, *FOR_EVER, *overrides])


def caching(job: Job) -> Side:
    """Its work, like that of the trainers, is the predicted tokens."""
    folder, task = cache_folder(job.task), job.task
    encoder = Encoder(transformers.AutoTokenizer.from_pretrained(task.recipe.teacher.model), task.recipe.data)
    sequences = (one for record in task.data_spec.read("train") for one in encoder.sequences(record, Counter()))
    sizes = [len(predicted(sequence)) for sequence in sequences]
    work = [sum(sizes[start : start + _EXAMPLES_A_SHARD]) for start in range(0, len(sizes), _EXAMPLES_A_SHARD)]

    def done() -> list[float]:
        return list(work[: len(list(folder.glob("targets-*/train-*.tar")))])

    return Side("lm_cache", job.command("cache"), folder.with_suffix(".log"), done, 1, job.cores, must_end=True)


def share_tokens(cached: Job) -> int:
    """Gives TRL the cache's own tokens. Returns how many its batches have on average."""
    reader = cached.reader()
    records = sorted((sample.record for sample in reader.read(range(len(reader)))), key=lambda one: len(one["ids"]))
    batches = [records[start : start + EXAMPLES_A_BATCH] for start in range(0, len(records), EXAMPLES_A_BATCH)]
    random.Random(0).shuffle(batches)
    rows = [
        {
            "input_ids": one["ids"],
            "completion_mask": np.isin(range(len(one["ids"])), predicted(one)).astype(int).tolist(),
        }
        for batch in batches
        for one in batch
    ]
    (cached.setting.folder / "lm/examples.json").write_text(json.dumps(rows))
    return sum(len(one["ids"]) for one in records) // len(batches)


def trl(kind: str, setting: Setting) -> Side:
    log, script = setting.folder / f"trl-{kind}.log", Path(__file__).resolve().with_name("trl_side.py")
    arguments = [kind, setting.folder / "lm", setting.device, setting.precision, EXAMPLES_A_BATCH]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    like_dkd = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}  # It keeps freed memory too.
    command = [install_trl(), "-P", script, *arguments]
    return Side(f"trl_{kind}", command, log, lambda: done_lines(log), 2, setting.cores(1), offline | like_dkd)
