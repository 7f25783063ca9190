"""Generates corpora with the sizes of real ones, and full-size teachers with seeded weights."""

import base64
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from speed.setting import Setting

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
CLS_ID = SPECIAL_TOKENS.index("[CLS]")
SEP_ID = SPECIAL_TOKENS.index("[SEP]")
MBERT_VOCAB_SIZE = 119_547
LXMERT_VOCAB_SIZE = 30_522
WORDS = 14_192
"""The number of distinct words, which is about that of the pieces of a student of Multi30k English → German."""
LANGUAGES = ("en", "de")

QUESTIONS_AN_IMAGE = 5
QUESTION_TOKENS = 20
REGIONS = 36
FEATURE_SIZE = 2048
ANSWERS = 3129

LONGEST_CHAT = 4096
_TINY_LM_WORDS = 251
_CHAT_LOG_LENGTH_DEVIATION = 0.5
_CLIP_EMBEDDING_SIZE = 512


class _PairLengths(NamedTuple):
    """A log-normal distribution of the lengths of an English text and of its translation, in tokens."""

    log_mean: list[float]
    log_covariance: list[list[float]]
    max_length: int


_SENTENCE_LENGTHS = _PairLengths([2.656, 2.811], [[0.098, 0.093], [0.093, 0.121]], max_length=78)
"""These are Multi30k's lengths in English and German, in the student's tokens."""
_QUESTION_LENGTHS = _PairLengths([1.95, 2.21], [[0.07, 0.06], [0.06, 0.08]], max_length=QUESTION_TOKENS - 2)
"""VQA's English questions have about 7 tokens, and their translations 30% more."""


def word(index: int) -> str:
    return f"w{index}"


def token_ids(text: str) -> list[int]:
    """Returns what the teachers' tokenizers give for a generated text."""
    word_ids = [len(SPECIAL_TOKENS) + int(text_word.removeprefix("w")) for text_word in text.split()]
    return [CLS_ID, *word_ids, SEP_ID]


def sentences(folder: Path, language: str) -> list[str]:
    """Reads the training sentences that `write_translation` wrote."""
    return (folder / f"train.{language}").read_text().splitlines()


def questions(folder: Path, language: str) -> list[str]:
    """Reads the questions that `write_vqa` wrote."""
    lines = (folder / f"train.{language}.jsonl").read_text().splitlines()
    return [json.loads(line)["question"] for line in lines]


def write_in_subprocess(write: Callable[[Setting], None], setting: Setting) -> None:
    """Runs `write` in a process of its own, since Linux counts a process's peak memory into each of its children's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(write, setting).result()


def save_with_tokenizer(folder: Path, model: Any) -> None:
    """Saves a model beside a tokenizer that has one token for each generated word."""
    num_words = model.config.vocab_size - len(SPECIAL_TOKENS)
    tokens = [*SPECIAL_TOKENS, *map(word, range(num_words))]
    transformers.BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(f"{line}\n" for line in lines)


def _zipf_probs(num_words: int) -> np.ndarray:
    weights = 1 / np.arange(1, num_words + 1)
    return weights / weights.sum()


def _generate_pairs(count: int, distribution: _PairLengths) -> np.ndarray:
    """Returns count × 2 texts. Every word comes at least once, if there is space, and the others follow Zipf's law."""
    rng = np.random.default_rng(0)
    log_lengths = rng.multivariate_normal(distribution.log_mean, distribution.log_covariance, count)
    lengths = np.exp(log_lengths).round().clip(2, distribution.max_length).astype(int)  # [count, 2]

    word_indices = rng.choice(WORDS, lengths.sum(), p=_zipf_probs(WORDS))
    word_indices[:WORDS] = np.arange(min(WORDS, len(word_indices)))
    indices_by_text = np.split(rng.permutation(word_indices), lengths.cumsum()[:-1])

    texts = [" ".join(map(word, indices)) for indices in indices_by_text]
    return np.array(texts, object).reshape(count, 2)


def write_translation(setting: Setting) -> None:
    """Writes sentence pairs and two teachers.

    `clip` has the shape of `clip-ViT-B-32-multilingual-v1`. `shallow` fills a cache of the same size at once.
    """
    folder = setting.folder
    pairs = _generate_pairs(setting.pairs, _SENTENCE_LENGTHS)
    for language, texts in zip(LANGUAGES, pairs.T, strict=True):
        _write_lines(folder / f"train.{language}", texts)
        _write_lines(folder / f"val.{language}", texts[:8])
        _write_lines(folder / f"test.{language}", texts[8:16])

    shallow_shape = {"dim": 24, "hidden_dim": 24, "n_layers": 1, "vocab_size": len(SPECIAL_TOKENS) + WORDS}
    _write_clip(folder / "shallow", shallow_shape)
    _write_clip(folder / "clip", shallow_shape if setting.is_tiny else {"vocab_size": MBERT_VOCAB_SIZE})


