"""Scores a student's next-token predictions against the labels and the teacher's cached targets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dkd.api import Record, SparseTargets
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.records import SequenceRecord
from dkd.tasks.lm.target_column import TARGET_STORE
from dkd.tasks.lm.tokens import Encoder, predicted_positions

LabelSums = dict[str, float]
"""An example's prediction, which is sums over its labels. A run stores it, so its keys cannot be renamed.

    tokens   The number of labels.
    nll      The student's negative log-likelihood of the labels.
    kl       KL(teacher ‖ student). Only with the teacher's targets.
    agreed   The number of labels at which the two have the same likeliest token. Only with the teacher's targets.
"""


@dataclass(frozen=True)
class LmPredictor:
    """Runs a student on records in batches of at most `batch_tokens`, and sums what the metrics need."""

    network: CausalModel
    encoder: Encoder
    batch_tokens: int

    @torch.inference_mode()
    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[LabelSums]:
        """Returns the sums over each record's labels.

        A record from the cache is a `SequenceRecord` with the teacher's targets. A `RowRecord` from the corpus is
        tokenized here, perhaps into several sequences, and has no teacher to compare with. Whatever tokenizing
        cuts or leaves out is added to `counts`.
        """
        sequences = []
        record_indices = []
        for record_index, record in enumerate(records):
            is_tokenized = "ids" in record
            record_sequences = [record] if is_tokenized else self.encoder.sequences(record, counts)
            sequences += record_sequences
            record_indices += [record_index] * len(record_sequences)

        sums = [Counter[str](tokens=0, nll=0) for _ in records]
        # A sequence's logits come in several blocks, so this counts how many of its labels have been scored.
        labels_done = [0] * len(sequences)
        device = self.network.output.weight.device
        for index, logits in self.network.logits(sequences, device, self.batch_tokens):
            block = slice(labels_done[index], labels_done[index] + len(logits))
            sums[record_indices[index]].update(_block_sums(sequences[index], block, logits.log_softmax(dim=1)))
            labels_done[index] = block.stop
        return [dict(record_sums) for record_sums in sums]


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
