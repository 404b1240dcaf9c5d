"""The decoder of sound files."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterator
from fractions import Fraction
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import InputError, OptionError
from streamfmt.media.containers import damaged, import_av
from streamfmt.media.decoder import Decoder
from streamfmt.media.tracks import CLIPS, Track, clip_start, open_track
from streamfmt.options import check_choice, check_flag, check_int

#: [channels, samples]
Sound = NDArray[np.float32]

#: The most samples that one result may have, over all its channels: 1 GiB.
MAX_SOUND_SAMPLES = 1 << 28
MAX_RATE = 1 << 20

# After a seek, a codec's output depends for a while on what it has not seen. A resampler's does likewise.
_LEAD_SECONDS = Fraction(1, 2)

_RUN_SAMPLES = 1 << 14


class DecodeAudio(Decoder):
    """Decodes a sound file, or the sound of a video, to float32 [samples] or [channels, samples].

    >>> ds = sf.StreamingDataset(url, decode={"audio": sf.DecodeAudio(16_000, seconds=4, clip="random")})

    Args:
        rate: Resample to this many samples a second. By default each file keeps its own.
        mono: Take the mean of the channels.
        seconds: Give a clip of this length. A shorter sound is filled with zeros at its end.
        clip: Where that clip lies: "start", "center" or "random".
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self, rate: int | None = None, *, mono: bool = True, seconds: float | None = None, clip: str = "start"
    ) -> None:
        self._rate = None if rate is None else check_int("rate", rate, 1, MAX_RATE)
        self._mono = check_flag("mono", mono)
        self._seconds = None if seconds is None else _check_seconds(seconds, self._rate or 1)
        self._clip = check_choice("clip", clip, CLIPS)
        if seconds is None and clip != "start":
            raise OptionError(f"clip={clip!r} needs the clip's length. Give seconds= too.")
        self.takes_file = seconds is not None
        if self._rate and self._seconds and self._mono:
            self.shape = (_samples_in(self._seconds, self._rate),)
        import_av()

    def __repr__(self) -> str:
        return f"DecodeAudio({self._rate}, mono={self._mono}, seconds={self._seconds}, clip={self._clip!r})"

    def decode(self, value: Any, random: Random, out: NDArray[Any] | None = None) -> NDArray[np.float32]:
        with open_track(value, "audio") as track:
            if not 0 < track.rate <= MAX_RATE:
                raise damaged(f"it claims {int(track.rate):,} samples a second")
            rate = self._rate or int(track.rate)
            if self._seconds is None:
                sound = self._decode_whole(track, rate)
            else:
                sound = self._decode_clip(track, rate, _samples_in(self._seconds, rate), random.random())
        return sound[0] if self._mono else sound

    def _decode_whole(self, track: Track, rate: int) -> Sound:
        channels, pieces, samples = self._channels(track), [], 0
        _check_size(channels * track.declared_seconds * rate)
        for piece in self._pieces(track, rate, 0):
            samples += piece.size
            _check_size(samples)
            pieces.append(piece)
        return np.concatenate(pieces, axis=1)

    def _decode_clip(self, track: Track, rate: int, count: int, draw: float) -> Sound:
        """Return `count` samples, padded with zeros. `draw`, in [0, 1), places a random clip."""
        channels = self._channels(track)
        _check_size(channels * count)
        length = 0 if self._clip == "start" else math.ceil(track.length() * rate / track.rate)
        while True:
            start = clip_start(self._clip, draw, length - count)
            sound = np.zeros((channels, count), np.float32)
            # Resampling begins at a time that both rates have a sample at, as it does for the whole sound.
            period = (rate / track.rate).numerator
            end = max(0, start - math.ceil(_LEAD_SECONDS * rate)) // period * period
            for piece in self._pieces(track, rate, int(end * track.rate / rate)):
                overlap = piece[:, max(0, start - end) : start + count - end]
                offset = max(0, end - start)
                sound[:, offset : offset + overlap.shape[1]] = overlap
                end += piece.shape[1]
                if end >= start + count:
                    return sound
            if start == 0:
                return sound
            length = end  # the header claimed more than there is

    def _channels(self, track: Track) -> int:
        return 1 if self._mono else int(track.first.layout.nb_channels)

    def _pieces(self, track: Track, rate: int, start: int) -> Iterator[Sound]:
        """Yield the sound at `rate`, in pieces, from the file's sample `start` on."""
        pieces = self._stored_pieces(track, start)
        return pieces if rate == track.rate else _resampled(pieces, int(track.rate), rate)

    def _stored_pieces(self, track: Track, start: int) -> Iterator[Sound]:
        """Yield the sound at its own rate, in pieces of at most a second."""
        second = int(track.rate)
        for place, frames in _runs(track, start):
            piece = _as_floats(frames)[:, max(0, start - place) :]
            if self._mono and len(piece) > 1:
                piece = piece.sum(axis=0, keepdims=True) / np.float32(len(piece))
            if frames[0].sample_rate != second or len(piece) != self._channels(track):
                raise InputError("the sound's rate or its channels change in mid-file. Encode it anew.")
            for first in range(0, piece.shape[1], second):
                yield piece[:, first : first + second]


