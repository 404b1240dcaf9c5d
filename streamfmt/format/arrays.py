"""NumPy arrays and torch tensors, to and from bytes."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import UnsupportedValueError
from streamfmt.format.limits import MAX_DIMENSIONS, MAX_SAMPLE_BYTES
from streamfmt.format.types import TENSOR_DTYPES, ValueType, storable

if TYPE_CHECKING:
    import torch


def encode_array(array: NDArray[Any]) -> tuple[ValueType, bytes]:
    """Return an array's type, and a copy of its elements in C order."""
    return _array_type(array.dtype, array.shape), array.tobytes()


def encode_scalar(scalar: np.generic) -> tuple[ValueType, bytes]:
    """Return a NumPy scalar's type and bytes."""
    # An empty string still has one element's bytes in an array.
    array = np.asarray(scalar)
    if isinstance(scalar, str | bytes) and len(array.item()) != len(scalar):
        raise UnsupportedValueError("NumPy drops the zero bytes that end a string. Store a str or bytes.")
    return ValueType("scalar", _array_type(array.dtype, ()).name), array.tobytes()


def encode_tensor(tensor: torch.Tensor) -> tuple[ValueType, bytes]:
    """Return a tensor's type, and a copy of its elements in C order."""
    import torch

    name = str(tensor.dtype).removeprefix("torch.")
    if name not in TENSOR_DTYPES or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise UnsupportedValueError(
            f"a {tensor.layout} tensor of {tensor.dtype} on {tensor.device} cannot be stored. "
            "Store a dense tensor of a common dtype."
        )
    shape = _stored_shape(tuple(tensor.shape), tensor.element_size())
    return ValueType("tensor", name, shape), tensor_bytes(tensor, name)


def tensor_bytes(tensor: torch.Tensor, name: str) -> bytes:
    """Return a copy, in C order, of the elements of a dense tensor whose dtype has this name."""
    import torch

    dense = tensor.detach().cpu().resolve_conj().resolve_neg()
    return dense.view(getattr(torch, np.dtype(TENSOR_DTYPES[name]).name)).numpy().tobytes()


def stored_type(kind: ValueType) -> ValueType:
    """Return a type as it is stored, in which the first dimension follows from the length if it can."""
    return kind._replace(shape=(None, *kind.shape[1:])) if kind.shape and all(kind.shape[1:]) else kind


def decode_array(kind: ValueType, data: memoryview | bytes) -> NDArray[Any]:
    """Return a new, writable array."""
    shape, dtype = _layout(kind, len(data))
    array: NDArray[Any] = np.ndarray(shape, dtype, data).copy()
    if dtype.kind == "U":
        # NumPy trusts its code points, and would build a broken str from a bad one.
        str(data, "utf-32-le" if kind.name[0] == "<" else "utf-32-be", "surrogatepass")
    return array


def to_tensor(array: NDArray[Any], kind: ValueType) -> torch.Tensor:
    """Return the tensor that shares `array`'s memory, with the dtype that `kind` names."""
    import torch

    tensor = torch.from_numpy(array)
    return tensor.view(getattr(torch, kind.name)) if kind.kind == "tensor" else tensor


@functools.lru_cache(maxsize=4096)
def _layout(kind: ValueType, length: int) -> tuple[tuple[int, ...], np.dtype[Any]]:
    return kind.shape_for(length), np.dtype(kind.dtype)


@functools.lru_cache(maxsize=4096)
def _array_type(dtype: np.dtype[Any], shape: tuple[int, ...]) -> ValueType:
    if not storable(dtype):
        raise UnsupportedValueError(
            f"NumPy's dtype {dtype} cannot be stored. Use tolist(), or one array for each field."
        )
    return ValueType("array", dtype.str, _stored_shape(shape, dtype.itemsize))


def _stored_shape(shape: tuple[int, ...], itemsize: int) -> tuple[int | None, ...]:
    if len(shape) > MAX_DIMENSIONS or math.prod(size or 1 for size in shape) * itemsize > MAX_SAMPLE_BYTES:
        raise UnsupportedValueError(
            f"an array of shape {shape} is past the limit of 1 GiB and {MAX_DIMENSIONS} dimensions. Split it."
        )
    return (None, *shape[1:]) if shape and all(shape[1:]) else shape
