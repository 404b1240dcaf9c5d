"""The registry of codecs, which store types that the format does not know."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from streamfmt.errors import OptionError
from streamfmt.format.types import is_codec_name
from streamfmt.options import check_callable


class Codec(NamedTuple):
    """How one class becomes a supported value, and back."""

    name: str
    cls: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


class UnknownCodecError(OptionError, LookupError):
    """A stored value needs a codec that this process has not registered."""


BY_NAME: dict[str, Codec] = {}
BY_CLASS: dict[type, Codec] = {}

_MISSING = contextvars.ContextVar[dict[str, None] | None]("missing_codecs", default=None)


def register(codec: Codec) -> None:
    """Add a codec, in place of any of the same name."""
    if not is_codec_name(codec.name):
        raise OptionError(f"name={codec.name!r} is not allowed. Give the codec a short, printable name.")
    if not isinstance(codec.cls, type):
        raise OptionError(f"cls={codec.cls!r} is not a class. Give the class that the codec stores.")
    check_callable("encode", codec.encode, optional=False)
    check_callable("decode", codec.decode, optional=False)
    # A notebook that defines a class again keeps writing its old instances under the new codec.
    for cls in [codec.cls, *(cls for cls, old in BY_CLASS.items() if old.name == codec.name)]:
        BY_CLASS[cls] = codec
    # It goes last, so that a worker that adopts the codecs in order writes with the same one.
    BY_NAME.pop(codec.name, None)
    BY_NAME[codec.name] = codec


def decode(name: str, stored: Any) -> Any:
    """Return the value that the codec of this name has stored."""
    if name in BY_NAME:
        return BY_NAME[name].decode(stored)
    missing = _MISSING.get()
    if missing is None:
        raise UnknownCodecError(
            f"a value was stored with the codec {name!r}. Call streamfmt.register_codec({name!r}, ...) "
            "before reading, or leave its column out with columns=."
        )
    missing[name] = None
    return stored


def allowing_missing(missing: dict[str, None]) -> contextvars.Context:
    """Return a context in which an unknown codec's values stay as stored, and its name joins `missing`."""
    context = contextvars.copy_context()
    context.run(_MISSING.set, missing)
    return context


def registered() -> list[Codec]:
    """Return this process's codecs, to send to a worker."""
    return list(BY_NAME.values())


def adopt(codecs: Iterable[Codec]) -> None:
    """Register another process's codecs."""
    for codec in codecs:
        register(codec)
