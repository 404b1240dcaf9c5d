"""Runs a view's decoders on gathered rows, on several threads, and puts the results among the columns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.datasets.view import View
from streamfmt.errors import ColumnError, InputError, OptionError, blame, sample_error_of
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, NONE, ValueType
from streamfmt.format.values import NotPlainError
from streamfmt.media.decoder import Decoder, unwrap
from streamfmt.order.permutation import Ints
from streamfmt.reading import Column, Samples, Table, check_columns
from streamfmt.storage.executors import Executor, raise_if_cancelled

Task = Callable[[], None]

_DECODED_KINDS = ("image", "pixels", "bytes", "bytearray", "dict")
_ABSENT = object()


def check_decoders(decode: Any, table: Table, columns: Any) -> dict[Key, Decoder]:
    """Return the decoders that `decode=` names, if they suit the table, which was opened for `columns`."""
    if decode is None or isinstance(decode, bool):
        return {}
    if not isinstance(decode, Mapping):
        raise OptionError(
            f"decode={decode!r} is not allowed. Give False, or a decoder for each column, such as "
            '{"image": streamfmt.DecodeImage(224)}.'
        )
    for key, decoder in decode.items():
        if not isinstance(decoder, Decoder):
            raise OptionError(
                f"decode= has {decoder!r:.60} for the column {key!r}, which is no decoder. Give one such as "
                f"streamfmt.DecodeImage(224). A function goes in map({{{key!r}: fn}})."
            )
        if not len(table.block_rows):  # an empty dataset has no columns to check
            continue
        if table.schema.form == "value" and key is not None:
            raise ColumnError(
                f"{table.url} has no column {key!r}: each sample is one value. Give decode={{None: decoder}}."
            )
        if table.schema.form != "value":
            where = table.url if columns is None else f"The part of {table.url} that columns= chooses"
            check_columns([key], [name for name in table.schema.keys if name is not None], where)
        kinds = [kind for kind in table.value_types(key) if kind not in (MISSING, NONE)]
        if kinds and not any(kind.kind in _DECODED_KINDS for kind in kinds):
            raise ColumnError(
                f"The column {key!r} of {table.url} holds {kinds[0].label} values, and "
                f"{type(decoder).__name__} takes files. Store each file's bytes, or leave it out of decode=."
            )
    return dict(decode)


class DecodeThreads:
    """The threads that share the values of each window. With a count of 0, the caller decodes them."""

    def __init__(self, count: int) -> None:
        self.count, self._executor = count, Executor(count, "streamfmt-decode")

    def run(self, tasks: list[Task]) -> None:
        """Return when all tasks are done. A thread takes the next one whenever it is free."""
        waiting = iter(tasks)
        if not self.count:
            return _run_all(waiting)
        work = functools.partial(_run_all, waiting)
        for future in [self._executor.submit(work) for _ in range(min(self.count, len(tasks)))]:
            future.result()


def _run_all(tasks: Iterator[Task]) -> None:
    for task in tasks:
        raise_if_cancelled()
        task()


class _Decoded(NamedTuple):
    """What a decoder made of some rows of a column."""

    #: For each row: the result, the error, None for None, or `_ABSENT`.
    results: list[Any]
    #: [rows, *shape], if the shape is fixed. The results are then its rows.
    array: NDArray[Any] | None

    def part(self, start: int, stop: int) -> _Decoded:
        return _Decoded(self.results[start:stop], None if self.array is None else self.array[start:stop])


class DecodedSamples(Samples):
    """Gathered columns, some of them decoded. A value that failed raises its error when it is asked for."""

    def __init__(self, view: View, columns: Mapping[Key, Column], decoded: Mapping[Key, _Decoded]) -> None:
        stored = {key: column for key, column in columns.items() if key not in decoded}
        super().__init__(view.table.schema, stored, open_images=view.open_images)
        self._keys, self._decoded = view.table.schema.keys, decoded

    @classmethod
    def begin(
        cls, view: View, columns: Mapping[Key, Column], rows: Ints, seeds: Sequence[int]
    ) -> tuple[DecodedSamples, list[Task]]:
        """Return these `rows` of the view's table, and the tasks that decode them, which must run first.

        `columns` lacks those that are read as files.
        """
        by_key: dict[Key, _Decoded] = {}
        tasks: list[Task] = []
        for key, decoder in view.decoding.items():
            array = None if decoder.shape is None else np.empty((len(rows), *decoder.shape), decoder.dtype)
            decoded = by_key[key] = _Decoded([_ABSENT] * len(rows), array)
            for row, (stored_row, seed) in enumerate(zip(rows.tolist(), seeds)):
                if key not in columns:
                    read = functools.partial(view.table.open, stored_row, key)
                elif columns[key].type_of(row) != MISSING:
                    read = functools.partial(_unwrapped, columns[key], row)
                else:
                    continue
                tasks.append(functools.partial(_decode, decoder, read, seed, decoded, row))
        return cls(view, columns, by_key), tasks

    @property
    def complete(self) -> bool:
        return all(
            not isinstance(result, Exception) if array is None else isinstance(result, np.ndarray)
            for results, array in self._decoded.values()
            for result in results
        )

    def sizes(self) -> Any:
        decoded = [
            [getattr(result, "nbytes", 0) for result in values.results] for values in self._decoded.values()
        ]
        return super().sizes() + np.sum(decoded, axis=0, dtype=np.int64)

    def part(self, start: int, stop: int) -> DecodedSamples:
        part = super().part(start, stop)
        part._decoded = {key: decoded.part(start, stop) for key, decoded in self._decoded.items()}
        return part

    def _build_ahead(self) -> None:
        """Build none: decoding takes far longer than building a sample does."""

    def fields(self, row: int, *, plain: bool = False) -> dict[Key, Any]:
        fields = super().fields(row, plain=plain)
        for key, decoded in self._decoded.items():
            result = decoded.results[row]
            if decoded.array is not None and isinstance(result, np.ndarray):
                result = result.copy()  # a sample that is kept should not keep its whole window
            if result is not _ABSENT:
                fields[key] = _delivered(key, result, plain)
        return {key: fields[key] for key in self._keys if key in fields}

    def objects(self, key: Key, *, plain: bool = False) -> list[Any]:
        if key not in self._decoded:
            return super().objects(key, plain=plain)
        return [_delivered(key, result, plain) for result in self._decoded[key].results]

    def array(self, key: Key, kind: ValueType) -> NDArray[Any]:
        array = self._decoded[key].array if key in self._decoded else None
        return super().array(key, kind) if array is None else array


def _unwrapped(column: Column, row: int) -> Any:
    return unwrap(column.value(row, open_images=False))


def _decode(decoder: Decoder, read: Callable[[], Any], seed: int, decoded: _Decoded, row: int) -> None:
    out = None if decoded.array is None else decoded.array[row]
    try:
        value = read()
        result = None if value is None else decoder.decode(value, Random(seed), out)
        if out is not None and result is not None and result is not out:
            out[...], result = result, out
    except Exception as error:  # noqa: BLE001 - it is raised when its sample is asked for
        result = error
    decoded.results[row] = result


def _delivered(key: Key, result: Any, plain: bool) -> Any:
    """Return a decoder's result as the user gets it, or raise its error."""
    if isinstance(result, InputError):  # a SampleError too, as any sample that fails to decode raises
        raise sample_error_of(InputError)(f"column {key!r}: {result}") from result
    if isinstance(result, Exception):
        raise blame(result, f"column {key!r}")
    if not isinstance(result, np.ndarray):
        return None if result is _ABSENT else result
    if plain:
        raise NotPlainError
    import torch

    return torch.from_numpy(result)
