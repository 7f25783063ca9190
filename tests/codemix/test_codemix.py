import gzip
import json
import re
import shutil
import sys
import unicodedata
import zipfile
from itertools import product
from pathlib import Path

import pytest
import zstandard

from dkd.codemix import tagger
from dkd.codemix.links import read_alignments
from dkd.errors import UserError
from dkd.io.download import RemoteFile
from dkd.tasks.vqa.data.questions.reader import read_questions
from tests.codemix.files import lines, write
from tests.conftest import dkd

pytestmark = pytest.mark.usefixtures("english_model")
ENGLISH = ["Is the red car old?", "Where is the dog, then?", "", "Is it hot?", "Who sings?"]
GERMAN = ["Ist das rote Auto älter?", "Wo ist der Hund, denn?", "", "Is it hot?", "Wer singt?"]
LINKS = ["0-0 1-1 2-2 3-3 4-4", "0-0 1-1 2-2 3-3 4-4", "", "", "0-0 1-1"]
MIXED = ["Ist das red car old?", "Wo ist der dog, denn?", "", "Is it hot?", "Wer singt?"]


def codemix(*options, files=("en.txt", "de.txt"), out="out.txt"):
    """Runs `dkd data codemix` for German, on one rank."""
    return dkd("data", "codemix", *files, "--lang=de", f"--out={out}", "--ranks=1", *options)


@pytest.fixture(autouse=True)
def _files(_own_folders):
    for name, content in (("en.txt", ENGLISH), ("de.txt", GERMAN), ("links", LINKS)):
        write(name, content)


def test_text_with_pharaoh_alignments_and_references():
    write("person.txt", ["Ist das red car alt?", "Wo ist der dog, denn?", "", "", ""])
    result = codemix("--alignments=links", "--reference=person.txt", "--json").json
    assert lines("out.txt") == MIXED
    assert (result["mixed_percent"], result["cmi"], result["spf"]) == pytest.approx((50, (40 + 20) / 4, (25 + 50) / 4))
    assert (result["ter"], result["rouge_l"]) == pytest.approx((100 / 13, 100 * (5 / 6 + 1) / 2))
    assert result["counts"] == {"phrases switched": 3, "empty lines": 1, "untranslated lines": 1}
    assert json.loads(lines("out.txt.tags.jsonl")[1]) == {
        "id": 2,
        "words": ["Wo", "ist", "der", "dog", ",", "denn", "?"],
        "tags": ["de", "de", "de", "en", None, "de", None],
    }


def test_files_as_people_save_them_give_the_same():
    Path("de.gz").write_bytes(gzip.compress(unicodedata.normalize("NFD", "\r\n".join(GERMAN)).encode("utf-8-sig")))
    Path("links").write_bytes("\r\n".join(LINKS).encode("utf-8-sig"))
    codemix("--alignments=links", files=["en.txt", "de.gz"]).ok()
    assert lines("out.txt") == MIXED


@pytest.mark.parametrize("out", ["out.json", "out.jsonl.gz", "out.csv", "out.tsv"])
def test_questions_join_by_id_and_come_out_as_a_recipe_reads_them(out):
    Path("en.json").write_text(json.dumps({f"0{n}": {"imageId": "n7", "question": q} for n, q in enumerate(ENGLISH)}))
    write("de.csv", ["id;question", '01;"=Wo ist der Hund, ""denn""?"', "02;", f"00;{GERMAN[0]}"])
    write("links", [LINKS[1], "", LINKS[0]])
    result = codemix("--alignments=links", "--json", files=["en.json", "de.csv"], out=out).json
    found = [(one.id, one.image, one.text or "") for one in read_questions(Path(out))]
    assert found == [("01", "n7", '=Wo ist der dog, "denn"?'), ("02", "n7", ""), ("00", "n7", MIXED[0])]
    assert result["counts"]["English questions with no translation"] == 2
    assert (b"'=Wo" in Path(out).read_bytes()) == out.endswith("sv")


def test_eflomal_is_chosen_for_much_text_and_its_saved_alignments_give_the_same_again():
    nouns = {"dog": "Hund", "table": "Tisch", "chair": "Stuhl", "tree": "Baum", "garden": "Garten", "hat": "Hut"}
    looks = {"old": "alt", "small": "klein", "green": "grün", "clean": "sauber"}
    frames = {
        "Is the {a} {c}?": "Ist der {a} {c}?",
        "Who sees the {c} {a}?": "Wer sieht {a} {c}?",
        "Where is the {a}?": "{a} ist wo?",
        "Do you see a {a} and a {b}?": "Siehst du {b} und {a}?",
    }
    cases = [(frame, dict(zip("abc", some, strict=True))) for frame in frames for some in product(nouns, nouns, looks)]
    write("en.txt", (frame.format(**case) for frame, case in cases))
    write("de.txt", (frames[frame].format(**{k: (nouns | looks)[v] for k, v in case.items()}) for frame, case in cases))
    result = codemix("--json").json
    assert (result["aligner"], result["mixed_percent"] > 10) == ("eflomal", True)
    back = [re.sub(r"\w+", lambda word: (nouns | looks).get(word[0], word[0]), line) for line in lines("out.txt")]
    right = sum(sorted(a) == sorted(b) for a, b in zip(back, lines("de.txt"), strict=True))
    assert right > 0.7 * len(cases)  # eflomal cannot be seeded.
    codemix("--alignments=out.txt.alignments.jsonl", "--work=elsewhere", out="again.txt").ok()
    assert lines("again.txt") == lines("out.txt")
    write("de.txt", lines("de.txt")[::-1])
    codemix("--alignments=out.txt.alignments.jsonl").refused("line 1: it aligns other words")


