"""The sides of the language models' contest. It uses GSM8K and SmolLM2, or random data and models of their sizes."""

import json
import random
from collections import Counter
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from dkd.io.tables import read_table
from dkd.sdk.models import hub
from dkd.tasks.lm.tokens import Encoder, predicted_positions
from speed import ours, peer, synthetic
from speed.ours import Job
from speed.setting import Setting
from speed.turns import Side, pieces_in_log

TRL = "trl==1.21.0"
EXAMPLES_A_BATCH = 8
_EXAMPLES_A_SHARD = 16
_SPLIT_SIZES = {"train": 8 * _EXAMPLES_A_SHARD, "val": 1}

_VOCAB_SIZE = 49_152
_WORDS_IN_USE = 40_000
_TEACHER_SHAPE = {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}
_STUDENT_SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
_TINY_SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_TEACHER_LAYERS = 32
_STUDENT_LAYERS = 6


class _Lengths(NamedTuple):
    """A log-normal distribution of a text's tokens."""

    log_mean: float
    log_deviation: float


_PROMPT_LENGTHS = _Lengths(4.5, 0.25)
_REPLY_LENGTHS = _Lengths(4.7, 0.45)


def install_trl() -> Path:
    """Installs TRL, with dkd's version of transformers, and returns its environment's Python."""
    return peer.install(TRL, f"transformers=={transformers.__version__}")


def write_real(setting: Setting, gsm8k: Path) -> None:
    """Writes GSM8K's first rows, SmolLM2 360M as the teacher, and the first layers of the 135M as the student."""
    folder = setting.folder / "lm"
    folder.mkdir()
    lines = (json.dumps({"prompt": row["question"], "completion": row["answer"]}) for row, _ in read_table(gsm8k))
    for split, size in _SPLIT_SIZES.items():
        (folder / f"{split}.jsonl").write_text("\n".join(islice(lines, size)))

    _copy_model("HuggingFaceTB/SmolLM2-360M-Instruct", folder / "teacher")
    _copy_model("HuggingFaceTB/SmolLM2-135M-Instruct", folder / "student", num_hidden_layers=_STUDENT_LAYERS)


def _copy_model(name: str, folder: Path, **config_changes: Any) -> None:
    hub.fetch(name)
    transformers.AutoModelForCausalLM.from_pretrained(hub.locate(name), **config_changes).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(hub.locate(name)).save_pretrained(folder)


def write_random(setting: Setting) -> None:
    """Writes random text and models, of the sizes that `write_real` gives."""
    folder = setting.folder / "lm"
    folder.mkdir()
    rng = np.random.default_rng(0)

    def generate_text(lengths: _Lengths) -> str:
        length = round(rng.lognormal(lengths.log_mean, lengths.log_deviation))
        return "".join(f"{synthetic.word(index)} " for index in rng.integers(_WORDS_IN_USE, size=length))

    for split, size in _SPLIT_SIZES.items():
        lines = []
        for _ in range(size):
            row = {"prompt": generate_text(_PROMPT_LENGTHS), "completion": generate_text(_REPLY_LENGTHS)}
            lines.append(json.dumps(row))
        (folder / f"{split}.jsonl").write_text("\n".join(lines))

    torch.manual_seed(0)
    _save_random_model(folder / "teacher", _TINY_SHAPE if setting.is_tiny else _TEACHER_SHAPE, _TEACHER_LAYERS)
    _save_random_model(folder / "student", _TINY_SHAPE if setting.is_tiny else _STUDENT_SHAPE, _STUDENT_LAYERS)


def _save_random_model(folder: Path, shape: dict[str, int], layers: int) -> None:
    config = transformers.LlamaConfig(
        vocab_size=_VOCAB_SIZE, num_hidden_layers=layers, tie_word_embeddings=True, **shape
    )
    synthetic.save_with_tokenizer(folder, transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))


def job(setting: Setting, *overrides: str) -> Job:
    """Returns dkd's job, which learns from the teacher's distributions alone."""
    folder = setting.folder / "lm"
    task_overrides = [
        f"data.root={folder}",
        "data.test=[]",
        "data.corpus=null",
        "data.max_tokens=1024",
        f"teacher.model={folder / 'teacher'}",
        f"student.model={folder / 'student'}",
        "student.layers=[]",
        f"cache.dir={folder / 'cache'}",
        f"cache.shard_size={_EXAMPLES_A_SHARD}",
        "loss.ce=0",
        "train.lr=2e-5",
    ]
    return Job(setting, "lm/smoke", [*ours.common_overrides(setting), *task_overrides, *overrides])


def caching(job: Job) -> Side:
    """Returns the side of the cache job. Its work, like that of the trainers, is the predicted tokens."""
    task = job.task
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.recipe.teacher.model)
    encoder = Encoder(tokenizer, task.recipe.data)

    predicted_tokens = []
    for record in task.data_spec.read("train"):
        predicted_tokens += [len(predicted_positions(sequence)) for sequence in encoder.sequences(record, Counter())]
    shard_work = ours.sum_by_shard(predicted_tokens, _EXAMPLES_A_SHARD)
    return ours.cache_side("lm_cache", job, "targets-*/train-*.tar", shard_work, must_end=True)


def share_tokens(cached_job: Job) -> int:
    """Writes the cache's tokens for TRL, in batches of similar lengths. Returns the mean tokens in such a batch."""
    reader = cached_job.reader()
    records = [sample.record for sample in reader.read(range(len(reader)))]
    records.sort(key=lambda record: len(record["ids"]))
    batches = [records[start : start + EXAMPLES_A_BATCH] for start in range(0, len(records), EXAMPLES_A_BATCH)]
    random.Random(0).shuffle(batches)

    rows = []
    for record in chain.from_iterable(batches):
        is_predicted = np.isin(range(len(record["ids"])), predicted_positions(record))
        rows.append({"input_ids": record["ids"], "completion_mask": is_predicted.astype(int).tolist()})
    (cached_job.setting.folder / "lm/examples.json").write_text(json.dumps(rows))

    return sum(len(record["ids"]) for record in records) // len(batches)


def trl(trainer: str, setting: Setting) -> Side:
    """Returns the side of one of TRL's trainers, `sft` or `gkd`."""
    script = Path(__file__).resolve().with_name("trl_side.py")
    arguments = [trainer, setting.folder / "lm", setting.device, setting.precision, EXAMPLES_A_BATCH]
    environment = {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        # With these, TRL keeps its freed memory, as dkd does.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    }
    log = setting.folder / f"trl-{trainer}.log"
    return Side(
        name=f"trl_{trainer}",
        command=[install_trl(), "-P", script, *arguments],
        log=log,
        finished_pieces=lambda: pieces_in_log(log),
        pieces_a_turn=2,
        cores=setting.cores(1),
        environment=environment,
    )
