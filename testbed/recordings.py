"""Sound and video files that tests make, and what decoding them from the start gives."""

import io
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

SOUND_CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "ogg": "libopus", "mp4": "aac"}


def tone(hertz, seconds, rate, rise=0):
    """Return a sine, whose pitch rises by `rise` hertz a second."""
    times = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * (hertz + rise * times / 2) * times)).astype(np.float32)


def pitch(sound, rate):
    return np.abs(np.fft.rfft(sound)).argmax() * rate / len(sound)


def sound_file(samples, rate, container="wav", codec=None, options=None):
    """Return the file of [samples] or [channels, samples]."""
    samples, file = np.atleast_2d(samples), io.BytesIO()
    with av.open(file, "w", container, options=options) as output:
        _add_sound(output, codec or SOUND_CODECS[container], samples, rate)()
    return file.getvalue()


def video_file(
    count,
    size=(32, 48),
    container="mp4",
    codec="libx264",
    *,
    muxing=None,
    coding=None,
    times=None,
    noise=0,
    sound=0,
    turn=None,
):
    """Return a video of 25 frames a second, no two of which are alike, with a keyframe every 10.

    `times` places the frames, in 25ths of a second. `sound` adds a tone of so many seconds. `turn` is
    the degrees anticlockwise by which it is to be shown, and whether mirrored after that.
    """
    with tempfile.NamedTemporaryFile() as file:  # to move an MP4's index, FFmpeg opens the file again
        with av.open(file.name, "w", container, options=muxing) as output:
            stream = output.add_stream(codec, 25, {**_CODING.get(codec, {}), **(coding or {})})
            stream.height, stream.width = size
            stream.pix_fmt, stream.thread_count = "rgb8" if codec == "gif" else "yuv420p", 1
            if turn:
                stream.set_display_rotation(turn[0], hflip=turn[1])
            write_sound = sound and _add_sound(output, "aac", tone(440, sound, 8000)[None], 8000)
            for pixels, time in zip(_pictures(count, size, noise), times or range(count)):
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                frame.pts, frame.time_base = time, Fraction(1, 25)
                output.mux(stream.encode(frame))
            output.mux(stream.encode(None))
            if write_sound:
                write_sound()
        return Path(file.name).read_bytes()


def enlarged(mp4):
    """Return the same MP4 with so much unused room at its end that it counts as a large file."""
    return mp4 + (3 << 20).to_bytes(4) + b"free" + bytes((3 << 20) - 8)


def all_frames(data):
    """Return [frames, 3, height, width]."""
    with av.open(io.BytesIO(data)) as container:
        frames = [frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)]
    return np.stack(frames).transpose(0, 3, 1, 2)


_CODING = {
    "libx264": {"preset": "ultrafast", "g": "10", "bf": "3", "b_strategy": "0", "b-pyramid": "normal"},
    "mpeg4": {"g": "10", "bf": "2"},
    "mpeg2video": {"g": "10", "bf": "2"},
    "libvpx": {"g": "10", "deadline": "realtime"},
}


def _pictures(count, size, noise):
    rows, columns = np.indices(size)
    random = np.random.default_rng(0)
    for number in range(count):
        planes = [3 * columns + 7 * number, 4 * rows + 3 * number, np.full(size, 5 * number)]
        pixels = np.abs(np.stack(planes, axis=2) % 510 - 255).astype(np.uint8)
        yield pixels ^ random.integers(noise, size=pixels.shape, dtype=np.uint8) if noise else pixels


def _add_sound(output, codec, samples, rate):
    """Add a stream, and return the function that writes it."""
    layout = {1: "mono", 2: "stereo", 8: "7.1"}[len(samples)]
    stream = output.add_stream(codec, rate, layout=layout)

    def write():
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])

    return write
