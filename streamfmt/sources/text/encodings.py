"""Finds how a text file is encoded, and turns it into UTF-8."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable

from streamfmt.errors import InputError, OptionError
from streamfmt.sources.reader import AmbiguousInputError

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Accented letters and punctuation in UTF-8. In Windows-1252 they would read as "Ã©" and "â€™".
_SURELY_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}")
# Western words have a few accents each; other scripts have whole words of high or lead bytes.
_OTHER_SCRIPT = re.compile(rb"(?![\x85\x97\xa0])[\x80-\xff]{4,}|(?:[\x81-\x9f][\x40-\xfc]){3,}")
_NOT_IN_1252 = re.compile(rb"[\x81\x8d\x8f\x90\x9d]")
_ASCII = bytes(range(128))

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
    return codecs.lookup(name).name.removesuffix("-sig")


class Transcoder:
    """Turns the successive blocks of one file into UTF-8."""

    def __init__(self, head: bytes, given: str | None, note: Callable[[str], None]) -> None:
        self._note = note
        self._guessed = False
        self._decoder: codecs.IncrementalDecoder | None = None
        self._encoding: str | None = None  # None while all is ASCII
        #: The length of the byte-order mark, which the caller leaves out.
        self.mark = 0
        for mark, encoding in _MARKS.items():
            if head.startswith(mark):
                self.mark, given = len(mark), encoding
                break
        encoding = check_encoding(given) if given else ""
        if encoding in ("", "utf-16", "utf-32"):
            encoding = _wide_encoding(head) or (encoding and f"{encoding}-le")
        if encoding:
            self._use(encoding)
        elif head.count(0) * 20 > len(head) and not _mostly_printable(head):
            raise InputError("it is not text. Give --format if it is of another kind, or else --encoding.")

    @property
    def unchanged(self) -> bool:
        """Whether every block so far came out as it went in."""
        return self._decoder is None

    def convert(self, block: bytes, last: bool) -> bytes:
        if self._encoding is None and not block.isascii():
            self._choose(block, last)
        elif self._guessed:
            _check_western(block)
        if self._decoder is None:
            return block
        return self._decoder.decode(block, last).encode(errors="surrogateescape")

    def _use(self, encoding: str) -> None:
        self._encoding = encoding
        if encoding != "utf-8":
            self._decoder = codecs.getincrementaldecoder(encoding)(_MARK_ERRORS)

    def _choose(self, block: bytes, last: bool) -> None:
        text, judged = codecs.utf_8_decode(block, "ignore", last)
        valid = len(text) - len(text.encode("ascii", "ignore"))
        invalid = judged - len(text.encode())
        if valid >= invalid or (_SURELY_UTF8.search(block) and not _other_script(block)):
            self._use("utf-8")
            return
        _check_western(block)
        self._use("cp1252")
        self._guessed = True
        self._note("it is not UTF-8, and is read as Windows-1252. If that is wrong, give --encoding.")


def _wide_encoding(head: bytes) -> str:
    """Return the UTF-16 or UTF-32 that the zero bytes of a file without a mark show, if any."""
    head = head[:4096]
    zeros = [head[start::4].count(0) * 4 / max(len(head), 1) for start in range(4)]
    for order, (low, second, third, high) in (("le", zeros), ("be", zeros[::-1])):
        if low < 0.1 and min(second, third, high) > 0.9:
            return f"utf-32-{order}"
        if second + high > 0.2 and second + high > 10 * (low + third) and min(second, high) > 0.1:
            return f"utf-16-{order}" if len(head) % 2 == 0 and head.count(0) > 2 else ""
    return ""


def _mostly_printable(head: bytes) -> bool:
    return len(re.findall(rb"[\x01-\x08\x0e-\x1a]", head[:4096])) < 2


def _other_script(block: bytes) -> bool:
    in_runs = sum(map(len, _OTHER_SCRIPT.findall(block)))
    return in_runs * 2 > len(block.translate(None, _ASCII))


def _check_western(block: bytes) -> None:
    if block.isascii():
        return
    if _NOT_IN_1252.search(block) or _other_script(block):
        raise AmbiguousInputError(
            "it is neither UTF-8 nor Windows-1252. Give its --encoding, such as cp1251, gbk or shift_jis; "
            "if it is damaged UTF-8, give --encoding utf-8 --on-error skip."
        )
    if _SURELY_UTF8.search(block):
        raise AmbiguousInputError(
            "it seems to mix UTF-8 with another encoding. Give --encoding utf-8 to have the other lines "
            "reported, or --encoding cp1252."
        )
