"""A generated corpus of chats about sums, and a tiny random teacher with its tokenizer."""

import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dkd import api

_SIZES = {"train": 240, "val": 21, "test": 20}
_TEMPLATE = (
    "{% for one in messages %}<|start|>{{ one.role }}\n{{ one.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write(folder: Path) -> list[Path]:
    chance, files = random.Random(0), {}
    for split, size in _SIZES.items():
        rows = [{"messages": _chat(chance)} for _ in range(size)]
        files[folder / f"{split}.jsonl"] = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    with TemporaryDirectory() as scratch:
        _save_teacher(scratch)
        teacher = {folder / "teacher" / path.name: path.read_bytes() for path in sorted(Path(scratch).iterdir())}
    training_file_last = dict(reversed(files.items()))  # Other ranks take that file to show that all are there.
    return api.write_new(teacher | training_file_last, "the generated sample")


def _chat(chance: random.Random) -> list[dict[str, str]]:
    messages = []
    for _ in range(chance.choice([1, 1, 2, 3])):
        terms = [chance.randrange(1000) for _ in range(chance.randint(2, 4))]
        messages.append({"role": "user", "content": f"{'+'.join(map(str, terms))}?"})
        messages.append({"role": "assistant", "content": f"It is {sum(terms)}."})
    return messages


def _save_teacher(folder: str) -> None:
    pieces = ["<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytewise = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"bos_token": "<|start|>", "eos_token": "<|end|>", "chat_template": _TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, **special).save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=264, initializer_range=0.3, bos_token_id=0, eos_token_id=1, **shape)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
