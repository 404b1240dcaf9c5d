"""Codecs store the user's own classes, by name."""

import collections
import dataclasses
import enum
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest

import streamfmt as sf
from streamfmt.errors import OptionError, SampleError
from streamfmt.format import codecs

Colour = enum.Enum("Colour", "red green")
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Box:
    inner: object


def register_box(name="box"):
    sf.register_codec(name, Box, lambda box: box.inner, Box)


def test_codecs_work_at_any_depth_within_each_other_and_as_keys(store):
    register_box()
    sf.register_codec("colour", Colour, lambda colour: colour.name, Colour.__getitem__)
    sf.register_codec("point", Point, tuple, Point._make)
    sf.register_codec("set", set, sorted, set)
    samples = [
        Box(None),
        Point(1, 2),
        {"v": Box(Box([Colour.red, {3, 4}]))},
        {Colour.green: (Point(Box(1), 2),)},
    ]
    assert repr(list(sf.StreamingDataset(store(samples)))) == repr(samples)


def test_a_codec_s_array_is_copied_on_write_and_writable_on_read(tmp_path):
    register_box()
    with sf.Writer(tmp_path) as writer:
        writer.write(box := Box(np.zeros(2)))
        box.inner[0] = 1
    read = sf.StreamingDataset(tmp_path)[0].inner
    assert read.tolist() == [0, 0] and read.flags.writeable


def test_a_codec_does_not_cover_subclasses(refusal):
    register_box()
    assert "Crate cannot be stored" in refusal(type("Crate", (Box,), {})(1))


def test_a_codec_that_fails_or_never_ends_refuses_the_sample(refusal):
    sf.register_codec("box", Box, lambda box: 1 / box.inner, Box)
    assert "key 'v': the codec 'box' failed with ZeroDivisionError" in refusal({"v": Box(0)})
    sf.register_codec("box", Box, Box, Box)
    assert "nested more than 100 levels" in refusal(Box(0))


def test_keys_that_a_codec_would_merge_are_refused(refusal):
    sf.register_codec("box", Box, lambda box: 0, Box)
    assert "key of type Box would not come back equal" in refusal({Box(1): "a", Box(2): "b"})


@pytest.mark.parametrize("value", [Box(1), [(Box(1),)]], ids=["top", "nested"])
def test_an_unregistered_codec_is_named_and_the_other_columns_can_be_read(store, value):
    register_box("os.system")
    folder = store([{"n": 1, "v": value}])
    codecs.BY_NAME.clear()
    with pytest.raises(OptionError, match=r"Sample 0 .*register_codec\('os.system'.*columns="):
        sf.StreamingDataset(folder)[0]
    assert sf.StreamingDataset(folder, columns=["n"])[0] == {"n": 1}


@pytest.mark.parametrize("value", [Box("x"), {"v": [Box("x")]}], ids=["top", "nested"])
def test_a_failure_in_decode_keeps_its_class_and_is_not_called_damage(store, value):
    sf.register_codec("box", Box, lambda box: box.inner, int)
    with pytest.raises(ValueError, match=r"Sample 0 .*invalid literal") as caught:
        sf.StreamingDataset(store([value]))[0]
    assert isinstance(caught.value, SampleError)


def test_a_worker_that_adopts_the_codecs_writes_with_the_latest():
    for name in ("first", "second", "first"):
        register_box(name)
    codecs.adopt(codecs.registered())
    assert codecs.BY_CLASS[Box].name == "first"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("", Box, str, Box), "name=''"),
        (("a\n", Box, str, Box), "printable"),
        (("a" * 201, Box, str, Box), "short"),
        (("box", Box(1), str, Box), "not a class"),
        (("box", Box, None, Box), "encode=None"),
        (("box", dict, str, dict), "without a codec"),
    ],
)
def test_a_bad_codec_is_refused(arguments, said):
    with pytest.raises(OptionError, match=said):
        sf.register_codec(*arguments)


SPAWNING = """
import sys
from fractions import Fraction
import torch
import streamfmt as sf

if __name__ == "__main__":
    sf.register_codec("fraction", Fraction, lambda own: str(own), lambda text: Fraction(text))
    dataset = sf.StreamingDataset(sys.argv[1])
    for loader in (sf.StreamingDataLoader, torch.utils.data.DataLoader):
        options = {"collate_fn": list, "num_workers": 1, "multiprocessing_context": "spawn"}
        print(list(loader(dataset, batch_size=2, **options)))
"""


def test_codecs_reach_spawned_workers_of_our_loader_and_of_torch_s(store, tmp_path):
    sf.register_codec("fraction", Fraction, str, Fraction)
    samples = [Fraction(1, 3), {"v": [Fraction(2, 5)]}]
    (script := tmp_path / "spawning.py").write_text(SPAWNING)
    result = subprocess.run([sys.executable, script, store(samples)], capture_output=True, text=True)
    assert result.stdout.splitlines() == [repr([samples])] * 2, result.stderr
