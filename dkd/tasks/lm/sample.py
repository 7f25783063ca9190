"""A generated corpus of chats about sums, and a tiny random teacher with its tokenizer."""

import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dkd.api import write_new

_SIZES = {"train": 240, "val": 21, "test": 20}
# The template's exact text is part of the sample, and so of the fingerprint of every cache that is made from it.
_TEMPLATE = (
    "{% for one in messages %}<|start|>{{ one.role }}\n{{ one.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write(folder: Path) -> list[Path]:
    """Writes the splits, and the teacher in `teacher/`. A file with other content is never replaced."""
    rng = random.Random(0)
    split_files = {}
    for split, size in _SIZES.items():
        lines = [json.dumps({"messages": _random_chat(rng)}) + "\n" for _ in range(size)]
        split_files[folder / f"{split}.jsonl"] = "".join(lines).encode()

    with TemporaryDirectory() as scratch:
        _save_tokenizer(scratch)
        _save_model(scratch)
        files = {folder / "teacher" / path.name: path.read_bytes() for path in sorted(Path(scratch).iterdir())}

    # The training file is written last, because other ranks take it to show that all the files are there.
    files.update(reversed(split_files.items()))
    return write_new(files, "the generated sample")


def _random_chat(rng: random.Random) -> list[dict[str, str]]:
    messages = []
    turn_count = rng.choice([1, 1, 2, 3])
    for _ in range(turn_count):
        term_count = rng.randint(2, 4)
        terms = [rng.randrange(1000) for _ in range(term_count)]
        messages.append({"role": "user", "content": f"{'+'.join(map(str, terms))}?"})
        messages.append({"role": "assistant", "content": f"It is {sum(terms)}."})
    return messages


def _save_tokenizer(folder: str) -> None:
    """Saves a tokenizer that has a token for each byte, and two special ones."""
    tokens = ["<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|start|>", eos_token="<|end|>", chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)


def _save_model(folder: str) -> None:
    """Saves a tiny Llama whose random weights are the same every time."""
    config = transformers.LlamaConfig(
        vocab_size=264,  # The tokenizer has 258 tokens. The other rows are padding, as real models have.
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=2,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=1,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
