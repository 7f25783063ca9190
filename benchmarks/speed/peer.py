"""eole, the quickest other trainer of translators, in an environment of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from speed import made_up
from speed.setting import DROPOUT, SMOOTHING, Setting, Shape
from speed.turns import Side

EOLE = "eole==0.6.4"
_REPORT = re.compile(r"Step .* bsz: *\d+/ *(\d+)/")
# eole has no setting for the dropout inside its feed-forward layers, where dkd's student has none.
_MAIN = """
import torch, eole.bin.main, eole.modules.transformer_mlp as mlp
mlp.MLP.dropout_1 = torch.nn.Identity()
eole.bin.main.main()
"""


def install(package: str = EOLE, also: str = "aiohttp") -> Path:
    """With dkd's version of torch. Returns its Python."""
    version = torch.__version__.partition("+")[0]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dkd", f"{package}-torch-{version}")
    if not (home / "ready").exists():
        print(f"Installing {package} in {home}.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        for packages in ([f"torch=={version}"], [package, also]):
            subprocess.run([home / "bin/pip", "install", "--quiet", *packages], check=True, stdout=sys.stderr)
        (home / "ready").touch()
    return home / "bin/python"


def side(name: str, setting: Setting, shape: Shape, steps_a_line: int) -> Side:
    """No teacher, and the student's vocabulary. It counts target tokens as dkd's side does."""
    folder, log = setting.folder, setting.folder / f"{name}.log"
    (folder / "eole.vocabulary").write_text("".join(f"{made_up.word(n)}\n" for n in range(made_up.WORDS)))
    config = {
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
            "label_smoothing": SMOOTHING,
            "compute_dtype": setting.precision,
            "use_amp": setting.precision == "fp32",  # In fp32 it only chooses torch's Adam, which is the quicker.
            "self_attn_backend": "pytorch",
            "torch_compile": setting.device == "cuda",  # On a CPU it is slower.
            "log_attention_entropy": False,
            "num_workers": 2 if setting.device == "cuda" else 0,
        },
    }
    (folder / f"{name}.yaml").write_text(json.dumps(config))

    def done() -> list[float]:
        return [steps_a_line * int(tokens) for tokens in _REPORT.findall(log.read_text())]

    command = [install(), "-c", _MAIN, "train", "-config", f"{name}.yaml"]
    return Side(name, command, log, done, 2, setting.cores(1))
