"""BLIP as dkd's teacher, on xGQA and one core.

python benchmarks/blip.py stock XGQA        # the cache job's answers and speed, beside stock transformers'
python benchmarks/blip.py languages XGQA    # its accuracy on dev when it is asked in each language
"""

import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
import typer
from PIL import Image
from speed.one_core import on_one_core
from transformers import AutoProcessor, BlipForQuestionAnswering

from dkd.cache.joined import JoinedReader, check_cache
from dkd.sdk.data import Record
from dkd.sdk.registry import load_task
from dkd.sdk.task import Task
from dkd.tasks.vqa.data.questions.answers import ANSWERS, read_answers
from dkd.tasks.vqa.metrics.accuracy import Gold

RECIPE, TEACHER, STOCK_BATCH = "vqa/xgqa-blip", "Salesforce/blip-vqa-base", 16
app = typer.Typer(callback=on_one_core)


def cached(task: Task[Any], split: str) -> list[Record]:
    fields = task.student_spec.evaluation_fields(split) | {task.teacher_spec.column.name: ()}  # type: ignore
    return (reader := JoinedReader(check_cache(task), split, fields)).records(range(len(reader)))


def small_cache(root: Path, images: int, folder: Path) -> tuple[Task[Any], float]:
    """Of the first training images, with the whole answer list. Returns the whole command's seconds too."""
    corpus = load_task(RECIPE, [f"data.root={root}"]).data_spec.corpus  # type: ignore
    questions = [one for about in list(corpus.splits["train"].values())[:images] for one in about]
    rows = [{"id": one.id, "image": one.image, "question": one.text, "label": one.gold.scores} for one in questions]
    (folder / "questions.json").write_text(json.dumps(rows))
    (folder / ANSWERS).write_text(json.dumps(corpus.answers()))
    overrides = [f"data.root={folder}", f"data.images={root.resolve() / 'images'}", f"cache.dir={folder / 'cache'}"]
    overrides += ["data.train=questions.json", f"data.answers={ANSWERS}", "student.blip.bridge_steps=0"]
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "dkd", "cache", "vqa/photos", *overrides, "--ranks=1"], check=True)
    return load_task("vqa/photos", overrides), time.perf_counter() - started


def likeliest(model: Any, states: torch.Tensor, pieces: list[list[int]], candidate: int) -> int:
    """Of the whole list. Only an answer whose first token is as likely as all of the `candidate` can beat that."""

    def likelihood(place: int) -> float:
        ids = torch.tensor([[model.decoder_start_token_id, *pieces[place][1:]]])
        return -model.text_decoder(ids, encoder_hidden_states=states, labels=ids, reduction="sum").loss.item()

    start, least = torch.tensor([[model.decoder_start_token_id]]), likelihood(candidate)
    firsts = model.text_decoder(start, encoder_hidden_states=states).logits[0, 0].log_softmax(dim=0)
    rivals = {
        place: likelihood(place) for place, ids in enumerate(pieces) if place != candidate and firsts[ids[1]] > least
    }
    return max(scores := {candidate: least} | rivals, key=scores.__getitem__)


@app.command()
@torch.no_grad()
def stock(root: Path, images: int = 8) -> None:
    with TemporaryDirectory() as folder:
        task, seconds = small_cache(root, images, Path(folder))
        records, answers = cached(task, "train") + cached(task, "val"), read_answers(Path(folder, ANSWERS))
    model, processor = BlipForQuestionAnswering.from_pretrained(TEACHER), AutoProcessor.from_pretrained(TEACHER)
    pieces, counts, pairs = processor.tokenizer(answers).input_ids, Counter[str](), []
    for record in records:
        photograph = Image.open(root / f"images/{record['image']}.jpg").convert("RGB")
        patches = model.vision_model(processor(images=photograph, return_tensors="pt").pixel_values)[0]
        for question, ours in zip(record["text.en"], record["teacher_answers"], strict=True):
            ids = torch.tensor([processor.tokenizer(question).input_ids])
            states = model.text_encoder(ids, encoder_hidden_states=patches)[0]
            counts["questions"] += 1
            counts["the same as by ranking"] += ours == answers[likeliest(model, states, pieces, answers.index(ours))]
            start, ends = torch.tensor([[model.decoder_start_token_id]]), {"eos_token_id": 102, "pad_token_id": 0}
            written = model.text_decoder.generate(start, encoder_hidden_states=states, max_new_tokens=8, **ends)
            if (greedy := processor.decode(written[0, 1:], skip_special_tokens=True)) in answers:
                counts["with a greedy answer that is in the list"] += 1
                counts["the same as that"] += ours == greedy
            pairs.append((photograph, question))

    sample, started = pairs[:: len(pairs) // (2 * STOCK_BATCH)][: 2 * STOCK_BATCH], time.perf_counter()
    for first in range(0, len(sample), STOCK_BATCH):
        photographs, questions = map(list, zip(*sample[first : first + STOCK_BATCH], strict=True))
        model.generate(**processor(photographs, questions, padding=True, return_tensors="pt"), max_new_tokens=8)
    ours, theirs = len(pairs) / seconds, len(sample) / (time.perf_counter() - started)
    print(json.dumps(dict(counts) | {"questions a second": ours, "stock": theirs, "ratio": ours / theirs}, indent=2))


@app.command()
def languages(root: Path, precision: str = "fp32") -> None:
    """It needs the recipe's cache, with that `teacher.precision`."""
    task = load_task(RECIPE, [f"data.root={root}", f"teacher.precision={precision}"])
    teacher = task.teacher_spec.column.load(check_cache(task).assets, torch.device("cpu"))  # type: ignore
    records = cached(task, "dev")
    golds = [Gold(*question["gold"]) for record in records for question in record["questions"]]
    for language in task.recipe.data.scored:
        answers = []
        for record in records:
            asked = [record[f"text.{language}"]]
            is_cached = language == "en"
            answers += (
                record["teacher_answers"]
                if is_cached
                else teacher.answer(teacher.encode_images([record]), asked, Counter()).answers
            )
        print(
            f"{language}: {100 * fmean(gold.score(one) for gold, one in zip(golds, answers, strict=True)):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    app()
