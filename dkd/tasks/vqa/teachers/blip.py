"""BLIP as a teacher. It ranks the answer list by each answer's likelihood, as its authors do."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch

from dkd.api import DTYPES, Packing, Progress, UserError, generate_in_batches, place
from dkd.images.blip import load_blip
from dkd.images.photographs import is_from_extractor
from dkd.images.pixels import open_photograph
from dkd.standalone.extractors import Patches
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.base import Outputs
from dkd.tasks.vqa.models.blip.layers import EncodedQuestions, decode_answers, decode_first_step, encode_questions
from dkd.tasks.vqa.models.text import tokenize_in_batches
from dkd.tasks.vqa.teachers.base import ALL_ARRAYS, MAX_LOG_ODDS, Teacher, TeacherContext, TeacherOutputs

MAX_CANDIDATES = 128
"""The teacher ranks at most this many answers to a question: those with the likeliest first tokens."""
MARGIN = math.log(100)
"""An answer is left out if its first token's log-probability is at least this far below the best log-likelihood."""
_TOKENS_PER_BLOCK = 1024
"""The output layer takes this many tokens at a time, which bounds the memory of its logits."""
_MAX_FREE_ANSWER_TOKENS = 8


class BlipTeacher(Teacher):
    """Runs a pretrained BLIP on packed tokens, and computes an image's keys and values once for its questions."""

    description = "a BLIP"
    reads = "pixels"
    array_names = ALL_ARRAYS
    comparable_student = "blip"

    def __init__(self, context: TeacherContext) -> None:
        super().__init__(context)
        model = load_blip(context.name)
        self.tokenizer = backbones.load_text_tokenizer(context.name)
        self.config = model.config.text_config
        self.device = context.device
        self.dtype = DTYPES[context.recipe.teacher.precision]

        self.extractor = Patches(place(model.vision_model, self.device))
        self.encoder = model.text_encoder.to(self.device, self.dtype)
        self.decoder = model.text_decoder.to(self.device, self.dtype)

        self.answer_token_ids = backbones.tokenize_answers(self.tokenizer, list(context.answers))
        self.writable_answer_ids = _writable_answer_ids(self.answer_token_ids, self.tokenizer)
        if context.answers and not self.writable_answer_ids:
            raise UserError(
                f"{context.name} can write none of the answers, such as {context.answers[0]!r}. Add English questions, "
                "or train with no teacher: set loss.cls=0, loss.object=0 and loss.pred=0."
            )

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

    def values_per_question(self) -> int:
        """Counts a question's stored numbers: each layer's CLS state and attention scores, and the answers' logits."""
        num_patches, _ = self.extractor.shape
        values_per_layer = self.config.hidden_size + self.config.num_attention_heads * num_patches
        return self.config.num_hidden_layers * values_per_layer + len(self.context.answers)

    @torch.no_grad()
    def answer(
        self, images: Sequence[np.ndarray], questions_by_image: list[list[str]], counts: Counter[str]
    ) -> TeacherOutputs:
        """Ranks the answer list for each question, and adds the questions' unknown tokens to `counts`.

        The answers' likelihoods are normalized over the list, and returned as log-odds, as every teacher's are.
        """
        batches = []
        for questions in self._encode_in_batches(images, questions_by_image, counts):
            log_likelihoods = self._rank_answers(questions)
            cls_states = questions.cls_states.float().cpu()
            attention_scores = questions.attention_scores.float().cpu()
            batches.append(Outputs(cls_states, attention_scores, logits=log_likelihoods))
        outputs = Outputs.concatenate(batches)

        answers = [self.context.answers[answer_id] for answer_id in outputs.logits.argmax(dim=1).tolist()]
        probs = outputs.logits.softmax(dim=1)  # [questions, answers]
        log_odds = probs.logit().clamp(-MAX_LOG_ODDS, MAX_LOG_ODDS)
        return TeacherOutputs.from_network(answers, outputs._replace(logits=log_odds))

    @torch.no_grad()
    def answer_freely(self, images: Sequence[np.ndarray], questions_by_image: list[list[str]]) -> list[str]:
        answers = []
        for questions in self._encode_in_batches(images, questions_by_image, Counter()):
            answers += self._generate_answers(questions)
        return answers

    def _encode_in_batches(
        self, images: Sequence[np.ndarray], questions_by_image: list[list[str]], counts: Counter[str]
    ) -> Iterator[EncodedQuestions]:
        """Runs the question encoder on all the questions in order, `teacher.batch_size` at a time.

        The number of tokens that the tokenizer does not know is added to `counts`.
        """
        batch_size = self.context.recipe.teacher.batch_size
        for batch in tokenize_in_batches(self.tokenizer, questions_by_image, batch_size, counts):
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
        """Has the decoder write an answer to each question."""
        question_states = questions.packing.to_grid(questions.hidden_states)  # [questions, length, width]
        lengths = questions.packing.is_token.sum(dim=1).tolist()

        def generate_batch(input_ids: torch.Tensor, attention_mask: torch.Tensor, indices: list[int]) -> torch.Tensor:
            sequences = self.decoder.generate(
                input_ids,
                # The batch's questions all have one length, so this cuts off all their padding.
                encoder_hidden_states=question_states[indices, : lengths[indices[0]]],
                eos_token_id=self.config.sep_token_id,
                pad_token_id=self.config.pad_token_id,
                max_new_tokens=_MAX_FREE_ANSWER_TOKENS,
            )
            return sequences[:, 1:]  # This drops the start token.

        generations = generate_in_batches(
            [[self.config.bos_token_id] for _ in lengths],
            generate_batch,
            device=self.device,
            # Each prompt is the start token alone, so this limit never splits a group.
            batch_tokens=len(lengths),
            stop_token_ids=[self.config.sep_token_id],
            groups=lengths,  # Stock `generate` attends to a question's padding, so a batch has questions of one length.
        )
        return [self.tokenizer.decode(generation.token_ids, skip_special_tokens=True) for generation in generations]

    def _rank_answers(self, questions: EncodedQuestions) -> torch.Tensor:
        """Returns log-likelihoods of shape [questions, answers], with −∞ for an answer that cannot be near the best.

        An answer is at most as likely as its first token, so one step of the decoder gives a bound for every answer.
        Only the answers whose bound is within the `MARGIN` of the best are decoded whole. The best is at first the
        highest bound, and then the highest log-likelihood so far. The latter is lower, so more may qualify.
        """
        upper_bounds = self._first_token_log_probs(questions)
        worst_answer_ids = upper_bounds.argsort(dim=1, descending=True, stable=True)[:, MAX_CANDIDATES:]
        upper_bounds.scatter_(1, worst_answer_ids, -torch.inf)

        log_likelihoods = torch.full_like(upper_bounds, -torch.inf)
        best_log_probs = upper_bounds.amax(dim=1, keepdim=True)  # [questions, 1]
        while True:
            # A log-likelihood that is still −∞ marks an answer that has not been decoded yet.
            is_pending = (upper_bounds > best_log_probs - MARGIN) & log_likelihoods.isinf()
            if not is_pending.any():
                return log_likelihoods
            question_indices, answer_ids = is_pending.nonzero().T.tolist()
            log_likelihoods[is_pending] = self._log_likelihoods(questions, question_indices, answer_ids)
            best_log_probs = log_likelihoods.amax(dim=1, keepdim=True)

    def _first_token_log_probs(self, questions: EncodedQuestions) -> torch.Tensor:
        """Returns the log-probability of each answer's first token, on the CPU, of shape [questions, answers].

        It is −∞ for an answer that is not among the `writable_answer_ids`.
        """
        num_questions = len(questions.cls_states)
        start_ids = torch.full((num_questions,), self.config.bos_token_id, device=self.device)
        hidden_states = decode_first_step(self.decoder.bert, start_ids, questions)  # [questions, width]

        first_token_ids = [self.answer_token_ids[answer_id][0] for answer_id in self.writable_answer_ids]
        log_probs = torch.full((num_questions, len(self.answer_token_ids)), -torch.inf)
        log_probs[:, self.writable_answer_ids] = self._next_token_log_probs(hidden_states)[:, first_token_ids].cpu()
        return log_probs

    def _log_likelihoods(
        self, questions: EncodedQuestions, question_indices: list[int], answer_ids: list[int]
    ) -> torch.Tensor:
        """Returns log p(answer | question), with the answer's end token, for each pair of a question and an answer.

        The `question_indices` must be in rising order.
        """
        input_ids = []
        labels = []
        lengths = []
        for answer_id in answer_ids:
            token_ids = self.answer_token_ids[answer_id]
            input_ids += [self.config.bos_token_id, *token_ids]
            labels += [*token_ids, self.config.sep_token_id]
            lengths.append(1 + len(token_ids))  # The 1 is the start token.

        num_questions = len(questions.cls_states)
        tokens_per_question = np.bincount(question_indices, weights=lengths, minlength=num_questions).astype(int)
        packing = Packing.of(lengths).to(self.device)
        question_packing = Packing.of(tokens_per_question).to(self.device)
        hidden_states = decode_answers(
            self.decoder.bert, torch.tensor(input_ids, device=self.device), packing, questions, question_packing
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


def _writable_answer_ids(answer_token_ids: list[list[int]], tokenizer: Any) -> list[int]:
    """Returns the indices of the answers that BLIP ranks, in rising order.

    It cannot write an answer that is empty or has an unknown token. Of answers with the same tokens, such as `Yes` and
    `yes`, the first stands for them all.
    """
    first_answer_ids: dict[tuple[int, ...], int] = {}
    for answer_id, token_ids in enumerate(answer_token_ids):
        if token_ids and tokenizer.unk_token_id not in token_ids:
            first_answer_ids.setdefault(tuple(token_ids), answer_id)
    return list(first_answer_ids.values())
