"""Takes the paper's architecture, with a seeded teacher, through the cache job and ZeRO-3, and reloads its export.

python benchmarks/vqa_full_size.py QUESTIONS ANNOTATIONS REGIONS ANSWERS
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import LxmertConfig, LxmertForQuestionAnswering

from dkd.cache.joined import JoinedReader, check_cache
from dkd.runs.folder import RunFolder
from dkd.sdk.registry import load_task
from dkd.tasks.vqa.data.questions.answers import read_answers


def main(scratch: Path, questions: Path, annotations: Path, regions: Path, answers: Path) -> None:
    torch.manual_seed(0)
    LxmertForQuestionAnswering(LxmertConfig(num_qa_labels=len(read_answers(answers)))).save_pretrained(
        scratch / "lxmert"
    )
    overrides = [
        *(f"data.root={scratch}", f"data.train={questions},{annotations}", "data.test=[]", "data.languages=en"),
        *(f"data.regions={regions}", f"data.answers={answers}", f"cache.dir={scratch}/cache", f"output={scratch}/run"),
        *(f"teacher.model={scratch}/lxmert", "teacher.tokenizer=google-bert/bert-base-uncased"),
        "teacher.check_accuracy=false",
        *("teacher.fine_tune=false", "train.zero_stage=3", "train.steps=3", "train.validate_every=3"),
        *("train.precision=fp32", "train.log_every=1", "tracking.uri=none"),
    ]
    subprocess.run([sys.executable, "-m", "dkd", "run", "vqa/paper", *overrides, "--ranks=2"], check=True)
    lines = (scratch / "run/metrics.jsonl").read_text().splitlines()
    print("losses:", *(f"{json.loads(line)['loss']:.3f}" for line in lines))

    task: Any = load_task("vqa/paper", overrides)
    parts = check_cache(task)
    student, reader = (
        task.student_spec.build(parts.assets),
        JoinedReader(parts, "train", task.student_spec.evaluation_fields("train")),
    )
    stored = RunFolder(scratch / "run").checkpoints.tensors(3)
    student.load_state_dict({name: stored.whole(name) for name in student.state_dict()})
    records = reader.records(range(len(reader)))
    trained, reloaded = (
        next(predictor.run(records, [record["text.en"] for record in records], Counter()))
        for predictor in (
            student.predictor(),
            task.student_spec.load_export(scratch / "run/model", torch.device("cpu")),
        )
    )
    difference = max((a - b).abs().max().item() for a, b in zip(trained, reloaded, strict=True))
    print(f"largest difference between the checkpoint's and the export's outputs: {difference}")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder), *(Path(argument).resolve() for argument in sys.argv[1:]))
