"""A Python value in the vectors' JSON notation, in which two values are equal only if their types are."""

from __future__ import annotations

import datetime as dt
import decimal
import uuid
from fractions import Fraction
from typing import Any

import numpy as np
import PIL.Image
import torch

import streamfmt as sf


def register_fraction() -> None:
    """Register the one codec that the vectors use."""
    sf.register_codec("fraction", Fraction, Fraction.as_integer_ratio, lambda pair: Fraction(*pair))


def notate(value: Any) -> Any:
    """Return the value as spec/README.md writes it."""
    if isinstance(value, np.generic):
        return {"scalar": _array(np.asarray(value))}
    if isinstance(value, PIL.Image.Image):
        mode = value.palette.mode if value.palette else None
        palette = bytes(value.getpalette(mode) or ()) if mode else None
        return {"pixels": notate([value.mode, *value.size, mode, palette, value.info, value.tobytes()])}
    return _NOTATIONS[type(value)](value)


def _array(array: Any) -> list[Any]:
    return [array.dtype.str, list(array.shape), array.tobytes().hex()]


def _tensor(tensor: torch.Tensor) -> dict[str, Any]:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    data = bytes(flat.view(torch.uint8).tolist())
    return {"tensor": [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), data.hex()]}


def _dict(value: dict[Any, Any]) -> dict[str, Any]:
    if all(type(key) is str for key in value):
        return {"dict": {key: notate(item) for key, item in value.items()}}
    return {"pairs": [[notate(key), notate(item)] for key, item in value.items()]}


def _moment(moment: dt.datetime | dt.time) -> dict[str, Any]:
    offset = moment.utcoffset()
    microseconds = None if offset is None else offset // dt.timedelta(microseconds=1)
    text, zone = moment.replace(tzinfo=None).isoformat(), getattr(moment.tzinfo, "key", None)
    return {type(moment).__name__: [text, moment.fold, microseconds, zone]}


_NOTATIONS: dict[type, Any] = {
    **dict.fromkeys([type(None), bool, str], lambda value: value),
    int: lambda value: value if abs(value) < 2**53 else {"int": str(value)},
    float: lambda value: {"float": repr(value)},
    complex: lambda value: {"complex": notate([value.real, value.imag])},
    bytes: lambda value: {"bytes": value.hex()},
    bytearray: lambda value: {"bytearray": value.hex()},
    list: lambda value: list(map(notate, value)),
    tuple: lambda value: {"tuple": list(map(notate, value))},
    dict: _dict,
    np.ndarray: lambda value: {"array": _array(value)},
    torch.Tensor: _tensor,
    dt.date: lambda value: {"date": value.isoformat()},
    dt.time: _moment,
    dt.datetime: _moment,
    dt.timedelta: lambda value: {"timedelta": [value.days, value.seconds, value.microseconds]},
    decimal.Decimal: lambda value: {"decimal": str(value)},
    uuid.UUID: lambda value: {"uuid": value.hex},
    sf.Image: lambda value: {"image": value.data.hex()},
    Fraction: lambda value: {"codec": ["fraction", notate(value.as_integer_ratio())]},
}
