"""BLIP as a teacher. It ranks the answer list by each answer's likelihood, as its authors do.

A reading's `states` are the decoder's state after its first step, and then the question encoder's state for each token.
The first gives every answer's first token a probability, and the others let the decoder score a whole answer. So
another answer list needs neither the image nor the question again.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch

from dkd.api import DTYPES, Packing, Progress, UserError, digest, place
from dkd.images.blip import blip_config, load_blip
from dkd.images.photographs import is_from_extractor
from dkd.images.pixels import open_photograph
from dkd.standalone.extractors import Patches
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.blip.layers import EncodedQuestions, decode_answers, decode_first_step, encode_questions
from dkd.tasks.vqa.models.text import count_unknown_tokens, tokenize_in_batches
from dkd.tasks.vqa.teachers.base import ALL_ARRAYS, MAX_LOG_ODDS, Reading, Teacher, TeacherContext

MAX_CANDIDATES = 128
"""The teacher ranks at most this many answers to a question: those with the likeliest first tokens."""
MARGIN = math.log(100)
"""An answer is left out if its first token's log-probability is at least this far below the best log-likelihood."""
LOG_LIKELIHOODS = "log_likelihoods"
"""This note of a ranked reading has the log-likelihood of each answer that was not left out, by its text."""
ANSWER_SET = "answer_set"
"""This note of a ranked reading has a digest of the answers that were ranked, whatever their order."""
_TOKENS_PER_BLOCK = 1024
"""The output layer takes this many tokens at a time, which bounds the memory of its logits."""
_MAX_FREE_ANSWER_TOKENS = 8


