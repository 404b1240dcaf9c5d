"""Antialiased resizing of 8-bit pixels by torch, in a way that is safe on the loader's threads."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
import time

import numpy as np
import torch
from numpy.typing import NDArray

from streamfmt.media.crops import Box, Size

Pixels = NDArray[np.uint8]  # [height, width, channels]
Extent = tuple[float, float]

# This affects only the calling thread. torch.set_num_threads would also reach the trainer's later threads.
_set_omp_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", lambda count: None)

_inside_torch: set[threading.Thread] = set()
_exiting = False


def resize(pixels: Pixels, box: Box, size: Size, extent: Extent) -> Pixels:
    """Return a box of the pixels at another size, by a bilinear filter as in Pillow and torchvision.

    `extent` is the box's height and width, less the part of its last row and column that does not belong.
    """
    if (box.height, box.width) == size:
        return pixels[box.slices]
    if box.height > size[0] and box.width < size[1]:  # torch widens first, which makes a tall, thin box huge
        pixels = resize(pixels, box, (size[0], box.width), extent)
        box, extent = Box(0, 0, size[0], box.width), (size[0], extent[1])
    thread = threading.current_thread()
    _inside_torch.add(thread)
    try:
        if _exiting and thread.daemon:
            raise RuntimeError("Python is exiting")
        return _interpolate(np.require(_rows_of(pixels, box, size), requirements=["C", "W"]), size, extent)
    finally:
        _inside_torch.discard(thread)


def _rows_of(pixels: Pixels, box: Box, size: Size) -> Pixels:
    """Return rows that begin with the box's.

    torch takes only contiguous rows. To save a copy they keep the picture's width where they can, and so run
    on into the next row, which the filter must not reach.
    """
    height, width, channels = pixels.shape
    reach = box.left + box.width + box.width // size[1] + 2
    # torch leaves a side alone that has the right length already.
    resized = size[1] not in (width, box.width)
    if not (pixels.flags.c_contiguous and resized and reach <= width and box.top + box.height < height):
        return pixels[box.slices]
    start = box.top * width + box.left
    return pixels.reshape(-1, channels)[start : start + box.height * width].reshape(-1, width, channels)


def _interpolate(pixels: Pixels, size: Size, extent: Extent) -> Pixels:
    """Return an array that holds no tensor, since even freeing one enters torch."""
    resized = np.empty((*size, pixels.shape[2]), np.uint8)
    # Both are channels-last, which has the fastest kernel.
    source, target = (torch.from_numpy(array).unsqueeze(0).permute(0, 3, 1, 2) for array in (pixels, resized))
    scales = size[0] / extent[0], size[1] / extent[1]
    threads = torch.get_num_threads()
    _set_omp_threads(1)
    try:
        # `interpolate` calls this, but takes no scales beside a size, and no output. torch 2.3 has it.
        torch.ops.aten._upsample_bilinear2d_aa.out(source, size, False, *scales, out=target)
    finally:
        _set_omp_threads(threads)
    return resized


@atexit.register
def _leave_torch() -> None:
    """Wait for the daemon threads, since one that is inside torch when Python exits aborts the process."""
    global _exiting
    _exiting = True
    while _inside_torch:
        time.sleep(0.001)


os.register_at_fork(after_in_child=_inside_torch.clear)
