"""How stored pixels are turned to be shown, in EXIF's numbers. From 5 to 8, they are transposed."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.media.containers import import_av
from streamfmt.media.crops import Size

# By whether the pixels are transposed, and then whether their rows, and their columns, are reversed.
_ORIENTATIONS = {
    (False, False, False): 1,
    (False, False, True): 2,
    (False, True, True): 3,
    (False, True, False): 4,
    (True, False, False): 5,
    (True, False, True): 6,
    (True, True, True): 7,
    (True, True, False): 8,
}


def turned(pixels: NDArray[np.uint8], orientation: int) -> NDArray[np.uint8]:
    """Return a view of [height, width, channels] as they are to be shown."""
    if orientation > 4:
        pixels = pixels.transpose(1, 0, 2)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def turned_size(size: Size, orientation: int) -> Size:
    """Return the size at which a stored picture is shown, or the reverse."""
    return size[::-1] if orientation > 4 else size


def frame_orientation(frame: Any) -> int:
    """Return the orientation that is nearest to the display matrix of a video's frame."""
    try:
        # `frame.side_data` would keep the frame's pixels in a reference cycle.
        matrix = import_av().sidedata.sidedata.SideDataContainer(frame)["DISPLAYMATRIX"]
    except KeyError:
        return 1
    except ValueError:  # beside a kind of side data that it does not know, PyAV gives only the angle
        return (1, 8, 3, 6)[round(frame.rotation / 90) % 4]
    # The pixel at (x, y) is shown at (ax + cy, bx + dy).
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return _ORIENTATIONS[(True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)]
