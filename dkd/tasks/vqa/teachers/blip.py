"""BLIP as a teacher. It ranks the answer list by each answer's likelihood, as its authors do."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import torch

from dkd.errors import UserError
from dkd.images.blip import load_blip
from dkd.images.photographs import is_from_extractor
from dkd.images.pixels import open_photograph
from dkd.reporting.progress import Progress
from dkd.sdk.batching.packed import Packing
from dkd.sdk.data import Record
from dkd.sdk.nn.precision import DTYPES
from dkd.standalone.extractors import Patches
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.blip import layers
from dkd.tasks.vqa.teachers.base import IMPOSSIBLE, Setting, Taught, Teacher
from dkd.weights import placement

CANDIDATES = 128
"""Only the answers with the likeliest first tokens are ranked."""
MARGIN = float(np.log(100))
"""An answer is at most as likely as its first token. One whose first token is this far behind the best is left out."""
_ROWS_AT_A_TIME, _LONGEST_FREE_ANSWER = 1024, 8


class BlipTeacher(Teacher):
    title, reads, outputs, student = "a BLIP", "pixels", ("cls", "scores", "logits"), "blip"

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.model, self.tokenizer = load_blip(setting.name), backbones.load_tokenizer(setting.name)
        self.config, self.dtype = self.model.config.text_config, DTYPES[setting.recipe.teacher.precision]
        self.extractor = Patches(placement.place(self.model.vision_model, setting.device))
        self.encoder = self.model.text_encoder.to(setting.device, self.dtype)
        self.decoder = self.model.text_decoder.to(setting.device, self.dtype)
        self.pieces = [self.tokenizer.encode(one, add_special_tokens=False) for one in setting.answers]
        # It cannot write an answer with an unknown piece. Of answers that it writes alike, the first stands for all.
        places = {tuple(ids): place for place, ids in reversed(list(enumerate(self.pieces)))}
        self.ranked = sorted(place for ids, place in places.items() if ids and self.tokenizer.unk_token_id not in ids)
        if setting.answers and not self.ranked:
            raise UserError(
                f"{setting.name} can write none of the answers, such as {setting.answers[0]!r}. Add English questions, "
                "or train with no teacher: set loss.cls=0, loss.object=0 and loss.pred=0."
            )

    def needs_photographs(self) -> bool:
        return not self._has_own_patches

    @cached_property
    def _has_own_patches(self) -> bool:
        """Whether the records' regions are those of its own image encoder."""
        kind = self.setting.kind
        return kind is not None and is_from_extractor(kind, self.setting.name)

    def see(self, records: Sequence[Record]) -> list[np.ndarray]:
        if not self.needs_photographs():
            return [record["features"] for record in records]
        return [self.extractor([open_photograph(record["path"])])[0].features for record in records]

    def values_a_question(self) -> int:
        config, (patches, _) = self.config, self.extractor.shape
        return config.num_hidden_layers * (config.hidden_size + config.num_attention_heads * patches) + len(self.pieces)

    @torch.no_grad()
    def answer(self, images: Sequence[np.ndarray], asked: list[list[str]], counts: Counter[str]) -> Taught:
        batches = []
        for encoded, tokens in self._encoded(images, asked, counts):
            ranking = self._rank(layers.Questions(encoded.states, tokens))
            batches.append([encoded.cls.float().cpu(), encoded.scores.float().cpu(), ranking])
        cls, scores, log_likelihoods = map(torch.cat, zip(*batches, strict=True))
        odds = log_likelihoods.softmax(dim=1).logit().clamp(IMPOSSIBLE, -IMPOSSIBLE)
        answers = [self.setting.answers[place] for place in log_likelihoods.argmax(dim=1)]
        return Taught(answers, {"cls": cls.numpy(), "scores": scores.numpy(), "logits": odds.numpy()})

    @torch.no_grad()
    def answer_freely(self, images: Sequence[np.ndarray], asked: list[list[str]]) -> list[str]:
        """Stock `generate` attends to padding, so only questions of one length go together."""
        answers: list[str] = []
        for encoded, tokens in self._encoded(images, asked, Counter()):
            grid, by_length, written = tokens.spread(encoded.states), defaultdict(list), dict[int, str]()
            for question, length in enumerate(tokens.is_token.sum(dim=1).tolist()):
                by_length[length].append(question)
            for length, questions in by_length.items():
                ids = self.decoder.generate(
                    self._tensor([[self.config.bos_token_id]] * len(questions)),
                    encoder_hidden_states=grid[questions, :length],
                    eos_token_id=self.config.sep_token_id,
                    pad_token_id=self.config.pad_token_id,
                    max_new_tokens=_LONGEST_FREE_ANSWER,
                )
                texts = self.tokenizer.batch_decode(ids[:, 1:], skip_special_tokens=True)
                written |= dict(zip(questions, texts, strict=True))
            answers += [written[question] for question in sorted(written)]
        return answers

    def _encoded(
        self, images: Sequence[np.ndarray], asked: list[list[str]], counts: Counter[str]
    ) -> Iterator[tuple[layers.Encoded, Packing]]:
        ids = [self.tokenizer.backend_tokenizer.encode(text).ids for questions in asked for text in questions]
        counts["unknown tokens"] += sum(question.count(self.tokenizer.unk_token_id) for question in ids)
        owners, size = np.repeat(np.arange(len(asked)), list(map(len, asked))), self.setting.recipe.teacher.batch_size
        for start in range(0, len(ids), size):
            questions = ids[start : start + size]
            lengths, (shown, which) = list(map(len, questions)), np.unique(owners[start : start + size], False, True)
            tokens, by_image = self._packing(lengths), self._packing(np.bincount(which, lengths).astype(int))
            patches = torch.from_numpy(np.stack([images[one] for one in shown])).to(self.setting.device, self.dtype)
            words = self.encoder.embeddings.word_embeddings(self._tensor(list(chain.from_iterable(questions))))
            yield layers.encode(self.encoder, words, tokens, patches, by_image), tokens
            Progress.moved()

    def _rank(self, questions: layers.Questions) -> torch.Tensor:
        """questions × answers: log-likelihoods, with −∞ for the answers that cannot be the best or near it."""
        count = len(questions.packing.mask)
        states = layers.decode(self.decoder.bert, self._tensor([self.config.bos_token_id] * count), None, questions)
        firsts = self._tensor([self.pieces[place][0] for place in self.ranked])
        bounds = torch.full((count, len(self.pieces)), -torch.inf)
        bounds[:, self.ranked] = self.decoder.cls(states).float().log_softmax(dim=1)[:, firsts].cpu()
        bounds.scatter_(1, bounds.argsort(dim=1, descending=True, stable=True)[:, CANDIDATES:], -torch.inf)
        found, best = torch.full_like(bounds, -torch.inf), bounds.amax(dim=1, keepdim=True)
        while (pending := (bounds > best - MARGIN) & found.isinf()).any():
            found[pending] = self._log_likelihoods(questions, *pending.nonzero().T.tolist())
            best = found.amax(dim=1, keepdim=True)
        return found

    def _log_likelihoods(self, questions: layers.Questions, owners: list[int], places: list[int]) -> torch.Tensor:
        """Of each of these answers, with its end, for the question that owns it. The `owners` are in rising order."""
        answers, first, last = (
            [self.pieces[place] for place in places],
            self.config.bos_token_id,
            self.config.sep_token_id,
        )
        lengths = [1 + len(ids) for ids in answers]
        readers = self._packing(np.bincount(owners, lengths, len(questions.packing.mask)).astype(int))
        ids, tokens = self._tensor([one for ids in answers for one in (first, *ids)]), self._packing(lengths)
        states = layers.decode(self.decoder.bert, ids, tokens, questions._replace(readers=readers))
        labels = self._tensor([one for ids in answers for one in (*ids, last)])
        blocks = zip(states.split(_ROWS_AT_A_TIME), labels[:, None].split(_ROWS_AT_A_TIME), strict=True)
        each = torch.cat([self.decoder.cls(x).float().log_softmax(dim=1).gather(1, label) for x, label in blocks])
        return tokens.spread(each).sum(dim=(1, 2)).cpu()

    def _packing(self, lengths: Sequence[int] | np.ndarray) -> Packing:
        return Packing.of(lengths).to(self.setting.device)

    def _tensor(self, ids: list[int] | list[list[int]]) -> torch.Tensor:
        return torch.tensor(ids).to(self.setting.device)
