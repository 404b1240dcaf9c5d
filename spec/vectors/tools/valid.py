"""The samples of the valid vectors, and how each is written."""

from __future__ import annotations

import datetime as dt
import decimal
import hashlib
import uuid
import zoneinfo
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch

import streamfmt as sf
from spec.vectors.tools.draft import Draft, edit_root
from spec.vectors.tools.notation import register_fraction

PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000002000000010800000000d14920560000"
    "000b49444154789c6360f80f000102010042bebc680000000049454e44ae426082"
)

#: One commit: its samples, and the Writer's options.
Commit = tuple[list[Any], dict[str, Any]]


class Case(NamedTuple):
    """A dataset: what it shows, its commits, and a change after them that our Writer would not make."""

    about: str
    commits: list[Commit]
    change: Callable[[Path], object] = lambda folder: None


def write(folder: Path, samples: list[Any], options: dict[str, Any]) -> None:
    """Make one commit."""
    register_fraction()
    with sf.Writer(folder, **options) as writer:
        for sample in samples:
            writer.write(sample)


def every_value() -> list[Any]:
    """Return values of every kind."""
    paris, india = zoneinfo.ZoneInfo("Europe/Paris"), dt.timezone(dt.timedelta(hours=5, minutes=30))
    palette = PIL.Image.frombytes("P", (3, 1), b"\x00\x01\x00")
    palette.putpalette(b"\xff\x00\x00\x00\x00\xff")
    palette.info["transparency"] = 1
    dtypes = [
        "?",
        "i1",
        "u1",
        "<i2",
        "<u2",
        ">i4",
        "<u8",
        "<f2",
        "<f4",
        ">f8",
        "<c8",
        "<c16",
        "S2",
        "<U2",
        ">U1",
    ]
    tensors = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64"
    tensors += " complex128 bfloat16 float8_e4m3fn float8_e5m2"
    return [
        *(None, True, False, 0, -1, 2**63 - 1, -(2**63), 2**63, 2**64, -(2**70)),
        *(1.0, -0.0, 0.1, float("inf"), float("nan"), 1.5 - 2j),
        *("", "naïve 😀", "\udc80", b"", b"\x00\xff", bytearray(b"ab")),
        *([], [1, -(2**31)], [2**31], [1, True, 1.0, None, "a", b"b"], (), (1, ("a", [()]))),
        *({}, {"a": {"b": [1]}}, {1: "a", (2, 3): None, b"k": 0.5, None: 1}),
        *(np.arange(3).astype(dtype) for dtype in dtypes),
        *(
            np.array([0, "NaT"], "<M8[D]"),
            np.array([-3], "<m8[25ms]"),
            np.arange(6, dtype="u1").reshape(2, 3).T,
        ),
        *(np.array(1.5), np.zeros((2, 0), "<f4"), np.zeros((0, 3), "<f4")),
        *(np.bool_(True), np.int16(-2), np.float32(0.5), np.str_("é"), np.datetime64("2020-01-02T03:04:05")),
        *(torch.arange(3).to(getattr(torch, name)) for name in tensors.split()),
        *(torch.tensor(2.5), torch.zeros(3, 0), torch.arange(4, dtype=torch.int8).reshape(2, 2).T),
        *(dt.date(1, 2, 3), dt.time(23, 59, 59, 5), dt.time(1, 2, tzinfo=india), dt.timedelta(-1, 2, 3)),
        *(dt.datetime(2020, 2, 29, 12), dt.datetime(2020, 2, 29, 12, tzinfo=dt.UTC)),
        *(dt.datetime(2020, 10, 25, 2, 30, tzinfo=paris, fold=fold) for fold in (0, 1)),
        *(decimal.Decimal("1.50"), decimal.Decimal("-1E+3"), uuid.UUID(int=0x0102), Fraction(1, 3)),
        *(sf.Image(PNG), palette, PIL.Image.frombytes("1", (9, 2), b"\xa0\x80\x01\x00")),
        *(PIL.Image.frombytes(mode, (1, 2), bytes(range(size))) for mode, size in [("RGB", 6), ("I;16", 4)]),
    ]


def _noise(*seed: object) -> bytes:
    return hashlib.sha256(repr(seed).encode()).digest()


