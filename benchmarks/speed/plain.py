"""The papers' training steps as a careful person would write them, and the bare teachers. Nothing here is dkd's.

python -m speed.plain WORKLOAD SETTING

It runs until it is killed, and prints the real tokens or examples of each piece of work. SETTING is in JSON.
"""

import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

from speed import synthetic
from speed.setting import DROPOUT, LABEL_SMOOTHING, LARGE, Setting

_PAD_ID = 0
# These are dkd's own defaults for a teacher's batch.
_TEACHER_BATCH_TOKENS = 2048
_TEACHER_BATCH_QUESTIONS = 256


def translation(setting: Setting) -> Iterator[int]:
    """Trains with a live teacher and its whole vocabulary, on random batches with as many real tokens as dkd's."""
    teacher = _load_clip(setting)
    student = _build_translation_student(setting)
    optimizer = torch.optim.AdamW(student.parameters(), 1e-4, fused=True)

    sources = _tokenize(synthetic.sentences(setting.folder, "en"))
    targets = _tokenize(synthetic.sentences(setting.folder, "de"))
    longer_lengths = np.maximum(list(map(len, sources)), list(map(len, targets)))
    batch_size = round(setting.batch_tokens / longer_lengths.mean())

    while True:
        rows = torch.randperm(len(sources))[:batch_size].tolist()
        source_ids = _pad([sources[row] for row in rows], setting)  # [batch, source length]
        target_ids = _pad([targets[row] for row in rows], setting)  # [batch, target length]
        source_mask = source_ids != _PAD_ID

        with _autocast(setting):
            output = student(source_ids, source_mask, decoder_input_ids=target_ids[:, :-1], use_cache=False)
            cross_entropy = functional.cross_entropy(
                output.logits.flatten(0, 1),
                target_ids[:, 1:].flatten(),
                ignore_index=_PAD_ID,
                label_smoothing=LABEL_SMOOTHING,
            )
            student_selectivity = _selectivity(output.encoder_last_hidden_state, source_mask)
            teacher_selectivity = _selectivity(teacher(source_ids), source_mask)
            nst = functional.mse_loss(student_selectivity, teacher_selectivity, reduction="sum")
            loss = cross_entropy + 2 * nst / batch_size
        del output  # The logits are not needed in the backward pass.
        _update(optimizer, loss)
        yield sum(len(targets[row]) - 1 for row in rows)


def _build_translation_student(setting: Setting) -> Any:
    shape = setting.shape(LARGE)
    config = transformers.M2M100Config(
        vocab_size=transformers.AutoConfig.from_pretrained(setting.folder / "clip").vocab_size,
        d_model=shape.width,
        encoder_layers=shape.layers,
        decoder_layers=shape.layers,
        encoder_attention_heads=shape.heads,
        decoder_attention_heads=shape.heads,
        encoder_ffn_dim=shape.feed_forward,
        decoder_ffn_dim=shape.feed_forward,
        encoder_layerdrop=0.0,
        decoder_layerdrop=0.0,
        dropout=DROPOUT,
        attention_dropout=0.0,
        pad_token_id=_PAD_ID,
    )
    return transformers.M2M100ForConditionalGeneration(config).to(setting.device).train()


