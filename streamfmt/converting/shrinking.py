"""--max-side: shrinks the images that a reader gives, wherever they lie in its records."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from streamfmt.errors import InputError
from streamfmt.format.images import Image, is_pil_image
from streamfmt.format.limits import MAX_NESTING
from streamfmt.sources import media
from streamfmt.sources.files import SourceFile
from streamfmt.sources.reader import Bad, ExtendedReader, Reader, Records

_MASK_NAME = re.compile(
    r"mask|seg|label|annotation|trimap|panoptic|instance|depth|(?<![a-z])gt(?![a-z])", re.I
)
_PICTURE_NAMES = ("image", "images", "img")
_IN_PIXELS = re.compile(r"box|objects|keypoints|landmarks|polygon|annotations|^(width|height|xml)$", re.I)
_MOST_MASK_VALUES = 64
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_ORIENTATION_TAG = 0x0112
_RECORDS_CHECKED = 20


class ShrinkingReader(ExtendedReader[Any]):
    """Gives another reader's records, with no image longer than `max_side`. Others keep their bytes."""

    def __init__(self, inner: Reader[Any], max_side: int) -> None:
        super().__init__(inner, (), inner.context)
        self._max_side = max_side
        self._images_found = self._images_shrunk = 0

    def cuts(self, file: SourceFile, total_size: int) -> bool:
        return self.inner.cuts(file, total_size)

    def estimate_pieces(self, file: SourceFile) -> int:
        return self.inner.estimate_pieces(file)

    def cut(self, file: SourceFile) -> Iterator[Any]:
        return self.inner.cut(file)

    def read(self, file: SourceFile, piece: Any) -> Records:
        for number, record in self.inner.read(file, piece):
            shrunk_before = self._images_shrunk
            try:
                sample = self._shrink_nested(record, "", 0)
            except InputError as error:
                sample = Bad(str(error))
            if self._images_shrunk > shrunk_before and isinstance(sample, dict):
                for name, value in sample.items():
                    if _IN_PIXELS.search(str(name)) and not isinstance(value, Image) and self.wants(name):
                        self.context.note(f"--max-side does not scale sizes or coordinates in {name!r}.")
            yield number, sample

    def note_if_no_images(self, records: Iterable[Any]) -> None:
        """Note that --max-side seems to have no effect, if this reader's first records hold no image."""
        for _ in itertools.islice(records, _RECORDS_CHECKED):  # reading a record counts its images
            if self._images_found:
                return
        self.context.note("The first records hold no image, and --max-side shrinks no bytes or arrays.")

    def _shrink_nested(self, value: Any, name: str, depth: int) -> Any:
        """Return a value with its images shrunk. `name` is the keys that lead to it."""
        if isinstance(value, Image) or is_pil_image(value):
            self._images_found += 1
            try:
                return self._shrink(value, name)
            except Exception as error:  # Pillow's decoders raise errors of many classes
                raise InputError(f"the image {name!r} cannot be shrunk ({error}).") from error
        if depth > MAX_NESTING:
            return value  # the writer refuses it
        if type(value) is dict:
            return {
                key: self._shrink_nested(item, f"{name}.{key}" if depth else str(key), depth + 1)
                for key, item in value.items()
            }
        # A long list of numbers is not worth a walk.
        if type(value) in (list, tuple) and not set(map(type, value)) <= {int, float}:
            return type(value)(self._shrink_nested(item, name, depth + 1) for item in value)
        return value

    def _shrink(self, value: Any, name: str) -> Any:
        """Return an image no longer than `max_side`, in the form that it came in: a file or a PIL image."""
        image = media.pillow().open(io.BytesIO(value.data)) if isinstance(value, Image) else value
        if max(image.size) <= self._max_side:
            return value
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
            self.context.note("Images with several frames keep their size.")
            return value
        lossy = _lossy_format(image, value.data) if isinstance(value, Image) else None
        is_mask = _is_mask(image, name, lossy=bool(lossy))
        if is_mask:
            self.context.note(f"Images in {name!r} seem to be masks, so their values are not blended.")
        small = _resized(image, self._max_side, blend=not is_mask)
        self._images_shrunk += 1
        if not isinstance(value, Image):
            return small
        lossless = "png" if small.mode in _PNG_MODES else "tiff"
        return Image(small, format=lossy if lossy and not is_mask else lossless)


def _lossy_format(image: Any, data: bytes) -> str | None:
    """Return the format of a file that was compressed with loss, in which it is then stored again."""
    if image.format == "WEBP" and b"VP8L" in data[:64]:
        return None
    return {"JPEG": "jpeg", "MPO": "jpeg", "WEBP": "webp", "AVIF": "avif"}.get(image.format)


def _is_mask(image: Any, name: str, *, lossy: bool) -> bool:
    """Say if an image's values stand for classes or distances, whose mean would be a wrong value."""
    if _MASK_NAME.search(name):
        return True
    is_picture = name.lower() in _PICTURE_NAMES
    if image.mode in ("1", "P", "PA"):  # a photo as a GIF has a palette too, and uses much of it
        return not is_picture or image.getcolors(_MOST_MASK_VALUES) is not None
    if lossy or is_picture:
        return False
    counted = image.convert("I") if image.mode.startswith("I;") else image
    return counted.getcolors(_MOST_MASK_VALUES) is not None


def _resized(image: Any, max_side: int, *, blend: bool) -> Any:
    """Return a smaller image. Its size follows from the old size alone, so a mask still fits its photo."""
    filters, longer = media.pillow().Resampling, max(image.size)
    if image.format == "TIFF":
        image.load()  # which turns it upright
    size = tuple(max(round(side * max_side / longer), 1) for side in image.size)
    # As in an image that is stored unchanged, the orientation stays a tag, and is not applied.
    tags = image.getexif()
    box = None
    if blend:
        # A JPEG decodes faster at a fraction of its size. Twice the target is enough for the filter.
        if draft := image.draft(None, (2 * size[0], 2 * size[1])):
            box = draft[1]
        if "transparency" in image.info and image.mode in ("L", "RGB"):  # a colour key cannot be blended
            image = image.convert(f"{image.mode}A")
        if image.mode in ("P", "PA"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if image.mode == "I;16B":
            image = image.convert("I").convert("I;16")
    small = image.resize(size, filters.LANCZOS if blend else filters.NEAREST, box)
    if "exif" not in small.info and tags.get(_ORIENTATION_TAG, 1) != 1:  # it came from XMP
        small.info["exif"] = tags.tobytes()
    return small
