"""The damaged vectors: how each is made from a sound dataset, and what a reader must say of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from spec.vectors.tools.draft import Draft, edit_root
from spec.vectors.tools.valid import Commit, phrases
from streamfmt.errors import CorruptDataError
from streamfmt.format import frames
from streamfmt.format.types import parse_type

Change = Callable[[Path], object]

SOUND: Commit = ([{"n": 1, "v": "one"}, {"n": 2, "v": "three"}], {"compression": None})


class Damage(NamedTuple):
    """One fault. `file` is a pattern for the file that the error names, or None if it names the sample."""

    about: str
    change: Change
    file: str | None
    error: str = "corrupt"
    commit: Commit = SOUND


def _bytes(pattern: str, change: Callable[[bytes], bytes]) -> Change:
    def apply(folder: Path) -> None:
        [path] = folder.glob(pattern)
        path.write_bytes(change(path.read_bytes()))

    return apply


def _flip(pattern: str, place: int) -> Change:
    return _bytes(pattern, lambda data: data[:place] + bytes([data[place] ^ 1]) + data[place:][1:])


def _root(**fields: Any) -> Change:
    return lambda folder: edit_root(folder, lambda root: root.update(fields))


def _block(header: bytes | None = None, **record: int) -> Change:
    return lambda folder: Draft(folder).save(header, **record)


def segment(place: int = 1, **fields: Any) -> Change:
    """Return the change that gives one segment these fields."""

    def apply(folder: Path) -> None:
        draft = Draft(folder)
        vars(draft.segments[place]).update(fields)
        draft.save()

    return apply


def value(kind: list[Any], data: bytes) -> Change:
    """Return the change that makes each value of the column "v" this one, in the block and the root."""

    def apply(folder: Path) -> None:
        segment(types=[kind], lengths=len(data), raw_sizes=None, stored=[data, data])(folder)
        with contextlib.suppress(CorruptDataError):
            shape = parse_type(kind).shape
            types = [[*kind[:2], [None, *[0] * len(shape[1:])] if shape else [], 2]]
            edit_root(folder, lambda root: root["columns"][1].update(types=types, raw_bytes=2 * len(data)))

    return apply


def _nested_tuples(levels: int) -> bytes:
    data, described = msgpack.packb([]), msgpack.packb(["tuple", "", []])
    for _ in range(levels - 1):
        data = msgpack.packb([msgpack.ExtType(0, len(described).to_bytes(2, "little") + described + data)])
    return bytes(data)


def cases() -> dict[str, Damage]:
    """Return each damaged vector, by name."""
    root, table, chunk = "index.json", "tables/*", "chunks/*"
    [bomb] = frames.Compressor(3).compress([bytes(1 << 24)])
    [short] = frames.Compressor(3).compress([b"one"])
    texts: Commit = ([{"text": text} for text in phrases()], {})
    return {
        "newer-version": Damage("format_version is 2.", _root(format_version=2), root, "newer"),
        "required-feature": Damage(
            "It requires an unknown feature.", _root(required_features=["x"]), root, "newer"
        ),
        "root-changed": Damage(
            "A digit of the root is changed.",
            _bytes(root, lambda data: data.replace(b'"created": "2', b'"created": "3')),
            root,
        ),
        "root-cut": Damage("The root is cut short.", _bytes(root, lambda data: data[:200]), root),
        "table-changed": Damage("A bit of the table is flipped.", _flip(table, 12), table),
        "header-changed": Damage("A bit of a header is flipped.", _flip(chunk, 8), chunk),
        "frame-changed": Damage("A bit of a frame is flipped.", _flip(chunk, -1), chunk),
        "chunk-cut": Damage("The chunk lacks its last byte.", _bytes(chunk, lambda data: data[:-1]), chunk),
        "chunk-missing": Damage(
            "The chunk is gone.", lambda folder: next(folder.glob(chunk)).unlink(), chunk, "missing"
        ),
        "dictionary-changed": Damage(
            "A bit of the dictionary is flipped.", _flip("dictionaries/*", -1), "dictionaries/*", commit=texts
        ),
        # From here on, every checksum fits.
        "table-outside": Damage(
            "The table's name is a path.", _root(table="../../valid/empty/index.json"), root
        ),
        "dictionary-outside": Damage(
            "A dictionary's name is a path.", _root(dictionaries={"../index.json": 9}), root
        ),
        "coding-outside": Damage("A coding is a path.", segment(coding="../index.json"), chunk),
        "huge-table": Damage("The root claims 2^40 blocks.", _root(blocks=1 << 40), root),
        "wrong-rows": Damage("The blocks do not add up to the samples.", _block(rows=3), table),
        "huge-header": Damage("A header claims 4 GiB.", _block(b"\xff\xff\xff\xff" + bytes(short)), chunk),
        "huge-frame": Damage(
            "A frame of a few bytes claims 512 MiB.",
            segment(coding="", lengths=1 << 28, raw_sizes=1 << 29, stored=[short]),
            chunk,
        ),
        "frame-too-long": Damage(
            "A frame of 8 bytes holds 16 MiB.", segment(coding="", stored=[bomb]), chunk
        ),
        "frame-too-short": Damage("A frame of 8 bytes holds 3.", segment(coding="", stored=[short]), chunk),
        "uncovered": Damage("A byte of the block is in no frame.", segment(stored=[b"onethree!"]), chunk),
        "tag-outside": Damage("A tag names no type.", segment(tags=1), chunk),
        "unknown-kind": Damage("A value's kind is unknown.", value(["pickle", "", []], b"N."), chunk),
        "object-array": Damage(
            "An array's dtype is that of pointers.", value(["array", "|O", [None]], bytes(8)), chunk
        ),
        "wrong-shape": Damage(
            "An array's bytes do not fill its shape.", value(["array", "<f4", [None, 3]], bytes(8)), None
        ),
        "huge-list": Damage(
            "A list claims 2^32 - 1 items.", value(["list", "", []], b"\xdd\xff\xff\xff\xff"), None
        ),
        "huge-image": Damage(
            "An image of 1 byte claims 2^28 pixels.",
            value(["pixels", "", []], msgpack.packb(["L", 1 << 14, 1 << 14, None, None, {}, b"\0"])),
            None,
        ),
        "deep-value": Damage(
            "Tuples are nested 150 deep.", value(["tuple", "", []], _nested_tuples(150)), None
        ),
    }
