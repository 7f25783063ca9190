"""Writes what smoke.yaml reads, with no network: generated texts, and two tiny models with random weights."""

import random
from pathlib import Path

import torch
import transformers

ROOT = Path("data/classify-smoke")
WORDS = {"negative": ["dull", "poor"], "positive": ["fine", "great"]}
FILLERS = ["a", "film", "plot", "so", "the", "very"]

ROOT.mkdir(parents=True, exist_ok=True)
random.seed(0)
for split, size in {"train": 400, "val": 50, "test": 50}.items():
    labels = random.choices(list(WORDS), k=size)
    texts = [" ".join([*random.choices(FILLERS, k=random.randint(1, 5)), random.choice(WORDS[one])]) for one in labels]
    (ROOT / f"{split}.csv").write_text("text,label\n" + "".join(map("{},{}\n".format, texts, labels)))

torch.manual_seed(0)
pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLERS, *WORDS["negative"], *WORDS["positive"]]
for name, width in {"teacher": 32, "student": 16}.items():
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(pieces), "max_position_embeddings": 128}
    config = transformers.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(ROOT / name)
    transformers.BertTokenizer(vocab={one: place for place, one in enumerate(pieces)}).save_pretrained(ROOT / name)
