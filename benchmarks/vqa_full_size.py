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

RECIPE = "vqa/paper"
STEPS = 3


def main(scratch: Path, questions: Path, annotations: Path, regions: Path, answers: Path) -> None:
    torch.manual_seed(0)
    teacher_config = LxmertConfig(num_qa_labels=len(read_answers(answers)))
    LxmertForQuestionAnswering(teacher_config).save_pretrained(scratch / "lxmert")

    run = scratch / "run"
    overrides = [
        f"output={run}",
        f"data.root={scratch}",
        f"data.train={questions},{annotations}",
        "data.test=[]",
        "data.languages=en",
        f"data.regions={regions}",
        f"data.answers={answers}",
        f"cache.dir={scratch}/cache",
        f"teacher.model={scratch}/lxmert",
        "teacher.tokenizer=google-bert/bert-base-uncased",
        "teacher.check_accuracy=false",
        "teacher.fine_tune=false",
        "train.zero_stage=3",
        f"train.steps={STEPS}",
        f"train.validate_every={STEPS}",
        "train.precision=fp32",
        "train.log_every=1",
        "tracking.uri=none",
    ]
    subprocess.run([sys.executable, "-m", "dkd", "run", RECIPE, *overrides, "--ranks=2"], check=True)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    print("losses:", *(f"{row['loss']:.3f}" for row in rows))

    difference = largest_difference_from_export(load_task(RECIPE, overrides), run)
    print(f"largest difference between the checkpoint's and the export's outputs: {difference}")


def largest_difference_from_export(task: Any, run: Path) -> float:
    """Compares the outputs of the run's last checkpoint with those of its export, on one batch of the training set."""
    cache = check_cache(task)
    student = task.student_spec.build(cache.assets)
    checkpoint = RunFolder(run).checkpoints.tensors(STEPS)
    student.load_state_dict({name: checkpoint.whole(name) for name in student.state_dict()})
    exported_predictor = task.student_spec.load_export(run / "model", torch.device("cpu"))

    reader = JoinedReader(cache, "train", task.student_spec.evaluation_fields("train"))
    records = reader.records(range(len(reader)))
    questions = [record["text.en"] for record in records]
    checkpoint_outputs = next(student.predictor().run(records, questions, Counter()))
    export_outputs = next(exported_predictor.run(records, questions, Counter()))

    output_pairs = zip(checkpoint_outputs, export_outputs, strict=True)
    return max((expected - actual).abs().max().item() for expected, actual in output_pairs)


if __name__ == "__main__":
    paths = [Path(argument).resolve() for argument in sys.argv[1:]]
    with TemporaryDirectory() as folder:
        main(Path(folder), *paths)
