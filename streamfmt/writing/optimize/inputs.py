"""Draws the inputs a batch at a time, names them in messages, and hashes them for a resume to check."""

from __future__ import annotations

import contextlib
import itertools
import operator
import reprlib
import sys
import time
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import msgpack
import numpy as np
import xxhash
from numpy.typing import NDArray

from streamfmt.errors import OptionError

_BATCH_BYTES = 4 << 20
_BATCH_SECONDS = 0.2  # so that a slow iterator does not keep the workers waiting for a full batch
_MAX_HASHED_AHEAD = 1 << 20

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200
_short.maxlevel = 2


def show(item: Any) -> str:
    """Return a short repr."""
    return _short.repr(item)[:400]


def name_input(position: int, item: Any) -> str:
    """Return what messages call an input."""
    return f"input {position} ({show(item)})"


@dataclass(frozen=True)
class InputBatch:
    """Consecutive inputs."""

    start: int
    items: list[Any]
    digests: NDArray[np.uint64]  # [items + 1]: the hash of all the inputs before each, and before the next

    @property
    def stop(self) -> int:
        """The position after the last input."""
        return self.start + len(self.items)

    def digest(self, position: int) -> int:
        """Return the hash of all the inputs before a position."""
        return int(self.digests[position - self.start])

    def cut(self, start: int, stop: int) -> InputBatch:
        """Return the inputs between two positions."""
        low, high = start - self.start, min(stop, self.stop) - self.start
        return InputBatch(start, self.items[low:high], self.digests[low : high + 1])


class InputStream:
    """The inputs, read once."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        if isinstance(inputs, str | bytes | PurePath | Mapping | set | frozenset):
            raise OptionError(f"inputs is a {type(inputs).__name__}. {_advice(inputs)}")
        try:
            self._items = iter(inputs)
        except TypeError as error:
            raise OptionError(
                f"inputs={show(inputs)} cannot be iterated ({error}). Give a list, a range or a generator."
            ) from None
        self._inputs = inputs
        self._packer = msgpack.Packer(default=_plain, unicode_errors="surrogatepass")
        #: How many inputs there are, if that is known for sure.
        self.count: int | None = None
        with contextlib.suppress(TypeError):
            self.count = len(inputs)  # type: ignore[arg-type]
        self.estimate = operator.length_hint(inputs) or None
        self.position = 0
        #: The hash of the inputs that have been taken.
        self.digest = 0
        self.ended = False
        #: What the iterator raised, which ended it.
        self.error: Exception | None = None

    def describe(self) -> dict[str, Any]:
        """Return what is known of the inputs before they are read, and enough to tell most runs apart."""
        head = list(itertools.islice(self._items, 1))
        self._items = itertools.chain(head, self._items)
        facts = {"count": self.count, "first": self._hash_all(head), "all": None}
        if isinstance(self._inputs, list | tuple | range) and len(self._inputs) <= _MAX_HASHED_AHEAD:
            facts["all"] = self._hash_all(self._inputs)
        return facts

    def take(self, count: int) -> InputBatch:
        """Return up to `count` inputs: fewer if they are large or slow to come, and none at the end."""
        items, hashes = [], [self.digest]
        room, deadline = _BATCH_BYTES, time.monotonic() + _BATCH_SECONDS
        try:
            for position, item in zip(range(self.position, self.position + count), self._items):
                data = self._serialize(item)
                items.append(item)
                hashes.append(xxhash.xxh3_64_intdigest(data, position))
                room -= len(data)
                if room <= 0 or time.monotonic() > deadline:
                    break
            else:
                self.ended = len(items) < count
        except Exception as error:  # noqa: BLE001 - raised once the inputs before it are safe
            self.error, self.ended = error, True
        batch = InputBatch(self.position, items, np.array(hashes, np.uint64).cumsum())
        self.position, self.digest = batch.stop, batch.digest(batch.stop)
        return batch

    def size_of(self, item: Any) -> int:
        """Return about how many bytes an input holds."""
        return len(self._serialize(item))

    def _hash_all(self, items: Iterable[Any]) -> str:
        hashes = map(xxhash.xxh3_64_intdigest, map(self._serialize, items), itertools.count())
        return f"{sum(hashes) % 2**64:016x}"

    def _serialize(self, item: Any) -> bytes:
        """Return bytes that are the same for an equal input in any process, which a pickle is not."""
        try:
            data: bytes = self._packer.pack(item)
        except Exception:  # noqa: BLE001 - it holds itself, or cannot be pickled: its class is all we know
            return type(item).__qualname__.encode()
        return data


def _plain(value: Any) -> Any:
    """Return a value that msgpack does not know as one that it does."""
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, int):
        return hex(value)
    if isinstance(value, set | frozenset):
        return sorted(msgpack.packb(item, default=_plain, unicode_errors="surrogatepass") for item in value)
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType):
        return getattr(value, "__qualname__", value.__name__)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        flat = value.detach().cpu().contiguous().reshape(-1)
        return [str(value.dtype), list(value.shape), flat.view(torch.uint8).numpy().tobytes()]
    if isinstance(value, np.ndarray | np.generic):
        return [value.dtype.str, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    with contextlib.suppress(TypeError):
        reduced = value.__reduce_ex__(4)
        return [list(field) if isinstance(field, Iterator) else field for field in reduced]
    return type(value).__qualname__


def _advice(inputs: Any) -> str:
    if isinstance(inputs, Mapping):
        return "Give list(inputs), inputs.values() or inputs.items(), as fn needs."
    if isinstance(inputs, set | frozenset):
        return "Its order may change from run to run. Give sorted(inputs)."
    return 'Give a list of inputs, such as [path] or sorted(Path(folder).glob("*.jpg")).'
