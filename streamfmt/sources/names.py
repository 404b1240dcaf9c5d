"""What the name of a file or a folder says about its content."""

from __future__ import annotations

import functools
import re

from streamfmt.format.images import COMMON_FORMATS
from streamfmt.sources import compressed

_SUFFIXES = {
    "json": ".json .jsonl .ndjson",
    "csv": ".csv .tsv .tab .psv",
    "text": ".txt .text .md",
    "parquet": ".parquet .parq .pq",
    "arrow": ".arrow .arrows .feather .ipc",
    "npy": ".npy",
    "images": " ".join(COMMON_FORMATS.values()),
    "audio": ".wav .flac .mp3 .ogg .oga .opus .m4a .aac .aif .aiff .au",
    "webdataset": ".tar .tgz",
    "mds": ".mds",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_MEDIA = {
    **dict.fromkeys(_SUFFIXES["images"].split(), "image"),
    **dict.fromkeys(_SUFFIXES["audio"].split(), "audio"),
    **dict.fromkeys((".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"), "video"),
}
_COMPRESSIONS = {*compressed.SUFFIXES, ".br", ".snappy"}

#: The formats whose files are tables.
TABLES = ("json", "csv", "parquet", "arrow")
#: The formats whose files are media.
MEDIA_FORMATS = ("images", "audio", "videos")

# The words by which Hugging Face's `datasets` knows a split.
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join(_SPLITS)})(?![a-z])")
_MEDIA_FOLDER = re.compile(r"(jpeg)?images?|imgs?|audios?|wavs?|clips|videos?", re.IGNORECASE)


def split_extension(name: str) -> tuple[str, str]:
    """Return a name without its last extension, and that extension in lower case."""
    stem, dot, extension = name.rpartition(".")
    return (stem, f".{extension.lower()}") if dot and "/" not in extension else (name, "")


def suffix(name: str) -> str:
    """Return the extension in lower case, looking past one of compression."""
    stem, extension = split_extension(name)
    return split_extension(stem)[1] if extension in _COMPRESSIONS else extension


def kind(name: str) -> str | None:
    """Return the format that the extension stands for. "json" and "csv" include their relatives."""
    # This runs several times for each of millions of files, so the usual case comes first.
    return _KINDS.get(name[name.rfind(".") :]) or _KINDS.get(suffix(name))


def medium(name: str) -> str | None:
    """Return "image", "audio" or "video", if the extension stands for one of them."""
    return _MEDIA.get(name[name.rfind(".") :].lower())


def as_split(word: str) -> str | None:
    """Return "train", "validation" or "test", if the word means one of them."""
    return _SPLITS.get(word.lower())


@functools.lru_cache(1024)
def split_in(name: str) -> str | None:
    """Return the split that a word of the name stands for, as in val2017 or seg_train."""
    word = _SPLIT_WORD.search(name.lower())
    return _SPLITS[word[0]] if word else None


def is_media_folder(name: str) -> bool:
    """Say if a folder's name, such as images or wavs, tells only what kind of file it holds."""
    return bool(_MEDIA_FOLDER.fullmatch(name))
