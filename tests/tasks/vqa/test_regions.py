import gzip
import json
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

from dkd.images.bottom_up import BottomUp
from dkd.images.extractors import load_extractor
from dkd.images.names import ImageNames
from dkd.images.photographs import Photographs
from dkd.images.pixels import open_photograph
from tests.conftest import contents, dkd, flip_byte
from tests.launching import ON_CPU, ROOT, launch, lengthy
from tests.tasks.vqa.projects import regions_of, tsv_row


def test_both_column_orders_give_the_same_regions_with_boxes_as_shares(fresh):
    fresh.write("six.tsv", (tsv_row(image) for image in range(1, 20)))
    rest = "".join(f"{tsv_row(image, columns=10)}\r\n" for image in range(20, 40))
    (fresh.data / "ten.tsv.gz").write_bytes(gzip.compress(f"{rest}\r\n".encode("utf-8-sig")))
    overrides = ["data.regions=six.tsv,ten.tsv", "cache.dtype=float32"]
    fresh("cache", *overrides).ok()
    records = [record for split in ("train", "val", "test") for record in fresh.records(split, *overrides)]
    assert sorted(int(record["image"]) for record in records) == list(range(1, 33))
    for record in records:
        features, boxes = regions_of(int(record["image"]))
        assert np.array_equal(record["features"], features)
        assert np.allclose(record["boxes"], boxes / [640, 480, 640, 480])


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (tsv_row(32)[:-7], "line 32 is cut off"),
        (tsv_row(32)[:40], "line 32 is cut off"),
        (tsv_row(32).replace("\t", ","), "with tabs between, and has 1"),
        (tsv_row(32, size=6), "line 32 has 5 × 6 features"),
        (tsv_row(32, regions=4), "line 32 has 4 × 8 features"),
        (tsv_row(9), "line 32: the image 9 is repeated"),
        (tsv_row(33), "train.en.jsonl, line 97: the image 32 has no regions"),
    ],
    ids=["features", "boxes", "commas", "size", "count", "repeated", "missing"],
)
def test_a_bad_row_is_refused_before_anything_is_written(fresh, last, message):
    fresh.write("regions.tsv", [*(tsv_row(image) for image in range(1, 32)), last])
    fresh("cache", "data.regions=regions.tsv").refused(message, "regions.tsv")
    assert not contents(fresh.cache)


# In a process of its own, which never stops tracing: that can crash Python while one of Gloo's threads allocates.
PEAKS = """
import gc, json, os, sys, tracemalloc
from tests.conftest import dkd
imports, *cases = json.loads(sys.argv[1])
dkd(*imports).ok()
tracemalloc.start()
peaks = []
for arguments in cases:
    gc.collect()
    tracemalloc.reset_peak()
    from_earlier_cases = tracemalloc.get_traced_memory()[0]
    dkd(*arguments).ok()
    peaks.append(tracemalloc.get_traced_memory()[1] - from_earlier_cases)
print(peaks, flush=True)
os._exit(0)
"""


@lengthy
def test_the_cache_job_holds_no_more_features_of_a_file_ten_times_as_large(fresh):
    def arguments(images):
        fresh.write(f"{images}.tsv", (tsv_row(image, regions=36, size=1024) for image in range(images)))
        rows = ({"id": i, "image": i, "question": "A?", "answer": "b"} for i in range(images))
        fresh.write_rows(f"{images}.jsonl", rows)
        own = [f"data.regions={images}.tsv", f"data.train={images}.jsonl", f"cache.dir={fresh.root / str(images)}"]
        own.append("cache.teacher_records=2")  # Otherwise only the larger files would fill a batch of predictions.
        return ["cache", *fresh.arguments(*own, "data.test=[]", "data.languages=en", "data.zero_shot=[]"), "--ranks=1"]

    cases = json.dumps([arguments(images) for images in (5, 40, 400, 41, 401)])
    peaks = json.loads(launch([sys.executable, "-c", PEAKS, cases], ON_CPU | {"PYTHONPATH": str(ROOT)}).ok().out)
    small, large = max(peaks[::2]), min(peaks[1::2])  # A peak varies with how far a shard's writing lags.
    features_added = 360 * 36 * 1024 * 4
    assert small > 0 and large - small < features_added / 20


