"""Images keep their mode, palette, pixels and orientation."""

import io
import random

import PIL.Image
import PIL.ImageOps
import pytest

import streamfmt as sf
from streamfmt.errors import NotFoundError, OptionError, SampleError
from tests.format.sameness import assert_same
from tests.support import folders

ORIENTATION = 0x0112
MODES = "1 L P LA La PA I;16 I;16L I;16B RGB YCbCr LAB HSV RGBA RGBa RGBX CMYK I F"


def noise(mode, size=(9, 5)):
    rng = random.Random(mode)
    image = PIL.Image.frombytes(mode, size, rng.randbytes(4 * size[0] * size[1]))
    if mode[0] == "P":
        image.putpalette(rng.randbytes(768))
    return image


def file_of(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_a_pil_image_of_any_mode_comes_back_the_same(store):
    images = [noise(mode, size) for mode in MODES.split() for size in [(9, 5), (0, 3), (3, 0)]]
    read = list(sf.StreamingDataset(store({"image": image, "nested": [image]} for image in images)))
    assert [sample["image"] for sample in read] == images
    assert_same([sample["nested"][0] for sample in read], images)


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("1", "PNG"),
        ("P", "PNG"),
        ("P", "BMP"),
        ("P", "GIF"),
        ("P", "TIFF"),
        ("RGBA", "PNG"),
        ("CMYK", "TIFF"),
        ("I;16", "PNG"),
    ],
)
def test_a_file_and_the_image_opened_from_it_keep_mode_palette_and_pixels(store, mode, format):
    data = file_of(noise(mode), format)
    expected = PIL.Image.open(io.BytesIO(data))
    for read in sf.StreamingDataset(store([sf.Image(data), PIL.Image.open(io.BytesIO(data))])):
        assert (read.mode, read.tobytes(), read.getpalette()) == (
            expected.mode,
            expected.tobytes(),
            expected.getpalette(),
        )


def test_transparency_survives_in_a_palette_and_in_info(store):
    alpha, keyed = noise("P"), noise("P")
    alpha.putpalette(random.Random(0).randbytes(1024), "RGBA")
    keyed.info.update(transparency=keyed.getpixel((0, 0)), nothing=None, dpi=(72.0, 72.0))
    for read, written in zip(sf.StreamingDataset(store([alpha, keyed])), [alpha, keyed], strict=True):
        assert read.convert("RGBA").tobytes() == written.convert("RGBA").tobytes()
        assert read.info == written.info


def test_exif_orientation_stays_a_tag_and_is_not_applied(store):
    exif = PIL.Image.Exif()
    exif[ORIENTATION] = 6
    data = file_of(noise("RGB"), "JPEG", exif=exif)
    for read in sf.StreamingDataset(store([sf.Image(data), PIL.Image.open(io.BytesIO(data))])):
        assert (read.size, read.getexif()[ORIENTATION]) == ((9, 5), 6)
        assert read.tobytes() == PIL.Image.open(io.BytesIO(data)).tobytes()
        assert PIL.ImageOps.exif_transpose(read).size == (5, 9)


def test_a_file_keeps_its_bytes(store, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(data := file_of(noise("RGB"), "JPEG"))
    folder = store([sf.Image(path), sf.Image(str(path)), sf.Image(bytearray(data))])
    assert [image.data for image in folders.read(folder)] == [data] * 3


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_an_image_that_is_read_can_be_drawn_on(store, mode):
    dataset = sf.StreamingDataset(store([noise(mode), sf.Image(file_of(noise(mode), "PNG"))]))
    for index in range(2):
        dataset[index].load()[0, 0] = 0
        assert dataset[index].tobytes() == noise(mode).tobytes()


@pytest.mark.parametrize(
    "data",
    [b"no image", file_of(noise("RGB"), "PNG")[:60], file_of(noise("RGB"), "EPS")],
    ids=["junk", "cut", "postscript"],
)
def test_a_file_that_is_broken_or_would_start_a_program_fails_only_its_own_sample(store, data):
    dataset = sf.StreamingDataset(store([noise("L"), [sf.Image(data)]]))
    assert dataset[0] == noise("L")
    with pytest.raises(SampleError, match=r"Sample 1 .*(cannot identify|truncated)") as caught:
        dataset[1]
    assert isinstance(caught.value, OSError)


def test_an_image_that_would_lose_something_is_refused(refusal):
    animated = file_of(noise("P"), "GIF", save_all=True, append_images=[noise("L")])
    assert "several frames" in refusal(PIL.Image.open(io.BytesIO(animated)))
    assert "cannot be loaded" in refusal(PIL.Image.open(io.BytesIO(file_of(noise("RGB"), "PNG")[:60])))
    with PIL.Image.open(io.BytesIO(file_of(noise("RGB"), "PNG"))) as closed:
        pass
    assert "while its file is open" in refusal(closed)
    assert "0 x 70000" in refusal(PIL.Image.new("L", (0, 70_000)))


def test_image_says_what_it_takes(tmp_path):
    with pytest.raises(NotFoundError, match=r"absent\.png"):
        sf.Image(tmp_path / "absent.png")
    with pytest.raises(OptionError, match="can be written as it is"):
        sf.Image(noise("L"))


@pytest.mark.parametrize(
    ("options", "format"),
    [
        ({"format": "jpg"}, "JPEG"),
        ({"quality": 50}, "JPEG"),
        ({"format": "PNG"}, "PNG"),
        ({"format": "webp"}, "WEBP"),
    ],
)
def test_a_pil_image_is_encoded_with_its_orientation(store, options, format):
    exif = PIL.Image.Exif()
    exif[ORIENTATION] = 6
    opened = PIL.Image.open(io.BytesIO(file_of(noise("RGB"), "JPEG", exif=exif)))
    (read,) = sf.StreamingDataset(store([sf.Image(opened, **options)]))
    assert (read.format, read.size, read.getexif()[ORIENTATION]) == (format, (9, 5), 6)


def test_quality_is_pillows_and_90_by_default():
    image = noise("RGB")
    assert sf.Image(image, format="jpeg").data == file_of(image, "JPEG", quality=90)
    assert sf.Image(image.convert("RGBA"), quality=30).data == file_of(image, "JPEG", quality=30)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (noise("RGBA"), {"format": "jpeg"}, r'mode RGBA .* image\.convert\("RGB"\)'),
        (noise("I;16"), {"format": "webp"}, "8 bits a channel"),
        (noise("RGB"), {"format": "png", "quality": 9}, "has no quality"),
        (noise("RGB"), {"format": "eps"}, "format='eps' is not allowed"),
        (noise("RGB"), {"quality": 101}, "from 1 to 100"),
        (b"a file", {"quality": 80}, "stored unchanged"),
    ],
)
def test_an_encoding_that_cannot_be_done_as_asked_is_refused(source, options, message):
    with pytest.raises(sf.errors.StreamfmtError, match=message):
        sf.Image(source, **options)
