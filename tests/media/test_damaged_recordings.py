"""Sound and video files that are damaged, too large, or that name other files."""

import io
import struct
from random import Random

import av
import pytest

import streamfmt as sf
from streamfmt.errors import CorruptDataError, InputError
from testbed.proxy import Proxy
from testbed.recordings import enlarged, sound_file, tone, video_file
from tests.support.folders import files, flip, write
from tests.support.loading import ranks

INDEX_FIRST = {"muxing": {"movflags": "faststart"}}


def spoiled(data):
    middle = len(data) * 3 // 5
    return data[:middle] + Random(0).randbytes(200) + data[middle + 200 :]


def test_a_damaged_file_is_named_or_skipped_with_equal_steps(tmp_path):
    sound, video = sound_file(tone(440, 1, 8000, rise=900), 8000, "flac"), video_file(20, **INDEX_FIRST)
    samples = [{"id": number, "audio": sound, "video": video} for number in range(8)]
    for number, (key, data) in enumerate(
        [("audio", spoiled(sound)), ("video", video[:-500]), ("video", b"")]
    ):
        samples[2 * number][key] = data
    decoders = {"audio": sf.DecodeAudio(8000, seconds=1), "video": sf.DecodeVideo(4, size=8)}
    dataset = sf.StreamingDataset(write(tmp_path, samples), decode=decoders)
    for number, key in {0: "audio", 2: "video", 4: "video"}.items():
        with pytest.raises(InputError, match=f"Sample {number} of .*column '{key}'.*damaged"):
            dataset[number]
    loaders = ranks(dataset, 2, 2, on_error="skip")
    passes = [list(loader) for loader in loaders]
    assert [len(own) for own in passes] == [2, 2] and sum(
        loader.stats()["skipped"] for loader in loaders
    ) == 3
    assert {number for own in passes for batch in own for number in batch["id"].tolist()} == {1, 3, 5, 6, 7}


@pytest.mark.parametrize("options", [INDEX_FIRST, {}, {"container": "matroska"}, {"container": "avi"}])
def test_a_video_that_is_cut_short_or_spoiled_is_not_taken_for_a_short_one(options):
    data = video_file(40, noise=32, **options)
    with pytest.raises(InputError, match="damaged"):
        sf.DecodeVideo(40).decode(data[: len(data) * 2 // 3], Random(0))
    with pytest.raises(InputError, match="damaged"):
        sf.DecodeVideo(40).decode(
            data[: len(data) // 2] + bytes(2000) + data[len(data) // 2 + 2000 :], Random(0)
        )


def test_random_damage_gives_a_result_or_an_input_error():
    random, refused = Random(0), 0
    cases = [(sf.DecodeVideo(4, size=8), video_file(12, container=own)) for own in ("mp4", "matroska", "avi")]
    decoder = sf.DecodeAudio(8000, seconds=0.1, clip="center")
    cases += [(decoder, sound_file(tone(440, 0.3, 8000), 8000, own)) for own in ("wav", "flac", "mp3", "ogg")]
    for decoder, data in cases * 15:
        changed = bytearray(data)
        for _ in range(3):
            changed[random.randrange(random.choice([64, len(data)]))] = random.randrange(256)
        try:
            assert decoder.decode(bytes(changed), random).shape == decoder.shape
        except InputError:
            refused += 1
    assert 10 < refused < 100


def test_a_file_without_the_wanted_stream_says_so():
    with pytest.raises(InputError, match="no audio stream"):
        sf.DecodeAudio().decode(video_file(2), Random(0))
    with pytest.raises(InputError, match="no video stream"):
        sf.DecodeVideo(1).decode(sound_file(tone(440, 0.1, 8000), 8000), Random(0))


def test_a_declared_size_past_the_limit_is_refused():
    gif = video_file(2, container="gif", codec="gif")
    for data in [
        gif[:6] + struct.pack("<HH", 12_000, 12_000) + gif[10:],
        b"YUV4MPEG2 W9000 H9000 F25:1\nFRAME\n0",
    ]:
        with pytest.raises(InputError, match="limit of 67,108,864 pixels"):
            sf.DecodeVideo(1).decode(data, Random(0))


def test_damage_to_the_store_is_not_taken_for_a_damaged_file(tmp_path, capfd):
    write(tmp_path, [{"video": enlarged(video_file(20))}], compression=None)
    flip(tmp_path, *files(tmp_path, "chunks"), position=2000)
    with pytest.raises(CorruptDataError, match="checksum mismatch"):
        sf.StreamingDataset(tmp_path, decode={"video": sf.DecodeVideo(4)})[0]
    assert not capfd.readouterr().err


def test_a_decoder_opens_no_file_that_a_value_names(http_server, monkeypatch):
    monkeypatch.chdir(http_server.root)
    (http_server.root / "own.ts").write_bytes(video_file(10, container="mpegts", sound=1))
    script = b"ffconcat version 1.0\nfile own.ts\n"
    with av.open(io.BytesIO(script)) as unguarded:
        assert next(unguarded.decode(video=0)).width == 48
    with Proxy(http_server.url) as proxy:
        held = [script]
        for name in ("own.ts", f"file:{http_server.root}/own.ts", f"{proxy.endpoint}/own.ts"):
            held.append(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{name}\n#EXT-X-ENDLIST\n".encode())
            held.append(f"ffconcat version 1.0\nfile '{name}'\n".encode())
        for data in held:
            for decoder in (sf.DecodeVideo(1), sf.DecodeAudio()):
                with pytest.raises(InputError, match="A playlist is not followed"):
                    decoder.decode(data, Random(0))
        assert not proxy.requests
