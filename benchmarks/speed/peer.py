"""Runs eole, the quickest other trainer of translators, in an environment of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from speed import synthetic
from speed.setting import DROPOUT, LABEL_SMOOTHING, Setting, Shape
from speed.turns import Side

EOLE = "eole==0.6.4"
_TARGET_TOKENS_A_STEP = re.compile(r"Step .* bsz: *\d+/ *(\d+)/")
# eole has no setting for the dropout inside its feed-forward layers, where dkd's student has none.
_MAIN = """
import torch, eole.bin.main, eole.modules.transformer_mlp as mlp
mlp.MLP.dropout_1 = torch.nn.Identity()
eole.bin.main.main()
"""


def install(package: str = EOLE, companion: str = "aiohttp") -> Path:
    """Installs two packages into an environment of their own, with dkd's version of torch, and returns its Python."""
    torch_version = torch.__version__.partition("+")[0]
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    venv = Path(cache_home, "dkd", f"{package}-torch-{torch_version}")

    if not (venv / "ready").exists():
        print(f"Installing {package} in {venv}.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        pip_install = [str(venv / "bin/pip"), "install", "--quiet"]
        subprocess.run([*pip_install, f"torch=={torch_version}"], check=True, stdout=sys.stderr)
        subprocess.run([*pip_install, package, companion], check=True, stdout=sys.stderr)
        (venv / "ready").touch()
    return venv / "bin/python"


def side(name: str, setting: Setting, shape: Shape, steps_a_line: int) -> Side:
    """Returns eole's side. It has the student's vocabulary and no teacher, and counts target tokens as dkd's does."""
    vocabulary = "".join(f"{synthetic.word(index)}\n" for index in range(synthetic.WORDS))
    (setting.folder / "eole.vocabulary").write_text(vocabulary)
    (setting.folder / f"{name}.yaml").write_text(json.dumps(_config(name, setting, shape, steps_a_line)))
    log = setting.folder / f"{name}.log"

    def finished_pieces() -> list[float]:
        return [steps_a_line * int(tokens) for tokens in _TARGET_TOKENS_A_STEP.findall(log.read_text())]

    command = [install(), "-c", _MAIN, "train", "-config", f"{name}.yaml"]
    return Side(name, command, log, finished_pieces, pieces_a_turn=2, cores=setting.cores(1))


def _config(name: str, setting: Setting, shape: Shape, steps_a_line: int) -> dict[str, Any]:
    """Returns eole's quickest configuration for the same model and batches as dkd's."""
    return {
        "data": {"corpus": {"path_src": "train.en", "path_tgt": "train.de"}},
        "src_vocab": "eole.vocabulary",
        "share_vocab": True,
        "vocab_size_multiple": 8,
        "seed": 1,
        "report_every": steps_a_line,
        "model": {
            "architecture": "transformer",
            "hidden_size": shape.width,
            "layers": shape.layers,
            "heads": shape.heads,
            "transformer_ff": shape.feed_forward,
            "share_embeddings": True,
            "share_decoder_embeddings": True,
            "embeddings": {"word_vec_size": shape.width, "position_encoding_type": "SinusoidalInterleaved"},
        },
        "training": {
            "model_path": name,
            "gpu_ranks": [0] if setting.device == "cuda" else [],
            "batch_type": "tokens",
            "batch_size": setting.batch_tokens,
            "bucket_size": setting.pairs,
            "normalization": "tokens",
            "optim": "adam",
            "learning_rate": 1e-4,
            "param_init_method": "xavier_uniform",
            "max_grad_norm": 1,
            "dropout": [DROPOUT],
            "attention_dropout": [0],
            "label_smoothing": LABEL_SMOOTHING,
            "compute_dtype": setting.precision,
            "use_amp": setting.precision == "fp32",  # In fp32 it only chooses torch's Adam, which is the quicker.
            "self_attn_backend": "pytorch",
            "torch_compile": setting.device == "cuda",  # On a CPU it is slower.
            "log_attention_entropy": False,
            "num_workers": 2 if setting.device == "cuda" else 0,
        },
    }
