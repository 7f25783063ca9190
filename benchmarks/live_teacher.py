"""Trains a language student from a live teacher's whole distributions, as the reference for the cached targets.

python benchmarks/live_teacher.py RECIPE [KEY=VALUE]...

It is `dkd run` on one rank. The training split's targets are not cached, so `teacher.top_k` has no effect.
"""

import sys
from collections.abc import Sequence

import torch

from dkd import api
from dkd.cli.app import main
from dkd.tasks.lm import student, task
from dkd.tasks.lm.batch import Batch
from dkd.tasks.lm.loading import load_teacher
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.rows import make_rows
from dkd.tasks.lm.student_model import LmStudent
from dkd.tasks.lm.teacher import LmTeacher


class LiveTask(task.Lm):
    """The language model's task, without the column of the training split's targets."""

    teacher_spec: LmTeacher

    def __init__(self, recipe: LmRecipe) -> None:
        super().__init__(recipe)
        del self.teacher_spec.targets[recipe.data.train]


class TokensOnly(api.Collator):
    """Collates padded rows with no targets, which a stock forward pass of the teacher can read."""

    def __call__(self, samples: Sequence[api.Sample], shapes: object = None) -> Batch:
        return Batch(make_rows([sample.record for sample in samples], is_packed=False))


class LiveStudent(LmStudent):
    """Runs the teacher in each step, and gives the usual loss its whole distributions as the targets."""

    def collator(self) -> api.Collator:
        return TokensOnly()

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        rows = batch.rows
        with torch.no_grad():
            teacher = load_teacher(self.recipe, rows.input_ids.device)
            logits = teacher.model(rows.input_ids, use_cache=False).logits  # [rows, length, padded vocabulary]
            vocab_size = len(self.tokenizer)  # The output layer may have more rows, as padding.
            logits = logits.flatten(0, 1)[rows.label_positions, :vocab_size]  # [labels, vocabulary]
            probs = (logits.float() / self.recipe.loss.temperature).softmax(dim=1)

        no_token_ids = rows.labels.new_empty(len(probs), 0)  # Targets with no ids cover the whole vocabulary.
        entropy = torch.special.entr(probs).sum(dim=1)
        return super().forward(batch._replace(teacher=api.SparseTargets(no_token_ids, probs, entropy)))


if __name__ == "__main__":
    task.Lm = LiveTask  # type: ignore[misc]
    student.LmStudent = LiveStudent  # type: ignore[misc]
    main(["run", *sys.argv[1:], "--ranks=1"])
