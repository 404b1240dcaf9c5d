"""The sound or the pictures of a file: decoded from any place, and cut into a clip."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, Literal

from streamfmt.errors import InputError
from streamfmt.media.containers import MAX_FRAME_PIXELS, GuardedFile, damaged, import_av, open_container
from streamfmt.media.seekable import as_file

CLIPS = ("start", "center", "random")

# The headers of these formats give a true duration. Others leave it to a guess from the bit rate or the end.
_TIMED_FORMATS = ("flac", "matroska", "mov")
# Sound files of these formats often end in a tag or in stray bytes, which do not decode.
_LOOSE_FORMATS = ("mp3", "wav")

_CLOCK = re.compile(r"(\d{1,6}):(\d\d):(\d\d(?:\.\d{1,9})?)", re.ASCII)

# A file of up to this size is read whole anyway, so its frames are counted and no header is trusted.
_COUNTED_BYTES = 2 << 20


class Track:
    """A file's first stream of one kind. Its places count frames of a video, or samples of a sound."""

    def __init__(self, file: GuardedFile, kind: Literal["audio", "video"]) -> None:
        self._file, self._kind, self._av = file, kind, import_av()
        self._container: Any = None
        #: The timestamps of a video's frames, in order, if they have been counted.
        self._times: list[int] | None = None
        self._open()
        self._unread: Iterator[Any] | None = self._decoded(self._packets())
        #: The first frame, which knows more than the header: a sound's true rate, and where time starts.
        self.first: Any = next(self._unread, None)
        if self.first is None:
            raise self._undecodable(f"its {kind} stream is empty")
        #: Frames or samples a second.
        self.rate = Fraction(
            self.first.sample_rate
            if kind == "audio"
            else self._stream.average_rate or self._stream.guessed_rate or 0
        )
        #: What the header says, or FFmpeg guesses. It is 0 if neither knows.
        self.declared_seconds = self._declared_seconds()

    def close(self) -> None:
        """Free FFmpeg's memory."""
        self._unread = None
        self._container.close()

    def length(self) -> int:
        """Return the number of frames or samples. It may rest on a header that is wrong."""
        counted = self._kind == "video" and self._file.size <= _COUNTED_BYTES
        if self.declared_seconds > 0 and self.rate and not counted:
            return round(self.declared_seconds * self.rate)
        packets = self._scan_packets()
        if self._kind == "audio":
            return round(sum(duration for _, duration in packets) * self._time_base * self.rate)
        self._times = sorted(time for time, _ in packets if time is not None)
        return len(packets)

    def frames(self, start: int) -> Iterator[tuple[int, Any]]:
        """Yield PyAV's frames with their places, from one at or before `start` to the end."""
        place, frames = self._seek(start) or (0, self._from_start())
        for frame in frames:
            if frame.is_corrupt:
                raise damaged("a frame does not decode")
            yield place, frame
            place += frame.samples if self._kind == "audio" else 1

    def _open(self) -> None:
        if self._container is not None:
            self.close()
        self._container = open_container(self._file)
        #: The names of the file's format and of the stream's codec.
        self.format: str = self._container.format.name.partition(",")[0]
        cover = self._av.stream.Disposition.attached_pic
        streams = [
            stream
            for stream in getattr(self._container.streams, self._kind)
            if cover not in stream.disposition
        ]
        if not streams:
            raise InputError(f"the file has no {self._kind} stream.")
        self._stream, codec = streams[0], streams[0].codec_context
        if codec is None:
            raise InputError(
                f"FFmpeg has no decoder for the file's {self._kind}. Encode it in a common codec."
            )
        self._time_base: Fraction = self._stream.time_base
        self.codec: str = codec.codec.canonical_name
        codec.thread_count = 1
        codec.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        if self.codec == "flac":
            codec.options["err_detect"] = "crccheck+explode"

    def _declared_seconds(self) -> Fraction:
        if self._stream.duration:
            return Fraction(self._stream.duration) * self._time_base
        # Matroska's own duration is that of its longest stream. A tag may say where this one ends.
        if clock := _CLOCK.fullmatch(self._stream.metadata.get("DURATION", "")):
            end = 3600 * int(clock[1]) + 60 * int(clock[2]) + Fraction(clock[3])
            return end - Fraction(self.first.pts or 0) * self._time_base
        return Fraction(self._container.duration or 0, self._av.time_base)

    def _scan_packets(self) -> list[tuple[int | None, int]]:
        """Read the file through, without decoding it. Return each packet's timestamp and duration."""
        self._open()
        return [(packet.pts, packet.duration or 0) for packet in self._packets() if not packet.is_discard]

    def _from_start(self) -> Iterator[Any]:
        unread, self._unread = self._unread, None
        if unread is not None:
            return itertools.chain([self.first], unread)
        self._open()  # a seek to the start need not give what the start gave
        return self._decoded(self._packets())

    def _seek(self, start: int) -> tuple[int, Iterator[Any]] | None:
        """Return a keyframe's place, at or before `start`, and the frames from it, if a seek finds one."""
        # A seek may land too late: in a format with no index, or where frames are stored out of order.
        back = 0
        while start > back and (time := self._time_of(start - back)) is not None:
            self._unread = None
            try:
                self._container.seek(time, stream=self._stream)
            except self._av.FFmpegError:
                return None
            packets = itertools.dropwhile(
                lambda packet: not packet.is_keyframe, self._packets(after_seek=True)
            )
            key = next(packets, None)
            if key is not None and key.pts is not None:
                frames = self._decoded(itertools.chain([key], packets))
                # Frames that are shown before their keyframe may need pictures from before the seek.
                first = next((frame for frame in frames if frame.pts is None or frame.pts >= key.pts), None)
                if first is not None and first.pts is not None and 0 < self._place_of(first.pts) <= start:
                    return self._place_of(first.pts), itertools.chain([first], frames)
                if first is not None and first.pts == self.first.pts:
                    return 0, itertools.chain([first], frames)
            back = max(4 * back, 1, int(self.rate / 8))
        return None

    def _time_of(self, place: int) -> int | None:
        """Return the timestamp of a place, or None if the file has none to seek by."""
        if self.first.pts is None or self._times == []:
            return None
        if self._times:
            return self._times[min(place, len(self._times) - 1)]
        return min(self.first.pts + int(place / self.rate / self._time_base), 1 << 62)

    def _place_of(self, time: int) -> int:
        if self._times:
            return bisect.bisect_left(self._times, time)
        return round(Fraction(time - self.first.pts) * self._time_base * self.rate)

    def _packets(self, *, after_seek: bool = False) -> Iterator[Any]:
        """Yield the stream's packets from where the file stands. If it ends too early, that is an error."""
        ends: dict[Any, int] = {}
        count = 0
        for packet in self._container.demux():
            if packet.pts is not None:
                ends[packet.stream] = max(ends.get(packet.stream, 0), packet.pts + (packet.duration or 0))
            if packet.stream is self._stream and packet.size:
                if packet.is_corrupt and self.format not in _LOOSE_FORMATS:
                    raise damaged("it is cut short, or has a gap")
                count += 1
                yield packet
        self._file.check()
        # An MP3 that states its encoder's delay states its length too.
        timed = self.format in _TIMED_FORMATS or (self.format == "mp3" and self._stream.start_time)
        if not timed or not self._container.duration:
            return
        declared = self._container.duration / self._av.time_base
        found = float(max((end * stream.time_base for stream, end in ends.items()), default=0))
        # The last packet may not say how long it lasts.
        if declared - found <= min(1, declared / 10) + (0 if after_seek else declared / max(count, 2)):
            return
        if not after_seek:
            raise damaged(f"it is cut short, at {found:.1f} of {declared:.1f} seconds")
        # A packet that lasts to the end, such as a subtitle, may lie before the seek. A full scan decides.
        self._scan_packets()

    def _decoded(self, packets: Iterator[Any]) -> Iterator[Any]:
        codec = self._stream.codec_context
        for packet in itertools.chain(packets, [None]):  # None has the codec give what it holds back
            try:
                yield from codec.decode(packet)
            except self._av.FFmpegError as error:
                if self.format not in _LOOSE_FORMATS or next(packets, None) is not None:
                    raise self._undecodable(error.strerror) from error

    def _undecodable(self, fault: object) -> InputError:
        """Return the error for a stream that gives no frame. FFmpeg forgets a size past the limit."""
        codec = self._stream.codec_context
        if self._kind == "video" and not 0 < codec.width * codec.height <= MAX_FRAME_PIXELS:
            return InputError(
                f"the video's frames are past the limit of {MAX_FRAME_PIXELS:,} pixels, or its header is "
                "damaged. Make it smaller, or replace it."
            )
        return damaged(fault)


@contextlib.contextmanager
def open_track(value: Any, kind: Literal["audio", "video"]) -> Iterator[Track]:
    """Yield the sound or the pictures of a value. Inside, any fault of the file is an InputError."""
    file = GuardedFile(as_file(value))
    with file.decoding(), contextlib.closing(Track(file, kind)) as track:
        yield track


def clip_start(clip: str, draw: float, spare: int) -> int:
    """Return where a clip starts, if the track is longer than it by `spare`. `draw` lies in [0, 1)."""
    if clip == "start" or spare <= 0:
        return 0
    return spare // 2 if clip == "center" else int(draw * (spare + 1))
