"""The cache of downloads that a machine's processes share, under a hard limit on disk."""

from streamfmt.cache.cache import Cache, Usage
from streamfmt.cache.derived import find_made, make_once
from streamfmt.cache.entries import Entry, Use

__all__ = ["Cache", "Entry", "Usage", "Use", "find_made", "make_once"]
