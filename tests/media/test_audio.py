"""DecodeAudio."""

import tracemalloc
from random import Random

import numpy as np
import pytest
import torch

import streamfmt as sf
from streamfmt.errors import InputError, OptionError
from testbed.recordings import pitch, sound_file, tone, video_file
from tests.support.folders import write

RATES = {"wav": 44_100, "flac": 22_050, "mp3": 44_100, "ogg": 48_000}


def decode(data, *arguments, seed=0, **options):
    return sf.DecodeAudio(*arguments, **options).decode(data, Random(seed))


@pytest.mark.parametrize(("container", "own"), RATES.items())
def test_length_and_pitch_are_right_at_any_rate(container, own):
    data = sound_file([tone(440, 1, own), tone(1000, 1, own) / 2], own, container)
    for rate in (None, 16_000, 96_000):
        left, right = decode(data, rate, mono=False)
        assert left.dtype == np.float32 and len(left) == (rate or own)
        assert (pitch(left, rate or own), pitch(right, rate or own)) == (440, 1000)
        assert np.abs(left - tone(440, 1, rate or own))[2000:-2000].max() < 0.05
        np.testing.assert_allclose(decode(data, rate), (left + right) / 2, atol=1e-5)


@pytest.mark.parametrize("codec", ["pcm_u8", "pcm_s24le", "pcm_f32le", "pcm_f64le", "pcm_mulaw"])
def test_every_kind_of_sample_has_the_same_scale(codec):
    channels = np.stack([tone(100 * number, 0.1, 8000) for number in range(1, 9)])
    np.testing.assert_allclose(
        decode(sound_file(channels, 8000, codec=codec), mono=False), channels, atol=0.02
    )


@pytest.mark.parametrize(("container", "own"), RATES.items())
def test_a_clip_is_a_part_of_the_whole_sound(container, own):
    data = sound_file(tone(200, 4, own, rise=300), own, container)
    whole, starts = decode(data, 16_000), []
    for seed, clip in enumerate(["start", "center", "random", "random", "random"]):
        part = decode(data, 16_000, seconds=0.5, clip=clip, seed=seed)
        windows = np.lib.stride_tricks.sliding_window_view(whole, 8000)
        starts.append(np.abs(windows[:, ::250] - part[::250]).max(axis=1).argmin())
        np.testing.assert_allclose(part, windows[starts[-1]], atol=1e-3)
    # The header of an Opus file counts its encoder's delay too.
    assert starts[0] == 0 and 0 <= starts[1] - 28_000 <= 60 * (container == "ogg") and len(set(starts)) == 5


@pytest.mark.parametrize("clip", ["start", "center", "random"])
def test_a_short_sound_is_filled_with_zeros_at_its_end(clip):
    for seconds in (0.25, 0.001):
        data, count = sound_file(tone(440, seconds, 8000), 8000), round(seconds * 16_000)
        part = decode(data, 16_000, seconds=1, clip=clip)
        assert part.shape == (16_000,) and part[:count].any() and not part[count:].any()
        assert np.array_equal(part[:count], decode(data, 16_000))


def test_a_batch_is_a_tensor_if_its_shape_is_fixed_and_else_a_list(tmp_path):
    held = [sound_file(tone(440, 1, 8000), 8000, "flac"), video_file(5, sound=2)]
    write(tmp_path, [{"audio": {"bytes": data, "path": "a"}} for data in held])

    def batch(decoder):
        return next(iter(sf.StreamingDataLoader(sf.StreamingDataset(tmp_path, decode={"audio": decoder}))))[
            "audio"
        ]

    fixed, loose = batch(sf.DecodeAudio(4000, seconds=1)), batch(sf.DecodeAudio(4000, mono=False))
    assert (fixed.shape, fixed.dtype) == ((2, 4000), torch.float32)
    assert [pitch(row.numpy(), 4000) for row in fixed] == [440, 440]
    assert loose[0].shape == (1, 4000) and loose[1].shape[1] >= 8000


def test_a_clip_of_a_long_recording_fetches_and_holds_little_of_it(s3, proxy):
    noise = np.random.default_rng(0).uniform(-1, 1, 8000 * 400).astype(np.float32)
    write(s3, [{"audio": sound_file(noise, 8000, codec="pcm_f32le")}])
    decoders = {"audio": sf.DecodeAudio(seconds=2, clip="center")}
    dataset = sf.StreamingDataset(s3.url, decode=decoders, storage_options=proxy.options)
    tracemalloc.start()
    clip, peak = dataset[0]["audio"], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(clip, noise[8000 * 199 : 8000 * 201])
    assert proxy.bytes_served < noise.nbytes / 10 and peak < noise.nbytes / 3


@pytest.mark.parametrize("container", ["wav", "flac", "mp3", "mp4"])
def test_a_file_that_is_cut_short_is_refused(container):
    data = sound_file(tone(440, 2, 16_000, rise=900), 16_000, container)
    with pytest.raises(InputError, match="damaged"):
        decode(data[: len(data) * 2 // 3])


def test_oddities_that_players_accept_are_no_damage():
    wav, mp3 = (sound_file(tone(440, 1, 16_000), 16_000, container) for container in ("wav", "mp3"))
    size = wav.index(b"data") + 4
    streamed = wav[:4] + b"\xff" * 4 + wav[8:size] + b"\xff" * 4 + wav[size + 4 :] + b"\0"
    assert len(decode(streamed)) == len(decode(mp3 + b"stray bytes" * 9)) == 16_000


def test_a_sound_past_the_limit_is_refused_by_its_header():
    with pytest.raises(InputError, match="past the limit of 268,435,456 samples"):
        decode(sound_file(np.zeros(100_000, np.float32), 1), 16_000)


@pytest.mark.parametrize(
    "options",
    [{"rate": 0}, {"rate": 1.5}, {"seconds": 0}, {"seconds": "1"}, {"clip": "end"}, {"clip": "random"}],
)
def test_wrong_options_are_named(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        sf.DecodeAudio(**options)
