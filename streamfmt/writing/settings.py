"""The options that every way of writing shares, checked once."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamfmt.errors import OptionError, naming
from streamfmt.format import limits
from streamfmt.format.compress import Compressor
from streamfmt.format.cutter import BlockCutter
from streamfmt.format.index import is_too_deep
from streamfmt.options import check_choice, check_int, format_size, parse_size

MODES = ("create", "append", "overwrite")

# With a dictionary, level 3 takes up to twice as long, and saves 0 to 6%.
_DEFAULT_LEVEL = 2
_HIGHEST_LEVEL = 22


@dataclass(frozen=True)
class Settings:
    """How a dataset is cut, compressed and committed."""

    mode: str
    level: int | None
    chunk_bytes: int
    chunk_size: int | None
    block_bytes: int
    metadata: dict[str, Any]

    @classmethod
    def check(
        cls,
        *,
        mode: str = "create",
        compression: str | None = "zstd",
        chunk_bytes: int | str = "64MiB",
        chunk_size: int | None = None,
        block_bytes: int | str = "2MiB",
        metadata: Mapping[str, Any] | None = None,
    ) -> Settings:
        """Return the settings that a user's options give."""
        chunk = parse_size("chunk_bytes", chunk_bytes)
        block = min(parse_size("block_bytes", block_bytes), chunk)
        if block > limits.MAX_BLOCK_BYTES:
            message = f"block_bytes={block_bytes!r} is too large. Give 1GiB or less."
            raise naming(OptionError(message), "block_bytes")
        return cls(
            check_choice("mode", mode, MODES),
            _parse_level(compression),
            chunk,
            None if chunk_size is None else check_int("chunk_size", chunk_size, 1),
            block,
            check_metadata(metadata),
        )

    def cutter(self) -> BlockCutter:
        """Return a new cutter of blocks."""
        return BlockCutter(self.block_bytes, self.chunk_size)

    def compressor(self) -> Compressor:
        """Return a new compressor, with no dictionaries yet."""
        return Compressor(self.level, self.block_bytes)


def check_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a copy of the metadata, if JSON gives it back unchanged."""
    if metadata is None:
        return {}
    advice = "Give a dict with str keys, of None, bool, int, finite float, str, list and dict."
    if not isinstance(metadata, Mapping):
        raise OptionError(f"metadata is a {type(metadata).__name__}. {advice}")
    try:
        text = json.dumps(dict(metadata), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"metadata cannot be stored as JSON ({error}). {advice}") from error
    if len(text) > limits.MAX_METADATA_BYTES:
        raise OptionError(
            f"metadata takes {format_size(len(text))}, past the limit of "
            f"{format_size(limits.MAX_METADATA_BYTES)}. Store large values as samples."
        )
    copy: dict[str, Any] = json.loads(text)
    if is_too_deep(copy):
        raise OptionError(f"metadata is nested more than {limits.MAX_NESTING} levels deep. Flatten it.")
    if copy != metadata:
        raise OptionError(f"metadata has a tuple, or a key that is no str, which JSON would change. {advice}")
    return copy


def _parse_level(compression: object) -> int | None:
    if compression is None:
        return None
    match = re.fullmatch(r"zstd(?::(\d{1,2}))?", compression) if isinstance(compression, str) else None
    level = int(match[1] or _DEFAULT_LEVEL) if match else 0
    if not 1 <= level <= _HIGHEST_LEVEL:
        message = (
            f'compression={compression!r} is not allowed. Give "zstd", "zstd:LEVEL" with a level '
            f"from 1 to {_HIGHEST_LEVEL}, or None."
        )
        raise naming(OptionError(message), "compression")
    return level