def picture():
    """Returns a light image with a dark band on its left, which shows whether it was turned."""
    image = Image.new("RGB", (60, 40), (200, 200, 200))
    image.paste((40, 40, 40), (0, 0, 20, 40))
    return image


@pytest.mark.parametrize("kind", ["rotated.jpg", "grey.jpg", "cmyk.jpg", "palette.png", "alpha.png", "deep.png"])
def test_photographs_as_cameras_save_them(tmp_path, kind):
    upright, exif = picture(), Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    veiled = Image.new("RGBA", upright.size)
    veiled.putalpha(upright.convert("L").point(lambda value: 255 - value))
    image, options = {
        "rotated.jpg": (upright.rotate(90, expand=True), {"exif": exif}),
        "grey.jpg": (upright.convert("L"), {}),
        "cmyk.jpg": (upright.convert("CMYK"), {}),
        "palette.png": (upright.quantize(), {}),
        "alpha.png": (veiled, {}),
        "deep.png": (Image.fromarray(np.asarray(upright.convert("L")).astype(np.uint16) * 257), {}),
    }[kind]
    image.save(tmp_path / kind, quality=98, **options)
    opened = open_photograph(tmp_path / kind)
    assert (opened.mode, opened.size) == ("RGB", upright.size)
    assert np.abs(np.asarray(opened).astype(int) - np.asarray(upright)).max() <= 4


def test_each_region_of_the_grid_is_that_part_of_the_feature_map():
    grid, maps = load_extractor("seeded"), []
    grid.model.register_forward_hook(lambda _, __, output: maps.append(output.last_hidden_state))
    (regions,) = grid([picture().rotate(30)])
    assert (regions.features.shape, regions.width, regions.height) == ((36, 32), 60, 40)
    for features, (left, top, right, bottom) in zip(
        regions.features, (12 * regions.boxes).round().astype(int), strict=True
    ):
        torch.testing.assert_close(torch.from_numpy(features), maps[0][0, :, top:bottom, left:right].mean(dim=(1, 2)))


def test_every_broken_photograph_is_named_at_once(fresh):
    (fresh.data / "images/3.png").write_bytes((fresh.data / "images/3.png").read_bytes()[:900])
    (fresh.data / "images/20.png").write_text("<html>Not found</html>")
    fresh("cache").refused("images/3.png is not a photograph", "images/20.png is not a photograph")
    assert not contents(fresh.cache)


def test_a_missing_or_repeated_photograph(fresh):
    (fresh.data / "images/3.png").rename(fresh.data / "images/._3.png")
    fresh("cache").refused("test.en.jsonl, line 9: the image 3 has no photograph")
    picture().save(fresh.data / "images/004.JPG")
    fresh("cache").refused("4.png has the same id as")


def test_a_folder_of_features_is_repaired_and_gives_a_recipe_the_same_regions(fresh, finished):
    folder = fresh.root / "features"
    command = ["data", "features", fresh.data / "images", f"--out={folder}", "--extractor=seeded", "--ranks=1"]
    assert dkd(*command, "--json").json["splits"]["images"]["samples"] == 32
    whole = contents(folder)
    flip_byte(folder / "images-000000.tar", 9000)
    fresh("cache", f"data.regions={folder}").refused("images-000000.tar is damaged", "dkd data features")
    dkd(*command).ok()
    assert contents(folder) == whole

    manifest = (folder / "manifest.json").read_text()
    (folder / "manifest.json").write_text(manifest.replace('"images.index.npy"', '"../private.txt"'))
    fresh("cache", f"data.regions={folder}").refused("manifest.json is damaged", "outside")
    (folder / "manifest.json").write_text(manifest)

    (fresh.root / "private.txt").write_text("mine")
    (folder / "assets/extractor/linked.txt").symlink_to(fresh.root / "private.txt")
    fresh("cache", f"data.regions={folder}").ok()
    assert not list(fresh.cache.rglob("linked.txt"))
    for mine, direct in zip(fresh.records("val", f"data.regions={folder}"), finished.records("val"), strict=True):
        assert mine["image"] == direct["image"]
        assert np.allclose(mine["features"], direct["features"], rtol=2e-3)
    kinds = (json.loads((project.cache / "regions/assets/regions.json").read_text()) for project in (fresh, finished))
    assert next(kinds) == next(kinds)