class BlipTeacher(Teacher):
    """Runs a pretrained BLIP on packed tokens, and computes an image's keys and values once for its questions."""

    description = "a BLIP"
    reads = "pixels"
    array_names = ALL_ARRAYS
    read_array_names = ("cls", "scores")
    comparable_student = "blip"

    def __init__(self, context: TeacherContext) -> None:
        super().__init__(context)
        self.tokenizer = backbones.load_text_tokenizer(context.name)
        config = blip_config(context.name)
        self.config = config.text_config
        self.num_patches = 1 + (config.vision_config.image_size // config.vision_config.patch_size) ** 2
        self.device = context.device
        self.dtype = DTYPES[context.recipe.teacher.precision]

        self.answer_set = digest(sorted(context.answers))[:12]
        self.answer_token_ids = backbones.tokenize_answers(self.tokenizer, list(context.answers))
        self.answer_ids = _writable_answer_ids(context.answers, self.answer_token_ids, self.tokenizer)
        if context.answers and not self.answer_ids:
            raise UserError(
                f"{context.name} can write none of the answers, such as {context.answers[0]!r}. Add English questions, "
                "or train with no teacher: set loss.cls=0, loss.object=0 and loss.pred=0."
            )
        # The candidates are in the order of their tokens, so that the list's order decides no tie.
        self.candidate_ids = sorted(set(self.answer_ids.values()), key=self.answer_token_ids.__getitem__)

    @cached_property
    def model(self) -> Any:
        return load_blip(self.context.name)

    @cached_property
    def extractor(self) -> Patches:
        return Patches(place(self.model.vision_model, self.device))

    @cached_property
    def encoder(self) -> Any:
        return self.model.text_encoder.to(self.device, self.dtype)

    @cached_property
    def decoder(self) -> Any:
        return self.model.text_decoder.to(self.device, self.dtype)

    def array_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.config
        return {
            "cls": (config.num_hidden_layers, config.hidden_size),
            "scores": (config.num_hidden_layers, config.num_attention_heads, self.num_patches),
            "logits": (len(self.context.answers),),
        }

    def states_width(self) -> int:
        return self.config.hidden_size

    def needs_photographs(self) -> bool:
        return not self._records_have_its_patches

    @cached_property
    def _records_have_its_patches(self) -> bool:
        """Returns whether the records' features come from this BLIP's own image encoder."""
        return is_from_extractor(self.context.feature_kind, self.context.name)

    def encode_images(self, records: Sequence[ImageRecord]) -> list[np.ndarray]:
        """Returns the image encoder's output for each record, of shape [patches, width]."""
        if self._records_have_its_patches:
            return [record["features"] for record in records]

        patches = []
        for record in records:
            (regions,) = self.extractor([open_photograph(record["path"])])
            patches.append(regions.features)
        return patches

    @torch.no_grad()
    def read(self, images: Sequence[np.ndarray], questions_by_image: list[list[str]]) -> list[Reading]:
        readings = []
        for questions in self._encode_in_batches(images, questions_by_image):
            start_ids = torch.full((len(questions.cls_states),), self.config.bos_token_id, device=self.device)
            first_steps = decode_first_step(self.decoder.bert, start_ids, questions).float().cpu()  # [questions, width]

            lengths = questions.packing.is_token.sum(dim=1).tolist()
            token_states = questions.hidden_states.float().cpu().split(lengths)
            cls_states = questions.cls_states.float().cpu().numpy()
            attention_scores = questions.attention_scores.float().cpu().numpy()

            for row, first_step in enumerate(first_steps):
                states = torch.cat([first_step[None], token_states[row]]).numpy()
                # They are rounded as the cache will, so that an answer scores the same now as from the cache.
                states = states.astype(self.context.recipe.cache.dtype)
                readings.append(Reading({}, {"cls": cls_states[row], "scores": attention_scores[row]}, states))
        return readings

    def can_rank(self, reading: Reading) -> bool:
        return reading.states is not None or self._is_ranked(reading)

    def _is_ranked(self, reading: Reading) -> bool:
        return reading.notes.get(ANSWER_SET) == self.answer_set

    @torch.no_grad()
    def rank(self, readings: Sequence[Reading]) -> list[Reading]:
        ranked_readings = list(readings)
        indices = [index for index, reading in enumerate(readings) if not self._is_ranked(reading)]
        batch_size = self.context.recipe.teacher.batch_size

        for start in range(0, len(indices), batch_size):
            batch_indices = indices[start : start + batch_size]
            log_likelihoods = self._rank_answers([readings[index] for index in batch_indices])
            for index, row in zip(batch_indices, log_likelihoods, strict=True):
                scored = {}
                for candidate in row.isfinite().nonzero().flatten().tolist():
                    scored[self.context.answers[self.candidate_ids[candidate]]] = row[candidate].item()
                notes = {ANSWER_SET: self.answer_set, LOG_LIKELIHOODS: scored}
                ranked_readings[index] = replace(readings[index], notes=notes)
            Progress.moved()
        return ranked_readings

    def best_answer(self, reading: Reading) -> str:
        log_likelihoods = reading.notes[LOG_LIKELIHOODS]
        answer = max(log_likelihoods, key=log_likelihoods.__getitem__)
        return self.context.answers[self.answer_ids[answer]]

    def logits(self, reading: Reading) -> np.ndarray:
        """Normalizes the answers' likelihoods over the list, and returns them as log-odds, as every teacher's are."""
        log_likelihoods = reading.notes[LOG_LIKELIHOODS]
        probs = torch.tensor(list(log_likelihoods.values())).softmax(dim=0)

        log_odds = np.full(len(self.context.answers), -MAX_LOG_ODDS, np.float32)
        answer_ids = [self.answer_ids[answer] for answer in log_likelihoods]
        log_odds[answer_ids] = probs.logit().clamp(-MAX_LOG_ODDS, MAX_LOG_ODDS).numpy()
        return log_odds

    def count_unusual(self, question: str, reading: Reading, counts: Counter[str]) -> None:
        counts["unknown tokens"] += count_unknown_tokens(self.tokenizer, question)

    @torch.no_grad()
    def answer_freely(self, images: Sequence[np.ndarray], questions_by_image: list[list[str]]) -> list[str]:
        answers = []
        for questions in self._encode_in_batches(images, questions_by_image):
            answers += self._generate_answers(questions)
        return answers

    def _encode_in_batches(
        self, images: Sequence[np.ndarray], questions_by_image: list[list[str]]
    ) -> Iterator[EncodedQuestions]:
        """Runs the question encoder on all the questions in order, `teacher.batch_size` at a time."""
        batch_size = self.context.recipe.teacher.batch_size
        for batch in tokenize_in_batches(self.tokenizer, questions_by_image, batch_size, Counter()):
            lengths = [len(question_ids) for question_ids in batch.input_ids]
            tokens_per_image = np.bincount(batch.question_images, weights=lengths).astype(int)
            packing = Packing.of(lengths).to(self.device)
            image_packing = Packing.of(tokens_per_image).to(self.device)

            patches = torch.from_numpy(np.stack([images[index] for index in batch.image_indices]))
            patches = patches.to(self.device, self.dtype)  # [images, patches, width]
            input_ids = torch.tensor(list(chain.from_iterable(batch.input_ids)), device=self.device)  # [tokens]
            inputs_embeds = self.encoder.embeddings.word_embeddings(input_ids)

            yield encode_questions(self.encoder, inputs_embeds, packing, patches, image_packing)
            Progress.moved()

    def _generate_answers(self, questions: EncodedQuestions) -> list[str]:
        """Has the decoder write its greedy answer to each question.

        Stock `generate` attends to a question's padding, so it would need a batch for each length of question. Here
        each step runs all unfinished answers at once. They are so short that no keys or values are kept between steps.
        """
        lengths = questions.packing.is_token.sum(dim=1).tolist()
        question_states = questions.hidden_states.split(lengths)
        answers = [[self.config.bos_token_id] for _ in lengths]
        unfinished = list(range(len(answers)))

        for answer_length in range(1, _MAX_FREE_ANSWER_TOKENS + 1):
            packing = Packing.of([answer_length] * len(unfinished)).to(self.device)
            hidden_states = decode_answers(
                self.decoder.bert,
                torch.tensor([answers[index] for index in unfinished], device=self.device).flatten(),
                packing,
                question_states=torch.cat([question_states[index] for index in unfinished]),
                states_packing=Packing.of([lengths[index] for index in unfinished]).to(self.device),
                question_packing=packing,  # Each question has one answer.
            )
            last_states = packing.to_grid(hidden_states)[:, -1]  # [unfinished, width]
            next_token_ids = self.decoder.cls(last_states).argmax(dim=1).tolist()

            for index, token_id in zip(unfinished, next_token_ids, strict=True):
                answers[index].append(token_id)
            unfinished = [index for index in unfinished if answers[index][-1] != self.config.sep_token_id]
            if not unfinished:
                break

        return [self.tokenizer.decode(answer[1:], skip_special_tokens=True) for answer in answers]

    def _rank_answers(self, readings: Sequence[Reading]) -> torch.Tensor:
        """Returns log-likelihoods of shape [questions, candidates], with −∞ where one cannot be near the best.

        An answer is at most as likely as its first token, so one step of the decoder gives a bound for every answer.
        Only the answers whose bound is within the `MARGIN` of the best are decoded whole. The best is at first the
        highest bound, and then the highest log-likelihood so far. The latter is lower, so more may qualify. An answer
        that was decoded for an earlier list is not decoded again.
        """
        states = [torch.tensor(reading.states) for reading in readings]
        upper_bounds = self._first_token_log_probs(torch.stack([rows[0] for rows in states]))
        worst_candidates = upper_bounds.argsort(dim=1, descending=True, stable=True)[:, MAX_CANDIDATES:]
        upper_bounds.scatter_(1, worst_candidates, -torch.inf)

        token_states = [rows[1:] for rows in states]
        known = self._known_log_likelihoods(readings)
        is_chosen = torch.zeros_like(upper_bounds, dtype=torch.bool)
        best_log_probs = upper_bounds.amax(dim=1, keepdim=True)  # [questions, 1]
        while True:
            is_new = (upper_bounds > best_log_probs - MARGIN) & ~is_chosen
            if not is_new.any():
                return known.masked_fill(~is_chosen, -torch.inf)
            is_chosen |= is_new

            is_pending = is_new & known.isnan()
            if is_pending.any():
                question_indices, candidates = is_pending.nonzero().T.tolist()
                answer_ids = [self.candidate_ids[candidate] for candidate in candidates]
                known[is_pending] = self._log_likelihoods(token_states, question_indices, answer_ids)
            best_log_probs = known.masked_fill(~is_chosen, -torch.inf).amax(dim=1, keepdim=True)

    def _known_log_likelihoods(self, readings: Sequence[Reading]) -> torch.Tensor:
        """Returns the log-likelihoods that the readings have, of shape [questions, candidates], and NaN elsewhere."""
        candidate_of = {answer_id: candidate for candidate, answer_id in enumerate(self.candidate_ids)}
        known = np.full((len(readings), len(self.candidate_ids)), np.nan, np.float32)
        for row, reading in enumerate(readings):
            for answer, log_likelihood in reading.notes.get(LOG_LIKELIHOODS, {}).items():
                if answer in self.answer_ids:
                    known[row, candidate_of[self.answer_ids[answer]]] = log_likelihood
        return torch.from_numpy(known)

    def _first_token_log_probs(self, first_steps: torch.Tensor) -> torch.Tensor:
        """Maps the decoder's first states to the log-probability of each candidate's first token, on the CPU."""
        first_token_ids = [self.answer_token_ids[answer_id][0] for answer_id in self.candidate_ids]
        log_probs = self._next_token_log_probs(first_steps.to(self.device, self.dtype))  # [questions, vocabulary]
        if log_probs.isnan().any():
            raise UserError(
                f"The states of {self.context.name} are not finite. Check its weights, teacher.precision and "
                "cache.dtype."
            )
        return log_probs.index_select(1, torch.tensor(first_token_ids, device=self.device)).cpu()

    def _log_likelihoods(
        self, token_states: Sequence[torch.Tensor], question_indices: list[int], answer_ids: list[int]
    ) -> torch.Tensor:
        """Returns log p(answer | question), with the answer's end token, for each pair of a question and an answer.

        `token_states` has each question's states, of shape [tokens, width]. The `question_indices` point into it, and
        must be in rising order.
        """
        input_ids = []
        labels = []
        lengths = []
        for answer_id in answer_ids:
            token_ids = self.answer_token_ids[answer_id]
            input_ids += [self.config.bos_token_id, *token_ids]
            labels += [*token_ids, self.config.sep_token_id]
            lengths.append(1 + len(token_ids))  # The 1 is the start token.

        # Only the questions that have an answer to score are given to the decoder.
        used_indices, question_of_answer = np.unique(question_indices, return_inverse=True)
        used_states = [token_states[index] for index in used_indices]
        tokens_per_question = np.bincount(question_of_answer, weights=lengths).astype(int)

        packing = Packing.of(lengths).to(self.device)
        hidden_states = decode_answers(
            self.decoder.bert,
            torch.tensor(input_ids, device=self.device),
            packing,
            question_states=torch.cat(used_states).to(self.device, self.dtype),
            states_packing=Packing.of([len(states) for states in used_states]).to(self.device),
            question_packing=Packing.of(tokens_per_question).to(self.device),
        )

        label_log_probs = self._label_log_probs(hidden_states, torch.tensor(labels, device=self.device))  # [tokens, 1]
        return packing.to_grid(label_log_probs).sum(dim=(1, 2)).cpu()  # [pairs]

    def _label_log_probs(self, hidden_states: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Returns the log-probability of each token's label, of shape [tokens, 1], from states of [tokens, width]."""
        blocks = []
        for start in range(0, len(labels), _TOKENS_PER_BLOCK):
            rows = slice(start, start + _TOKENS_PER_BLOCK)
            blocks.append(self._next_token_log_probs(hidden_states[rows]).gather(1, labels[rows, None]))
        return torch.cat(blocks)

    def _next_token_log_probs(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Maps the decoder's states of [tokens, width] to fp32 log-probabilities of [tokens, vocabulary]."""
        return self.decoder.cls(hidden_states).float().log_softmax(dim=1)


def _writable_answer_ids(answers: Sequence[str], answer_token_ids: list[list[int]], tokenizer: Any) -> dict[str, int]:
    """Maps each answer that BLIP can write to the index under which it is ranked.

    It cannot write an answer that is empty or has an unknown token. Of answers with the same tokens, such as `Yes` and
    `yes`, the first stands for them all.
    """
    first_answer_ids: dict[tuple[int, ...], int] = {}
    answer_ids = {}
    for answer_id, token_ids in enumerate(answer_token_ids):
        if token_ids and tokenizer.unk_token_id not in token_ids:
            answer_ids[answers[answer_id]] = first_answer_ids.setdefault(tuple(token_ids), answer_id)
    return answer_ids
