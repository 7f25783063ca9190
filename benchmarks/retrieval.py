"""Runs the trials of translation with retrieved images.

python benchmarks/retrieval.py generated OUT       the share of the words that only a picture tells, for each way
python benchmarks/retrieval.py xgqa XGQA OUT       writes xGQA's questions as a corpus with an image bank
"""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import typer
from sklearn.feature_extraction.text import TfidfVectorizer

from dkd import api
from dkd.io.lines import read_lines
from dkd.io.tables import read_json
from dkd.tasks.translation.data import picture_sample

_VALIDATION_IMAGES = 4
_GIVEN_IMAGES = 5
_NEAREST_CAPTIONS = 100

app = typer.Typer()


def percent_of_right_nouns(corpus: Path, run: Path) -> float:
    """Returns the percentage of the test translations that end in their reference's last word, which is the noun."""
    translations = read_lines(run / "predictions/test.de.txt")
    references = list(read_lines(corpus / "test.de"))
    num_right = 0
    for translation, reference in zip(translations, references, strict=True):
        if translation.split()[-1:] == reference.split()[-1:]:
            num_right += 1
    return 100 * num_right / len(references)


def shuffle_pictures(folder: Path) -> None:
    """Gives each picture the name of a random one, so that none tells anything about its sentence."""
    paths = sorted(folder.iterdir())
    contents = [path.read_bytes() for path in paths]
    shuffled_contents = random.Random(0).sample(contents, len(contents))
    for path, content in zip(paths, shuffled_contents, strict=True):
        path.write_bytes(content)


@app.command()
def generated(out: Path) -> None:
    """Train with each way of retrieving, on the generated corpus with its right pictures and with shuffled ones."""
    for pictures in ("right", "shuffled"):
        corpus = out.resolve() / pictures
        picture_sample.write(corpus)
        if pictures == "shuffled":
            shuffle_pictures(corpus / "images")

        for retrieval in ("sentence", "phrase", "given", "null"):
            run = corpus / f"run-{retrieval}"
            overrides = {
                "data.root": corpus,
                "cache.dir": corpus / "cache",
                "output": run,
                "tracking.uri": "none",
                "student.retrieval": retrieval,
            }
            api.run("translation/retrieval-smoke", overrides, ranks=1)
            percent = percent_of_right_nouns(corpus, run)
            print(f"{pictures} pictures, student.retrieval={retrieval}: {percent:.1f}%", flush=True)


class _Pair(NamedTuple):
    """A question in two languages, and the image that it is about."""

    image: str
    english: str
    german: str


class _CaptionSearch:
    """Finds images by the TF-IDF similarity of their captions."""

    def __init__(self, captions: list[dict[str, str]]) -> None:
        self.captions = captions
        self.vectorizer = TfidfVectorizer(ngram_range=(1, 2))
        self.vectors = self.vectorizer.fit_transform(caption["caption"] for caption in captions)

    def nearest_other_images(self, pairs: list[_Pair]) -> list[list[str]]:
        """Returns the distinct images of the captions that are nearest to each pair's English, without its own."""
        queries = self.vectorizer.transform(pair.english for pair in pairs)
        similarities = (queries @ self.vectors.T).toarray()  # [pairs, captions]
        rankings = (-similarities).argsort(kind="stable")

        images_by_pair = []
        for pair, ranking in zip(pairs, rankings, strict=True):
            images = dict.fromkeys(self.captions[index]["image"] for index in ranking[:_NEAREST_CAPTIONS])
            other_images = [image for image in images if image != pair.image]
            images_by_pair.append(other_images[:_GIVEN_IMAGES])
        return images_by_pair


def _read_xgqa(folder: Path, name: str) -> Any:
    """Reads one of xGQA's JSON files, compressed or not."""
    return read_json(next(folder.glob(f"{name}.json*")))


def _read_pairs(folder: Path, split: str) -> list[_Pair]:
    english = _read_xgqa(folder, f"en/{split}")
    german = _read_xgqa(folder, f"de/{split}")
    return [_Pair(row["imageId"], row["question"], german[key]["question"]) for key, row in english.items()]


def _write_lines(path: Path, texts: Iterable[str]) -> None:
    """Writes a line for each text, even for one that has line breaks in it."""
    path.write_text("".join(" ".join(text.splitlines()) + "\n" for text in texts))


@app.command()
def xgqa(source: Path, out: Path) -> None:
    """Write xGQA as a corpus whose captions are its English questions.

    A pair's `given` images are those of the nearest questions about other images.
    """
    out.mkdir(parents=True)
    (out / "images").symlink_to(source.resolve() / "images")
    captions = [{"image": row["img_id"], "caption": row["sent"]} for row in _read_xgqa(source, "testdev_en_lxmert")]
    (out / "captions.json").write_text(json.dumps(captions))

    training_pairs = _read_pairs(source, "train_48")
    test_pairs = _read_pairs(source, "dev")
    validation_images = sorted({pair.image for pair in training_pairs})[:_VALIDATION_IMAGES]
    splits = {
        "train": [pair for pair in training_pairs if pair.image not in validation_images],
        "val": [pair for pair in training_pairs if pair.image in validation_images],
        "test": test_pairs,
    }

    scored_images = {*validation_images, *(pair.image for pair in test_pairs)}
    search = _CaptionSearch([caption for caption in captions if caption["image"] not in scored_images])
    for split, pairs in splits.items():
        _write_lines(out / f"{split}.images", (pair.image for pair in pairs))
        _write_lines(out / f"{split}.en", (pair.english for pair in pairs))
        _write_lines(out / f"{split}.de", (pair.german for pair in pairs))
        _write_lines(out / f"{split}.given", ("\t".join(images) for images in search.nearest_other_images(pairs)))


if __name__ == "__main__":
    app()
