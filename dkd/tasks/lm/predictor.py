"""Makes a model's predictions: its reply to each example, and how well it predicts the example's own tokens."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from dkd.api import ModelInfo, Record, SparseTargets, ValidationBatch
from dkd.tasks.lm.generation import ReplyWriter, context_length
from dkd.tasks.lm.loading import make_encoder
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import TEACHER_LABELS, Prediction, SequenceRecord, row_text
from dkd.tasks.lm.scores import is_reply_score
from dkd.tasks.lm.target_format import TARGET_STORE
from dkd.tasks.lm.tokens import Encoder, predicted_positions
from dkd.tasks.lm.turns import ScoredTurn, last_turn, limit_for

LabelSums = dict[str, float]
"""The keys of a `Prediction` that are sums over an example's labels."""

_MIN_BATCHES_TO_PICK_A_CHECKPOINT = 4


@dataclass(frozen=True)
class LmPredictor:
    """Runs a model on records. A record from the cache is a `SequenceRecord`, with the teacher's targets.

    A `RowRecord` from the corpus is tokenized here, perhaps into several sequences, and has no teacher to compare with.
    """

    network: CausalModel
    encoder: Encoder
    writer: ReplyWriter
    recipe: LmRecipe
    info: ModelInfo
    mean_reply_tokens: int = 0
    """The length of the validation set's own replies. Only validation reads it."""
    load_teacher_encoder: Callable[[], Encoder] | None = None
    """A student with a trimmed vocabulary has this, to count a row's labels in the teacher's tokens."""

    @classmethod
    def of_student(cls, network: CausalModel, name: str, tokenizer: Any, recipe: LmRecipe, info: ModelInfo) -> Self:
        """Returns the predictor of any model but the teacher. `name` is what messages call the model."""
        encoder = make_encoder(tokenizer, network.model.generation_config, recipe.data)
        device = network.output.weight.device
        batch_tokens = recipe.train.validation_tokens
        writer = ReplyWriter(network.model, name, encoder.stop_token_ids, len(tokenizer), batch_tokens, device)
        return cls(network, encoder, writer, recipe, info)

    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[Prediction]:
        """Returns each record's sums and reply. Whatever is cut or left out is added to `counts`."""
        sequences = self._sequences(records, counts)
        predictions: list[Prediction] = self._label_sums(sequences)
        # A model that has diverged writes nothing worth reading, and its scores say what is wrong.
        if not all(math.isfinite(prediction["nll"]) for prediction in predictions):
            return predictions

        for index, reply in self._replies(sequences).items():
            predictions[index] |= reply
            counts["replies with no score, whose reference is cut at data.max_tokens"] += "reference" not in reply
        return predictions

    def predict_without_writing(self, records: Sequence[Record], counts: Counter[str]) -> list[Prediction]:
        """Returns only the sums, for records that are outside their split's sample."""
        return self._label_sums(self._sequences(records, counts))

    def predict_validation(
        self, records: Sequence[Record], counts: Counter[str], batch: ValidationBatch
    ) -> list[Prediction]:
        """Does as `predict` does, but writes replies for only as many batches as `score.validation_share` allows."""
        if batch.is_among(self.validation_batches(batch.steps_between_validations)):
            return self.predict(records, counts)

        sequences = self._sequences(records, counts)
        counts["replies not written, beyond score.validation_share"] += len(self._turns(sequences))
        return self._label_sums(sequences)

    def validation_batches(self, steps_between_validations: int) -> int:
        """Returns for how many batches a validation writes replies. Each reply counts at its limit of tokens."""
        score = self.recipe.score
        token_budget = score.validation_share * steps_between_validations * self.recipe.train.batch_tokens
        tokens_per_batch = score.batch_size * limit_for(self.mean_reply_tokens, self.recipe)
        picks_checkpoint = is_reply_score(self.recipe.train.metric or score.task_metric)
        fewest_batches = _MIN_BATCHES_TO_PICK_A_CHECKPOINT if picks_checkpoint else 1
        return max(fewest_batches, int(token_budget // tokens_per_batch))

    def infer(self, records: Sequence[Record]) -> None:
        """Does the work that is timed, which is writing replies. Plain text has none, and is read instead."""
        sequences = self._sequences(records, Counter())
        if not self._replies(sequences):
            self._label_sums([[without_targets(sequence) for sequence in group] for group in sequences])

    def _sequences(self, records: Sequence[Record], counts: Counter[str]) -> list[list[SequenceRecord]]:
        """Returns the sequences of each record."""
        sequences = []
        for record in records:
            if "ids" in record:
                sequences.append([record])
            else:
                # A cached sequence has its row's text too, by which `last_turn` tells a short prompt from plain text.
                row_keys = {"text": row_text(record)} | self._teacher_label_count(record)
                sequences.append([sequence | row_keys for sequence in self.encoder.sequences(record, counts)])
        return sequences

    def _teacher_label_count(self, row: Record) -> dict[str, int]:
        if not self.load_teacher_encoder:
            return {}
        sequences = self.load_teacher_encoder().sequences(row, Counter())
        return {TEACHER_LABELS: sum(len(predicted_positions(sequence)) for sequence in sequences)}

    @torch.inference_mode()
    def _label_sums(self, sequences_by_record: Sequence[list[SequenceRecord]]) -> list[LabelSums]:
        """Returns the sums over the labels of each record's sequences."""
        sequences = []
        record_indices = []
        for record_index, record_sequences in enumerate(sequences_by_record):
            sequences += record_sequences
            record_indices += [record_index] * len(record_sequences)

        sums = [Counter[str](tokens=0, nll=0) for _ in sequences_by_record]
        # A sequence's logits come in several blocks, so this counts how many of its labels have been scored.
        labels_done = [0] * len(sequences)
        writer = self.writer
        for index, logits in self.network.logits(sequences, writer.device, writer.batch_tokens, writer.decoders):
            block = slice(labels_done[index], labels_done[index] + len(logits))
            sums[record_indices[index]].update(_block_sums(sequences[index], block, logits.log_softmax(dim=1)))
            labels_done[index] = block.stop

        for record_index, sequence in zip(record_indices, sequences, strict=True):
            if TEACHER_LABELS in sequence:  # It counts all of the record's sequences.
                sums[record_index]["tokens"] = sequence[TEACHER_LABELS]
        return [dict(record_sums) for record_sums in sums]

    def _turns(self, sequences_by_record: Sequence[list[SequenceRecord]]) -> dict[int, ScoredTurn]:
        """Returns the last turn of each record that has a prompt, by the record's index."""
        turns = {}
        for index, sequences in enumerate(sequences_by_record):
            turn = last_turn(sequences[-1], self.encoder, self.recipe) if sequences else None
            if turn:
                turns[index] = turn
        return turns

    def _replies(self, sequences_by_record: Sequence[list[SequenceRecord]]) -> dict[int, Prediction]:
        """Writes the last reply of each record that has a prompt, and returns the replies by their records' indices."""
        turns = self._turns(sequences_by_record)
        context = context_length(self.network.model.config) or math.inf
        prompts = [turn.prompt_ids for turn in turns.values()]
        limits = [int(min(turn.limit, context - len(turn.prompt_ids))) for turn in turns.values()]
        generations = self.writer.write(prompts, limits)

        replies = {}
        for (index, turn), generation in zip(turns.items(), generations, strict=True):
            replies[index] = turn.prediction(generation.token_ids, self.encoder)
        return replies


def without_targets(sequence: SequenceRecord) -> SequenceRecord:
    """Returns a sequence that a model is scored on with no teacher to compare it with."""
    return {key: value for key, value in sequence.items() if key not in TARGET_STORE.array_names}


def _block_sums(sequence: SequenceRecord, block: slice, log_probs: torch.Tensor) -> LabelSums:
    """Returns the sums over a `block` of the labels, from the student's `log_probs` of [labels, vocab_size]."""
    label_positions = predicted_positions(sequence)[block]
    labels = torch.tensor(sequence["ids"])[label_positions, None].to(log_probs.device)
    sums = {"tokens": len(log_probs), "nll": -log_probs.gather(1, labels).sum().item()}
    if TARGET_STORE.ids_name not in sequence:  # Only a sequence from the cache has the teacher's targets.
        return sums

    arrays = {name: sequence[name][block] for name in TARGET_STORE.array_names}
    teacher = SparseTargets._make(field.to(log_probs.device) for field in TARGET_STORE.read([arrays]).targets)
    cross_entropy = -(teacher.probs * teacher.select(log_probs)).sum()
    sums["kl"] = (cross_entropy - teacher.entropy.sum()).item()

    # Sparse targets have the teacher's likeliest token first. Targets with no ids cover the whole vocabulary.
    is_sparse = teacher.ids.shape[1] > 0
    teacher_choices = teacher.ids[:, 0] if is_sparse else teacher.probs.argmax(dim=1)
    sums["agreed"] = (log_probs.argmax(dim=1) == teacher_choices).sum().item()
    return sums