def phrases() -> list[str]:
    """Return texts that share their phrases, and so gain from a dictionary."""
    return ["".join(_noise(byte % 12).hex()[:28] + " " for byte in _noise("text", n)[:6]) for n in range(680)]


def _cut_unevenly(folder: Path) -> None:
    draft = Draft(folder)
    for segment in draft.segments:
        segment.cut([1, 7, 30], compress=segment.key != "n")
    draft.save()


def _add_unknown_fields(folder: Path) -> None:
    draft = Draft(folder)
    draft.segments[0].extra = [{"minimum": 0}]
    draft.save()

    def add(root: dict[str, Any]) -> None:
        root.update(optional_features=["statistics"], statistics={"n": [0, 5]})
        root["columns"][0]["unit"] = "metres"
        root["columns"][0]["types"][0].append("sorted")

    edit_root(folder, add)


def _lag(folder: Path) -> None:
    (folder / "index.json").write_bytes((folder / "versions/00000001.json").read_bytes())


def cases() -> dict[str, Case]:
    """Return each valid vector, by name."""
    raw, append = {"compression": None}, {"mode": "append"}
    small = [{"n": n, "word": "ab" * n, "tokens": [n] * n} for n in range(6)]
    narrow = [{"label": n % 10, "even": n % 2 == 0, "name": f"row {n % 7}"} for n in range(120)]
    wide = [{"text": f"{n} " * 90 * (n % 4), "x": np.full((4, 9), n, "<f4")} for n in range(8)]
    wide += [{"noise": b"".join(_noise(n, part) for part in range(5))} for n in range(2)]
    tokens = [{"tokens": np.arange(length, dtype="<u2") % 11} for length in (900, 0, 40, 300)]
    missing = [
        {"a": 1, "b": "x"},
        {"b": None},
        {},
        {"b": 2.0, "a": 2},
        {"a": 3},
        {"late": [1], "": 0, "\udc80": 1},
    ]
    history = [
        (small[:3], {"metadata": {"classes": ["cat", "dog"], "step": 1}}),
        ([{"n": 0.5, "new": b"x"}], {**append, **raw, "metadata": {"step": 2}}),
        (small[:3], append),
        (small[3:], {"mode": "overwrite"}),
    ]
    return {
        "empty": Case("No samples.", [([], {})]),
        "values": Case("Every kind of value, in one column.", [([{"v": v} for v in every_value()], raw)]),
        "nested": Case("Every kind of value, within a list.", [([{"v": every_value()}], {})]),
        "narrow": Case(
            "One zstd frame a segment, in several blocks and chunks.",
            [(narrow, {"block_bytes": 700, "chunk_size": 80})],
        ),
        "wide": Case("One frame a value: compressed, empty, and raw where zstd does not pay.", [(wide, {})]),
        "wide-raw": Case(
            "The samples of wide with no compression. The fingerprint is the same.", [(wide, raw)]
        ),
        "dictionary": Case("Frames that need a dictionary.", [([{"text": text} for text in phrases()], {})]),
        "cut": Case("Long vectors cut into many frames.", [(tokens, {"block_bytes": 8192})]),
        "uneven": Case("Frames cut without regard to the values.", [(small, raw)], _cut_unevenly),
        "missing": Case(
            "Keys that are missing, late, empty or in another order.", [(missing, {"chunk_size": 4})]
        ),
        "tuples": Case("Tuple samples of several lengths.", [([(1, "a"), (2,), (3, "c", [0.5])], {})]),
        "forms": Case("All three forms in one block.", [([{"a": 1}, (1, 2), None, {}, (), {1: 2}, "a"], {})]),
        "numbers": Case("Plain integers, 8 to a block.", [(list(range(100)), {"block_bytes": 64})]),
        "letters": Case(
            "Plain strings, 4 to a block.", [(list("abcdefghijklmnopqrstuvwxyz"), {"block_bytes": 4})]
        ),
        "versions": Case(
            "Two appends, one of them of a chunk that is already there, and an overwrite.", history
        ),
        "lagging": Case("index.json is a version behind.", [(small[:1], {}), (small[1:2], append)], _lag),
        "unannounced": Case(
            "The writer died before it wrote index.json.",
            [(small[:1], {})],
            lambda folder: (folder / "index.json").unlink(),
        ),
        "future": Case(
            "An optional feature, and fields that a reader must ignore.", [(small, raw)], _add_unknown_fields
        ),
    }
