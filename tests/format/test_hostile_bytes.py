"""Files whose checksums have been made to fit give our own errors, in little memory."""

import contextlib
import functools
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest

import streamfmt as sf
from spec.vectors.tools import damaged, valid
from spec.vectors.tools.draft import Draft, edit_root
from streamfmt.errors import CorruptDataError
from streamfmt.format import frames, limits
from testbed.fuzz.targets import TARGETS

DEEP = functools.reduce(lambda value, _: [value], range(800), 0)

# Each of 1,000 lists claims as many items as the message has bytes.
NESTED_CLAIMS = (b"\xdd" + (60_000).to_bytes(4, "big")) * 1000 + bytes(60_000)


@contextlib.contextmanager
def little_memory(megabytes=16):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes << 20
    finally:
        tracemalloc.stop()


@pytest.fixture
def sound(tmp_path):
    valid.write(tmp_path, *damaged.SOUND)
    return tmp_path


@pytest.mark.filterwarnings("ignore::streamfmt.StreamfmtWarning")
@pytest.mark.parametrize(("name", "runs"), [("index", 500), ("block", 500), ("value", 10_000)])
def test_a_seeded_fuzz_run_finds_nothing(tmp_path, name, runs):
    target, rng = TARGETS[name](tmp_path), random.Random(0)
    assert all(map(target, target.seeds))
    accepted = 0
    for _ in range(runs):
        data = rng.choice(target.seeds)
        for _ in range(rng.choice([1, 1, 3])):
            data = target.mutate(data, rng)
        accepted += target(data)
    # If the checksums did not fit, nothing would be accepted, and nothing tested.
    assert 0.05 * runs < accepted < 0.8 * runs


def pixels(*fields):
    return ["pixels", "", []], msgpack.packb(fields)


VALUES = {
    "nested claims": (["list", "", []], NESTED_CLAIMS),
    "deep lists": (["list", "", []], b"\x91" * 5000 + b"\x00"),
    "a list as a key": (["dict", "", []], b"\x81\x90\x00"),
    "an unknown extension": (["list", "", []], msgpack.packb([msgpack.ExtType(1, b"")])),
    "a deep type": (
        ["list", "", []],
        msgpack.packb([msgpack.ExtType(0, b"\xff\xff" + b"\x91" * 1000 + b"\x00")]),
    ),
    "a code point past Unicode": (["array", "<U1", [None]], b"\xff" * 4),
    "a time unit of zero": (["array", "<M8[0s]", [None]], bytes(8)),
    "elements of no size": (["array", "<U0", [2**30]], b""),
    "a huge shape": (["array", "<f8", [2**15, 2**15]], bytes(8)),
    "a huge empty shape": (["tensor", "float32", [2**62, 2**62, 0]], b""),
    "a name in torch": (["tensor", "load", []], bytes(8)),
    "a codec that moves the cursor": (["codec", "\x1b[2J", []], b"\x91\x00"),
    "a tall empty image": pixels("L", 0, 2**30, None, None, {}, b""),
    "an image short of pixels": pixels("RGBA", 8, 8, None, None, {}, bytes(8)),
    "a palette on a grey image": pixels("L", 1, 1, "RGB", b"abc", {}, b"\0"),
    "a palette of a number": pixels("P", 1, 1, "RGB", 2**40, {}, b"\0"),
    "a huge offset": (["time", "", []], msgpack.packb(["01:00:00", 0, 2**63, None])),
    "no decimal": (["decimal", "", []], b"one"),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_malformed_value_is_reported_as_damage(sound, name):
    damaged.value(*VALUES[name])(sound)
    with little_memory(), pytest.raises(CorruptDataError) as caught:
        sf.StreamingDataset(sound)[0]
    assert len(str(caught.value)) < 1000


def test_the_deepest_value_that_a_reader_takes_does_not_overflow_a_thread_s_stack(sound):
    described, data = msgpack.packb(["tuple", "", []]), b"\x90"
    for _ in range(limits.MAX_NESTING):
        payload = len(described).to_bytes(2, "little") + described + data
        data = b"\x91" * 1000 + msgpack.packb(msgpack.ExtType(0, payload))
    damaged.value(["list", "", []], data)(sound)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: len(sf.StreamingDataset(sound)[0]["v"])).result() == 1


def column(**fields):
    return lambda root: root["columns"][0].update(fields)


ROOTS = {
    "another format": lambda root: root.update(format="other"),
    "features that are no list": lambda root: root.update(required_features="encryption"),
    "deep metadata": lambda root: root.update(metadata={"a": DEEP}),
    "a deep count": lambda root: root.update(blocks=DEEP),
    "an absolute table": lambda root: root.update(table="/" + root["table"][1:]),
    "a table with a line end": lambda root: root.update(table=root["table"] + "\n"),
    "a huge dictionary": lambda root: root.update(dictionaries={"0" * 32: 2**40}),
    "a huge fixed shape": column(types=[["array", "<f8", [None], 2]], shape=[2**40]),
    "a shape of another rank": column(types=[["array", "<i8", [], 2]], shape=[1]),
    "more values than samples": column(types=[["int", "", [], 3]]),
    "a key of another form": column(key=0),
    "a long key": column(key="a" * 1025),
    "a repeated key": column(key="v"),
}


@pytest.mark.parametrize("name", ROOTS)
def test_a_malformed_root_is_reported_as_damage(sound, name):
    edit_root(sound, ROOTS[name])
    with little_memory(), pytest.raises(CorruptDataError, match=r"index\.json is damaged"):
        sf.StreamingDataset(sound)


def test_a_header_of_nested_claims_takes_little_memory(sound):
    Draft(sound).save(bytes(4) + NESTED_CLAIMS)
    with little_memory(), pytest.raises(CorruptDataError, match="header is malformed"):
        sf.StreamingDataset(sound)[0]


def test_a_frame_that_claims_much_and_holds_little_takes_little_memory(sound):
    [frame] = frames.Compressor(1).compress([random.Random(0).randbytes(40_000)])
    damaged.segment(coding="", lengths=2**28, raw_sizes=2**29, stored=[frame])(sound)
    with little_memory(), pytest.raises(CorruptDataError, match="chunks/"):
        sf.StreamingDataset(sound)[0]


def test_a_frame_that_holds_many_rows_is_not_decoded_once_for_each(store):
    samples = [np.full(1000, n, "u1").tobytes() for n in range(200)]
    draft = Draft(folder := store(samples, compression=None))
    draft.segments[0].cut(list(range(1, 200)), compress=True)
    draft.save()
    dataset = sf.StreamingDataset(folder)
    with little_memory():
        assert dataset.__getitems__(range(200)) == samples


def test_a_kind_that_the_index_does_not_list_is_never_decoded(sound):
    damaged.segment(types=[["image", "", []]])(sound)
    with pytest.raises(CorruptDataError, match="not what the index says"):
        sf.StreamingDataLoader(sf.StreamingDataset(sound), batch_size=2).batch_at(0)
