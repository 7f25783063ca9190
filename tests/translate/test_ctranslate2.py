"""An export under CTranslate2 translates as it does under `transformers`."""

import json
import re
import select
import shutil
import subprocess
from pathlib import Path

import ctranslate2
import pytest
import torch
from ctranslate2.converters import TransformersConverter
from transformers import AutoTokenizer

from tests.conftest import contents, dkd
from tests.launching import DKD, ROOT, start


def translate(model, file, *options):
    """Returns the greedy translation of each line of a file."""
    return dkd("translate", model, file, "--beam=1", *options).ok().out.splitlines()


@pytest.fixture(scope="module")
def converted(finished, tmp_path_factory):
    """Converts the finished run in fp32, into a folder whose name a shell would misread."""
    out = tmp_path_factory.mktemp("converted") / "a model's $folder"
    dkd("export", finished.output, "--format=ctranslate2", "--out", out).ok()
    return out


@pytest.mark.parametrize(("source", "target"), [("en", "de"), ("de", "en")])
def test_in_fp32_the_translations_are_the_same_each_way(finished, converted, source, target):
    file = finished.data / f"test.{source}"
    translations = translate(converted, file, f"--to={target}")
    assert translations == translate(finished.output, file, f"--to={target}")
    assert len(set(translations)) > 3


def test_translating_leaves_torchs_threads_as_they_were(finished, converted, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    translate(converted, finished.data / "test.en")
    assert torch.get_num_threads() == 1


def test_the_stock_converter_gives_the_same_translations(finished):
    export = finished.output / "model"
    TransformersConverter(str(export)).convert("stock")
    tokenizer = AutoTokenizer.from_pretrained(export)
    sources = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(finished.lines("test.en")).input_ids]
    ctranslate2.Translator("stock").translate_batch([sources[0] * 50])
    results = ctranslate2.Translator("stock").translate_batch(sources, beam_size=1, max_decoding_length=47)
    texts = [tokenizer.decode(tokenizer.convert_tokens_to_ids(result.hypotheses[0])) for result in results]
    assert texts == translate(export, finished.data / "test.en")


def test_a_released_conversion_translates_as_it_did():
    shutil.unpack_archive(ROOT / "tests/formats/2/ctranslate2.tar.xz", filter="data")
    expected = Path("expected.de").read_text()
    assert dkd("translate", "converted", "test.en").ok().out == expected
    assert len(set(expected.splitlines())) > 3


def test_a_released_export_is_converted_rightly(finished):
    shutil.unpack_archive(ROOT / "tests/formats/1/translation.tar.xz", filter="data")
    assert json.loads(Path("run/model/config.json").read_text())["pad_token_id"] == 0
    dkd("export", "run", "--out=converted").ok()
    assert translate("converted", finished.data / "test.en") == translate("run", finished.data / "test.en")


def test_int8_is_smaller_and_its_model_card_runs(finished, converted, capsys):
    dkd("export", finished.output, "--quantize=int8", "--out=small").ok()
    assert Path("small/model.bin").stat().st_size < 0.6 * (converted / "model.bin").stat().st_size
    (example,) = re.findall(r"```python\n(.*?)```", Path("small/README.md").read_text(), re.DOTALL)
    assert "\n## Scores before conversion\n" in Path("small/README.md").read_text()
    exec(example, {"FOLDER": "small"})
    assert capsys.readouterr().out == dkd("translate", "small", stdin=b"A dog runs on the beach.").ok().out

    # A translation that never ends is cut at the model's last position.
    endless = {"FOLDER": "small"}
    exec(example.replace("beam_size=", 'end_token="<pad>", beam_size='), endless)
    assert len(endless["result"].hypotheses[0]) == 47


def test_export_replaces_nothing_of_the_users(finished, converted):
    dkd("export", finished.output, "--out", converted).ok()
    before = contents(converted)
    dkd("export", finished.output, "--quantize=int8", "--out", converted).refused("would be lost")
    dkd("export", converted, "--out=again").refused("is a CTranslate2 model")
    assert contents(converted) == before


def test_a_line_of_several_sentences_is_translated_one_by_one(finished, converted):
    sentences = ["The dog waits.", "A woman sleeps in the park."]
    Path("each").write_text("\n".join(sentences))
    Path("one").write_text(" ".join(sentences))
    for model in (converted, finished.output):
        assert translate(model, "one") == [" ".join(translate(model, "each"))] != translate(model, "one", "--no-split")


def test_an_open_pipe_is_answered_at_once_and_without_torch(converted):
    with start(
        [*DKD[:1], "-X", "importtime", *DKD[1:], "translate", converted],
        stdin=subprocess.PIPE,
        stderr=Path("err").open("w"),
    ) as process:
        for line in ("The dog waits.", "A man sits."):
            print(line, file=process.stdin, flush=True)
            assert select.select([process.stdout], [], [], 120)[0]
            assert process.stdout.readline() == dkd("translate", converted, stdin=line.encode()).out
    assert process.returncode == 0
    assert "ctranslate2" in Path("err").read_text() and " torch\n" not in Path("err").read_text()


def test_an_export_into_the_working_directory_adds_its_files_there(finished, converted, tmp_path, monkeypatch):
    here = tmp_path / "here"
    here.mkdir()
    monkeypatch.chdir(here)
    inode = here.stat().st_ino
    for _ in range(2):
        dkd("export", finished.output, "--out", ".").ok()
        assert (here.stat().st_ino, contents(Path())) == (inode, contents(converted))
