"""Builds HTML in which stored text can never be anything but text."""

from __future__ import annotations

import base64
import html
import re
from typing import NamedTuple

# Control codes other than a tab and a line's end, the codes that reverse text, and bytes that are no text.
_CONTROL_CODES = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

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
    return html.escape(_CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], lines))
