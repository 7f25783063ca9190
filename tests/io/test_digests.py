"""The digests of large files are cached, and never stale."""

import hashlib
import os

from dkd.io import digests


def test_a_large_source_is_read_again_only_when_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "MIN_CACHED_BYTES", 4)
    path = tmp_path / "weights"
    reads = []

    def counting_digest(path):
        reads.append(path)
        return digests.of_file(path)

    path.write_bytes(b"first")
    first = path.stat()
    assert (
        digests.cached_file_digest(path, counting_digest)
        == digests.cached_file_digest(path, counting_digest)
        == hashlib.sha256(b"first").hexdigest()
    )
    assert len(reads) == 1
    while path.stat().st_ctime_ns == first.st_ctime_ns:
        path.write_bytes(b"other")
        os.utime(path, ns=(first.st_atime_ns, first.st_mtime_ns))
    assert digests.cached_file_digest(path, counting_digest) == hashlib.sha256(b"other").hexdigest()
