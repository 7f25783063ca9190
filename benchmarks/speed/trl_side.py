"""TRL's trainers, run by the Python of their own environment: python trl_side.py sft|gkd FOLDER DEVICE PRECISION N

They get their quickest settings: batches of N examples of like length, weights in the run's precision, and no
activation checkpointing. It prints each step's predicted tokens.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from trl import SFTConfig, SFTTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer

kind, folder, device, precision, size = sys.argv[1], Path(sys.argv[2]), sys.argv[3], sys.argv[4], int(sys.argv[5])
rows = json.loads((folder / "examples.json").read_text())


class Report(transformers.TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        first = (state.global_step - 1) * size % len(rows)
        print(f"done: {sum(sum(row['completion_mask']) for row in rows[first : first + size])}", flush=True)


def load(name: str) -> Any:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    return transformers.AutoModelForCausalLM.from_pretrained(folder / name, dtype=dtype)


settings = {"output_dir": kind, "per_device_train_batch_size": size, "max_steps": 10**6, "use_cpu": device == "cpu"}
settings |= {"bf16": False, "gradient_checkpointing": False, "train_sampling_strategy": "sequential"}
settings |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 10**6}
shared = {"model": load("student"), "train_dataset": Dataset.from_list(rows), "callbacks": [Report()]}
shared["processing_class"] = transformers.AutoTokenizer.from_pretrained(folder / "teacher")
if kind == "sft":
    SFTTrainer(args=SFTConfig(**settings, completion_only_loss=True), **shared).train()
else:
    on_fixed_text = GKDConfig(**settings, lmbda=0, beta=0, temperature=1)
    shared["train_dataset"] = shared["train_dataset"].add_column("prompt", [""] * len(rows))
    GKDTrainer(teacher_model=load("teacher"), args=on_fixed_text, **shared).train()