def vqa(setting: Setting) -> Iterator[int]:
    """Trains with a live teacher, on questions that are padded to a fixed length."""
    teacher = _load_lxmert(setting)
    text_encoder = transformers.BertModel.from_pretrained(setting.folder / "mbert", add_pooling_layer=False)
    config = transformers.LxmertConfig.from_pretrained(setting.folder / "lxmert", l_layers=0, vocab_size=1)
    student = transformers.LxmertForQuestionAnswering(config)
    encoder = student.lxmert.encoder

    modules = torch.nn.ModuleList([text_encoder, student]).to(setting.device).train()
    for module in (text_encoder.embeddings, text_encoder.encoder.layer[:-4], encoder.visn_fc, encoder.r_layers[:-2]):
        module.requires_grad_(False).eval()
    trained_parameters = [parameter for parameter in modules.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained_parameters, 1e-5, fused=True)

    student_attention = _AttentionRecorder(encoder, config.num_attention_heads)
    teacher_attention = _AttentionRecorder(teacher.lxmert.encoder, config.num_attention_heads)
    english = _tokenize(synthetic.questions(setting.folder, "en"))
    german = _tokenize(synthetic.questions(setting.folder, "de"))
    batch_size = setting.batch_examples
    features, boxes = _random_regions(batch_size, setting)

    while True:
        rows = torch.randperm(len(english))[:batch_size].tolist()
        teacher_ids = _pad([english[row] for row in rows], setting, synthetic.QUESTION_TOKENS)
        student_ids = _pad(
            [german[row] if row % 2 else english[row] for row in rows], setting, synthetic.QUESTION_TOKENS
        )
        answer_ids = torch.tensor(rows) % synthetic.ANSWERS
        gold_scores = functional.one_hot(answer_ids, synthetic.ANSWERS).to(setting.device).float()

        with _autocast(setting):
            with torch.no_grad():
                teacher_output = teacher(
                    teacher_ids, features, boxes, teacher_ids != _PAD_ID, output_hidden_states=True
                )
            word_states = text_encoder(student_ids, student_ids != _PAD_ID).last_hidden_state
            additive_mask = (student_ids == _PAD_ID)[:, None, None] * -1e4
            _, (student_states, _), _ = encoder(word_states, additive_mask, features, boxes)
            logits = student.answer_head(student.lxmert.pooler(student_states[-1]))

            loss = functional.mse_loss(student_attention.take_cls_scores(), teacher_attention.take_cls_scores())
            teacher_states = teacher_output.language_hidden_states[-config.x_layers :]
            for layer in (0, 3):
                loss = loss + functional.mse_loss(student_states[layer][:, 0], teacher_states[layer][:, 0])
            for target in (teacher_output.question_answering_score.sigmoid(), gold_scores):
                loss = loss + functional.binary_cross_entropy_with_logits(logits, target, reduction="sum") / batch_size
        _update(optimizer, loss)
        yield batch_size


class _AttentionRecorder:
    """Collects the queries and keys of an LXMERT's cross-modal layers."""

    def __init__(self, encoder: Any, num_heads: int) -> None:
        self.num_heads = num_heads
        # Each layer adds four: the query and the key from words to regions, and then those from regions to words.
        self.projections: list[torch.Tensor] = []
        for layer in encoder.x_layers:
            attention = layer.visual_attention.att
            attention.query.register_forward_hook(self._record)
            attention.key.register_forward_hook(self._record)

    def _record(self, module: Any, inputs: Any, output: torch.Tensor) -> None:
        self.projections.append(output)

    def take_cls_scores(self) -> torch.Tensor:
        """Returns the last pass's raw scores of CLS for the regions, as [layers, questions, heads, regions]."""
        cls_queries = [queries[:, 0] for queries in self.projections[0::4]]
        queries = torch.stack(cls_queries).unflatten(-1, (self.num_heads, -1))
        keys = torch.stack(self.projections[1::4]).unflatten(-1, (self.num_heads, -1))
        self.projections.clear()
        return torch.einsum("lqhd,lqrhd->lqhr", queries, keys) / keys.shape[-1] ** 0.5


class _SentenceBatch(NamedTuple):
    input_ids: torch.Tensor
    real_tokens: int


def bare_clip(setting: Setting) -> Iterator[int]:
    """Runs the translation teacher alone, on sentences that are already tokenized, sorted and on the device."""
    teacher = _load_clip(setting)
    sentences = []
    for language in synthetic.LANGUAGES:
        sentences += _tokenize(synthetic.sentences(setting.folder, language))
    sentences.sort(key=len, reverse=True)

    batches = []
    start = 0
    while start < len(sentences):
        batch_size = _TEACHER_BATCH_TOKENS // len(sentences[start])
        batch = sentences[start : start + batch_size]
        batches.append(_SentenceBatch(_pad(batch, setting), real_tokens=sum(map(len, batch))))
        start += batch_size

    batches_a_shard = math.ceil(len(batches) * setting.shard_pairs / setting.pairs)
    while True:
        indices = torch.randperm(len(batches))[:batches_a_shard].tolist()
        for index in indices:
            teacher(batches[index].input_ids)
        yield sum(batches[index].real_tokens for index in indices)


