"""convert --max-side."""

import io
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

from tests.support.raw_input import convert, put, refusal, samples

ROWS, COLUMNS = np.mgrid[:60, :120]
PHOTO = Image.fromarray(np.stack([ROWS * 4, COLUMNS * 2, ROWS + COLUMNS], -1).astype(np.uint8))
MASK = Image.fromarray(((ROWS // 7 + COLUMNS // 7) % 3 * 100).astype(np.uint8))


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def shrunk(name, data, side=40):
    put(Path("photos", name), data)
    convert("photos", "out", f"--max-side={side}")
    return samples()[0]["image"]


def values(image):
    return set(np.unique(image).tolist())


@pytest.mark.parametrize(
    ("format", "options", "stored"),
    [
        ("JPEG", {"quality": 95}, "JPEG"),
        ("PNG", {}, "PNG"),
        ("WEBP", {"quality": 95}, "WEBP"),
        ("WEBP", {"lossless": True}, "PNG"),
        ("BMP", {}, "PNG"),
    ],
)
def test_a_large_image_keeps_its_look_and_its_kind_of_compression(format, options, stored):
    image = shrunk(f"a.{format}", encoded(PHOTO, format, **options), side=24)
    assert (image.size, image.format) == ((24, 12), stored)
    assert np.abs(np.asarray(image, int) - np.asarray(PHOTO.resize((24, 12)))).mean() < 6


def test_an_image_that_fits_keeps_its_bytes():
    data = put(Path("photos/a.jpg"), encoded(PHOTO, "JPEG")).read_bytes()
    convert("photos", "out", "--max-side=120")
    assert samples(decode=False)[0]["image"].data == data


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_a_rotated_photo_still_turns_upright(format):
    tags = Image.Exif()
    tags[0x0112] = 6
    upright = ImageOps.exif_transpose(shrunk(f"a.{format}", encoded(PHOTO, format, exif=tags)))
    expected = PHOTO.rotate(-90, expand=True).resize((20, 40))
    assert np.abs(np.asarray(upright, int) - np.asarray(expected)).mean() < 6


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", "PNG"), ("LA", "PNG"), ("I;16", "PNG"), ("1", "PNG"), ("CMYK", "JPEG"), ("F", "TIFF")],
)
def test_the_mode_is_kept(mode, format):
    image = shrunk(f"a.{format}", encoded(PHOTO.convert("L").convert(mode), format))
    assert (image.mode, image.size) == (mode, (40, 20))


def test_transparent_pixels_do_not_bleed_and_a_thin_image_keeps_a_row():
    pixels = np.tile(np.array([[255, 0, 0, 255], [0, 255, 0, 0]], np.uint8), (1, 200, 1))
    image = shrunk("a.png", encoded(Image.fromarray(pixels)))
    assert image.size == (40, 1)
    red, green, _, alpha = image.getpixel((20, 0))
    assert (red > 250, green, 120 < alpha < 135) == (True, 0, True)


def test_masks_keep_their_values_and_fit_their_photos():
    indexed = MASK.copy()
    indexed.putpalette(list(range(256)) * 3)
    put(Path("scenes/images/a.jpg"), encoded(PHOTO, "JPEG"))
    for folder, mask in (("masks", MASK), ("targets", MASK), ("parts", indexed)):
        put(Path("scenes", folder, "a.png"), encoded(mask))
    assert "'target' seem to be masks" in convert("scenes", "out", "--max-side=50").stderr
    (sample,) = samples()
    for name in ("mask", "target", "part"):
        assert (sample[name].size, values(sample[name])) == (sample["image"].size, {0, 100, 200})
    assert sample["part"].mode == "P"


def test_a_photo_with_a_palette_is_blended():
    rows, columns = np.indices((400, 400))
    dithered = Image.fromarray((rows % 50 + columns % 2 * 200).astype(np.uint8)).convert("P")
    image = shrunk("a.gif", encoded(dithered, "GIF"))
    assert (image.mode, round(np.asarray(image).mean() / 25)) == ("RGB", 5)


def test_images_shrink_in_manifests_tars_and_parquet():
    data = put(Path("listed/a.png"), encoded(PHOTO)).read_bytes()
    put(Path("listed/metadata.jsonl"), '{"file_name": "a.png", "bbox": [1, 2, 3, 4]}')
    assert "coordinates in 'bbox'" in convert("listed", "a", "--max-side=40", workers=1).stderr
    with tarfile.open("shard.tar", "w") as tar:
        tar.add("listed/a.png", "a.png")
    convert("shard.tar", "b", "--max-side=40")
    cell = {"bytes": data, "path": "a.png"}
    pq.write_table(pa.Table.from_pylist([{"image": cell, "images": [cell, cell]}]), "hub.parquet")
    convert("hub.parquet", "c", "--max-side=40")
    images = (
        samples("a")[0]["image"],
        samples("b")[0]["png"],
        samples("c")[0]["image"],
        *samples("c")[0]["images"],
    )
    assert [image.size for image in images] == [(40, 20)] * 5


def test_what_cannot_be_shrunk_is_told():
    put(Path("photos/a.gif"), encoded(PHOTO, "GIF", save_all=True, append_images=[MASK]))
    assert "several frames" in convert("photos", "out", "--max-side=40").stderr
    assert "does not apply to files" in refusal("photos", "b", "--max-side=40", "--format=files")
    pq.write_table(pa.table({"blob": [encoded(PHOTO)]}), "blobs.parquet")
    assert "hold no image" in convert("blobs.parquet", "c", "--max-side=40").stderr
