"""`streamfmt head`."""

import contextlib
import io
import json
import os
import pty
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image

import streamfmt as sf
from testbed.servers import Place
from tests.support.folders import numbered, run, write


def head(*arguments):
    return [json.loads(line) for line in run("head", *arguments).stdout.splitlines()]


def on_a_terminal(*arguments):
    """Return the lines that the command shows on a terminal of 60 columns."""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "cli.main", "head", *map(str, arguments)]
    shown = b""
    settings = {"cwd": Path(__file__).parents[2], "env": os.environ | {"COLUMNS": "60"}}
    with subprocess.Popen(command, stdout=theirs, **settings) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux says that the other side has closed
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert process.returncode == 0
    return shown.decode().splitlines()


def test_a_pipe_gets_json_lines(place):
    write(write(place, numbered(0, 30), chunk_size=4), numbered(50, 52), "overwrite")
    assert head(place) == numbered(50, 52)
    assert head(place, "--version", 1) == numbered(0, 10)
    assert head(place, "--version", 1, "-n", 2, "--columns", "id") == [{"id": 0}, {"id": 1}]
    assert head(place, "-n", 0) == []


def test_a_tuples_columns_are_its_places(tmp_path):
    assert head(write(tmp_path, [("a", 1, 2.5)]), "--columns", "2,0") == [[2.5, "a"]]


def test_an_unknown_column_is_named_with_the_nearest(tmp_path):
    message = run("head", write(tmp_path, numbered(0, 1)), "--columns", "txet", status=1).stderr
    assert "no column 'txet'. Did you mean 'text'?" in message


def test_it_downloads_little_of_a_large_dataset(s3, proxy):
    generator = random.Random(0)
    write(s3, [generator.randbytes(10_000) for _ in range(500)])
    assert len(head(Place(s3.url, proxy.options), "-n", 2)) == 2
    assert proxy.bytes_served < 500_000


def test_a_terminal_gets_one_short_line_a_value(tmp_path):
    file = io.BytesIO()
    PIL.Image.new("RGB", (4, 3)).save(file, "PNG")
    sample = {
        "text": "one\n\x1b[2J" + "long " * 1000,
        "array": np.arange(6, dtype=np.uint8).reshape(2, 3),
        "photo": sf.Image(file.getvalue()),
        "junk": sf.Image(b"junk"),
        "drawn": PIL.Image.new("L", (2, 1)),
        "nested": {"a": [1, (None, 2.5)], 3: b"\0"},
        "huge": 1 << 20_000,
    }
    write(tmp_path, [sample, 7, 8])
    assert on_a_terminal(tmp_path, "-n", 2) == [
        "[0]",
        r"  text    'one\n\x1b[2Jlong long long long long long long...",
        "  array   uint8 (2, 3) [0, 1, 2, 3, 4, 5]",
        f"  photo   <PNG image, RGB, 4 x 3, {file.tell()} B>",
        "  junk    <image file, 4 B>",
        "  drawn   <image, L, 2 x 1>",
        r"  nested  {'a': [1, (None, 2.5)], 3: <1 B> b'\x00'}",
        "  huge    <an int of 20,001 bits>",
        "[1] 7",
        "2 of 3 samples",
    ]


def test_json_can_be_had_on_a_terminal(tmp_path):
    assert on_a_terminal(write(tmp_path, [{"a": "é"}]), "--json") == ['{"a": "é"}']
