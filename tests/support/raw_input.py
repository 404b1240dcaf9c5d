"""Runs `convert`, or reads raw input as it does, in this process and without writing a dataset."""

import io
import re
import shlex
from dataclasses import dataclass, field

from click.testing import CliRunner
from PIL import Image
from streamfmt_cli.main import main

import streamfmt as sf
from streamfmt.sources.files import Files
from streamfmt.sources.layouts.find import open_source
from streamfmt.sources.options import ReadOptions
from streamfmt.sources.parts import Parts, records
from streamfmt.sources.reader import Bad, Context


@dataclass
class Reading:
    samples: list = field(default_factory=list)
    bad: list = field(default_factory=list)  # (line or row, reason)
    notes: list = field(default_factory=list)
    classes: list = field(default_factory=list)
    parts: int = 0

    @property
    def clean(self):
        """The samples, given that no record was bad."""
        assert self.bad == []
        return self.samples

    @property
    def bad_places(self):
        return [number for number, _ in self.bad]

    def column(self, name):
        return [sample[name] for sample in self.clean]

    def noted(self, words):
        return any(words in note for note in self.notes)


def read(*sources, storage_options=None, **options):
    reading, files = Reading(), Files(storage_options)
    context = Context(ReadOptions(**options), files, reading.notes.append, skips=True)
    layout, reader = open_source(files.find([str(source) for source in sources]), context)
    reading.classes = list(reader.classes)
    for part in Parts(reader, layout.files):
        reading.parts += 1
        for number, record in records(reader, part):
            if isinstance(record, Bad):
                reading.bad.append((number, record.reason))
            else:
                reading.samples.append(record)
    return reading


def convert(*arguments, code=0, workers=0):
    result = CliRunner().invoke(
        main, ["convert", *map(str, arguments), "--quiet", f"--workers={workers}"], catch_exceptions=False
    )
    assert result.exit_code == code, result.output
    return result


def refusal(*arguments):
    """Return the command's only message, given that it failed."""
    (message,) = convert(*arguments, code=1).stderr.splitlines()
    return message


def samples(url="out", **options):
    return list(sf.StreamingDataset(url, **options))


def advice(told, option):
    """Return the arguments that a message advises, from `option` to the end of its clause."""
    return shlex.split(re.search(rf"{option}\b.*?(?=[.,;](?:\s|$)| for | to )", told)[0])


def put(path, content):
    """Write text as UTF-8, or bytes, making the folders above."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def same(one, other):
    """Equal, and of the same types throughout: True is not 1, and 1 is not 1.0."""
    return repr(one) == repr(other)


def picture(shade, format="PNG"):
    """Return a small image file."""
    Image.new("L", (8, 6), shade).save(file := io.BytesIO(), format)
    return file.getvalue()
