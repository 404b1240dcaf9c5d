"""Reads what many files say of themselves: side by side, and once for a machine."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from streamfmt.cache import Cache, find_made, make_once
from streamfmt.foreign.decoding import alone
from streamfmt.foreign.pages import LAYOUT_VERSION
from streamfmt.foreign.shards import identity
from streamfmt.progress import progress_bar
from streamfmt.sources.files import SourceFile
from streamfmt.storage.executors import in_parallel

# Another process may spend as long on each file as it would on downloading so many bytes.
_FILE_BYTES = 64 << 10


def describe_files(
    cache: Cache, files: Sequence[SourceFile], describe: Callable[[SourceFile], Any], what: str
) -> list[Any]:
    """Return what `describe` makes of each file, as JSON gives it back. `what` names that in the plural."""
    if not files:
        return []

    def describe_all() -> bytes:
        descriptions = []
        with progress_bar(f"Reading {what}", len(files), " files") as bar:
            for description in in_parallel(describe, files):
                descriptions.append(description)
                bar.update()
        return json.dumps(descriptions).encode()

    name = f"{what} {LAYOUT_VERSION} of {identity(files)}"
    if (content := find_made(cache, name)) is None:
        with alone(cache, name, _FILE_BYTES * len(files)):
            content = make_once(cache, name, describe_all)
    return list(json.loads(content[:]))
