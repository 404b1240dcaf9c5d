"""Opens a sound or video file with FFmpeg, which may read that file and nothing else."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import Any, BinaryIO, NoReturn

from streamfmt.errors import InputError, import_extra

#: The most pixels that a video's frame may have. 8K has half as many.
MAX_FRAME_PIXELS = 1 << 26

# Each of these holds its own data. Playlists, concat scripts and the like name other files.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,apng,asf,au,avi,caf,eac3,flac,gif,h264,hevc,ivf,m4v,matroska,mov,mp3,mpegts,"
    "mpegvideo,mxf,nistsphere,nut,obu,ogg,tta,w64,wav,wv,yuv4mpegpipe"
)
# These list no streams in a header, so no limit reaches the decoders that FFmpeg tries on opening them.
_HEADERLESS_FORMATS = "flv,mpeg"

_OPTIONS = {"protocol_whitelist": "none", "probesize": str(1 << 20)}

# A writer that cannot seek puts a size of at least this much in a RIFF header.
_UNKNOWN_RIFF_SIZE = 0x7F000000
# Some count the header itself, or a chunk's padding.
_RIFF_SLACK_BYTES = 64


def import_av() -> Any:
    """Return PyAV, or say how to install it."""
    return import_extra("av", "media", "Decoding audio and video")


class GuardedFile:
    """A file for FFmpeg, which would take a failed read for damage. Its error is kept for the caller."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: BaseException | None = None
        self.size = file.seek(0, io.SEEK_END)

    def read(self, size: int) -> bytes:
        if self._error is None:
            try:
                return self._file.read(size)
            except BaseException as error:  # noqa: BLE001 - no error can pass through FFmpeg, not even Ctrl-C
                self._error = error
        return b""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (ValueError, OverflowError):  # a damaged file can name any place
            return -1

    def tell(self) -> int:
        return self._file.tell()

    def check(self) -> None:
        """Raise the error of a read that failed, if one has."""
        if self._error is not None:
            raise self._error from self._error.__cause__

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        """Turn FFmpeg's errors into InputError. A failed read is raised in place of whatever came of it."""
        try:
            yield
        except import_av().FFmpegError as error:
            raise damaged(error.strerror) from error
        finally:
            self.check()


def open_container(file: GuardedFile) -> Any:
    """Return PyAV's container for a file, at its start."""
    av = import_av()
    _check_riff_size(file)
    for formats, limits in ((_FORMATS, {}), (_HEADERLESS_FORMATS, {"codec_whitelist": "none"})):
        file.seek(0)
        try:
            return av.open(
                file,
                "r",
                options={"max_pixels": str(MAX_FRAME_PIXELS), "threads": "1"},
                container_options={**_OPTIONS, **limits, "format_whitelist": formats},
                metadata_errors="replace",
                io_open=_refuse,
            )
        except av.FFmpegError:
            file.check()
    raise InputError(
        f"its {file.size:,} bytes are no sound or video file, or its header is damaged or missing. "
        "A playlist is not followed: store the file that it names."
    )


def damaged(fault: object) -> InputError:
    """Return the error for a file that cannot be decoded."""
    return InputError(f'the file is damaged ({fault}). Replace it, or give the loader on_error="skip".')


def _check_riff_size(file: GuardedFile) -> None:
    """Refuse a WAV or AVI file that is cut short, which FFmpeg would take for a shorter one."""
    file.seek(0)
    head = file.read(8)
    declared = int.from_bytes(head[4:], "little")
    if head.startswith(b"RIFF") and file.size + _RIFF_SLACK_BYTES < declared < _UNKNOWN_RIFF_SIZE:
        raise damaged(f"it is cut short, at {file.size:,} of {declared + 8:,} bytes")


def _refuse(url: str, *_: object) -> NoReturn:
    raise InputError(f"it names another file, {url!r:.200}, which a decoder does not open.")
