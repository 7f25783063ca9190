"""The paper's public corpora: where they are, their checksums, and how they become `SPLIT.LANGUAGE` files."""

import heapq
import random
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dkd.api import PublicCorpus, RemoteFile, UserError, log, write_new

_MULTI30K = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a"
_MULTI30K_SHA256 = {
    "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "test_2016_flickr.fr.gz": "6d326e188d259fb1d04ac19eae3af956559b3a0b93d7635e56c90987c40c8b90",
    "test_2017_flickr.de.gz": "a2c89666db00c495cd8513b9d708d5a3acc205d7de312ef2bf5fb7ebc1540aee",
    "test_2017_flickr.en.gz": "76a444ee25172e72695cddb13ae4a3bda59430617be88e0bb46b60504f054074",
    "test_2017_flickr.fr.gz": "3ba671ceb2299f3304ffafefea7a833d08632fbaf0ba18546f8a2ec2391af496",
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "train.fr.gz": "622e75069e9f4c577425c4f277116ce66e63a2401c0a2312d90073cb12379a3c",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "val.fr.gz": "ca3106f1a72390591d25f6c45cb4cd39dec4cd3f123e099748a3ce5256c160e9",
}
_DESCRIPTIONS_SHA256 = {
    "train.1.de.gz": "0002241b52aba5160c08d644ea0d64a9bf46a2dfffcf619c9e3cdaa55b357004",
    "train.1.en.gz": "a0e057f07a9733199c0d755d77f6d583dc6f40a3180734b1130a216e2fdf3a3b",
    "train.2.de.gz": "ac7c29258b90aec0b64d677c5bfc831fc402e6296d0aa9cc7a3433ddbff85c37",
    "train.2.en.gz": "d79dd70a9eafb2d1fe40151621278c4ae69b3c148c5052a53d7c7a41bf3ba023",
    "train.3.de.gz": "ec5e6508813814aa31311b34e26e24f903dd7701f8d0668313259b7f975d7aa0",
    "train.3.en.gz": "86e16fdcc699bcb6bca0f87c3cf1051f7de5ee3674dd588cedc5200194282749",
    "train.4.de.gz": "bcee8ac6eb47d8a7dc8cff47d9a0fbd80b4363cfda22021bacd297f9604221a4",
    "train.4.en.gz": "3771b84e010ad6197806d2a1188cb07c12149e3e0d178dd5966dee5763733686",
    "train.5.de.gz": "dccb0ca6ff25e0b1f0d385f59fb809184e0db89622d88371725e3ec46d43bfc0",
    "train.5.en.gz": "73988689307fe836994eae59735dc840c15da9775455fa76e6ed22606a042a91",
}
_SGML_SEGMENT = re.compile(rb"<seg [^>]*>(.*)</seg>")


@dataclass
class PlainCorpus(PublicCorpus):
    """A corpus whose published files are ready to read."""

    remotes: list[RemoteFile]
    size: str

    def download(self, folder: Path, mirror: str | None) -> list[Path]:
        return [remote.download(folder, mirror) for remote in self.remotes]


@dataclass(frozen=True)
class Archive:
    """A published tar file that holds a parallel text, as plain lines or in WMT's SGML."""

    remote: RemoteFile
    members: dict[str, str]
    """The name of the member that holds each language."""

    def lines(self, folder: Path, language: str) -> Iterator[bytes]:
        """Streams one language's sentences from the archive, which has been downloaded into `folder`."""
        path = folder / self.remote.name
        name = self.members[language]
        with tarfile.open(path) as tar:
            member = next((member for member in tar if member.name.removeprefix("./") == name), None)
            file = None if member is None else tar.extractfile(member)
            if file is None:
                raise UserError(f"{path} has no {name}. Set data.root to a prepared copy.")

            if name.endswith(".sgm"):
                # A sentence is the text between `<seg …>` and `</seg>`, the pattern's group 1. Other lines are markup.
                matches = (_SGML_SEGMENT.match(line) for line in file)
                yield from (match[1].strip() for match in matches if match)
            else:
                yield from (line.rstrip(b"\r\n") for line in file)


