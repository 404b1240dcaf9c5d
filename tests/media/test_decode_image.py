"""DecodeImage gives what Pillow gives, for every kind of image, and refuses what it cannot decode."""

import io
import math
import struct
import tracemalloc
import zlib
from random import Random

import numpy as np
import pytest
from PIL import Image, ImageOps

import streamfmt as sf
from streamfmt.errors import InputError, OptionError
from streamfmt.media import crops
from tests.support.pictures import encoded, photo


def decoded(value, *arguments, seed=0, **options):
    """Return [height, width, channels], as Pillow has it."""
    return sf.DecodeImage(*arguments, **options).decode(value, Random(seed)).transpose(1, 2, 0)


def opened(data):
    return Image.open(io.BytesIO(data))


def distance(pixels, image):
    return np.abs(pixels.astype(int) - np.asarray(image).reshape(pixels.shape)).mean()


def center_crop(image, size, fraction=1):
    short = round(size / fraction)
    width, height = (int(short * side / min(image.size)) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    return image.resize((width, height), Image.BILINEAR).crop((left, top, left + size, top + size))


@pytest.mark.parametrize("shape", [(480, 640), (375, 500), (901, 603), (90, 700), (40, 50)])
@pytest.mark.parametrize(("size", "fraction"), [(224, 0.875), (96, 1), (24, 1)])
def test_a_centre_crop_is_pillows(shape, size, fraction):
    data = encoded(photo(*shape))
    expected = center_crop(opened(data), size, fraction)
    assert distance(decoded(data, size, crop="center", crop_fraction=fraction), expected) < 1.5


def test_without_a_crop_the_whole_image_is_scaled_to_height_and_width():
    data = encoded(photo(301, 403))
    assert distance(decoded(data, (30, 100)), opened(data).resize((100, 30), Image.BILINEAR)) < 1.5
    assert distance(decoded(data), opened(data)) == 0


def test_a_centre_crop_of_two_sides_keeps_the_aspect_ratio():
    image = photo(120, 120)
    expected = image.resize((60, 60), Image.BILINEAR).crop((0, 15, 60, 45))
    assert distance(decoded(image, (30, 60), crop="center"), expected) < 0.5


@pytest.mark.parametrize(
    "options",
    [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}, {"format": "PNG"}],
    ids=str,
)
def test_a_random_crop_is_its_box_resized_and_sometimes_mirrored(options):
    data, flips = encoded(photo(150, 200), **options), 0
    for seed in range(40):
        random = Random(seed)
        mirrored = random.random() < 0.5
        top, left, height, width = crops.random_box((150, 200), (0.08, 1), (3 / 4, 4 / 3), random)
        expected = opened(data).crop((left, top, left + width, top + height)).resize((80, 80), Image.BILINEAR)
        pixels = decoded(data, 80, crop="random", flip=True, seed=seed)
        unmirrored = pixels[:, ::-1] if mirrored else pixels
        assert distance(unmirrored, expected) < 2.5
        assert distance(unmirrored[-1:], expected.crop((0, 79, 80, 80))) < 5
        assert distance(unmirrored[:, -1:], expected.crop((79, 0, 80, 80))) < 5
        flips += mirrored
    assert 10 < flips < 30


def test_a_crop_does_not_depend_on_what_the_thread_decoded_before():
    data = encoded(photo(300, 400))
    for seed in range(20):
        results = []
        for colour in ("black", "white"):
            decoded(encoded(Image.new("RGB", (400, 400), colour)))
            results.append(decoded(data, 32, crop="random", seed=seed))
        assert np.array_equal(*results)


def test_random_boxes_have_a_uniform_area_and_a_log_uniform_ratio():
    random = Random(0)
    boxes = np.array([crops.random_box((1000, 1000), (0.1, 0.5), (1 / 2, 2), random) for _ in range(4000)])
    top, left, height, width = boxes.T
    shares = [
        (height * width / 1e6 - 0.1) / 0.4,
        np.log(2 * width / height) / math.log(4),
        top / (1001 - height),
        left / (1001 - width),
    ]
    for share in shares:
        assert np.abs(np.sort(share) - np.linspace(0, 1, len(share))).max() < 0.03
    assert crops.random_box((10, 1000), (0.08, 1), (3 / 4, 4 / 3), random) == (0, 494, 10, 13)


