"""Describes a teacher that gives only text for the table that ends a run. It replies in its own context."""

from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from dkd.api import Assets, Column, Fields, ModelInfo, Record, ScoredTeacher, Source
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.records import IS_GENERATED, SCORED_TURN, Prediction, prompt_text
from dkd.tasks.lm.requests import requests_for
from dkd.tasks.lm.text_teacher import ChatRequest, TextReply, TextTeacher


class ScoredTextTeacher(ScoredTeacher):
    """The teacher as a predictor. `tokens` has the column of the student's tokens for each split."""

    shares_loaded_teacher = True

    def __init__(self, teacher: TextTeacher, data: LmData, tokens: Mapping[str, Column]) -> None:
        self.teacher = teacher
        self.data = data
        self.tokens = tokens
        self.name = teacher.name
        self.is_remote = teacher.is_remote

    def settings(self) -> dict[str, Any]:
        return self.teacher.settings() | self.data.context.settings() | {"data.as_chat": self.data.config.as_chat}

    def sources(self, *, required: bool) -> dict[str, Source]:
        return self.teacher.sources(required=required) | self.data.context.sources(required=required)

    def fields(self, split: str) -> Fields:
        return {self.tokens[split].name: ()}

    def key(self, record: Record) -> object:
        """Returns a record's texts, and none of its tokens, so that another student finds the same predictions."""
        return [record.get(SCORED_TURN), record["text"], bool(record.get(IS_GENERATED))]

    def stored_prediction(self, record: Record) -> Prediction | None:
        """Returns the reply that the teacher has written for a row that had none. Plain text has nothing to predict."""
        if SCORED_TURN not in record:
            return {}
        if not record.get(IS_GENERATED):
            return None
        return _prediction(record, TextReply(record[SCORED_TURN]["reference"], has_ended=True))

    def load(self, assets: Assets, device: torch.device) -> "_TextPredictor":
        return _TextPredictor(self.teacher, self.data, device, self.teacher.info(device))


@dataclass(frozen=True)
class _TextPredictor:
    teacher: TextTeacher
    data: LmData
    device: torch.device
    info: ModelInfo

    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[Prediction]:
        prediction_by_index = dict(self.stream(records, counts))
        return [prediction_by_index[index] for index in range(len(records))]

    def stream(self, records: Sequence[Record], counts: Counter[str]) -> Generator[tuple[int, Prediction], None, None]:
        """Yields each record's index and prediction as soon as its reply is finished."""
        indices = []
        for index, record in enumerate(records):
            if SCORED_TURN in record:
                indices.append(index)
            else:
                yield index, {}

        requests = [self._request(records[index]) for index in indices]
        with closing(self.teacher.stream(requests, self.device)) as replies:
            for request_index, reply in replies:
                index = indices[request_index]
                yield index, _prediction(records[index], reply)

    def _request(self, record: Record) -> ChatRequest:
        row = record[SCORED_TURN]["chat"] | {"loss_start": 0, "location": "A scored row"}
        (request,) = requests_for(row, self.data, is_training=False)
        self.teacher.check_request(request, row["location"])
        return request


def _prediction(record: Record, reply: TextReply) -> Prediction:
    reference = record[SCORED_TURN]["reference"]
    prediction = {"prompt": prompt_text(record, reference or ""), "reply": reply.text.strip(), "ended": reply.has_ended}
    if reference is not None:
        prediction["reference"] = reference
    return prediction
