"""A file as one value of a sample, decoded as its extension says."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from streamfmt.errors import InputError
from streamfmt.format.limits import MAX_SAMPLE_BYTES
from streamfmt.sources import compressed, media, names
from streamfmt.sources.files import SourceFile
from streamfmt.sources.reader import AmbiguousInputError, Bad, Context
from streamfmt.sources.text import json_values
from streamfmt.sources.text.passages import read_text

_PICKLES = (".pkl", ".pickle", ".pyd", ".pth", ".pt")
_TEXTS = (".txt", ".text", ".transcript")
_INTEGERS = (".cls", ".cls2", ".class", ".count", ".index", ".inx", ".id")
_JSON = (".json", ".jsn")
# WebDataset's own reader leaves these as bytes.
_OTHER_TEXTS = (".caption", ".lab", ".md", ".xml", ".srt", ".vtt")


def decode(field: str, data: bytes, context: Context) -> Any:
    """Return the value of a file whose name ends in `field`. Raises ValueError if it has none."""
    _, extension = names.split_extension(f".{field}")
    if extension in compressed.SUFFIXES:
        return data
    if extension in _TEXTS:
        return data.decode()
    if extension in _INTEGERS:
        return int(data)
    if extension == ".npy":
        return media.load_array(data)
    if extension in _JSON:
        value = json_values.parse(data)
        if isinstance(value, Bad):
            raise InputError(value.reason)
        return value
    if extension in _PICKLES:
        context.note(f"The field {field!r} is pickled. It is never loaded, and is kept as bytes.")
    if context.options.format == "videos" and names.medium(extension) == "video":
        return media.checked_video(data)
    return media.checked_image(data) if names.medium(extension) == "image" else data


def load(file: SourceFile, context: Context) -> Any:
    """Return the value of a file that joins a sample. Text loses its final line ends."""
    _, extension = names.split_extension(file.name)
    try:
        with reading(file):
            if extension in _TEXTS or extension in _OTHER_TEXTS:
                return read_text(file, context).rstrip("\n")
            is_text = extension in _JSON or extension in _INTEGERS
            data = read_text(file, context).encode() if is_text else context.files.read(file)
            return decode(extension[1:], data, context)
    except ValueError as error:
        failure = AmbiguousInputError if isinstance(error, AmbiguousInputError) else InputError
        raise failure(f"{file}: {str(error).removesuffix('.')}.") from error


@contextlib.contextmanager
def reading(file: SourceFile) -> Iterator[None]:
    """Raise InputError, which marks a bad record, for a file that is too large or cannot be read."""
    if file.size > MAX_SAMPLE_BYTES:
        raise InputError(f"it has {file.size:,} bytes, and the limit is 1 GiB a sample.")
    try:
        yield
    except (PermissionError, FileNotFoundError) as error:
        if not file.local:
            raise
        raise InputError(f"it cannot be read: {error.strerror}.") from error
