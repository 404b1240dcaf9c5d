"""What 16 frames of one long video on MinIO cost: `python -m benchmarks.video_clip`.

The video is H.264 with B-frames and a keyframe every two seconds, with its MP4 index at either end. Each clip
is read with no cache, and is compared with the frames that decoding the file from its start gives.
"""

from __future__ import annotations

import io
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import av
import click
import torch
import xxhash

import streamfmt as sf
from benchmarks.markdown import megabytes, milliseconds, table
from testbed.proxy import Proxy
from testbed.recordings import video_file
from testbed.servers import S3Server

FRAMES, CLIPS = 16, 10
SIZE, BYTES_A_FRAME = (240, 320), 20_000


def frame_hashes(video: bytes) -> list[int]:
    with av.open(io.BytesIO(video)) as container:
        frames = (frame.to_ndarray(format="rgb24").transpose(2, 0, 1) for frame in container.decode(video=0))
        return [xxhash.xxh3_64_intdigest(frame.tobytes()) for frame in frames]


def measure(server: S3Server, video: bytes) -> list[str]:
    """Return the video's size, the most download and memory of some random clips, and their median time."""
    place, hashes = server.place(), frame_hashes(video)
    with sf.Writer(place.url, storage_options=place.options) as writer:
        writer.write({"video": video})
    downloads, peaks, seconds = [], [], []
    with Proxy(server.endpoint, server.options) as proxy:
        decoders = {"video": sf.DecodeVideo(FRAMES, clip="random")}
        dataset = sf.StreamingDataset(
            place.url, decode=decoders, max_cache_size=0, storage_options=proxy.options
        )
        torch.manual_seed(0)
        for _ in range(CLIPS):
            proxy.reset()
            tracemalloc.start()
            began, clip = time.perf_counter(), dataset[0]["video"]
            seconds.append(time.perf_counter() - began)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
            downloads.append(proxy.bytes_served)
            found = [xxhash.xxh3_64_intdigest(frame.numpy().tobytes()) for frame in clip]
            if found != hashes[hashes.index(found[0]) :][:FRAMES]:
                raise SystemExit("A clip differs from the frames of the whole video.")
    download = f"{megabytes(max(downloads))} ({max(downloads) / len(video):.1%})"
    return [megabytes(len(video)), download, megabytes(max(peaks)), milliseconds(statistics.median(seconds))]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--megabytes", "size", type=click.IntRange(1), default=60, show_default=True, help="The video's size."
)
def main(size: int) -> None:
    lines = []
    coding = {"g": "50", "b": str(BYTES_A_FRAME * 8 * 25)}
    with tempfile.TemporaryDirectory() as folder, S3Server(Path(folder)) as server:
        for name, muxing in {"Index last": {}, "Index first": {"movflags": "faststart"}}.items():
            video = video_file(size * 10**6 // BYTES_A_FRAME, SIZE, muxing=muxing, coding=coding, noise=64)
            lines.append([name, *measure(server, video)])
    print(table(["", "Video", "A clip's download", "Memory outside FFmpeg", "Time"], lines))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.video_clip")
