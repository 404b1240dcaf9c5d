"""Which part of a picture is kept, by torchvision's arithmetic. Sizes are (height, width)."""

from __future__ import annotations

import math
from random import Random
from typing import Any, NamedTuple

from streamfmt.errors import OptionError
from streamfmt.options import check_int

Size = tuple[int, int]

#: The most pixels in a picture, and on one side of it. The first is Pillow's limit too.
MAX_PIXELS, MAX_SIDE = 178_956_970, 1 << 20

_RANDOM_TRIES = 10

# A centre crop is cut from the whole, resized picture, unless a thin one would grow to so many crops.
_MOST_CUT_AWAY = 16


class Box(NamedTuple):
    """A rectangle of a picture."""

    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """Its rows and its columns."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


def check_size(size: Any) -> Size:
    """Return `size=` as a pair. A number n means n × n."""
    sides = size if isinstance(size, list | tuple) else (size, size)
    if len(sides) != 2:
        raise OptionError(f"size={size!r} is not allowed. Give a number, or (height, width).")
    height, width = (check_int("size", side, 1, MAX_SIDE) for side in sides)
    if height * width > MAX_PIXELS:
        raise OptionError(f"size={size!r} is not allowed. Give at most {MAX_PIXELS:,} pixels.")
    return height, width


def plan(
    whole: Size,
    size: Size | None,
    crop: str | None,
    random: Random,
    *,
    scale: tuple[float, float] = (0.08, 1),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    fraction: float = 1,
) -> tuple[Box, Size]:
    """Return the part of a picture that is resized, and to what size. The result is the `middle` of that."""
    everything = Box(0, 0, *whole)
    if size is None or crop is None:
        return everything, size or whole
    if crop == "random":
        return random_box(whole, scale, ratio, random), size
    # Cutting first would move the crop by a part of a pixel, which fine detail shows.
    scaled = covering(whole, size, fraction)
    if math.prod(scaled) <= max(math.prod(whole), _MOST_CUT_AWAY * math.prod(size)):
        return everything, scaled
    return center_box(whole, size, fraction), size


def middle(whole: Size, part: Size) -> Box:
    """Return the box of that size in the middle of a picture."""
    return Box(round((whole[0] - part[0]) / 2), round((whole[1] - part[1]) / 2), *part)


def covering(whole: Size, size: Size, fraction: float = 1) -> Size:
    """Return the smallest size with a picture's aspect ratio that covers `size / fraction`."""
    height, width = round(size[0] / fraction), round(size[1] / fraction)
    return max(height, width * whole[0] // whole[1]), max(width, height * whole[1] // whole[0])


def center_box(whole: Size, size: Size, fraction: float = 1) -> Box:
    """Return the part of a picture that is left when it is scaled to `covering` and cut to `size`."""
    height, width = (
        max(1, round(side * kept / scaled))
        for side, kept, scaled in zip(whole, size, covering(whole, size, fraction))
    )
    return middle(whole, (height, width))


def random_box(whole: Size, scale: tuple[float, float], ratio: tuple[float, float], random: Random) -> Box:
    """Return a random resized crop's box.

    Its share of the area is uniform in `scale`, and its width over its height log-uniform in `ratio`. If no
    such box is found to fit, it is the largest in the middle that has an allowed ratio.
    """
    rows, columns = whole
    for _ in range(_RANDOM_TRIES):
        area = rows * columns * random.uniform(*scale)
        aspect = math.exp(random.uniform(math.log(ratio[0]), math.log(ratio[1])))
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= rows and 0 < width <= columns:
            # Of Python's methods, only random() is promised to give the same numbers in every version.
            top, left = (int(random.random() * (room + 1)) for room in (rows - height, columns - width))
            return Box(top, left, height, width)
    height, width = min(rows, round(columns / ratio[0])), min(columns, round(rows * ratio[1]))
    return middle(whole, (max(1, height), max(1, width)))
