"""Gathers stored blocks into chunks, and uploads them in the background."""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from streamfmt.format.compress import StoredBlock
from streamfmt.format.contents import Contents, chunk_path, join
from streamfmt.format.frames import content_name
from streamfmt.storage import retry
from streamfmt.storage.store import Store
from streamfmt.writing.settings import Settings

_UPLOADS = 2


class ChunkWriter:
    """Stores blocks in order. It holds the open chunk, and at most two that are being uploaded."""

    def __init__(self, store: Store, settings: Settings) -> None:
        #: The chunks that are safely stored, in order.
        self.stored: list[Contents] = []
        self._store = store
        self._settings = settings
        self._blocks: list[StoredBlock] = []
        self._rows = self._raw_bytes = 0
        self._uploads: deque[Future[Contents]] = deque()
        self._pool = ThreadPoolExecutor(_UPLOADS, "streamfmt-upload")
        self._aborted = threading.Event()

    def add(self, block: StoredBlock) -> None:
        """Take the next block. An earlier upload's failure is raised here."""
        rows, raw_bytes = block.contents.samples, max(block.contents.raw_bytes, block.contents.samples)
        too_many = self._settings.chunk_size and self._rows + rows > self._settings.chunk_size
        if too_many or self._raw_bytes + raw_bytes > self._settings.chunk_bytes:
            self.end_chunk()
        self._blocks.append(block)
        self._rows += rows
        self._raw_bytes += raw_bytes
        self._collect(_UPLOADS)

    def end_chunk(self) -> None:
        """Start to upload the open chunk, if it has any blocks."""
        if self._blocks:
            self._collect(_UPLOADS - 1)
            self._uploads.append(self._pool.submit(self._upload, self._blocks))
            self._blocks, self._rows, self._raw_bytes = [], 0, 0

    def finish(self) -> Contents:
        """Wait for every upload, and return the description of all the chunks."""
        self.end_chunk()
        self._collect(0)
        self._pool.shutdown()
        return join(self.stored)

    def abort(self) -> None:
        """Stop uploading. What is stored stays, since another writer may have chunks of the same content."""
        self._aborted.set()
        self._blocks = []
        self._pool.shutdown(cancel_futures=True)

    def _collect(self, leave: int) -> None:
        while self._uploads and (len(self._uploads) > leave or self._uploads[0].done()):
            self.stored.append(self._uploads[0].result())
            self._uploads.popleft()

    def _upload(self, blocks: list[StoredBlock]) -> Contents:
        contents = join([block.contents for block in blocks])
        parts = [block.data for block in blocks]
        blocks.clear()
        name = content_name(*parts)
        with retry.cancel_on(self._aborted):
            self._store.write(chunk_path(name), parts)
        return contents.in_chunk(name)
