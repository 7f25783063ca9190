"""Writes what smoke.yaml reads, with no network: generated texts, and two tiny models with random weights."""

import random
from pathlib import Path

import torch
import transformers

ROOT = Path("data/classify-smoke")
WORDS = {"negative": ["dull", "poor"], "positive": ["fine", "great"]}
FILLERS = ["a", "film", "plot", "so", "the", "very"]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLERS, *WORDS["negative"], *WORDS["positive"]]


def write_split(split: str, size: int) -> None:
    """Writes texts of a few filler words, and then one word that gives the label away."""
    lines = ["text,label"]
    for label in random.choices(list(WORDS), k=size):
        words = random.choices(FILLERS, k=random.randint(1, 5))
        words.append(random.choice(WORDS[label]))
        lines.append(f"{' '.join(words)},{label}")
    (ROOT / f"{split}.csv").write_text("\n".join(lines) + "\n")


def write_model(name: str, width: int) -> None:
    config = transformers.BertConfig(
        vocab_size=len(TOKENS),
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=128,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    transformers.BertForSequenceClassification(config).save_pretrained(ROOT / name)
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(ROOT / name)


ROOT.mkdir(parents=True, exist_ok=True)
random.seed(0)
write_split("train", 400)
write_split("val", 50)
write_split("test", 50)

torch.manual_seed(0)
write_model("teacher", width=32)
write_model("student", width=16)