def _write_clip(folder: Path, shape: dict[str, int]) -> None:
    """Writes a DistilBERT and its projection, as sentence-transformers lays them out."""
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(**shape)
    save_with_tokenizer(folder, transformers.DistilBertModel(config))

    dense_config = {
        "in_features": config.dim,
        "out_features": _CLIP_EMBEDDING_SIZE,
        "bias": False,
        "activation_function": "nn.Identity",
    }
    _write_lines(folder / "modules.json", [json.dumps([{"path": "dense", "type": "models.Dense"}])])
    _write_lines(folder / "dense/config.json", [json.dumps(dense_config)])
    weight = 0.02 * torch.randn(_CLIP_EMBEDDING_SIZE, config.dim)
    save_file({"linear.weight": weight}, folder / "dense/model.safetensors")


def write_vqa(setting: Setting) -> None:
    """Writes questions in two languages, their answers and regions, an LXMERT and a multilingual BERT."""
    folder = setting.folder
    num_images = setting.images + 1  # One of them is held out.

    pairs = _generate_pairs(num_images * QUESTIONS_AN_IMAGE, _QUESTION_LENGTHS)
    for language, texts in zip(LANGUAGES, pairs.T, strict=True):
        rows = (
            {"id": index, "image": index // QUESTIONS_AN_IMAGE, "question": text, "answer": word(index % ANSWERS)}
            for index, text in enumerate(texts)
        )
        _write_lines(folder / f"train.{language}.jsonl", map(json.dumps, rows))
    _write_lines(folder / "answers.txt", map(word, range(ANSWERS)))

    rng = np.random.default_rng(0)
    _write_lines(folder / "regions.tsv", (_regions_line(rng, image) for image in range(num_images)))

    torch.manual_seed(0)
    tiny_shape = {"hidden_size": 24, "intermediate_size": 24, "vocab_size": len(SPECIAL_TOKENS) + WORDS}
    lxmert_shape = tiny_shape if setting.is_tiny else {"vocab_size": LXMERT_VOCAB_SIZE}
    mbert_shape = tiny_shape if setting.is_tiny else {"vocab_size": MBERT_VOCAB_SIZE}
    lxmert_config = transformers.LxmertConfig(num_qa_labels=ANSWERS, **lxmert_shape)
    save_with_tokenizer(folder / "lxmert", transformers.LxmertForQuestionAnswering(lxmert_config))
    save_with_tokenizer(folder / "mbert", transformers.BertModel(transformers.BertConfig(**mbert_shape)))


def _regions_line(rng: np.random.Generator, image: int) -> str:
    """Returns an image's line of a bottom-up TSV file, with random boxes and features. Its size is 1 × 1."""
    boxes = rng.random((REGIONS, 4), np.float32)
    features = rng.random((REGIONS, FEATURE_SIZE), np.float32)
    encoded_arrays = [base64.b64encode(array.tobytes()).decode() for array in (boxes, features)]
    return "\t".join([str(image), "1", "1", str(REGIONS), *encoded_arrays])


def lm_shape(*, is_tiny: bool) -> dict[str, Any]:
    """Returns the configuration of Llama 3.2 1B, which has 1.2 billion parameters, or of a toy like it."""
    shape: dict[str, Any] = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "max_position_embeddings": LONGEST_CHAT,
        "tie_word_embeddings": True,
    }
    if is_tiny:
        shape |= {
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "vocab_size": len(SPECIAL_TOKENS) + _TINY_LM_WORDS,
            "initializer_range": 0.2,  # Otherwise attention would be all but uniform, and would hide a wrong mask.
        }
    return shape


def write_lm(setting: Setting, **shape_changes: int) -> None:
    """Writes prompts and replies whose words follow Zipf's law, and a seeded language model."""
    folder = setting.folder / "chats"
    rng = np.random.default_rng(0)
    word_probs = _zipf_probs(_TINY_LM_WORDS if setting.is_tiny else WORDS)

    def generate_chat() -> str:
        unclipped_length = rng.lognormal(np.log(setting.chat_tokens), _CHAT_LOG_LENGTH_DEVIATION)
        length = int(np.clip(unclipped_length, 4, 3.9 * setting.chat_tokens))
        words = [word(index) for index in rng.choice(len(word_probs), length, p=word_probs)]
        prompt = " ".join(words[: length // 4]) + " "
        completion = " ".join(words[length // 4 :])
        return json.dumps({"prompt": prompt, "completion": completion})

    _write_lines(folder / "train.jsonl", (generate_chat() for _ in range(setting.chats)))
    _write_lines(folder / "val.jsonl", (generate_chat() for _ in range(2)))

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**(lm_shape(is_tiny=setting.is_tiny) | shape_changes))
    save_with_tokenizer(folder / "model", transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