@dataclass
class SampledCorpus(PublicCorpus):
    """A corpus whose training set is a random sample of several archives, drawn with a fixed seed."""

    train: list[Archive]
    evaluated: dict[str, Archive]
    """The archive of each validation or test split, which is taken whole."""
    pairs: int
    """The number of training pairs to draw."""
    size: str

    def download(self, folder: Path, mirror: str | None) -> list[Path]:
        """Downloads the archives, and writes a file for each split and language, unless all of those exist already."""
        languages = list(self.train[0].members)
        paths = [folder / f"{split}.{language}" for split in ("train", *self.evaluated) for language in languages]
        if all(path.exists() for path in paths):
            return paths

        archive_folder = folder / "archives"
        for archive in (*self.train, *self.evaluated.values()):
            archive.remote.download(archive_folder, mirror)

        log.info(f"Drawing {self.pairs:,} training pairs")
        texts = {}
        line_counts = {language: Counter[str]() for language in languages}
        for language in languages:
            texts[folder / f"train.{language}"] = self._draw(archive_folder, language, line_counts[language])
        # The languages' samples line up only if each archive has the same number of lines in every language.
        if any(counts != line_counts[languages[0]] for counts in line_counts.values()):
            raise UserError(f"The sides of the archives in {archive_folder} differ in length: {line_counts}.")

        for split, archive in self.evaluated.items():
            for language in languages:
                texts[folder / f"{split}.{language}"] = list(archive.lines(archive_folder, language))

        contents = {path: b"".join(line + b"\n" for line in lines) for path, lines in texts.items()}
        # If another file is in the way, the error reads "PATH exists, and is not this corpus's".
        return write_new(contents, "this corpus's")

    def _draw(self, folder: Path, language: str, line_counts: Counter[str]) -> list[bytes]:
        """Returns a random sample of one language's training lines: the `pairs` lines with the smallest random keys.

        Both languages draw the same keys, so pairs stay whole. `line_counts` gains each archive's number of lines,
        under the archive's name.
        """
        rng = random.Random(0)

        def lines_with_keys() -> Iterator[tuple[float, bytes]]:
            for archive in self.train:
                for line in archive.lines(folder, language):
                    line_counts[archive.remote.name] += 1
                    yield rng.random(), line

        return [line for _, line in heapq.nsmallest(self.pairs, lines_with_keys())]


def _wmt_archive(url: str, checksum: str, stem: str, english: str = "en", german: str = "de") -> Archive:
    """Describes an archive whose two members are named `stem` and then `english` or `german`."""
    return Archive(RemoteFile(f"https://{url}", checksum), {"en": stem + english, "de": stem + german})


_PAIR_FILES = [
    RemoteFile(f"{_MULTI30K}/data/task1/raw/{name}", f"sha256:{sha}") for name, sha in _MULTI30K_SHA256.items()
]
_DESCRIPTION_FILES = [
    RemoteFile(f"{_MULTI30K}/data/task2/raw/{name}", f"sha256:{sha}", f"descriptions/{name}")
    for name, sha in _DESCRIPTIONS_SHA256.items()
]
CORPORA: dict[str, PublicCorpus] = {
    "multi30k": PlainCorpus(_PAIR_FILES, size="2 MB"),
    "multi30k-descriptions": PlainCorpus(_PAIR_FILES + _DESCRIPTION_FILES, size="8 MB"),
    "wmt16": SampledCorpus(
        train=[
            _wmt_archive(
                "www.statmt.org/wmt13/training-parallel-europarl-v7.tgz",
                "sha256:0224c7c710c8a063dfd893b0cc0830202d61f4c75c17eb8e31836103d27d96e7",
                "training/europarl-v7.de-en.",
            ),
            _wmt_archive(
                "www.statmt.org/wmt13/training-parallel-commoncrawl.tgz",
                "sha256:c7a74e2ea01ac6c920123108627e35278d4ccb5701e15428ffa34de86fa3a9e5",
                "commoncrawl.de-en.",
            ),
            _wmt_archive(
                "data.statmt.org/wmt16/translation-task/training-parallel-nc-v11.tgz",
                "sha256:cfe8ab047e05043476e498ee765c98e939c7b7d6d294e856344c84476b619d6a",
                "training-parallel-nc-v11/news-commentary-v11.de-en.",
            ),
        ],
        evaluated={
            "newstest2014": _wmt_archive(
                "statmt.org/wmt14/test-full.tgz",
                "md5:a8cd784e006feb32ac6f3d9ec7eb389a",
                "test-full/newstest2014-deen-",
                english="src.en.sgm",
                german="ref.de.sgm",
            ),
            "newstest2016": _wmt_archive(
                "data.statmt.org/wmt16/translation-task/test.tgz",
                "md5:3d809cd0c2c86adb2c67034d15c4e446",
                "test/newstest2016-ende-",
                english="src.en.sgm",
                german="ref.de.sgm",
            ),
        },
        pairs=100_000,
        size="1.7 GB",
    ),
}
