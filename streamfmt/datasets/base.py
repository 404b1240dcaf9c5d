"""What every dataset is: an immutable, map-style sequence of samples."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch.utils.data

from streamfmt.datasets.mixture import Mixture, warn_of_cache_problems
from streamfmt.datasets.pipeline.scanning import scan
from streamfmt.errors import OptionError, OutOfRangeError
from streamfmt.format import codecs
from streamfmt.order.permutation import Ints
from streamfmt.processes import pickling

_CODECS = "_shipped_codecs"


class SampleSequence(torch.utils.data.Dataset[Any]):
    """The base of StreamingDataset and CombinedStreamingDataset."""

    #: How the loader, iteration and `__getitems__` read this dataset.
    _mixture: Mixture

    def __len__(self) -> int:
        return len(self._mixture)

    def __iter__(self) -> Iterator[Any]:
        return scan(self._mixture, *_draw_seeds(self._mixture, 1))

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """Return many samples at once, which is faster than one by one."""
        return fetch(self._mixture, *address(self._mixture, check_indices(indices, len(self))))

    def _repr_html_(self) -> str:
        """Return the first samples and a summary of the columns, which a notebook shows."""
        from streamfmt.viewer.page import notebook_view

        return notebook_view(self._mixture)

    def __getstate__(self) -> dict[str, Any]:
        # The codecs travel with the dataset, because a spawned worker has not run the code that
        # registered them.
        registered = pickling.dumps_by_name(codecs.registered(), "A codec", "Define it in a module")
        return {**vars(self), _CODECS: registered}

    def __setstate__(self, state: dict[str, Any]) -> None:
        codecs.adopt(pickling.loads(state.pop(_CODECS), "a codec"))
        vars(self).update(state)


def address(mixture: Mixture, indices: Ints) -> tuple[Ints, Ints]:
    """Return the source of each sample, and its index there."""
    if mixture.recipe is None:
        return np.zeros_like(indices), indices
    return mixture.recipe.unshuffled(indices)


def fetch(mixture: Mixture, sources: Ints, indices: Ints) -> list[Any]:
    """Return some samples by random access."""
    if not len(indices):
        return []
    window = mixture.read(sources, indices, _draw_seeds(mixture, len(indices)))
    # Of the workers of torch's DataLoader only the first warns, so that the warning appears once.
    if not getattr(torch.utils.data.get_worker_info(), "id", 0):
        warn_of_cache_problems(mixture.cache_problems())
    return list(map(window.sample, range(len(indices))))


def _draw_seeds(mixture: Mixture, count: int) -> list[int]:
    """Return seeds for the decoders from torch's generator, which is left alone if there are no decoders."""
    return torch.randint(1 << 62, (count,), device="cpu").tolist() if mixture.decodes else []


def check_index(index: Any, length: int) -> Ints:
    """Return one index, counted from the start, as an array."""
    try:
        number = operator.index(index)
    except TypeError:
        raise OptionError(
            f"{index!r:.60} is not an index. Give an int. A list of ints goes to select, and the names of "
            "columns to columns=."
        ) from None
    if not -length <= number < length:
        raise OutOfRangeError(f"Index {number} is outside a dataset of {length:,} samples.")
    return np.array([number % length])


def check_indices(indices: Any, length: int) -> Ints:
    """Return indices, counted from the start, as a new array."""
    textual = isinstance(indices, str | bytes)
    if textual or not isinstance(indices, Iterable) or getattr(indices, "ndim", 1) != 1:
        raise OptionError(f"{indices!r:.60} is not a list of indices. Give a flat list or array of ints.")
    if isinstance(indices, torch.Tensor):
        indices = indices.numpy(force=True)
    elif isinstance(indices, range) and indices[1:]:  # len() would overflow on a huge range
        check_index(indices[-1], length)
        return (check_index(indices[0], length) + np.arange(len(indices)) * indices.step) % length
    listed = indices if isinstance(indices, np.ndarray) else list(indices)
    kinds = {listed.dtype.type} if isinstance(listed, np.ndarray) else set(map(type, listed))
    if torch.Tensor in kinds:  # a bool among them would pass for 0 or 1
        return check_indices([i.tolist() if isinstance(i, torch.Tensor) else i for i in listed], length)
    if len(listed) and kinds & {bool, np.bool_}:
        raise OptionError("The indices hold True or False. For a mask, give numpy.flatnonzero(mask).")
    array = np.asarray(listed) if all(issubclass(kind, int | np.integer) for kind in kinds) else None
    if array is None or array.dtype.kind not in "iu" or ((array < -length) | (array >= length)).any():
        # One at a time, to name the bad one.
        return np.array([check_index(index, length)[0] for index in listed], np.int64)
    return array.astype(np.int64) % max(length, 1)