def test_a_linked_folder_of_photographs_is_read(fresh, tmp_path):
    (tmp_path / "coco").mkdir()
    (tmp_path / "coco/train2014").symlink_to(fresh.data / "images")
    photographs = Photographs(tmp_path / "coco", "seeded")
    assert len(photographs.paths(photographs.everything())) == 32


def gradient():
    """Returns a 32 × 33 grey image that rises from 0 at the top left to 255 at the bottom right."""
    ramp = np.add.outer(np.arange(0, 128, 4), np.arange(0, 132, 4))
    return ramp * 255 // ramp.max()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("10.png", (gradient() * 4).astype(np.uint16)),
        ("12.png", (gradient() * 16).astype(np.uint16)),
        ("12.tif", (gradient() * 16 + 30000).astype(np.uint16)),
        ("32.tif", (gradient() * 70000 - 1024).astype(np.int32)),
        ("float.tif", (gradient() / 255).astype(np.float32)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_deep_image_is_scaled_by_its_range(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    assert np.abs(np.asarray(open_photograph(tmp_path / name))[:, :, 1] - gradient()).max() <= 1
    assert Photographs(tmp_path, "seeded").format_version() == 2


@pytest.mark.parametrize("factor", [16, 257])
def test_a_colour_png_with_16_bits_a_channel(tmp_path, factor):
    colours = np.stack([gradient(), 255 - gradient(), gradient() // 2], axis=2)
    rows = b"".join(b"\0" + (row * factor).astype(">u2").tobytes() for row in colours)
    header = struct.pack(">IIBBBBB", colours.shape[1], colours.shape[0], 16, 2, 0, 0, 0)
    with (tmp_path / "deep.png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for kind, content in ((b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")):
            PngImagePlugin.putchunk(file, kind, content)
    assert np.abs(np.asarray(open_photograph(tmp_path / "deep.png")) - colours).max() <= 1


@pytest.mark.parametrize("place", [0, 20, 32])
@pytest.mark.parametrize("cut", [7, 64, 300])
def test_a_cut_row_is_skipped_where_its_image_has_a_whole_one(tmp_path, place, cut):
    rows = [tsv_row(image) for image in range(1, 33)]
    rows.insert(place, tsv_row(9)[:-cut])
    (tmp_path / "regions.tsv").write_text("\n".join(rows))
    assert_has_regions(tmp_path / "regions.tsv", range(1, 33))


def test_quoted_cells_and_sizes_with_a_decimal_point(tmp_path):
    rows = (tsv_row(image).replace("\t640\t", "\t640.0\t").replace("\t", '"\t"') for image in (1, 2))
    (tmp_path / "regions.tsv").write_text("".join(f'"{row}"\n' for row in rows))
    assert_has_regions(tmp_path / "regions.tsv", (1, 2))


def assert_has_regions(path, images):
    """Checks that a TSV file gives back the features that `tsv_row` wrote for these images."""
    source = BottomUp([path], "test")
    image_names = ImageNames(map(str, images))
    _, present_images = source.check(image_names)
    assert present_images == set(map(str, images))

    load_regions = source.loader(torch.device("cpu"))
    loaded_regions = load_regions(list(source.find(image_names)))
    for image, regions in zip(images, loaded_regions, strict=True):
        features, _ = regions_of(image)
        assert np.array_equal(regions.features, features)
        assert regions.width == 640


def test_an_iphones_photograph_is_read_upright(tmp_path):
    import pillow_heif

    picture = Image.new("RGB", (64, 32), "red")
    picture.paste("blue", (32, 0, 64, 32))
    (exif := Image.Exif())[0x0112] = 6  # The camera was turned.
    pillow_heif.from_pillow(picture).save(tmp_path / "IMG_0004.HEIC", exif=exif.tobytes(), quality=100)
    found = open_photograph(tmp_path / "IMG_0004.HEIC")
    assert found.size == (32, 64) and found.getpixel((16, 8))[0] > 200 and found.getpixel((16, 56))[2] > 200


def test_a_broken_photograph_is_named_before_any_question_is_translated(fresh, t5):
    (fresh.data / "images/3.png").write_bytes(b"No picture")
    fresh("run", "data.languages=en,fr", "data.zero_shot=[]", f"translate.model={t5}").refused("3.png")
    assert not (fresh.cache / "made").exists()
