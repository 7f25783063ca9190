"""Measures BLIP as dkd's teacher, on xGQA and one core.

python benchmarks/blip.py stock XGQA        # the cache job's answers and speed, beside stock transformers'
python benchmarks/blip.py languages XGQA    # its accuracy on dev when it is asked in each language
"""

import json
import subprocess
import sys
import time
from collections import Counter
from itertools import chain, islice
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
from dkd.tasks.vqa.data.questions.answers import ANSWERS_FILE, read_answers
from dkd.tasks.vqa.metrics.accuracy import Gold

RECIPE = "vqa/xgqa-blip"
TEACHER = "Salesforce/blip-vqa-base"
STOCK_BATCH_SIZE = 16
MAX_ANSWER_TOKENS = 8

app = typer.Typer(callback=on_one_core)


def cached_records(task: Any, split: str) -> list[Record]:
    """Reads a split of a VQA task's cache, with the teacher's answers."""
    fields = task.student_spec.evaluation_fields(split) | {task.teacher_spec.column.name: ()}
    reader = JoinedReader(check_cache(task), split, fields)
    return reader.records(range(len(reader)))


def write_small_corpus(root: Path, num_images: int, folder: Path) -> list[str]:
    """Writes the questions about the first training images, and the whole answer list. Returns their overrides."""
    task: Any = load_task(RECIPE, [f"data.root={root}"])
    corpus = task.data_spec.corpus
    rows = []
    for question in chain.from_iterable(islice(corpus.splits["train"].values(), num_images)):
        rows.append(
            {"id": question.id, "image": question.image, "question": question.text, "label": question.gold.scores}
        )
    (folder / "questions.json").write_text(json.dumps(rows))
    (folder / ANSWERS_FILE).write_text(json.dumps(corpus.answers()))

    return [
        f"data.root={folder}",
        f"data.images={root.resolve() / 'images'}",
        "data.train=questions.json",
        f"data.answers={ANSWERS_FILE}",
        f"cache.dir={folder / 'cache'}",
        "student.blip.bridge_steps=0",
    ]


class StockBlip:
    """Answers questions with stock transformers alone, as a reference."""

    def __init__(self, answers: list[str]) -> None:
        self.model = BlipForQuestionAnswering.from_pretrained(TEACHER)
        self.processor = AutoProcessor.from_pretrained(TEACHER)
        self.answers = answers
        self.answer_token_ids = self.processor.tokenizer(answers).input_ids  # Each begins with [CLS].
        self.start_ids = torch.tensor([[self.model.decoder_start_token_id]])

    def encode_image(self, photograph: Image.Image) -> torch.Tensor:
        pixel_values = self.processor(images=photograph, return_tensors="pt").pixel_values
        return self.model.vision_model(pixel_values)[0]

    def encode_question(self, question: str, image_states: torch.Tensor) -> torch.Tensor:
        input_ids = torch.tensor([self.processor.tokenizer(question).input_ids])
        return self.model.text_encoder(input_ids, encoder_hidden_states=image_states)[0]

    def likeliest_answer(self, question_states: torch.Tensor, candidate: str) -> str:
        """Returns the likeliest of the whole list.

        Only an answer whose first token is likelier than all of the `candidate` can beat it, so no other is scored.
        """
        candidate_index = self.answers.index(candidate)
        candidate_score = self._log_likelihood(question_states, candidate_index)
        logits = self.model.text_decoder(self.start_ids, encoder_hidden_states=question_states).logits
        first_token_log_probs = logits[0, 0].log_softmax(dim=0)

        scores = {candidate_index: candidate_score}
        for index, token_ids in enumerate(self.answer_token_ids):
            if index != candidate_index and first_token_log_probs[token_ids[1]] > candidate_score:
                scores[index] = self._log_likelihood(question_states, index)
        return self.answers[max(scores, key=scores.__getitem__)]

    def _log_likelihood(self, question_states: torch.Tensor, answer_index: int) -> float:
        input_ids = torch.tensor([[self.model.decoder_start_token_id, *self.answer_token_ids[answer_index][1:]]])
        output = self.model.text_decoder(
            input_ids, encoder_hidden_states=question_states, labels=input_ids, reduction="sum"
        )
        return -output.loss.item()

    def greedy_answer(self, question_states: torch.Tensor) -> str:
        output_ids = self.model.text_decoder.generate(
            self.start_ids,
            encoder_hidden_states=question_states,
            max_new_tokens=MAX_ANSWER_TOKENS,
            eos_token_id=self.processor.tokenizer.sep_token_id,
            pad_token_id=self.processor.tokenizer.pad_token_id,
        )
        return self.processor.decode(output_ids[0, 1:], skip_special_tokens=True)

    def questions_a_second(self, photographs: list[Image.Image], questions: list[str]) -> float:
        """Times `generate` on two batches, whose questions are spread evenly over those given."""
        num_timed = 2 * STOCK_BATCH_SIZE
        stride = len(questions) // num_timed
        photographs = photographs[::stride][:num_timed]
        questions = questions[::stride][:num_timed]

        start_time = time.perf_counter()
        for start in range(0, len(questions), STOCK_BATCH_SIZE):
            batch = slice(start, start + STOCK_BATCH_SIZE)
            inputs = self.processor(photographs[batch], questions[batch], padding=True, return_tensors="pt")
            self.model.generate(**inputs, max_new_tokens=MAX_ANSWER_TOKENS)
        return len(questions) / (time.perf_counter() - start_time)


