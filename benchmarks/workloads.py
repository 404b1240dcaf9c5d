"""The samples that every library stores and reads, and the check that an epoch held each of them once."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Sample = dict[str, Any]

SEQ_LEN = 2048
TEXT_PASSES = 5
TOKEN_PASSES = 8
CHAT_PASSES = 2
ROLES = ("system", "user", "assistant")
PHOTO_PASSES = 3.15  # 1.5 GB

# "packed" is the tokens workload stored as documents and cut into the same rows by `pack`;
# "photos" is more of the jpeg workload;
# "wide" is a table of 40 numeric columns; "chat" is the text workload's paragraphs as lists of messages.
BATCH_SIZES = {
    **dict.fromkeys(("arrays", "text", "wide", "chat"), 256),
    **dict.fromkeys(("tokens", "packed"), 16),
    **dict.fromkeys(("jpeg", "photos"), 64),
}


def samples(workload: str, raw: Path, times: int = 1) -> Iterator[Sample]:
    """Yield the workload's samples `times` over, with ids that count from 0."""
    rows = itertools.chain.from_iterable(_rows(workload, raw) for _ in range(times))
    return ({"id": i, **row} for i, row in enumerate(rows))


def _rows(workload: str, raw: Path) -> Iterator[Sample]:
    if workload == "arrays":
        pairs = zip(np.load(raw / "images.npy"), np.load(raw / "labels.npy").tolist())
        return ({"image": image, "label": label} for image, label in pairs)
    if workload == "text":
        return ({"text": text} for text in _texts(raw) * TEXT_PASSES)
    if workload == "chat":
        return ({"messages": _messages(text)} for text in _texts(raw) * CHAT_PASSES)
    if workload == "tokens":
        return ({"tokens": row} for row in _token_rows(raw).copy())
    if workload == "packed":
        tokens, ends = np.load(raw / "tokens.npy"), np.load(raw / "lengths.npy").cumsum().tolist()
        return ({"tokens": tokens[start:end]} for start, end in itertools.pairwise([0, *ends]))
    if workload == "wide":
        table = {name: column.tolist() for name, column in np.load(raw / "wide.npz").items()}
        return (dict(zip(table, values)) for values in zip(*table.values()))
    paths = itertools.islice(itertools.cycle(sorted((raw / "jpeg").iterdir())), length(workload, raw))
    return ({"jpeg": path.read_bytes()} for path in paths)


def _texts(raw: Path) -> list[str]:
    return list(json.loads((raw / "texts.json").read_text()))


def _messages(text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in zip(ROLES, text.split("\n\n"))]


def _token_rows(raw: Path) -> NDArray[np.uint16]:
    tokens: NDArray[np.uint16] = np.asarray(np.load(raw / "tokens.npy", mmap_mode="r"))
    return tokens[: len(tokens) // SEQ_LEN * SEQ_LEN].reshape(-1, SEQ_LEN)


def length(workload: str, raw: Path) -> int:
    """Return the number of samples that an epoch of the workload delivers."""
    if workload == "arrays":
        return len(np.load(raw / "labels.npy"))
    if workload in ("text", "chat"):
        return len(_texts(raw)) * (TEXT_PASSES if workload == "text" else CHAT_PASSES)
    if workload in ("tokens", "packed"):
        return len(np.load(raw / "tokens.npy", mmap_mode="r")) // SEQ_LEN
    if workload == "wide":
        return len(np.load(raw / "wide.npz")["sum0"])
    return round(len(list((raw / "jpeg").iterdir())) * (PHOTO_PASSES if workload == "photos" else 1))


def conversion(workload: str, raw: Path) -> tuple[Callable[[str], Any], list[str]]:
    """Return the function and the input files that `optimize` gets."""
    function, folder = (_read_jsonl, "jsonl") if workload == "text" else (_read_jpeg, "jpeg")
    return function, [str(path) for path in sorted((raw / folder).iterdir())]


def _read_jsonl(path: str) -> Iterator[Sample]:
    with open(path) as lines:
        yield from map(json.loads, lines)


def _read_jpeg(path: str) -> Sample:
    return {"id": int(Path(path).stem), "jpeg": Path(path).read_bytes()}


def marker(workload: str) -> Callable[[Any], NDArray[Any]]:
    """Return the function that takes one number for each sample from a batch. It runs on the clock.

    The number is the id, or for tokens a checksum of 32 of the row's tokens, since packed sequences have
    no id. It is a copy, so that no batch is kept alive.
    """
    if workload in ("tokens", "packed"):
        return lambda batch: _checksums((batch["tokens"] if isinstance(batch, dict) else batch).numpy())
    return lambda batch: batch["id"].numpy().copy()


def _checksums(rows: NDArray[np.uint16]) -> NDArray[np.uint64]:
    sums: NDArray[np.uint64] = np.add.reduce(rows.view(np.uint64)[:, ::64], axis=1)
    return sums


def expected_marks(workload: str, raw: Path, count: int) -> NDArray[Any]:
    """Return what `marker` gives over one whole epoch of `count` samples, in the dataset's order."""
    if workload in ("tokens", "packed"):
        return np.resize(_checksums(_token_rows(raw)), count)
    return np.arange(count)


def check(seen: NDArray[Any], expected: NDArray[Any], whole: bool) -> None:
    """Raise unless `seen` holds every expected sample once, or at most once if the epoch was not `whole`."""
    marks, allowed = np.unique(expected, return_counts=True)
    places = np.searchsorted(marks, seen).clip(max=len(marks) - 1)
    if unknown := np.count_nonzero(marks[places] != seen):
        raise ValueError(f"{unknown} samples are not in the dataset")
    surplus = np.bincount(places, minlength=len(marks)) - allowed
    if surplus.max() > 0:
        raise ValueError(f"{surplus[surplus > 0].sum()} samples were repeated")
    if whole and surplus.min() < 0:
        raise ValueError(f"{-surplus.sum()} samples were missed")
