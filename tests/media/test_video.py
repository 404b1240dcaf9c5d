"""DecodeVideo."""

import functools
import tracemalloc
from random import Random

import numpy as np
import PIL.Image
import pytest
import torch

import streamfmt as sf
from streamfmt.errors import OptionError
from streamfmt.media import crops
from testbed.recordings import all_frames, enlarged, video_file
from tests.support.folders import write
from tests.support.loading import ranks

INDEX_FIRST = {"muxing": {"movflags": "faststart"}}
MP4_FILES = {
    "index last": {},
    "index first": INDEX_FIRST,
    "fragments": {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "open groups": {"coding": {"x264-params": "open-gop=1"}},
    "an edit list": {"times": range(-4, 36)},
    "a longer sound": {"sound": 3},
}
UNEVEN = {"times": [*range(20), *range(20, 100, 4)]}
OTHER_FILES = {
    "uneven times": UNEVEN,
    "matroska": {"container": "matroska", "sound": 3},
    "no duration": {"container": "webm", "codec": "libvpx", "muxing": {"live": "1"}},
    "avi": {"container": "avi", "codec": "mpeg4"},
    "transport stream": {"container": "mpegts"},
    "program stream": {"container": "mpeg", "codec": "mpeg2video"},
    "flv": {"container": "flv"},
    "no timestamps": {"container": "h264"},
    "gif": {"container": "gif", "codec": "gif"},
}


def decode(data, *arguments, seed=0, **options):
    return sf.DecodeVideo(*arguments, **options).decode(data, Random(seed))


def start_of(clip, frames, stride=1):
    """Return where a clip lies among all the frames. It must equal them exactly."""
    [start] = [n for n in range(len(frames)) if np.array_equal(frames[n::stride][: len(clip)], clip)]
    return start


@pytest.mark.parametrize("name", [*MP4_FILES, *OTHER_FILES])
def test_a_clip_has_the_frames_that_decoding_from_the_start_gives(name):
    small = video_file(40, **(MP4_FILES | OTHER_FILES)[name])
    frames = all_frames(small)
    spare = len(frames) - 7
    for data in [small, enlarged(small)] if name in MP4_FILES else [small]:
        assert start_of(decode(data, 4, stride=2, clip="start"), frames, 2) == 0
        assert start_of(decode(data, 4, stride=2), frames, 2) == spare // 2
        for seed in range(6):
            clip = decode(data, 4, stride=2, clip="random", seed=seed)
            assert start_of(clip, frames, 2) == int(Random(seed).random() * (spare + 1))


def test_a_large_file_with_uneven_times_gives_whole_clips_up_to_its_end():
    data = video_file(40, times=[*range(0, 20), *range(20, 220, 10)])
    frames = all_frames(data)
    starts = {start_of(decode(enlarged(data), 12, clip="random", seed=seed), frames) for seed in range(12)}
    assert len(starts) > 3


@pytest.mark.parametrize("clip", ["start", "center", "random"])
def test_a_short_video_has_its_last_frame_repeated(clip):
    for count, wanted in {1: [0] * 4, 5: [0, 3, 4, 4], 7: [0, 3, 6, 6], 10: [0, 3, 6, 9]}.items():
        data = video_file(count)
        for own in (data, enlarged(data)):
            assert np.array_equal(decode(own, 4, stride=3, clip=clip), all_frames(data)[wanted])


@pytest.mark.parametrize("crop", ["center", "random", None])
def test_every_frame_is_cropped_as_one_image_would_be(crop):
    data = video_file(3)
    clip, wholes = decode(data, 3, size=(12, 16), crop=crop), all_frames(data).transpose(0, 2, 3, 1)
    random = Random(0)
    random.random()  # which places the clip
    box, (height, width) = crops.plan((32, 48), (12, 16), crop, random)
    for frame, whole in zip(clip, wholes, strict=True):
        resized = PIL.Image.fromarray(whole[box.slices]).resize((width, height), PIL.Image.BILINEAR)
        expected = np.asarray(resized, int)[:, (width - 16) // 2 :][:, :16]
        assert np.abs(frame.transpose(1, 2, 0) - expected).max() <= 1


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_video_comes_as_a_player_shows_it(degrees, mirrored):
    data = video_file(20, turn=(degrees, mirrored))
    shown = np.rot90(all_frames(data), degrees // 90, (2, 3))[..., :: -1 if mirrored else 1]
    assert start_of(decode(data, 2), shown) == start_of(decode(enlarged(data), 2), shown) == 9
    for crop in ("center", None):
        expected = sf.DecodeImage((12, 16), crop=crop).decode(
            PIL.Image.fromarray(shown[0].transpose(1, 2, 0)), Random()
        )
        [frame] = decode(data, 1, size=(12, 16), crop=crop, clip="start")
        assert np.abs(frame.astype(int) - expected).max() <= 1


def test_a_video_that_changes_its_size_keeps_its_first():
    data = video_file(3, container="h264") + video_file(3, (64, 64), container="h264")
    assert decode(data, 6).shape == (6, 3, 32, 48)


def test_a_position_gets_the_same_clip_on_any_cluster(tmp_path):
    write(tmp_path, [{"video": enlarged(video_file(30))}] * 4)
    decoder = sf.DecodeVideo(2, size=8, crop="random", clip="random")
    dataset = sf.StreamingDataset(tmp_path, decode={"video": decoder})

    def clips(*loaders):
        return sorted(clip.numpy().tobytes() for own in loaders for batch in own for clip in batch["video"])

    [batch] = alone = sf.StreamingDataLoader(dataset, 4)
    alone.set_epoch(0)
    assert (batch["video"].shape, batch["video"].dtype) == ((4, 2, 3, 8, 8), torch.uint8)
    assert len(set(expected := clips(alone))) == 4
    assert clips(*ranks(dataset, 2, 1, num_threads=2)) == expected
    assert clips(sf.StreamingDataLoader(dataset, 3, num_workers=1)) == expected


@functools.cache
def long_video(container, index_first):
    options = INDEX_FIRST if index_first else {}
    coding = {"qmin": "1", "qmax": "1"}
    return video_file(1100, (96, 128), container, "mpeg4", coding=coding, noise=256, **options)


@pytest.mark.parametrize(("container", "index_first"), [("mp4", True), ("mp4", False), ("matroska", False)])
def test_a_clip_fetches_and_holds_little_of_a_long_video(s3, proxy, container, index_first):
    data = long_video(container, index_first)
    write(s3, [{"video": data, "label": 3}])
    dataset = sf.StreamingDataset(s3.url, decode={"video": sf.DecodeVideo(16)}, storage_options=proxy.options)
    tracemalloc.start()
    sample, peak = dataset[0], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(sample["video"], all_frames(data)[542:558]) and sample["label"] == 3
    assert proxy.bytes_served < len(data) / 10 and peak < len(data) / 4


@pytest.mark.parametrize(
    "options", [{"frames": 0}, {"stride": 0}, {"size": (1, 2, 3)}, {"crop": "random"}, {"clip": 1}]
)
def test_wrong_options_are_named(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        sf.DecodeVideo(**{"frames": 4, **options})
