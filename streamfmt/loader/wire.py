"""Pickles a worker's batches, so that tensors cross the socket fast and arrive writable."""

from __future__ import annotations

import pickle
import sys
from collections import Counter
from typing import Any

import cloudpickle
import numpy as np
import torch

from streamfmt.datasets.pipeline.batch import BatchColumns
from streamfmt.processes import messages


class _BatchPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and _is_plain(value):
            # torch's own reducers cost half a millisecond a tensor, and copy all that a view's base holds.
            flat = value.contiguous().reshape(-1)
            raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
            return _rebuild_tensor, (raw, str(value.dtype).removeprefix("torch."), tuple(value.shape))
        if type(value) is np.ndarray and not value.flags.writeable:
            return value.copy().__reduce_ex__(5)
        if type(value) is BatchColumns:
            columns = {key: _bytes_as_buffers(column) for key, column in value.columns.items()}
            return BatchColumns, tuple(value._replace(columns=columns))
        is_main_class = isinstance(value, type) and value.__module__ == "__main__"
        if is_main_class and getattr(sys.modules["__main__"], value.__name__, None) is not value:
            # A notebook's class cannot be imported by name, so it goes back by value, as it came.
            return pickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented


def _bytes_as_buffers(column: Any) -> Any:
    """Return a column of large files as buffers, which travel beside the pickle and arrive as bytes."""
    first = column[0] if type(column) is list and column else None
    if type(first) is not bytes or len(first) < messages.SMALL_BYTES:
        return column
    # A file that rows share stays in the pickle, which holds it once. A buffer would be sent for each row.
    uses = Counter(map(id, column))
    return [
        pickle.PickleBuffer(value) if type(value) is bytes and uses[id(value)] == 1 else value
        for value in column
    ]


def _is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether the tensor can be rebuilt from its bytes, dtype and shape alone."""
    special = (
        tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    )
    return (
        tensor.device.type == "cpu" and tensor.layout == torch.strided and tensor.numel() > 0 and not special
    )


def _rebuild_tensor(raw: Any, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(raw).view(getattr(torch, dtype)).reshape(shape)


def pack(value: Any) -> messages.Message:
    """Return a worker's result as a message, with its tensors as plain bytes."""
    return messages.pack(value, _BatchPickler)