def test_bert_is_chosen_for_little_text(mbert):
    write("en.txt", ["Is the red car behind the house?", "", "Where is the dog?"])
    write("de.txt", ["Steht das rote Auto hinter dem Haus?", "Leer", "Wo ist der Hund?" + " und" * 600])
    assert codemix("--json").json["aligner"] == "bert"
    assert lines("out.txt")[:2] == ["Steht das red car hinter dem house?", "Leer"]


def test_mistakes(monkeypatch):
    for name, content, phrases in [
        ("links", ["0-0 9-1", *LINKS[1:]], ["links, line 1: the link 9-1 is outside sentences of 5 and 5 words"]),
        ("links", [*LINKS[:4], "0:1"], ["line 5: '0:1' is not a link"]),
        ("links", LINKS[:4], ["links has 4 lines, for 5 sentence pairs"]),
        ("de.txt", GERMAN[:4], ["en.txt has 5 lines and de.txt has 4"]),
    ]:
        before = lines(name)
        write(name, content)
        codemix("--alignments=links").refused(*phrases)
        write(name, before)
    write("en.jsonl", ['{"id": 1, "question": "Who?"}'])
    write("de.jsonl", ['{"id": 2, "question": "Wer?"}'])
    codemix(files=["en.jsonl", "de.jsonl"], out="out.csv").refused("de.jsonl, line 1: English has no id 2")
    codemix(files=["en.jsonl", "de.txt"]).refused("en.jsonl names a question file")
    codemix("--lang=german").refused("'german' is not a language code")
    codemix("--lang=en-de").refused("the other language alone")
    codemix("--tagger=en_core_web_xl").refused("python -m spacy download en_core_web_xl")
    for out in ("de.txt", "links", "."):
        codemix("--alignments=links", "--force", out=out).refused("one of the inputs")
    write("wer.txt", ["Wer steht dort?"] * 5)
    codemix(files=["wer.txt", "en.txt"]).refused("Give the English file first")
    write("out.txt", ["mine"])
    codemix("--alignments=links").refused("out.txt exists", "--force")
    assert (lines("out.txt"), lines("de.txt")) == (["mine"], GERMAN)
    codemix("--alignments=links", "--force").ok()
    monkeypatch.setitem(sys.modules, "eflomal", None)
    codemix().refused("needs eflomal", "pip install -e '.[languages]'")


def test_the_english_model_is_fetched_and_checked(english_model, tmp_path, monkeypatch):
    shutil.copytree(english_model, f"tree/site-packages/{tagger.DEFAULT_MODEL}/model")
    with zipfile.ZipFile("m.conda", "w") as package:
        files = Path(shutil.make_archive("tree", "tar", "tree")).read_bytes()
        package.writestr("pkg-m.tar.zst", zstandard.compress(files, 1))
        package.writestr("info-m.tar.zst", zstandard.compress(bytes(1024)))  # An empty archive.
    monkeypatch.setattr(tagger, "find_spec", lambda _: None)
    monkeypatch.setattr(tagger, "DOWNLOAD_FOLDER", tmp_path / "assets/model")
    monkeypatch.setattr(tagger, "PACKAGE", RemoteFile((tmp_path / "m.conda").as_uri(), "sha256:0"))
    codemix("--alignments=links").refused("does not have the checksum", "spacy download")
    monkeypatch.setattr(tagger, "PACKAGE", RemoteFile((tmp_path / "m.conda").as_uri()))
    codemix("--alignments=links").ok()
    assert (tagger.locate(tagger.DEFAULT_MODEL), lines("out.txt")) == (tmp_path / "assets/model/model", MIXED)


def test_a_no_break_space_parts_words_only_if_the_aligner_took_it_so():
    pair = ("Ten thousand birds", "10\u00a0000 oiseaux")

    def read(*links):
        write("links.txt", links)
        return read_alignments(Path("links.txt"), [pair] * len(links))[0]

    assert read("0-0 1-1 2-2") == "0-0 1-1 2-2"
    assert read(*["2-1"] * 5) == "2-2"
    with pytest.raises(UserError, match="line 1: its sentences have a no-break"):
        read("2-1")


def test_a_script_without_spaces_is_refused():
    write("english.txt", ["Is the red car old?"])
    write("thai.txt", ["รถสีแดงเก่าไหม"])
    write("links.txt", ["2-0"])
    arguments = ["english.txt", "thai.txt", "--lang=th", "--alignments=links.txt", "--out=mix.txt"]
    dkd("data", "codemix", *arguments).refused("cannot find the words of th")