def _runs(track: Track, start: int) -> Iterator[tuple[int, list[Any]]]:
    """Yield the frames from `start` on in runs that can be converted together, each with its place."""

    def run_key(placed: tuple[int, Any]) -> tuple[Any, ...]:
        place, frame = placed
        return place // _RUN_SAMPLES, frame.sample_rate, frame.format.name, frame.layout.nb_channels

    wanted = ((place, frame) for place, frame in track.frames(start) if place + frame.samples > start)
    for _, run in itertools.groupby(wanted, run_key):
        places, frames = zip(*run)
        yield places[0], list(frames)


def _as_floats(frames: list[Any]) -> Sound:
    """Return the samples of some frames, with integers scaled to [-1, 1)."""
    samples = np.concatenate([frame.to_ndarray() for frame in frames], axis=1)
    if not frames[0].format.is_planar:
        samples = samples.reshape(-1, frames[0].layout.nb_channels).T
    floats: Sound = samples.astype(np.float32, order="C", copy=False)
    if samples.dtype.kind == "f":
        return floats
    floats *= np.float32(2.0 ** (1 - 8 * samples.itemsize))
    return floats - np.float32(1) if samples.dtype.kind == "u" else floats


def _resampled(pieces: Iterator[Sound], source: int, rate: int) -> Iterator[Sound]:
    """Yield a sound at another rate. Of n samples it makes exactly ceil(n * rate / source)."""
    av = import_av()
    resamplers: list[Any] = []
    samples_in = samples_out = 0

    def convert(piece: Sound) -> Sound:
        # One for each channel, since FFmpeg would want to know what the channels mean.
        if not resamplers:
            resamplers.extend(av.AudioResampler("flt", "mono", rate, threads=1) for _ in piece)
        rows = []
        for resampler, channel in zip(resamplers, piece):
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channel)[None], "flt", "mono")
            frame.sample_rate = source
            converted = [output.to_ndarray()[0] for output in resampler.resample(frame)]
            rows.append(np.concatenate([np.zeros(0, np.float32), *converted]))
        return np.stack(rows)

    for piece in pieces:
        samples_in += piece.shape[1]
        converted = convert(piece)
        samples_out += converted.shape[1]
        yield converted
    # Silence pushes the last samples out. Flushing would lose a sound that is shorter than the filter.
    while (missing := -(-samples_in * rate // source) - samples_out) > 0:
        converted = convert(np.zeros((len(resamplers), -(-source // 50)), np.float32))[:, :missing]
        samples_out += converted.shape[1]
        yield converted


def _samples_in(seconds: float, rate: int) -> int:
    return max(1, round(seconds * rate))


def _check_seconds(seconds: Any, rate: int) -> float:
    most = MAX_SOUND_SAMPLES // rate
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not 0 < float(seconds) <= most:
        raise OptionError(f"seconds={seconds!r} is not allowed. Give a number above 0, up to {most:,}.")
    return float(seconds)


def _check_size(samples: float | Fraction) -> None:
    if samples > MAX_SOUND_SAMPLES:
        raise InputError(
            f"the sound is past the limit of {MAX_SOUND_SAMPLES:,} samples. Take a clip with seconds=, or "
            "give a lower rate."
        )
