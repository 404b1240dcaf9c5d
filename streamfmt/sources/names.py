"""What a file's name says about its content."""

from __future__ import annotations

import posixpath

from streamfmt.sources import compressed

_SUFFIXES = {
    "json": ".json .jsonl .ndjson",
    "csv": ".csv .tsv .tab .psv",
    "text": ".txt .text .md",
    "parquet": ".parquet .parq .pq",
    "arrow": ".arrow .arrows .feather .ipc",
    "npy": ".npy",
    "images": ".jpg .jpeg .jpe .jfif .png .gif .bmp .webp .tif .tiff .avif .jp2 .ppm .pgm .pbm",
    "audio": ".wav .flac .mp3 .ogg .oga .opus .m4a .aac .aif .aiff .au",
    "webdataset": ".tar .tgz",
    "mds": ".mds",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


def suffix(name: str) -> str:
    """Return the extension in lower case, looking past one of compression."""
    stem, extension = posixpath.splitext(name.lower())
    return posixpath.splitext(stem)[1] if extension in (*compressed.SUFFIXES, ".br", ".snappy") else extension


def kind(name: str) -> str | None:
    """Return the format that the extension stands for. "json" and "csv" include their relatives."""
    return _KINDS.get(suffix(name))
