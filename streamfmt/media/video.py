"""The decoder of video files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import OptionError
from streamfmt.media import crops
from streamfmt.media.containers import import_av
from streamfmt.media.decoder import Decoder
from streamfmt.media.orientation import frame_orientation, turned, turned_size
from streamfmt.media.resizing import resize
from streamfmt.media.tracks import CLIPS, Track, clip_start, open_track
from streamfmt.options import check_choice, check_int


class DecodeVideo(Decoder):
    """Decodes a clip of each video to uint8 [T, 3, H, W]. Of a large file, only that part is fetched.

    A video that its file says to turn, as a phone's does, comes upright.

    >>> ds = sf.StreamingDataset(url, decode={"video": sf.DecodeVideo(16, stride=2, size=224, clip="random")})

    Args:
        frames: The frames in a clip. Where a video is too short, its last frame is repeated.
        stride: Take every so-many-th frame.
        size: A number n for n × n, or (height, width). With one, a batch of clips is one tensor.
        crop: "center", "random" or None, as for `DecodeImage`. All frames of a clip get the same crop.
        clip: Where the clip lies: "start", "center" or "random".
    """

    takes_file = True

    def __init__(
        self,
        frames: int,
        *,
        stride: int = 1,
        size: int | Sequence[int] | None = None,
        crop: str | None = "center",
        clip: str = "center",
    ) -> None:
        self._frames, self._stride = check_int("frames", frames, 1), check_int("stride", stride, 1)
        self._size = None if size is None else crops.check_size(size)
        self._crop = check_choice("crop", crop, ("center", "random", None))
        self._clip = check_choice("clip", clip, CLIPS)
        if crop == "random" and size is None:
            raise OptionError("crop='random' needs a size. Give one, such as size=224.")
        self.shape = None if self._size is None else (self._frames, 3, *self._size)
        import_av()

    def __repr__(self) -> str:
        return (
            f"DecodeVideo({self._frames}, stride={self._stride}, size={self._size}, crop={self._crop!r}, "
            f"clip={self._clip!r})"
        )

    def decode(self, value: Any, random: Random, out: NDArray[Any] | None = None) -> NDArray[np.uint8]:
        draw = random.random()  # first, so that the clip does not depend on the crop
        with open_track(value, "video") as track:
            height, width = whole = track.first.height, track.first.width
            # Frames are turned last, when they are small.
            orientation = frame_orientation(track.first)
            size = whole if self._size is None else turned_size(self._size, orientation)
            box, scaled = crops.plan(whole, size, self._crop, random)
            kept = crops.middle(turned_size(scaled, orientation), turned_size(size, orientation))
            clip = np.empty((self._frames, 3, kept.height, kept.width), np.uint8) if out is None else out
            reformatter = import_av().video.reformatter.VideoReformatter()
            for places, frame in self._clip_frames(track, draw):
                # A video may change its size midway, so every frame is scaled to the size of the first.
                pixels = reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
                resized = resize(pixels, box, scaled, (box.height, box.width))
                clip[places] = turned(resized, orientation)[kept.slices].transpose(2, 0, 1)
        return clip

    def _clip_frames(self, track: Track, draw: float) -> Iterator[tuple[int | slice, Any]]:
        """Yield frames with their places in the clip. If the video ends too soon, the clip is begun anew."""
        span = (self._frames - 1) * self._stride + 1
        length = 0 if self._clip == "start" else track.length()
        while True:
            start, end, frame = clip_start(self._clip, draw, length - span), 0, None
            for place, frame in track.frames(start):
                end = place + 1
                if place >= start and (place - start) % self._stride == 0:
                    yield (place - start) // self._stride, frame
                if end == start + span:
                    return
            if start == 0:
                yield slice(-(-end // self._stride), None), frame
                return
            length = end  # the header claimed more than there is