def bare_lxmert(setting: Setting) -> Iterator[int]:
    """Runs the VQA teacher alone, on questions that are already tokenized, sorted and on the device."""
    teacher = _load_lxmert(setting)
    questions = sorted(_tokenize(synthetic.questions(setting.folder, "en")), key=len)
    questions_a_shard = setting.shard_images * synthetic.QUESTIONS_AN_IMAGE
    batch_size = min(questions_a_shard, _TEACHER_BATCH_QUESTIONS)
    batches_a_shard = questions_a_shard // batch_size

    starts = range(0, len(questions) - batch_size + 1, batch_size)
    batches = [_pad(questions[start : start + batch_size], setting) for start in starts]
    features, boxes = _random_regions(batch_size, setting)
    order = cycle(torch.randperm(len(batches)).tolist())
    while True:
        with torch.inference_mode():
            for index in islice(order, batches_a_shard):
                teacher(batches[index], features, boxes, batches[index] != _PAD_ID)
        yield batches_a_shard * batch_size


def _dtype(setting: Setting) -> torch.dtype:
    return torch.bfloat16 if setting.precision == "bf16" else torch.float32


def _autocast(setting: Setting) -> torch.autocast:
    return torch.autocast(setting.device, torch.bfloat16, enabled=setting.precision == "bf16")


def _load_clip(setting: Setting) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns a function from token ids to the teacher's projected states, as [batch, length, 512]."""
    model = transformers.AutoModel.from_pretrained(setting.folder / "clip").to(setting.device, _dtype(setting))
    projection = load_file(setting.folder / "clip/dense/model.safetensors")["linear.weight"]
    projection = projection.to(model.device, model.dtype)

    @torch.no_grad()
    def embed(input_ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids, input_ids != _PAD_ID).last_hidden_state @ projection.T

    return embed


def _load_lxmert(setting: Setting) -> Any:
    model = transformers.LxmertForQuestionAnswering.from_pretrained(setting.folder / "lxmert")
    return model.to(setting.device, _dtype(setting))


def _random_regions(num_images: int, setting: Setting) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns features and boxes. Every batch has the same ones, which spares this side any reading."""
    shape = (num_images, synthetic.REGIONS, 4 + synthetic.FEATURE_SIZE)
    values = torch.rand(shape, device=setting.device, dtype=_dtype(setting))
    return values[..., 4:].contiguous(), values[..., :4].contiguous()


def _tokenize(texts: list[str]) -> list[list[int]]:
    return [synthetic.token_ids(text) for text in texts]


def _pad(sentences: Sequence[list[int]], setting: Setting, length: int | None = None) -> torch.Tensor:
    """Returns the sentences on the device, padded to `length` or else to the longest of them."""
    length = length or max(map(len, sentences))
    rows = [input_ids + [_PAD_ID] * (length - len(input_ids)) for input_ids in sentences]
    return torch.tensor(rows, device=setting.device)


def _selectivity(hidden_states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Returns the matrices that NST compares, as [batch, length, length]."""
    unit_tokens = functional.normalize(hidden_states, dim=2) * mask[..., None]
    unit_neurons = functional.normalize(unit_tokens, dim=1)
    return unit_neurons @ unit_neurons.mT / unit_neurons.shape[2]


def _update(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1)
    optimizer.step()
    optimizer.zero_grad()


_WORKLOADS = {"translation": translation, "vqa": vqa, "bare_clip": bare_clip, "bare_lxmert": bare_lxmert}


def main(workload: str, setting_json: str) -> None:
    values = json.loads(setting_json)
    setting = Setting(**(values | {"folder": Path(values["folder"])}))
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # dkd does the same: it is slow where every batch has its own shape.

    work = _WORKLOADS[workload](setting)
    yields_a_line = 1 if workload.startswith("bare") else setting.steps_a_line
    while True:
        total = sum(islice(work, yields_a_line))
        torch.get_device_module(setting.device).synchronize()
        print(f"done: {total}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