def _with_transparency(image):
    return encoded(image.quantize(16), "PNG", transparency=bytes(range(240, 256)))


KINDS = {
    "grey": lambda image: encoded(image.convert("L")),
    "cmyk": lambda image: encoded(image.convert("CMYK")),
    "progressive": lambda image: encoded(image, progressive=True),
    "bytes before the end": lambda image: encoded(image)[:-2] + bytes(40) + b"\xff\xd9",
    "bytes between segments": lambda image: encoded(image).replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "bytes after the end": lambda image: encoded(image) + b"a phone's notes",
    "palette": lambda image: encoded(image.quantize(), "PNG"),
    "transparent palette": _with_transparency,
    "alpha": lambda image: encoded(Image.merge("RGBA", [*image.split(), image.convert("L")]), "PNG"),
    "grey and alpha": lambda image: encoded(image.convert("LA"), "PNG"),
    "one bit": lambda image: encoded(image.convert("1"), "PNG"),
    "webp": lambda image: encoded(image, "WEBP"),
    "gif": lambda image: encoded(image, "GIF"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_image_decodes_to_every_mode(kind, mode):
    data = KINDS[kind](photo(48, 64))
    expected = opened(data).convert("RGBA").convert(mode)
    assert distance(decoded(data, mode=mode), expected) < 0.5
    assert decoded(data, 16, crop="random", mode=mode).shape == (16, 16, len(mode))


def test_sixteen_bits_are_scaled_and_not_clipped():
    ramp = np.arange(256, dtype=np.uint16).reshape(16, 16)
    assert np.array_equal(decoded(encoded(Image.fromarray(ramp * 257), "PNG"))[..., 1], ramp)


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (5000, 1), (2, 3), (3000, 9)])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("crop", [None, "center", "random"])
def test_thin_and_tiny_images_fill_the_result(shape, format, crop):
    data = encoded(Image.new("RGB", shape, (200, 100, 50)), format)
    for size in (1, 64):
        pixels = decoded(data, size, crop=crop)
        assert pixels.shape == (size, size, 3)
        assert np.abs(pixels.astype(int) - (200, 100, 50)).max() <= 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_upright_follows_the_exif_orientation(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(photo(64, 96), format, exif=exif)
    turned = ImageOps.exif_transpose(opened(data))
    assert distance(decoded(data, upright=True), turned) == 0
    assert distance(decoded(data, 16, crop="center", upright=True), center_crop(turned, 16)) < 2
    assert distance(decoded(data), opened(data)) == 0


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"format": "PNG"}, {"format": "WEBP"}], ids=str
)
def test_a_file_that_is_cut_short_is_refused_whatever_the_crop(options):
    data = encoded(photo(96, 96), **options)
    for seed, length in enumerate([0, 3, 100, *range(len(data) // 2, len(data) - 50, len(data) // 30)]):
        with pytest.raises(InputError, match=r"cannot be decoded .*on_error"):
            decoded(data[:length], 16, crop="random", scale=(0.05, 0.1), seed=seed)


def _declaring(format, side):
    data = encoded(photo(16, 16), format)
    if format == "JPEG":
        place = data.index(b"\xff\xc0") + 5
        return data[:place] + struct.pack(">HH", side, side) + data[place + 4 :]
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("pillows_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_too_many_pixels_are_refused_before_memory_is_taken(format, pillows_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    data, decoder = _declaring(format, 60_000), sf.DecodeImage()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"178,?956,?970"):
            decoder.decode(data, Random(0))
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": (1, 2, 3)},
        {"size": 22.4},
        {"size": 100_000},
        {"crop": "middle", "size": 8},
        {"crop": "random"},
        {"mode": "BGR"},
        {"flip": "no"},
        {"scale": (1, 0.08)},
        {"scale": (8, 100)},
        {"ratio": 1},
        {"crop_fraction": 0},
        {"crop_fraction": 87.5},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(OptionError, match=f"^{next(iter(options))}="):
        sf.DecodeImage(**options)
