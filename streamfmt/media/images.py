"""DecodeImage: a stored image as a tensor, cropped, resized and flipped."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from random import Random
from typing import Any

from numpy.typing import NDArray

from streamfmt.errors import OptionError
from streamfmt.media import crops
from streamfmt.media.crops import Box
from streamfmt.media.decoder import Decoder
from streamfmt.media.orientation import turned, turned_size
from streamfmt.media.pictures import Picture, simplejpeg
from streamfmt.media.resizing import Pixels, resize
from streamfmt.options import check_choice, check_flag

# How many times the pixels of its result, on each side, a JPEG file keeps when it is shrunk while decoding.
# A crop that is not random is for evaluation, where it should be what other libraries give.
_RANDOM_MARGIN, _FIXED_MARGIN = 1, 2


class DecodeImage(Decoder):
    """Decodes a column of images to uint8 [C, H, W]. With a `size`, a batch of them is one tensor.

    >>> ds = sf.StreamingDataset(url, decode={"image": sf.DecodeImage(224, crop="random", flip=True)})

    Args:
        size: A number n for n × n, or (height, width). Resizing is antialiased. None keeps each image's own.
        crop: "random" for torchvision's random resized crop. "center" scales the shorter side to
            `size / crop_fraction` and cuts the middle. None scales the whole image, whatever its shape.
        flip: Mirror half of the images, at random.
        mode: "RGB", "L" for one grey channel, or "RGBA".
        scale: The least and the most of the image's area that a random crop keeps.
        ratio: The least and the most of a random crop's width over its height.
        crop_fraction: The part of the shorter side that a centre crop keeps.
        upright: First turn the image as its EXIF orientation says.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        *,
        crop: str | None = None,
        flip: bool = False,
        mode: str = "RGB",
        scale: Sequence[float] = (0.08, 1),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        crop_fraction: float = 1,
        upright: bool = False,
    ) -> None:
        self._size = None if size is None else crops.check_size(size)
        self._crop = check_choice("crop", crop, (None, "center", "random"))
        self._flip, self._upright = check_flag("flip", flip), check_flag("upright", upright)
        self._mode = check_choice("mode", mode, ("RGB", "L", "RGBA"))
        self._scale, self._ratio = _check_range("scale", scale), _check_range("ratio", ratio)
        if crop is not None and size is None:
            raise OptionError(f"crop={crop!r} needs a size. Give one, as in DecodeImage(224, crop={crop!r}).")
        if self._scale[0] > 1:
            raise OptionError(f"scale={scale!r} is not allowed. Give shares of the area, such as (0.08, 1).")
        if not (_is_positive(crop_fraction) and crop_fraction <= 1):
            raise OptionError(f"crop_fraction={crop_fraction!r} is not allowed. Give over 0 and up to 1.")
        self._crop_fraction = float(crop_fraction)
        self.shape = None if self._size is None else (len(mode), *self._size)
        simplejpeg()

    def __repr__(self) -> str:
        return f"<DecodeImage to {self._mode}, size={self._size}, crop={self._crop!r}, flip={self._flip}>"

    def decode(self, value: Any, random: Random, out: NDArray[Any] | None = None) -> NDArray[Any]:
        # It is drawn first and always, so that the crop does not depend on `flip`.
        mirrored = random.random() < 0.5 and self._flip
        pixels = self._resized(Picture(value), random)
        planes = pixels[:, :: -1 if mirrored else 1, : len(self._mode)].transpose(2, 0, 1)
        if out is None:
            return planes.copy()
        out[...] = planes
        return out

    def _resized(self, picture: Picture, random: Random) -> Pixels:
        orientation = picture.orientation if self._upright else 1
        whole = turned_size(picture.size, orientation)
        box, size = crops.plan(
            whole,
            self._size,
            self._crop,
            random,
            scale=self._scale,
            ratio=self._ratio,
            fraction=self._crop_fraction,
        )
        margin = _RANDOM_MARGIN if self._crop == "random" else _FIXED_MARGIN
        surplus = min(box.height / size[0], box.width / size[1])
        pixels, shrink = picture.pixels(
            self._mode,
            next((factor for factor in (8, 4, 2) if factor * margin <= surplus), 1),
            box.top + box.height if orientation == 1 else picture.size[0],
            rough=surplus > margin,
        )
        extent = box.height / shrink, box.width / shrink
        shrunk = Box(box.top // shrink, box.left // shrink, *map(math.ceil, extent))
        resized = resize(turned(pixels, orientation), shrunk, size, extent)
        return resized[crops.middle(size, self._size or size).slices]


def _is_positive(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def _check_range(name: str, value: Any) -> tuple[float, float]:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    if not (is_pair and all(map(_is_positive, value)) and value[0] <= value[1]):
        raise OptionError(f"{name}={value!r} is not allowed. Give two numbers over 0, the smaller first.")
    return float(value[0]), float(value[1])
