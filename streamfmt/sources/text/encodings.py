"""Turns a text file into UTF-8, from the encoding that is given or that chardet finds."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable

from streamfmt.errors import InputError, OptionError
from streamfmt.sources.reader import AmbiguousInputError

_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")
# With more code pages to choose from, chardet misreads short Western text such as "café".
_CANDIDATES = (*_WITH_MARK, "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252")
# One stray byte would sway chardet, so it is shown little: the first line that is not ASCII, or the start
# of a file whose first line has the zero bytes of UTF-16 or UTF-32.
_WIDE_START = re.compile(rb"(?=[^\n]{0,4096}\n?\0).{1,4096}", re.DOTALL)
_PAST_ASCII = re.compile(rb"[\x80-\xff][^\r\n]{0,1000}")
_BYTES_BEFORE = 60

# What cannot be decoded becomes a byte that is not UTF-8, so that only its own record is refused.
_MARK_ERRORS = "streamfmt.mark"
codecs.register_error(_MARK_ERRORS, lambda error: ("\udcff", error.end))

UNDECODABLE = (
    "it holds bytes that are not text in the file's encoding. If that was misjudged, give --encoding."
)


def check_encoding(name: str) -> str:
    """Return Python's name for a text encoding."""
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise OptionError(
            f"--encoding {name} is not known. Give one such as utf-8, utf-16, cp1252 or shift_jis."
        ) from None
    return codecs.lookup(name).name


class Transcoder:
    """Turns the successive blocks of one file into UTF-8. A byte-order mark may be left at the start."""

    def __init__(self, given: str | None, note: Callable[[str], None]) -> None:
        self._given = check_encoding(given) if given else None
        self._note = note
        self._before = b""  # the end of the last block
        self._chosen = False
        self._decoder: codecs.IncrementalDecoder | None = None

    @property
    def unchanged(self) -> bool:
        """Whether every block so far came out as it went in."""
        return self._decoder is None

    def convert(self, block: bytes, last: bool) -> bytes:
        if not self._chosen and ((sample := self._sample(block)) or self._given):
            self._chosen = True
            if (encoding := self._choose(sample)) not in ("utf-8", "utf-8-sig"):
                self._decoder = codecs.getincrementaldecoder(encoding)(_MARK_ERRORS)
        self._before = block[-_BYTES_BEFORE:]
        if self._decoder is None:
            return block
        try:
            return self._decoder.decode(block, last).encode(errors="surrogateescape")
        except UnicodeError as error:
            raise AmbiguousInputError(
                f"it is not {self._given} ({error}). Give another --encoding, such as utf-16-le."
            ) from None

    def _sample(self, block: bytes) -> bytes:
        if not self._before and (wide := _WIDE_START.match(block)) and wide[0].count(0) > 2:
            return wide[0]
        line = None if block.isascii() else _PAST_ASCII.search(block)
        return (self._before + block[: line.start()])[-_BYTES_BEFORE:] + line[0] if line else b""

    def _choose(self, sample: bytes) -> str:
        import chardet  # slow to import, and ASCII needs none of it

        guess = chardet.detect(
            sample, include_encodings=_CANDIDATES, no_match_encoding=None, compat_names=False
        )
        found = guess["encoding"]
        if self._given:
            # A byte-order mark outranks the option, and "utf-16" leaves the order of bytes open.
            return found if found and (found in _WITH_MARK or found.startswith(self._given)) else self._given
        if found is None and guess["confidence"]:
            raise InputError("it is not text. Give --format if it is of another kind, or else --encoding.")
        if found is None:
            raise AmbiguousInputError(
                "it is neither Unicode nor Windows-1252. Give its --encoding, such as cp1251, gbk or "
                "shift_jis; if it is damaged UTF-8, give --encoding utf-8 --on-error skip."
            )
        if found == "cp1252":
            line = sample.splitlines()[-1].decode(found, "replace")[:120]
            self._note(
                f"it is not UTF-8, and is read as Windows-1252, which gives {line!r}. "
                "If that is wrong, give --encoding."
            )
        return found
