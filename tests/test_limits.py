"""Files far beyond any real use are refused, by a process that could not hold them."""

import gzip
import json
import resource
import struct
import sys
import zlib
from pathlib import Path

import pytest

from dkd.io.lines import MAX_LINE_BYTES, MAX_TEXT_BYTES, read_lines
from dkd.io.tables import read_table
from dkd.io.text_yaml import MAX_DEPTH
from dkd.sdk.registry import load_task
from tests.conftest import dkd
from tests.launching import finish, start

MEMORY_CAP = 400_000_000
READ = """
import sys
from pathlib import Path
from dkd import errors
from dkd.io import lines, tables, text_yaml

reader = sys.argv[1]
path = Path(sys.argv[2])
try:
    if reader == "lines":
        list(lines.read_lines(path))
    elif reader == "yaml":
        text_yaml.read_yaml(path)
    else:
        list(tables.read_table(path))
except errors.UserError as error:
    print(error, file=sys.stderr)
    sys.exit(2)
"""


def exploding_yaml(first_value, template):
    """Returns YAML of twelve levels. Each is `template` around nine aliases of the level before it."""
    lines = [f"a0: &a0 {first_value}\n"]
    for level in range(1, 13):
        aliases = ", ".join([f"*a{level - 1}"] * 9)
        lines.append(f"a{level}: &a{level} {template.replace('ALIASES', aliases)}\n")
    return "".join(lines)


ENDLESS = gzip.compress(b"a" * 10_000_000, mtime=0) * (MAX_TEXT_BYTES // 10_000_000 + 1)
"""A small gzipped file that holds one line, which is longer than any text that dkd reads."""
ALIASES = exploding_yaml("x", "[ALIASES]")
MERGES = exploding_yaml("{k: x}", "{<<: [ALIASES]}")
# Each file's name has its reader, its content, and the cause that its refusal must give.
CASES = {
    "line.txt.gz": ("lines", ENDLESS, "line 1 is longer than 16.0 MB"),
    "line.jsonl.gz": ("rows", ENDLESS, "line 1 is longer than 16.0 MB"),
    "large.json.gz": ("rows", ENDLESS, "holds more than 1.0 GB"),
    "cell.csv": ("rows", b'id\n"' + (b"a" * 999 + b"\n") * 17_000, "field larger than field limit"),
    "deep.json": ("rows", b"[" * 1_000_000, "nested too deeply"),
    "number.json": ("rows", b"9" * 100_000, "too many digits"),
    "large.yaml": ("yaml", b"# " * 600_000, "holds more than 1.0 MB"),
    "deep.yaml": ("yaml", b"[" * MAX_DEPTH * 2 + b"]" * MAX_DEPTH * 2, "nested more than 50 deep"),
    "deeper.yaml": ("yaml", b"- " * 100_000, "nested more than 50 deep"),
    "circle.yaml": ("yaml", b"a: &a [*a]", "nested more than 50 deep"),
    "aliases.yaml": ("yaml", ALIASES.encode(), "more than 100,000 values"),
    "merges.yaml": ("yaml", MERGES.encode(), "more than 100,000 values"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_file_past_a_limit_is_refused_under_a_memory_cap(name):
    reader, content, cause = CASES[name]
    Path(name).write_bytes(content)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))

    finish(start([sys.executable, "-c", READ, reader, name], preexec_fn=cap)).refused(name, cause)


def test_a_small_parquet_file_of_long_rows_is_read_a_few_rows_at_a_time():
    import pyarrow.parquet

    text = pyarrow.DictionaryArray.from_arrays([0] * 5000, ["word " * 20_000])
    pyarrow.parquet.write_table(pyarrow.table({"text": text}), "long.parquet", store_schema=False)
    rows = read_table(Path("long.parquet"))
    assert len(next(rows)[0]["text"]) == 100_000 and pyarrow.total_allocated_bytes() < 50_000_000


def test_the_longest_line_is_read():
    Path("text").write_bytes(b"a" * (MAX_LINE_BYTES - 1) + b"\nb")
    assert list(map(len, read_lines(Path("text")))) == [MAX_LINE_BYTES - 1, 1]


def test_aliases_merges_and_tags_in_ordinary_use_are_read():
    Path("mine.yaml").write_text(
        "base: vqa/smoke\nteacher:\n  train: &both {lr: !!float 3e-4, steps: 7}\ntrain: {<<: *both, steps: 9}\n"
    )
    recipe = load_task("mine.yaml").recipe
    assert (recipe.teacher.train.steps, recipe.train.steps, recipe.train.lr) == (7, 9, 3e-4)


def test_a_photograph_of_too_many_pixels_is_refused_by_its_header():
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 14_000, 14_000, 8, 2, 0, 0, 0))
    Path("photos").mkdir()
    Path("photos/1.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT") + chunk(b"IEND"))
    dkd("data", "features", "photos", "--out=regions", "--extractor=seeded").refused("1.png", "exceeds limit")


@pytest.mark.parametrize("name", ["../outside", "/outside"])
def test_a_manifest_cannot_name_a_file_outside_its_cache(cached, name):
    manifest = json.loads((cached.teacher_column / "manifest.json").read_text())
    manifest["splits"]["train"]["shards"][0]["name"] = name
    (cached.teacher_column / "manifest.json").write_text(json.dumps(manifest))
    cached("train", "cache.stage=staged").refused("manifest.json", "outside the cache")
