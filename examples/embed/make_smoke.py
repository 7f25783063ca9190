"""Writes what smoke.yaml reads, with no network. A scored pair's similarity is the number of words that it shares."""

import random
from pathlib import Path

import transformers

ROOT = Path("data/embed-smoke")
WORDS = {"red": "rot", "dog": "hund", "cat": "katze", "tree": "baum", "house": "haus", "sea": "meer", "old": "alt"}
ROOT.mkdir(parents=True, exist_ok=True)
transformers.set_seed(0)
for split, size in {"train": 400, "val": 60, "test": 60}.items():
    lines = ["english,other,score"]
    for english in (random.sample(list(WORDS), 3) for _ in range(size)):
        other = english if split == "train" else random.sample(list(WORDS), 3)
        lines.append(f"{' '.join(english)},{' '.join(WORDS[word] for word in other)},{len({*english} & {*other})}")
    (ROOT / f"{split}.csv").write_text("\n".join(lines) + "\n")
vocabulary = {one: at for at, one in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *WORDS.values()])}
for name in ("teacher", "student"):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(ROOT / name)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(ROOT / name)