@app.command()
@torch.no_grad()
def stock(root: Path, images: int = 8) -> None:
    """Compare the cache job's answers and speed with those of stock transformers."""
    with TemporaryDirectory() as scratch:
        overrides = write_small_corpus(root, images, Path(scratch))
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-m", "dkd", "cache", "vqa/photos", *overrides, "--ranks=1"], check=True)
        task = load_task("vqa/photos", overrides)
        cache_seconds = time.perf_counter() - start_time

        records = cached_records(task, "train") + cached_records(task, "val")
        blip = StockBlip(read_answers(Path(scratch, ANSWERS_FILE)))

    counts: Counter[str] = Counter()
    photographs = []
    questions = []
    for record in records:
        photograph = Image.open(root / f"images/{record['image']}.jpg").convert("RGB")
        image_states = blip.encode_image(photograph)
        for question, cached_answer in zip(record["text.en"], record["teacher_answers"], strict=True):
            photographs.append(photograph)
            questions.append(question)

            question_states = blip.encode_question(question, image_states)
            counts["questions"] += 1
            counts["the same as by ranking"] += cached_answer == blip.likeliest_answer(question_states, cached_answer)
            greedy_answer = blip.greedy_answer(question_states)
            if greedy_answer in blip.answers:
                counts["with a greedy answer that is in the list"] += 1
                counts["the same as that"] += cached_answer == greedy_answer

    dkd_rate = len(questions) / cache_seconds
    stock_rate = blip.questions_a_second(photographs, questions)
    rates = {"questions a second": dkd_rate, "stock": stock_rate, "ratio": dkd_rate / stock_rate}
    print(json.dumps(dict(counts) | rates, indent=2))


@app.command()
def languages(root: Path, precision: str = "fp32") -> None:
    """Score the teacher in each language. This needs the recipe's cache, built with the same `teacher.precision`."""
    task: Any = load_task(RECIPE, [f"data.root={root}", f"teacher.precision={precision}"])
    teacher = task.teacher_spec.column.load(check_cache(task).assets, torch.device("cpu"))
    records = cached_records(task, "dev")
    golds = [Gold(*question["gold"]) for record in records for question in record["questions"]]

    for language in task.recipe.data.scored:
        answers = []
        for record in records:
            if language == "en":
                answers += record["teacher_answers"]
            else:
                encoded_images = teacher.encode_images([record])
                answers += teacher.answer(encoded_images, [record[f"text.{language}"]], Counter()).answers
        accuracy = fmean(gold.score(answer) for gold, answer in zip(golds, answers, strict=True))
        print(f"{language}: {100 * accuracy:.2f}", flush=True)


if __name__ == "__main__":
    app()
