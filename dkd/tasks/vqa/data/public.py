"""The public VQA corpora and features: where they are, how large, and which of their files dkd keeps."""

import shutil
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import fsspec

from dkd.api import DownloadError, Progress, PublicCorpus, RemoteFile, atomic_write, first_line
from dkd.tasks.vqa.data.questions.reader import read_questions

COCO_FEATURES = "coco-features"
_VQA_URL = "https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa"
_LXMERT_URL = "https://nlp.cs.unc.edu/data/lxmert_data"
_XGQA_URL = "https://raw.githubusercontent.com/adapter-hub/xGQA/HEAD/data/few_shot"
_XGQA_LANGUAGES = ("en", "bn", "de", "id", "ko", "pt", "ru", "zh")
_GQA_IMAGES_URL = "https://downloads.cs.stanford.edu/nlp/data/gqa/images.zip"
_ANSWER_LIST_URL = "https://raw.githubusercontent.com/airsplay/lxmert/master/data/vqa/trainval_label2ans.json"
_RANGE_BYTES = 1 << 18
"""One HTTP range request for a part of a remote archive asks for this many bytes."""


@dataclass
class _Vqa(PublicCorpus):
    """The questions and annotations of a version of VQA, with LXMERT's answer list."""

    prefix: str
    """What the names of this version's files begin with."""
    size: str

    def download(self, folder: Path, mirror: str | None) -> list[Path]:
        paths = [RemoteFile(_ANSWER_LIST_URL).download(folder, mirror)]
        for split in ("train", "val"):
            members = {
                "Questions": f"{self.prefix}OpenEnded_mscoco_{split}2014_questions.json",
                "Annotations": f"{self.prefix}mscoco_{split}2014_annotations.json",
            }
            for kind, member in members.items():
                url = f"{_VQA_URL}/{self.prefix}{kind}_{split.title()}_mscoco.zip"
                paths.append(_download_zip_member(url, folder / member, mirror))
        return paths


class _CocoFeatures(PublicCorpus):
    """LXMERT's bottom-up features of COCO's photographs."""

    size = "25 GB to download, and about 50 GB once unpacked"

    def download(self, folder: Path, mirror: str | None) -> list[Path]:
        paths = []
        for stem in ("train2014_obj36", "val2014_obj36"):
            url = f"{_LXMERT_URL}/mscoco_imgfeat/{stem}.zip"
            paths.append(_download_zip_member(url, folder / f"{stem}.tsv", mirror))
        return paths


class _Xgqa(PublicCorpus):
    """xGQA's few-shot splits in eight languages, with their English questions and photographs from GQA."""

    size = "about 200 MB to download"

    def download(self, folder: Path, mirror: str | None) -> list[Path]:
        english = RemoteFile(f"{_LXMERT_URL}/gqa/testdev.json", path="testdev_en_lxmert.json").download(folder, mirror)
        paths = [english]
        for language in _XGQA_LANGUAGES:
            for split in ("train_48", "dev", "test"):
                name = f"{language}/{split}.json"
                paths.append(RemoteFile(f"{_XGQA_URL}/{name}", path=name).download(folder, mirror))

        images = folder / "images"
        if not images.exists():
            # A recipe takes that folder as the sign of a finished download, so it gets its name last.
            partial_images = folder / ".images.partial"
            self._download_photographs(english, partial_images, mirror)
            partial_images.rename(images)
        return [*paths, images]

    def _download_photographs(self, question_file: Path, folder: Path, mirror: str | None) -> None:
        """Reads only the photographs that the questions are about, by range, since the whole archive has 20 GB."""
        import aiohttp  # Only a download needs it, so a machine with no network may lack it.

        paths = {folder / f"{question.image}.jpg" for question in read_questions(question_file)}
        missing_paths = sorted(path for path in paths if not path.exists())

        url = RemoteFile(_GQA_IMAGES_URL).resolve_url(mirror)
        try:
            with fsspec.open(url, block_size=_RANGE_BYTES, client_kwargs={"trust_env": True}) as file:
                _extract(zipfile.ZipFile(file), missing_paths, _GQA_IMAGES_URL)
        except (OSError, ValueError, aiohttp.ClientError, zipfile.BadZipFile, zlib.error) as error:
            raise DownloadError(f"Could not read the photographs from {url} ({first_line(error)}).", url) from None


def _download_zip_member(url: str, path: Path, mirror: str | None) -> Path:
    """Downloads an archive, extracts the member that is named as `path` is, and deletes the archive.

    The publishers list no checksums, so the archive's own CRC is the check.
    """
    if path.exists():
        return path

    archive_path = RemoteFile(url).download(path.parent, mirror)
    try:
        with zipfile.ZipFile(archive_path) as archive:
            _extract(archive, [path], url)
    except (zipfile.BadZipFile, zlib.error) as error:
        archive_path.unlink()
        raise DownloadError(f"{url} came damaged ({error}), so it was thrown away.") from None
    archive_path.unlink()
    return path


def _extract(archive: zipfile.ZipFile, paths: Sequence[Path], url: str) -> None:
    """Writes each path from the member of its name, in whichever of the archive's folders that is.

    The archive's `url` is only for the error message.
    """
    members = {PurePosixPath(member.filename).name: member for member in archive.infolist()}
    with Progress("unzip", "files", len(paths)) as progress:
        for path in paths:
            if path.name not in members:
                raise DownloadError(f"{url} has no {path.name}.")
            with (
                atomic_write(path) as scratch,
                archive.open(members[path.name]) as source,
                scratch.open("wb") as target,
            ):
                shutil.copyfileobj(source, target)
            progress.advance()


CORPORA: dict[str, PublicCorpus] = {
    "vqa1": _Vqa(prefix="", size="about 50 MB to download"),
    "vqa2": _Vqa(prefix="v2_", size="about 45 MB to download"),
    "xgqa": _Xgqa(),
    COCO_FEATURES: _CocoFeatures(),
}
