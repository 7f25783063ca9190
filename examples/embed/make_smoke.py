"""Writes what smoke.yaml reads, with no network: generated pairs, and two tiny models with random weights."""

import random
from pathlib import Path

import transformers

ROOT = Path("data/embed-smoke")
GERMAN = {"red": "rot", "dog": "hund", "cat": "katze", "tree": "baum", "house": "haus", "sea": "meer", "old": "alt"}
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GERMAN, *GERMAN.values()]


def write_split(split: str, size: int) -> None:
    """Writes pairs of three words each. Training pairs are translations. Any other has a score: the words it shares."""
    lines = ["english,other" if split == "train" else "english,other,score"]
    for _ in range(size):
        english_words = random.sample(list(GERMAN), 3)
        words_to_translate = english_words if split == "train" else random.sample(list(GERMAN), 3)
        german_words = [GERMAN[word] for word in words_to_translate]
        line = f"{' '.join(english_words)},{' '.join(german_words)}"
        if split != "train":
            line += f",{len(set(english_words) & set(words_to_translate))}"
        lines.append(line)
    (ROOT / f"{split}.csv").write_text("\n".join(lines) + "\n")


def write_model(name: str) -> None:
    config = transformers.BertConfig(
        vocab_size=len(TOKENS), hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.BertModel(config).save_pretrained(ROOT / name)
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(ROOT / name)


ROOT.mkdir(parents=True, exist_ok=True)
transformers.set_seed(0)
write_split("train", 400)
write_split("val", 60)
write_split("test", 60)
write_model("teacher")
write_model("student")
