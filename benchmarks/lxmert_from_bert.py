"""Saves an LXMERT whose language encoder is the first layers of a BERT, to try as `teacher.model`.

python benchmarks/lxmert_from_bert.py sentence-transformers/all-MiniLM-L6-v2 models/minilm-lxmert
"""

from pathlib import Path

import typer
from transformers import LxmertConfig, LxmertModel

from dkd import hub
from dkd.pretrained import seeded
from dkd.tasks.vqa.models import initializer_range, load_text_encoder, load_tokenizer

_AS_IN_BERT = ("vocab_size", "hidden_size", "num_attention_heads", "intermediate_size")


def convert(name: str, out: Path, layers: int = 2, features: int = 156) -> None:
    hub.fetch(name, tokenizer=True)
    bert = load_text_encoder(name, layers)
    config = LxmertConfig(
        **{key: getattr(bert.config, key) for key in _AS_IN_BERT},
        l_layers=layers,
        r_layers=0,
        x_layers=1,
        visual_feat_dim=features,
        initializer_range=initializer_range(bert.config.hidden_size),
    )
    with seeded(0):
        lxmert = LxmertModel(config)
    lxmert.embeddings.load_state_dict(bert.embeddings.state_dict())
    lxmert.encoder.layer.load_state_dict(bert.encoder.layer.state_dict())
    lxmert.save_pretrained(out)
    load_tokenizer(name).save_pretrained(out)


if __name__ == "__main__":
    typer.run(convert)
