"""Makes the samples of a column of tokens from a shard's rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from dkd.api import Sample
from dkd.tasks.lm.overlap import prompt_of
from dkd.tasks.lm.records import IS_GENERATED, REPLY_ROW, RowRecord, SequenceRecord, row_text
from dkd.tasks.lm.replies import ReplyingPreprocessor, WrittenReply
from dkd.tasks.lm.taken_targets import TargetSpool
from dkd.tasks.lm.tokens import Encoder, predicted_positions
from dkd.tasks.lm.views import TeacherPrompts

_MAX_TEXT_CHARACTERS = 10_000
"""How much of a scored example's text is kept for people to read."""


@dataclass(frozen=True)
class RowEncoder:
    """Makes the sequences that a column stores for a row: the student's tokens, and what the teacher reads of them."""

    encoder: Encoder
    teacher_prompts: TeacherPrompts | None = None
    """This is None where the teacher reads just what the student does."""

    def sequences(self, row: RowRecord, counts: Counter[str]) -> list[SequenceRecord]:
        origin = {key: row[key] for key in (REPLY_ROW, IS_GENERATED) if key in row}
        sequences = [sequence | origin for sequence in self.encoder.sequences(row, counts)]
        if self.teacher_prompts:
            self.teacher_prompts.add(row, sequences)
        return sequences


@dataclass
class TokenPreprocessor(ReplyingPreprocessor):
    """Encodes a shard's rows, after the teacher has written any replies of `teacher.generate`."""

    row_encoder: RowEncoder
    spool: TargetSpool | None
    """Where to leave the targets of those replies, if a column is waiting for them."""

    def samples(
        self, records: Sequence[RowRecord], outputs: Sequence[Sequence[WrittenReply]], counts: Counter[str]
    ) -> list[Sample | None]:
        """Returns a sample for each record, or None to leave out a record with nothing to predict.

        A row comes as one record for each of its sequences. Those are adjacent and have the same `location`, so the row
        is encoded only once. Whatever is cut or left out is added to `counts`.
        """
        samples: list[Sample | None] = []
        for _, group in groupby(records, key=lambda record: (record["location"], record.get(REPLY_ROW))):
            row_records = list(group)
            row = row_records[0]
            if self.generates_for(row):
                replies = outputs[len(samples)]  # Each record before this row has its sample by now.
                sequences = self.generated_sequences(row, replies, counts)
            else:
                began_in_earlier_shard = row["sequence_index"] > 0  # That shard has the row's counts.
                sequences = self.row_encoder.sequences(row, Counter() if began_in_earlier_shard else counts)

            for record in row_records:
                sequence = sequences[record["sequence_index"]] if sequences else None
                samples.append(self._make_sample(record, sequence, counts))

        if self.spool:
            kept = [(sample, replies) for sample, replies in zip(samples, outputs, strict=True) if sample]
            targets = [replies[0].targets if replies else None for _, replies in kept]
            self.spool.write([sample.record for sample, _ in kept], targets)
        return samples

    def _make_sample(self, row: RowRecord, sequence: SequenceRecord | None, counts: Counter[str]) -> Sample | None:
        """Returns the sample to store for one of a row's sequences, or None if there is nothing to predict.

        The sample's labels are added to `counts`, which the cache job prints.
        """
        if not sequence or not sequence["spans"]:
            return None

        label_count = len(predicted_positions(sequence))
        counts["predicted tokens"] += label_count
        if not self.is_training_split:
            sequence["text"] = self._text_to_show(row, sequence)[:_MAX_TEXT_CHARACTERS]
        return Sample(sequence, lengths=(len(sequence["ids"]), label_count))

    def _text_to_show(self, row: RowRecord, sequence: SequenceRecord) -> str:
        """Returns the row's text without a reply of the teacher's, or for a later window of a long text its own."""
        if "text" in row and row["sequence_index"] > 0:
            return self.encoder.tokenizer.decode(sequence["ids"], skip_special_tokens=True)
        if row.get(IS_GENERATED):
            return row_text({"messages": prompt_of(row)})
        return row_text(row)
