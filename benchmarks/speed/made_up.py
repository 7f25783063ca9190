"""Generated corpora with the sizes of real ones, and full-size teachers with seeded weights."""

import base64
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from speed.setting import Setting

SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
CLS, SEP = 2, 3
MBERT_PIECES, LXMERT_PIECES = 119_547, 30_522
WORDS = 14_192
"""About as many pieces as a student of Multi30k English → German has."""
QUESTIONS_AN_IMAGE, QUESTION_TOKENS, REGIONS, FEATURES, ANSWERS = 5, 20, 36, 2048, 3129
LANGUAGES = ("en", "de")
LONGEST_CHAT = 4096
_TINY_LM_WORDS = 251
_CHAT_SPREAD = 0.5  # The deviation of the logarithm of a chat's length.
# The mean and covariance of the logarithms of Multi30k's lengths in English and German, in the student's tokens.
_SENTENCES = [2.656, 2.811], [[0.098, 0.093], [0.093, 0.121]]
# About 7 tokens, as VQA's English questions have, and 30% more in translation.
_QUESTIONS = [1.95, 2.21], [[0.07, 0.06], [0.06, 0.08]]


def word(number: int) -> str:
    return f"w{number}"


def ids(text: str) -> list[int]:
    """What the teachers' tokenizers give."""
    return [CLS, *(len(SPECIALS) + int(one[1:]) for one in text.split()), SEP]


def sentences(folder: Path, language: str) -> list[str]:
    return (folder / f"train.{language}").read_text().splitlines()


def questions(folder: Path, language: str) -> list[str]:
    return [json.loads(line)["question"] for line in (folder / f"train.{language}.jsonl").read_text().splitlines()]


def _pairs(count: int, lengths: Any, longest: int) -> np.ndarray:
    """count × 2 texts. Every word comes once, if there is room, and the rest follow Zipf's law."""
    random = np.random.default_rng(0)
    sizes = np.exp(random.multivariate_normal(lengths[0], lengths[1], count)).round().clip(2, longest).astype(int)
    chances = 1 / np.arange(1, WORDS + 1)
    numbers = random.choice(WORDS, sizes.sum(), p=chances / chances.sum())
    numbers[:WORDS] = np.arange(min(WORDS, len(numbers)))
    texts = np.split(random.permutation(numbers), sizes.cumsum()[:-1])
    return np.array([" ".join(map(word, text)) for text in texts], object).reshape(count, 2)


def _write(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(f"{line}\n" for line in lines)


def save(folder: Path, model: Any) -> None:
    pieces = [*SPECIALS, *map(word, range(model.config.vocab_size - len(SPECIALS)))]
    transformers.BertTokenizer({piece: number for number, piece in enumerate(pieces)}).save_pretrained(folder)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)


def apart(write: Callable[[Setting], None], setting: Setting) -> None:
    """In a process of its own, since Linux counts a process's peak memory into that of each program it starts."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(write, setting).result()


def write_translation(setting: Setting) -> None:
    """`clip` has the shape of `clip-ViT-B-32-multilingual-v1`. `shallow` fills a cache of the same size at once."""
    folder, pairs = setting.folder, _pairs(setting.pairs, _SENTENCES, 78)
    for language, texts in zip(LANGUAGES, pairs.T, strict=True):
        for split, lines in (("train", texts), ("val", texts[:8]), ("test", texts[8:16])):
            _write(folder / f"{split}.{language}", lines)
    shallow = {"dim": 24, "hidden_dim": 24, "n_layers": 1, "vocab_size": len(SPECIALS) + WORDS}
    _write_clip(folder / "shallow", shallow)
    _write_clip(folder / "clip", shallow if setting.is_tiny else {"vocab_size": MBERT_PIECES})


def _write_clip(folder: Path, shape: dict[str, int]) -> None:
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(**shape)
    save(folder, transformers.DistilBertModel(config))
    dense = {"in_features": config.dim, "out_features": 512, "bias": False, "activation_function": "nn.Identity"}
    _write(folder / "modules.json", [json.dumps([{"path": "dense", "type": "models.Dense"}])])
    _write(folder / "dense/config.json", [json.dumps(dense)])
    save_file({"linear.weight": 0.02 * torch.randn(512, config.dim)}, folder / "dense/model.safetensors")


def write_vqa(setting: Setting) -> None:
    """With one more image, which is held out."""
    folder, images = setting.folder, setting.images + 1
    pairs, random = _pairs(images * QUESTIONS_AN_IMAGE, _QUESTIONS, QUESTION_TOKENS - 2), np.random.default_rng(0)
    for language, texts in zip(LANGUAGES, pairs.T, strict=True):
        rows = (
            {"id": number, "image": number // QUESTIONS_AN_IMAGE, "question": text, "answer": word(number % ANSWERS)}
            for number, text in enumerate(texts)
        )
        _write(folder / f"train.{language}.jsonl", map(json.dumps, rows))
    _write(folder / "answers.txt", map(word, range(ANSWERS)))

    def floats(size: int) -> str:
        return base64.b64encode(random.random((REGIONS, size), np.float32).tobytes()).decode()

    _write(folder / "regions.tsv", (f"{i}\t1\t1\t{REGIONS}\t{floats(4)}\t{floats(FEATURES)}" for i in range(images)))
    torch.manual_seed(0)
    tiny = {"hidden_size": 24, "intermediate_size": 24, "vocab_size": len(SPECIALS) + WORDS} if setting.is_tiny else {}
    lxmert = transformers.LxmertConfig(num_qa_labels=ANSWERS, **{"vocab_size": LXMERT_PIECES} | tiny)
    save(folder / "lxmert", transformers.LxmertForQuestionAnswering(lxmert))
    save(folder / "mbert", transformers.BertModel(transformers.BertConfig(**{"vocab_size": MBERT_PIECES} | tiny)))


def lm_shape(*, is_tiny: bool) -> dict[str, Any]:
    """Returns the configuration of a language model of 1.2 billion parameters, which is Llama 3.2 1B's."""
    sizes = (16, 32, 2, 2, 1) if is_tiny else (2048, 8192, 16, 32, 8)
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    shape: dict[str, Any] = dict(zip(keys, sizes, strict=True))
    shape["vocab_size"] = len(SPECIALS) + _TINY_LM_WORDS if is_tiny else 128_256
    shape["max_position_embeddings"] = LONGEST_CHAT
    shape["tie_word_embeddings"] = True
    if is_tiny:
        shape["initializer_range"] = 0.2  # Or attention would be all but uniform, and hide a wrong mask.
    return shape


def write_lm(setting: Setting, **changes: int) -> None:
    """Writes prompts with replies whose words follow Zipf's law, and a seeded model with any `changes` of shape."""
    random = np.random.default_rng(0)
    zipf = 1 / np.arange(1, (_TINY_LM_WORDS if setting.is_tiny else WORDS) + 1)

    def chat() -> str:
        length = int(np.clip(random.lognormal(np.log(setting.chat_tokens), _CHAT_SPREAD), 4, 3.9 * setting.chat_tokens))
        words = [word(number) for number in random.choice(len(zipf), length, p=zipf / zipf.sum())]
        prompt_length = length // 4
        return json.dumps(
            {"prompt": " ".join(words[:prompt_length]) + " ", "completion": " ".join(words[prompt_length:])}
        )

    for split, chats in ("train", setting.chats), ("val", 2):
        _write(setting.folder / "chats" / f"{split}.jsonl", (chat() for _ in range(chats)))

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**lm_shape(is_tiny=setting.is_tiny) | changes)
    save(setting.folder / "chats/model", transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
