"""Checks for the arguments that users pass."""

from __future__ import annotations

import difflib
import numbers
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, TypeVar

from streamfmt.errors import OptionError, naming

T = TypeVar("T")

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE)


def parse_size(name: str, value: object, minimum: int = 1) -> int:
    """Return the bytes in a size such as 4096, "50GB" or "64MiB"."""
    size = None
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        number, prefix, binary = match.groups()
        power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
        size = int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif _is_int(value) or (isinstance(value, float) and value.is_integer()):
        size = int(value)  # type: ignore[call-overload]
    if size is None or size < minimum:
        message = (
            f'{name}={value!r} is not a size. Give {minimum} or more bytes, or a string such as "64MiB".'
        )
        raise naming(OptionError(message), name)
    return size


def format_size(size: float) -> str:
    """Return a size as people read it."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def check_int(name: str, value: Any, minimum: int | None = 0, maximum: int | None = None) -> int:
    """Return `value` as an int, if it is a whole number within the bounds."""
    if _is_int(value) and (minimum is None or value >= minimum) and (maximum is None or value <= maximum):
        return int(value)
    bounds = "" if minimum is None else f" of {minimum} or more"
    if maximum is not None:
        bounds = f" from {minimum} to {maximum}"
    raise naming(OptionError(f"{name}={value!r} is not allowed. Give a whole number{bounds}."), name)


def check_choice(name: str, value: T, choices: Sequence[T]) -> T:
    """Return `value`, if it is one of `choices`."""
    if value not in choices:
        raise OptionError(f"{name}={value!r} is not allowed. Give one of {', '.join(map(repr, choices))}.")
    return value


def check_flag(name: str, value: Any) -> bool:
    """Return `value` as a bool. A string such as "false" would otherwise count as true."""
    if isinstance(value, str | bytes) or not (value is None or value in (True, False)):
        raise OptionError(f"{name}={value!r} is not allowed. Give True or False.")
    return bool(value)


def check_callable(name: str, value: T, optional: bool = True) -> T:
    """Return `value`, if it can be called."""
    if not callable(value) and not (optional and value is None):
        raise OptionError(f"{name}={value!r} cannot be called. Give a function.")
    return value


def suggest(word: object, known: Iterable[object]) -> str:
    """Return a sentence that proposes the nearest known name, or nothing."""
    near = difflib.get_close_matches(str(word), [str(name) for name in known], n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def _is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
