"""Joins metadata so that stored labels and token ids keep their meaning."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from streamfmt.errors import OptionError
from streamfmt.writing.settings import check_metadata

#: The keys that say what stored numbers stand for.
LEGENDS = ("classes", "column_classes", "tokenizer")


def covers(key: str, one: Any, other: Any) -> bool:
    """Tell whether the value `one` says all that `other` does, and can stand for both."""
    if key == "classes" and isinstance(one, list) and isinstance(other, list):
        return one[: len(other)] == other
    if key == "tokenizer" and isinstance(one, dict) and isinstance(other, dict) and "digest" in one:
        return bool(one["digest"] == other.get("digest"))  # its file may go by any name
    return bool(one == other)


def appended(
    url: str, old: Mapping[str, Any], new: Mapping[str, Any], settled: Collection[str] = ()
) -> dict[str, Any]:
    """Return a dataset's metadata after an append. Only a legend that is `settled` may be contradicted."""
    joined = {**old, **new}
    for key in LEGENDS:
        if key in settled or old.get(key) is None or key not in new:
            continue
        if covers(key, old[key], new[key]):
            joined[key] = old[key]
        elif not covers(key, new[key], old[key]):
            raise OptionError(
                f"The metadata {key!r} is {old[key]!r:.200} in {url}, and {new[key]!r:.200} for the samples "
                "to append. The same number would mean two things. Write them again to fit the dataset, "
                "or to a dataset of their own."
            )
    return check_metadata(joined)
