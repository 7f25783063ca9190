"""The trials of translation with retrieved images.

python benchmarks/retrieval.py generated OUT       the share of the words that only a picture tells, for each way
python benchmarks/retrieval.py xgqa XGQA OUT       writes xGQA's questions as a corpus with an image bank
"""

import json
import random
from pathlib import Path
from typing import Any

import typer
from sklearn.feature_extraction.text import TfidfVectorizer

from dkd import api
from dkd.io.lines import read_lines
from dkd.io.tables import read_json
from dkd.tasks.translation.data import picture_sample

app = typer.Typer()
_VALIDATION_IMAGES, _GIVEN = 4, 5


def right_words(corpus: Path, run: Path) -> float:
    """In percent: the test translations that end in the reference's noun."""
    said, wanted = read_lines(run / "predictions/test.de.txt"), list(read_lines(corpus / "test.de"))
    return (
        100 * sum(one.split()[-1:] == other.split()[-1:] for one, other in zip(said, wanted, strict=True)) / len(wanted)
    )


def shuffle_pictures(folder: Path) -> None:
    paths = sorted(folder.iterdir())
    for path, content in zip(
        paths, random.Random(0).sample([path.read_bytes() for path in paths], len(paths)), strict=True
    ):
        path.write_bytes(content)


@app.command()
def generated(out: Path) -> None:
    for pictures in ("right", "shuffled"):
        picture_sample.write(corpus := out.resolve() / pictures)
        if pictures == "shuffled":
            shuffle_pictures(corpus / "images")
        for way in ("sentence", "phrase", "given", "null"):
            places = {
                "data.root": corpus,
                "cache.dir": corpus / "cache",
                "output": corpus / f"run-{way}",
                "tracking.uri": "none",
            }
            api.run("translation/retrieval-smoke", places | {"student.retrieval": way}, ranks=1)
            print(
                f"{pictures} pictures, student.retrieval={way}: {right_words(corpus, corpus / f'run-{way}'):.1f}%",
                flush=True,
            )


def _xgqa(folder: Path, name: str) -> Any:
    return read_json(next(folder.glob(f"{name}.json*")))


@app.command()
def xgqa(source: Path, out: Path) -> None:
    """The captions are the English questions. `given` has the images of the nearest questions about other images."""
    out.mkdir(parents=True)
    (out / "images").symlink_to(source.resolve() / "images")
    captions = [{"image": one["img_id"], "caption": one["sent"]} for one in _xgqa(source, "testdev_en_lxmert")]
    (out / "captions.json").write_text(json.dumps(captions))
    train, test = (
        [(one["imageId"], one["question"], german[key]["question"]) for key, one in english.items()]
        for english, german in (
            [_xgqa(source, f"{language}/{name}") for language in ("en", "de")] for name in ("train_48", "dev")
        )
    )
    held_out = sorted({image for image, *_ in train})[:_VALIDATION_IMAGES]
    splits = {
        "train": [row for row in train if row[0] not in held_out],
        "val": [row for row in train if row[0] in held_out],
        "test": test,
    }
    scored = {*held_out, *(image for image, *_ in test)}
    bank, tfidf = [one for one in captions if one["image"] not in scored], TfidfVectorizer(ngram_range=(1, 2))
    vectors = tfidf.fit_transform(one["caption"] for one in bank)
    for split, rows in splits.items():
        nearest = (-(tfidf.transform(english for _, english, _ in rows) @ vectors.T).toarray()).argsort(kind="stable")
        found = (dict.fromkeys(bank[at]["image"] for at in order[:100]) for order in nearest)
        given = [
            "\t".join([one for one in images if one != row[0]][:_GIVEN])
            for images, row in zip(found, rows, strict=True)
        ]
        for end, lines in zip(("images", "en", "de", "given"), (*zip(*rows, strict=True), given), strict=True):
            (out / f"{split}.{end}").write_text("".join(f"{' '.join(line.splitlines())}\n" for line in lines))


if __name__ == "__main__":
    app()
