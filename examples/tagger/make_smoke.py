"""Writes what smoke.yaml reads, with no network: generated sentences, and a tiny teacher that can tag them."""

import random
from pathlib import Path

import torch
import transformers

ROOT = Path("data/tagger-smoke")
WORDS = {
    "O": ["and", "from", "in", "left", "met", "saw", "the", "today"],
    "PERSON": ["ada", "alan", "grace"],
    "PLACE": ["lima", "oslo", "paris"],
}
TAG_OF_WORD = {}
for tag, words in WORDS.items():
    TAG_OF_WORD |= dict.fromkeys(words, tag)
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *TAG_OF_WORD]


def write_split(split: str, size: int) -> None:
    """Writes sentences of random words. The training split has no tags, since the student learns from the teacher."""
    lines = ["words,tags"]
    for _ in range(size):
        words = random.choices(list(TAG_OF_WORD), k=random.randint(2, 12))
        tags = [] if split == "train" else [TAG_OF_WORD[word] for word in words]
        lines.append(f"{' '.join(words)},{' '.join(tags)}")
    (ROOT / f"{split}.csv").write_text("\n".join(lines) + "\n")


def write_teacher() -> None:
    """Trains a one-layer BERT on all the words in random orders, and saves it."""
    tags = list(WORDS)
    config = transformers.BertConfig(
        vocab_size=len(TOKENS),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        id2label=dict(enumerate(tags)),
    )
    model = transformers.BertForTokenClassification(config)
    label_of_token = torch.tensor([tags.index(TAG_OF_WORD.get(token, "O")) for token in TOKENS])

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(40):
        input_ids = torch.randint(len(TOKENS), (16, 14))
        model(input_ids, labels=label_of_token[input_ids]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model.save_pretrained(ROOT / "teacher")
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(ROOT / "teacher")


ROOT.mkdir(parents=True, exist_ok=True)
transformers.set_seed(0)
write_split("train", 400)
write_split("val", 50)
write_split("test", 50)
write_teacher()
