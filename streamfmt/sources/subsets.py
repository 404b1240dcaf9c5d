"""Which split or other subset of a source a file belongs to, by its name."""

from __future__ import annotations

import re

from streamfmt.sources import names

#: One of several shards, as the Hub names them: the split, the shard's number, and their count.
SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})\b.*")


def split_of(name: str) -> str | None:
    """Return the split that a file's folders tell, or else its own name."""
    *folders, base = name.split("/")
    if folders[-1:] == ["data"] and (shard := SHARD.fullmatch(base)) and shard[1] != "data":
        return names.as_split(shard[1]) or shard[1]
    return next(filter(None, map(names.split_in, (*folders, base))), None)


def holds(subset: str, name: str) -> bool:
    """Say if a file is in a subset: a split, a folder or a file's stem, or several of these joined by "/"."""
    *folders, base = name.split("/")
    split = split_of(name)
    places = (*folders, base.partition(".")[0], split)
    # A class may be called "train" too, so a split's word means only the split.
    return all(
        names.as_split(word) == split if names.as_split(word) else word in places
        for word in subset.strip("/").split("/")
    )
