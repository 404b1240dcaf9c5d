"""Downloads tiny blocks together with their neighbours, since a request costs far more than their bytes."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

import numpy as np

from streamfmt.cache import Use
from streamfmt.reading.downloads import BlockRange, Downloader

# A page's blocks are checked as they are read, like anything else that comes from the cache.
_NO_FRAMES = np.zeros((0, 4), np.uint32)


class PagedDownloader(Downloader):
    """Keeps a chunk in the cache as overlapping pages. A block of up to a quarter page lies whole in one.

    A page serves many blocks at many times, so the cache is told no next use.
    """

    def __init__(self, plain: Downloader, page_bytes: int) -> None:
        super().__init__(plain.store, plain.contents, plain.cache)
        self._page_bytes = page_bytes

    def cached(self, part: BlockRange, use: Use | None) -> Any:
        if (page := self._page(part)) is None:
            return super().cached(part, use)
        return _cut(super().cached(page, None), page, part)

    def preload(self, part: BlockRange, use: Use, readers: int) -> Future[None]:
        return super().preload(self._page(part) or part, use, readers)

    def discard(self, part: BlockRange) -> None:
        super().discard(self._page(part) or part)

    def _through_cache(self, part: BlockRange, use: Use | None, optional: bool) -> Any:
        if (page := self._page(part)) is None:
            return super()._through_cache(part, use, optional)
        return _cut(super()._through_cache(page, None, optional), page, part)

    def _page(self, part: BlockRange) -> BlockRange | None:
        """Return the page that holds a part's block, if that is tiny, counted from the block's start."""
        contents, overlap = self.contents, self._page_bytes // 4
        if self.block(part.number).size > overlap:
            return None
        chunk, start = contents.place_of(part.number)
        last = int(contents.chunk_starts[chunk + 1]) - 1
        first = start - start % self._page_bytes
        end = min(first + self._page_bytes + overlap, contents.place_of(last)[1] + self.block(last).size)
        return BlockRange(part.number, first - start, end - first, _NO_FRAMES)


def _cut(content: Any, page: BlockRange, part: BlockRange) -> bytes | None:
    start = part.start - page.start
    return None if content is None else bytes(content[start : start + part.size])
