"""Downloads tiny blocks together with their neighbours, since a request costs far more than their bytes."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

import numpy as np

from streamfmt.cache import Use
from streamfmt.reading.downloads import BlockRange, Downloader

# A bundle's blocks are checked as they are read, like anything else that comes from the cache.
_NO_FRAMES = np.zeros((0, 4), np.uint32)


class BundleDownloader(Downloader):
    """Keeps a chunk in the cache as bundles: byte ranges that each hold many neighbouring blocks.

    Bundles overlap by a quarter, so a block up to that size lies whole in one of them. A bundle serves many
    blocks at different times, so the cache is not told when it is next used.
    """

    def __init__(self, plain: Downloader, bundle_bytes: int) -> None:
        super().__init__(plain.store, plain.contents, plain.cache)
        self._bundle_bytes = bundle_bytes

    def cached(self, part: BlockRange, use: Use | None) -> Any:
        if (bundle := self._bundle(part)) is None:
            return super().cached(part, use)
        return _slice_of_bundle(super().cached(bundle, None), bundle, part)

    def preload(self, part: BlockRange, use: Use, readers: int) -> Future[None]:
        return super().preload(self._bundle(part) or part, use, readers)

    def discard(self, part: BlockRange) -> None:
        super().discard(self._bundle(part) or part)

    def _through_cache(self, part: BlockRange, use: Use | None, optional: bool) -> Any:
        if (bundle := self._bundle(part)) is None:
            return super()._through_cache(part, use, optional)
        return _slice_of_bundle(super()._through_cache(bundle, None, optional), bundle, part)

    def _bundle(self, part: BlockRange) -> BlockRange | None:
        """Return the bundle that holds a part's block, or None if the block is too large for one.

        The bundle's start is counted from the block's, so it may be negative.
        """
        contents, overlap = self.contents, self._bundle_bytes // 4
        if self.block(part.number).size > overlap:
            return None
        chunk, start = contents.place_of(part.number)
        last = int(contents.chunk_starts[chunk + 1]) - 1
        first = start - start % self._bundle_bytes
        end = min(first + self._bundle_bytes + overlap, contents.place_of(last)[1] + self.block(last).size)
        return BlockRange(part.number, first - start, end - first, _NO_FRAMES)


def _slice_of_bundle(content: Any, bundle: BlockRange, part: BlockRange) -> bytes | None:
    start = part.start - bundle.start
    return None if content is None else bytes(content[start : start + part.size])
