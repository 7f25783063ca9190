"""The public VQA corpora and features: where they are, how large, and which of their files dkd keeps."""

import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import aiohttp
import fsspec

from dkd.errors import first_line
from dkd.io.download import DownloadError, Public, Remote, download
from dkd.io.storage import atomic
from dkd.io.urls import redact
from dkd.reporting.progress import Progress
from dkd.tasks.vqa.data.questions.reader import read_questions

COCO_FEATURES = "coco-features"
_VQA = "https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa"
_LXMERT = "https://nlp.cs.unc.edu/data/lxmert_data"
_XGQA = "https://raw.githubusercontent.com/adapter-hub/xGQA/HEAD/data/few_shot"
_XGQA_LANGUAGES = ("en", "bn", "de", "id", "ko", "pt", "ru", "zh")
_GQA_IMAGES = "https://downloads.cs.stanford.edu/nlp/data/gqa/images.zip"
_ANSWERS = "https://raw.githubusercontent.com/airsplay/lxmert/master/data/vqa/trainval_label2ans.json"


@dataclass(frozen=True)
class _Corpus(Public):
    steps: Callable[[Path, str | None], list[Path]]
    size: str

    def download(self, folder: Path, mirror: str | None) -> list[Path]:
        return self.steps(folder, mirror)


def _vqa(prefix: str) -> Callable[[Path, str | None], list[Path]]:
    def get(folder: Path, mirror: str | None) -> list[Path]:
        paths = [download(Remote(_ANSWERS), folder, mirror)]
        for split in ("train", "val"):
            members = {
                "Questions": f"{prefix}OpenEnded_mscoco_{split}2014_questions.json",
                "Annotations": f"{prefix}mscoco_{split}2014_annotations.json",
            }
            for kind, member in members.items():
                paths.append(_unzip(f"{_VQA}/{prefix}{kind}_{split.title()}_mscoco.zip", folder / member, mirror))
        return paths

    return get


def _coco_features(folder: Path, mirror: str | None) -> list[Path]:
    stems = ("train2014_obj36", "val2014_obj36")
    return [_unzip(f"{_LXMERT}/mscoco_imgfeat/{stem}.zip", folder / f"{stem}.tsv", mirror) for stem in stems]


def _xgqa(folder: Path, mirror: str | None) -> list[Path]:
    english = download(Remote(f"{_LXMERT}/gqa/testdev.json", path="testdev_en_lxmert.json"), folder, mirror)
    names = [f"{language}/{split}.json" for language in _XGQA_LANGUAGES for split in ("train_48", "dev", "test")]
    paths = [english, *(download(Remote(f"{_XGQA}/{name}", path=name), folder, mirror) for name in names)]
    if not (folder / "images").exists():  # A recipe takes that folder as the sign of a finished download.
        url, partial = Remote(_GQA_IMAGES).resolve_url(mirror), folder / ".images.partial"
        wanted = {partial / f"{question.image}.jpg" for question in read_questions(english)}
        try:  # The archive has 20 GB, so only these photographs are read from it, by range.
            with fsspec.open(url, block_size=1 << 18, client_kwargs={"trust_env": True}) as file:
                _extract(zipfile.ZipFile(file), sorted(path for path in wanted if not path.exists()), _GQA_IMAGES)
        except (OSError, ValueError, aiohttp.ClientError, zipfile.BadZipFile, zlib.error) as error:
            raise DownloadError(
                redact(f"Could not read the photographs from {url} ({first_line(error)}).", url)
            ) from None
        partial.rename(folder / "images")
    return [*paths, folder / "images"]


def _unzip(url: str, path: Path, mirror: str | None) -> Path:
    """The publishers list no checksums, so the archive's own CRC is the check. It is deleted afterwards."""
    if not path.exists():
        archive = download(Remote(url), path.parent, mirror)
        try:
            with zipfile.ZipFile(archive) as opened:
                _extract(opened, [path], url)
        except (zipfile.BadZipFile, zlib.error) as error:
            archive.unlink()
            raise DownloadError(f"{url} came damaged ({error}), so it was thrown away.") from None
        archive.unlink()
    return path


def _extract(archive: zipfile.ZipFile, paths: Iterable[Path], url: str) -> None:
    members, paths = {PurePosixPath(member.filename).name: member for member in archive.infolist()}, list(paths)
    with Progress("unzip", "files", len(paths)) as progress:
        for path in paths:
            if path.name not in members:
                raise DownloadError(f"{url} has no {path.name}.")
            with atomic(path) as scratch, archive.open(members[path.name]) as source, scratch.open("wb") as target:
                shutil.copyfileobj(source, target)
            progress.advance()


CORPORA: dict[str, Public] = {
    "vqa1": _Corpus(_vqa(""), "about 50 MB to download"),
    "vqa2": _Corpus(_vqa("v2_"), "about 45 MB to download"),
    "xgqa": _Corpus(_xgqa, "about 200 MB to download"),
    COCO_FEATURES: _Corpus(_coco_features, "25 GB to download, and about 50 GB once unpacked"),
}
