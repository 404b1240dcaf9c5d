"""What a page shows of an image, a sound or a video: a thumbnail, a player, or the first frame."""

from __future__ import annotations

import contextlib
import io
from random import Random
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import CorruptDataError, InputError, MissingExtraError, StorageError, import_extra
from streamfmt.format.images import COMMON_FORMATS
from streamfmt.media.audio import DecodeAudio
from streamfmt.media.containers import import_av
from streamfmt.media.orientation import frame_orientation, turned
from streamfmt.media.tracks import open_track
from streamfmt.options import format_size
from streamfmt.viewer.markup import Markup, Preview, data_url, joined, note, tag

_THUMBNAIL_SIDE = 400
# A smaller image is enlarged by the browser, so its pixels are kept exact and shown as squares.
_TINY_SIDE = 128

# A sound of up to this size is put in the page as it is, if it is in a form that browsers play.
_WHOLE_SOUND_BYTES = 512 << 10
_BROWSER_MEDIA_TYPES = {
    ("wav", "pcm_s16le"): "audio/wav",
    ("flac", "flac"): "audio/flac",
    ("mp3", "mp3"): "audio/mpeg",
    ("ogg", "opus"): "audio/ogg",
    ("ogg", "vorbis"): "audio/ogg",
}
# Of any other sound, the page holds the beginning as MP3.
_EXCERPT_SECONDS, _EXCERPT_RATE, _EXCERPT_BITS = 30, 24_000, 48_000
_BARS = 120


def recognised(file: BinaryIO, size: int) -> Preview | None:
    """Return the preview of an image, video or sound file, or None if it does not decode as one.

    It raises MissingExtraError if a library that might have known the file is not installed.
    """
    missing = None
    for attempt in (_image, _video, _sound):
        file.seek(0)
        try:
            with contextlib.suppress(InputError):
                return attempt(file, size)
        except MissingExtraError as error:
            missing = missing or error
    if missing:
        raise missing
    return None


def picture(image: Any) -> Preview:
    """Return the preview of a PIL image."""
    return _picture(image, "image", image.mode)


def pixels(array: NDArray[np.uint8], heading: str) -> Preview | None:
    """Return the preview of [H, W], [C, H, W], [H, W, C] or a clip's [T, C, H, W], and else None."""
    if array.ndim == 4 and len(array):
        array = array[0]
    if array.ndim == 3 and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or min(array.shape[:2]) < 8:
        return None
    try:
        image = _pillow().fromarray(np.ascontiguousarray(array))
    except MissingExtraError:  # its shape is shown all the same
        return None
    measures: dict[str, float] = {"width": image.width, "height": image.height}
    return Preview(joined(_thumbnail(image), note(heading)), "array", measures, is_media=True)


def _image(file: BinaryIO, size: int) -> Preview:
    pillow = _pillow()
    pillow.init()
    try:
        image = pillow.open(file, formats=[name for name in COMMON_FORMATS if name in pillow.OPEN])
        return _picture(
            image, f"{image.format} image", f"{image.format} · {image.mode} · {format_size(size)}"
        )
    except (StorageError, CorruptDataError):
        raise
    except Exception as error:  # Pillow's decoders raise errors of many classes
        raise InputError(str(error)) from error


def _video(file: BinaryIO, size: int) -> Preview:
    with open_track(file, "video") as track:
        # PyAV keeps this thread's scaler. If that had threads, a forked worker would hang as it freed it.
        pixels = track.first.to_ndarray(format="rgb24", threads=1)
        image = _pillow().fromarray(turned(pixels, frame_orientation(track.first)))
        seconds = float(track.declared_seconds)
        facts = f"{track.codec} · {seconds:.1f} s · {float(track.rate):.4g} fps · {format_size(size)}"
    shown = _picture(image, "video", facts)
    return shown._replace(measures={**(shown.measures or {}), "seconds": seconds})


def _sound(file: BinaryIO, size: int) -> Preview:
    with open_track(file, "audio") as track:
        seconds, channels = float(track.declared_seconds), track.first.layout.nb_channels
    file.seek(0)
    media_type = _BROWSER_MEDIA_TYPES.get((track.format, track.codec)) if size <= _WHOLE_SOUND_BYTES else None
    data = file.read() if media_type else b""
    excerpt_seconds = min(seconds or _EXCERPT_SECONDS, _EXCERPT_SECONDS)
    excerpt = DecodeAudio(_EXCERPT_RATE, seconds=excerpt_seconds).decode(file, Random())
    source = data_url(media_type, data) if media_type else data_url("audio/mpeg", _as_mp3(excerpt))
    layout = {1: "mono", 2: "stereo"}.get(channels, f"{channels} channels")
    facts = f"{track.codec} · {seconds:.1f} s · {float(track.rate) / 1000:g} kHz · {layout}"
    if not media_type and seconds > excerpt_seconds:
        facts += f" · the first {excerpt_seconds} s play"
    markup = joined(_waveform(excerpt), tag("audio", controls="", src=source), note(facts))
    return Preview(markup, "sound", {"seconds": seconds, "rate": int(track.rate)}, is_media=True)


def _picture(image: Any, kind: str, facts: str) -> Preview:
    width, height = image.size
    markup = joined(_thumbnail(image) if width and height else "", note(f"{width} × {height} · {facts}"))
    return Preview(markup, kind, {"width": width, "height": height}, is_media=True)


def _thumbnail(image: Any) -> Markup:
    pillow, file = _pillow(), io.BytesIO()
    # A JPEG file then decodes at a fraction of its size.
    image.draft(None, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    if image.mode[0] in "IF":  # deep values, such as a depth map's, are spread over the greys
        values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
        image = pillow.fromarray(((values - values.min()) * 255 / (np.ptp(values) or 1)).astype(np.uint8))
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    tiny = max(image.size) <= _TINY_SIDE
    form = "png" if tiny or image.mode == "RGBA" else "jpeg"
    image.save(file, form, quality=85, icc_profile=None)
    return tag(
        "img", src=data_url(f"image/{form}", file.getvalue()), alt="", class_="sf-tiny" if tiny else ""
    )


def _waveform(sound: NDArray[np.float32]) -> Markup:
    peaks = np.array([part.max(initial=0) for part in np.array_split(np.nan_to_num(np.abs(sound)), _BARS)])
    heights = np.maximum(1, 46 * peaks / max(peaks.max(), 0.01)).round().astype(int).tolist()
    bars = "".join(f"M{place}.5 {50 - height}v{2 * height}" for place, height in enumerate(heights))
    path = tag("path", d=bars, stroke_width=0.6)
    return tag("svg", path, viewBox=f"0 0 {_BARS} 100", preserveAspectRatio="none")


def _as_mp3(sound: NDArray[np.float32]) -> bytes:
    av, file = import_av(), io.BytesIO()
    with av.open(file, "w", "mp3") as output:
        stream = output.add_stream("mp3", _EXCERPT_RATE, layout="mono", bit_rate=_EXCERPT_BITS)
        frame = av.AudioFrame.from_ndarray(np.nan_to_num(sound).clip(-1, 1)[None], "fltp", "mono")
        frame.sample_rate = _EXCERPT_RATE
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def _pillow() -> Any:
    return import_extra("PIL.Image", "images", "Showing images")
