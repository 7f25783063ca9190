"""An export gives the same tokens and logits in transformers 4.57, which older converters of llama.cpp pin."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from dkd import api
from dkd.tasks.lm import sample
from tests.conftest import installed_apart
from tests.launching import launch
from tests.tasks.lm.families import SETTINGS, tiny_model
from tests.tasks.lm.projects import LmProject

FAMILIES = [family for family in SETTINGS if family != "gemma4_text"]  # Version 4 does not have that one.
CHAT = [{"role": "user", "content": "Zoë: 1+1?"}]
RUN = f"""
import json, sys, torch, transformers
from pathlib import Path
from safetensors.torch import save_file

def outputs(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    ids = torch.arange(2, 42)[None]
    if config.is_encoder_decoder:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        tensors = {{"logits": model(ids, decoder_input_ids=ids).logits}}
    else:
        has_images = hasattr(config, "vision_config")
        kind = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
        tensors = {{"logits": kind.from_pretrained(folder)(input_ids=ids, use_cache=False).logits}}
    if Path(folder, "tokenizer.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        text = tokenizer.apply_chat_template({CHAT!r}, tokenize=False) if tokenizer.chat_template else "A dog, Zoë."
        tensors |= dict(tokenizer(text, return_tensors="pt"))
        tensors["special"] = torch.tensor(sorted(tokenizer.all_special_ids))
    return {{name: tensor.detach().contiguous() for name, tensor in tensors.items()}}

if __name__ == "__main__":
    assert transformers.__version__.startswith("4.57")
    for folder in sys.argv[1:]:
        try:
            save_file(outputs(folder), f"{{folder}}.safetensors")
        except Exception as error:
            Path(f"{{folder}}.error").write_text(repr(error))
"""


@pytest.fixture(scope="module")
def exports(tmp_path_factory, finished):
    """Saves a model of each family and two real exports, each with its outputs under version 4 beside its folder."""
    folder = tmp_path_factory.mktemp("exports")
    for family in FAMILIES:
        api.save_model(tiny_model(family), folder / family)
    shutil.copytree(finished.output / "model", folder / "translator")

    project = LmProject(folder / "project")
    sample.write(project.data)
    tokenizer = transformers.AutoTokenizer.from_pretrained(project.data / "teacher")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|tool|>"]})
    tokenizer.save_pretrained(project.data / "teacher")
    tiny_model("llama").save_pretrained(project.data / "teacher")
    (project.data / "teacher/tokenizer.model").write_bytes(b"SentencePiece")
    project("run", "train.steps=1", "data.max_examples=4", "data.max_scored=2", "data.max_tokens=200").ok()
    shutil.copytree(project.output / "model", folder / "lm")

    folders = [folder / name for name in (*FAMILIES, "translator", "lm")]
    launch([sys.executable, "-c", RUN, *folders], {"PYTHONPATH": str(installed_apart("transformers4"))}).ok()
    return folder


@pytest.mark.parametrize("name", [*FAMILIES, "translator", "lm"])
def test_both_versions_give_the_same_outputs(exports, name):
    error = exports / f"{name}.error"
    assert not error.exists(), error.read_text()
    script = {"__name__": "in_this_version"}
    exec(RUN, script)
    tensors = script["outputs"](exports / name)
    torch.testing.assert_close(load_file(exports / f"{name}.safetensors"), tensors, atol=2e-4, rtol=1e-3)
    if name in FAMILIES:
        original = tiny_model(name)(input_ids=torch.arange(2, 42)[None], use_cache=False).logits
        torch.testing.assert_close(tensors["logits"], original, atol=2e-4, rtol=1e-3)


def test_a_language_models_export_has_its_teachers_sentencepiece_model(exports):
    assert Path(exports, "lm/tokenizer.model").read_bytes() == b"SentencePiece"
    added_tokens = json.loads(Path(exports, "lm/tokenizer_config.json").read_text())["added_tokens_decoder"]
    assert added_tokens["258"]["content"] == "<|tool|>"  # llama.cpp's converter looks for it there.
    assert json.loads(Path(exports, "lm/config.json").read_text())["rope_theta"] == 500
