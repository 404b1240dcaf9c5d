"""Builds HTML in which stored text can never be anything but text."""

from __future__ import annotations

import base64
import html
from typing import NamedTuple

from streamfmt.control_codes import without_codes

_VOID_TAGS = ("img", "meta")


class Markup(str):
    """HTML that is ready. Any other string is escaped when it is put in a tag."""


class Preview(NamedTuple):
    """What a page shows of one value, and what the summary of its column learns from it."""

    markup: Markup
    #: Such as "JPEG image" or "text".
    kind: str
    #: Numbers of which the summary gives the range, such as {"width": 640}.
    measures: dict[str, float] | None = None
    #: The name of its class, if it is a label.
    label: str | None = None
    #: Whether it is a picture or a player, which comes first in its card and takes the whole width.
    is_media: bool = False


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Return an element. An attribute's underscores become hyphens, and a last one is dropped: `class_`."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"' for key, value in attributes.items()
    )
    closing = "" if name in _VOID_TAGS else f"</{name}>"
    return Markup(f"<{name}{listed}>{joined(*children)}{closing}")


def joined(*parts: object) -> Markup:
    """Return markup and text, one after another."""
    return Markup("".join(part if isinstance(part, Markup) else _escaped(part) for part in parts))


def note(text: str) -> Markup:
    """Return a remark of the page's own, which looks unlike stored text."""
    return tag("span", text, class_="sf-note")


def data_url(media_type: str, data: bytes) -> str:
    """Return a URL that holds a file."""
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _escaped(text: object) -> str:
    lines = str(text).replace("\r\n", "\n")
    return html.escape(without_codes(lines))
