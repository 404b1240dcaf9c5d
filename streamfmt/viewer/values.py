"""What a page shows of a value: text, a number, a class, an array's shape, or a structure of these."""

from __future__ import annotations

import io
import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from streamfmt.errors import MissingExtraError
from streamfmt.format.images import Image
from streamfmt.media.seekable import as_file
from streamfmt.viewer import media
from streamfmt.viewer.markup import Markup, Preview, joined, note, tag

#: The names of the classes of each column of labels. A field of a struct is called "column.field".
Classes = Mapping[str, Sequence[Any]]

_MOST_CHARACTERS = 4000
_MOST_NUMBERS = 12
# A structure shows this many items, and a quarter as many at each level below.
_MOST_ITEMS = 32


def preview(value: Any, classes: Classes, name: str, max_items: int = _MOST_ITEMS) -> Preview:
    """Return what is shown of the value of a column or field of this name."""
    if isinstance(value, np.generic) or (_is_tensor(value) and not value.ndim):
        value = value.item()
    if value is None:
        return Preview(note("None"), "None")
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, bool):
        return Preview(joined(value), "bool", label=str(value))
    if isinstance(value, int | float):
        return _number(value, classes.get(name, ()))
    if isinstance(value, bytes | bytearray | Image | io.IOBase) or _holds_a_file(value):
        return _file(as_file(value), isinstance(value, Image))
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        return media.picture(value)
    if isinstance(value, np.ndarray) or _is_tensor(value):
        return _array(value)
    if isinstance(value, Mapping):
        return _mapping(value, classes, name, max_items)
    if isinstance(value, list | tuple):
        return _sequence(value, classes, name, max_items)
    return Preview(_text(str(value)).markup, type(value).__name__)


def fields(shown: Mapping[Any, Markup]) -> Markup:
    """Return names beside their values."""
    return tag("dl", *(joined(tag("dt", str(key)[:100]), tag("dd", markup)) for key, markup in shown.items()))


def _text(text: str) -> Preview:
    rest = note(f" … of {len(text):,} characters") if len(text) > _MOST_CHARACTERS else ""
    markup = tag("div", text[:_MOST_CHARACTERS], rest, class_="sf-text", dir="auto")
    return Preview(markup if text else note("empty"), "text", {"characters": len(text)})


def _number(number: int | float, names: Sequence[Any]) -> Preview:
    if isinstance(number, int) and 0 <= number < len(names):
        label = str(names[number])[:100]
        return Preview(
            joined(tag("span", label, class_="sf-class"), note(f" {number}")), "class", label=label
        )
    if isinstance(number, int) and number.bit_length() > 256:
        return Preview(note(f"an int of {number.bit_length():,} bits"), "int")
    return Preview(joined(number), type(number).__name__, {"": number} if math.isfinite(number) else None)


def _file(file: BinaryIO, is_image: bool) -> Preview:
    size, remark = file.seek(0, io.SEEK_END), "that do not decode" if is_image else ""
    try:
        if shown := media.recognised(file, size):
            return shown
    except MissingExtraError:
        remark = '(images, sound and video need the extras "images" and "media")'
    file.seek(0)
    head = file.read(_MOST_CHARACTERS)
    text = head.decode(errors="replace")
    if "\ufffd" not in text[:-1] and "".join(text.split()).isprintable():
        markup = joined(note(f"{size:,} bytes"), _text(text).markup if text else "")
    else:
        markup = joined(note(f"{size:,} bytes {remark}"), tag("code", head[:24].hex(" ")))
    return Preview(markup, "bytes", {"bytes": size})


def _array(array: Any) -> Preview:
    kind, shape = str(array.dtype).removeprefix("torch."), list(array.shape)
    heading = f"{kind} {shape}"
    measures: dict[str, float] | None = {"length": shape[0]} if shape else None
    if kind == "uint8":
        pixels = media.pixels(array.numpy(force=True) if _is_tensor(array) else array, heading)
        if pixels:
            return pixels._replace(kind=f"{kind} array")
    numbers = _numbers(array.reshape(-1)[:_MOST_NUMBERS].tolist(), math.prod(shape))
    return Preview(joined(tag("div", heading, class_="sf-shape"), numbers), f"{kind} array", measures)


def _numbers(first: Sequence[Any], count: int) -> Markup:
    words = [f"{number:.4g}" if isinstance(number, float) else f"{number!s:.40}" for number in first]
    return tag("code", " ".join([*words, "…"] if count > len(first) else words))


def _mapping(value: Mapping[Any, Any], classes: Classes, name: str, max_items: int) -> Preview:
    items = itertools.islice(value.items(), max_items)
    shown = {key: preview(item, classes, f"{name}.{key}", max_items // 4).markup for key, item in items}
    return Preview(joined(fields(shown), _more(len(value), max_items)), "dict")


def _sequence(value: Sequence[Any], classes: Classes, name: str, max_items: int) -> Preview:
    first = value[:_MOST_NUMBERS]
    plain = all(type(item) is float or (isinstance(item, int) and abs(item) < 1 << 64) for item in first)
    if plain and name not in classes:
        markup = joined(tag("div", f"list [{len(value)}]", class_="sf-shape"), _numbers(first, len(value)))
    else:
        items = (tag("li", preview(item, classes, name, max_items // 4).markup) for item in value[:max_items])
        markup = joined(tag("ul", *items), _more(len(value), max_items))
    return Preview(markup, type(value).__name__, {"items": len(value)})


def _more(count: int, max_items: int) -> str:
    return note(f"… of {count:,} items") if count > max_items else ""


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _holds_a_file(value: Any) -> bool:
    """Tell whether a value is Hugging Face's {bytes, path}."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes)
