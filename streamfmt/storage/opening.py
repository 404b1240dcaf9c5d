"""Opens several locations that were given one set of storage options."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from streamfmt.storage.location import Location
from streamfmt.storage.store import Store


def open_stores(urls: Iterable[Any], options: Any, retry_seconds: float) -> list[Store]:
    """Return a store for each URL, with the options that are meant for it."""
    given = list(urls)
    for_web = web_options(given, options)
    return [Store(url, for_web if is_on_web(url) else options, retry_seconds) for url in given]


def web_options(urls: Iterable[Any], options: Any) -> Any:
    """Return the options for a web server. If another remote store is named, they are that one's."""
    return options if all(is_on_web(url) or Location(url, None).local_root for url in urls) else None


def is_on_web(url: Any) -> bool:
    """Tell whether a location is read over plain HTTP."""
    return Location(url, None).protocol in ("http", "https")
