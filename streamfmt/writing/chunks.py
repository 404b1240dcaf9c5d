"""Gathers stored blocks into chunks, and uploads them in the background."""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from streamfmt.format.compress import StoredBlock
from streamfmt.format.contents import CHUNK_FOLDER, Contents, chunk_path, join
from streamfmt.format.frames import ContentHash
from streamfmt.storage import retry
from streamfmt.storage.store import Draft, Store
from streamfmt.writing.settings import Settings

_MAX_UPLOADS = 2


class _Chunk:
    """The blocks that one file has got so far."""

    def __init__(self, draft: Draft) -> None:
        self.rows = self.raw_bytes = 0
        self.draft = draft
        self._hash = ContentHash()
        self._blocks: list[Contents] = []

    def add(self, block: StoredBlock) -> None:
        for part in block.parts:
            self._hash.update(part)
        self.draft.add(*block.parts)
        self._blocks.append(block.contents)
        self.rows += block.contents.samples
        self.raw_bytes += _counted_bytes(block)

    def publish(self, aborted: threading.Event) -> Contents:
        contents, name = join(self._blocks), self._hash.hexdigest()
        with retry.cancel_on(aborted):
            self.draft.publish(chunk_path(name))
        return contents.in_chunk(name)


class ChunkWriter:
    """Stores blocks in order. It holds the open chunk, and at most two that are being uploaded."""

    def __init__(self, store: Store, settings: Settings) -> None:
        #: The chunks that are safely stored, in order.
        self.stored: list[Contents] = []
        self._store = store
        self._settings = settings
        self._open: _Chunk | None = None
        self._uploads: deque[Future[Contents]] = deque()
        self._pool = ThreadPoolExecutor(_MAX_UPLOADS, "streamfmt-upload")
        self._aborted = threading.Event()

    def add(self, block: StoredBlock) -> None:
        """Take the next block. An earlier upload's failure is raised here."""
        if (chunk := self._open) is not None:
            most_rows = self._settings.chunk_size
            too_many = most_rows and chunk.rows + block.contents.samples > most_rows
            if too_many or chunk.raw_bytes + _counted_bytes(block) > self._settings.chunk_bytes:
                self.end_chunk()
        self._open = self._open or _Chunk(self._store.draft(CHUNK_FOLDER))
        self._open.add(block)
        self._collect(_MAX_UPLOADS)

    def end_chunk(self) -> None:
        """Start to upload the open chunk, if it has any blocks."""
        if self._open is not None:
            self._collect(_MAX_UPLOADS - 1)
            self._uploads.append(self._pool.submit(self._open.publish, self._aborted))
            self._open = None

    def finish(self) -> Contents:
        """Wait for every upload, and return the description of all the chunks."""
        self.end_chunk()
        self._collect(0)
        self._pool.shutdown()
        return join(self.stored)

    def abort(self) -> None:
        """Stop uploading. What is stored stays, since another writer may have chunks of the same content."""
        self._aborted.set()
        if (chunk := self._open) is not None:
            chunk.draft.discard()
        self._pool.shutdown(cancel_futures=True)

    def _collect(self, max_pending: int) -> None:
        """Record the uploads that are done, in order, and wait until at most `max_pending` are left."""
        while self._uploads and (len(self._uploads) > max_pending or self._uploads[0].done()):
            self.stored.append(self._uploads[0].result())
            self._uploads.popleft()


def _counted_bytes(block: StoredBlock) -> int:
    """Return what a block counts towards `chunk_bytes`: at least a byte a row, so empty rows count too."""
    return max(block.contents.raw_bytes, block.contents.samples)
