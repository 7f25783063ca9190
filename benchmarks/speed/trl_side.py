"""Runs one of TRL's trainers, and prints each step's predicted tokens. It needs the Python of TRL's own environment.

python trl_side.py sft|gkd FOLDER DEVICE PRECISION BATCH_SIZE

The trainers get their quickest settings: batches of examples of similar length, weights in the run's precision, and no
activation checkpointing.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from trl import SFTConfig, SFTTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer

_NEVER = 10**6


class PrintPredictedTokens(transformers.TrainerCallback):
    """Prints the work of each step, given that the trainer takes the rows in order."""

    def __init__(self, rows: list[dict[str, Any]], batch_size: int) -> None:
        self.rows = rows
        self.batch_size = batch_size

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        start = (state.global_step - 1) * self.batch_size % len(self.rows)
        batch = self.rows[start : start + self.batch_size]
        predicted_tokens = sum(sum(row["completion_mask"]) for row in batch)
        print(f"done: {predicted_tokens}", flush=True)


def main(trainer: str, folder: Path, device: str, precision: str, batch_size: int) -> None:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    rows = json.loads((folder / "examples.json").read_text())
    dataset = Dataset.from_list(rows)

    settings = {
        "output_dir": trainer,
        "per_device_train_batch_size": batch_size,
        "max_steps": _NEVER,
        "use_cpu": device == "cpu",
        "bf16": False,
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "logging_steps": _NEVER,
    }
    arguments = {
        "model": transformers.AutoModelForCausalLM.from_pretrained(folder / "student", dtype=dtype),
        "processing_class": transformers.AutoTokenizer.from_pretrained(folder / "teacher"),
        "callbacks": [PrintPredictedTokens(rows, batch_size)],
    }

    if trainer == "sft":
        config = SFTConfig(**settings, completion_only_loss=True)
        SFTTrainer(args=config, train_dataset=dataset, **arguments).train()
    else:
        # With these values, GKD generates nothing, and minimizes the forward KL on the given text.
        config = GKDConfig(**settings, lmbda=0, beta=0, temperature=1)
        teacher = transformers.AutoModelForCausalLM.from_pretrained(folder / "teacher", dtype=dtype)
        dataset = dataset.add_column("prompt", [""] * len(rows))
        GKDTrainer(teacher_model=teacher, args=config, train_dataset=dataset, **arguments).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=["sft", "gkd"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("device")
    parser.add_argument("precision")
    parser.add_argument("batch_size", type=int)
    main(**vars(parser.parse_args()))
