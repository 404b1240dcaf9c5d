"""convert --format videos."""

import io
from pathlib import Path

import av
import numpy as np
import pytest

from tests.support.raw_input import advice, convert, put, refusal, samples


def film(name, **options):
    """Return a second of noise, as the file that the name's extension stands for."""
    with av.open(str(put(Path(name), b"")), "w", options=options) as container:
        stream = container.add_stream("mpeg4", 24, width=32, height=32)
        for pixels in np.random.default_rng(0).integers(0, 256, (24, 32, 32, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return Path(name).read_bytes()


def test_videos_keep_the_column_data_unless_the_format_is_given():
    run, sit = film("clips/run/a.mp4"), film("clips/sit/b.MKV")
    put(Path("clips/run/a.txt"), "a runner")
    told = convert("clips", "plain").stderr
    assert [sample["data"] for sample in samples("plain")] == [run, sit]
    put(Path("clips/poster.pdf"), "x")
    convert("clips", "out", *advice(told, "--format"))
    assert samples() == [
        {"video": run, "label": 0, "text": "a runner", "path": "run/a.mp4"},
        {"video": sit, "label": 1, "text": None, "path": "sit/b.MKV"},
    ]


def sound():
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        frame.rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@pytest.mark.parametrize("manifest", [False, True])
def test_a_file_that_is_no_whole_video_is_a_bad_record(manifest):
    whole = film("clips/whole.mp4", movflags="faststart")
    bad = {"cut.mp4": whole[: len(whole) // 2], "page.mp4": b"<html>", "empty.mp4": b"", "sound.mp4": sound()}
    for name, data in bad.items():
        put(Path("clips", name), data)
    if manifest:
        put(Path("clips/metadata.csv"), "\n".join(["file_name", "whole.mp4", *bad]))
    told = refusal("clips", "out", "--format=videos")
    assert "cut.mp4: the file is damaged" in told
    assert "loader" not in told
    skipped = convert("clips", "out", "--format=videos", "--on-error=skip").stderr
    assert all(name in skipped for name in bad)
    assert [sample["video"] for sample in samples()] == [whole]
