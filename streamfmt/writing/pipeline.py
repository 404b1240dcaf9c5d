"""Takes encoded rows all the way to stored chunks, compressing and uploading in the background."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from streamfmt.format.compress import PILOT_BYTES, Compressor, StoredBlock
from streamfmt.format.contents import Contents, dictionary_path
from streamfmt.format.raw import RawBlock
from streamfmt.format.rows import Row
from streamfmt.processes.cores import usable_cpus
from streamfmt.storage.store import Store
from streamfmt.writing.chunks import ChunkWriter
from streamfmt.writing.settings import Settings

_THREADS = min(4, usable_cpus())
_QUEUED_BYTES = 32 << 20

# The pilot is the first blocks, which are held back to train the compression dictionaries. Narrow rows cost
# far more in memory than their bytes, so it is bounded by rows too.
_PILOT_ROWS = 1 << 17


class Pipeline:
    """Stores rows in order, in bounded memory. The dictionaries that `compressor` has are already stored."""

    def __init__(
        self, store: Store, settings: Settings, compressor: Compressor, *, threaded: bool = True
    ) -> None:
        """Threads compress only if `threaded`: without an idle processor, they cost a fifth of the time."""
        self.cutter = settings.cutter()
        self._store = store
        self._settings = settings
        self._compressor = compressor
        self._stored_dictionaries = set(compressor.dictionaries)
        self._chunks = ChunkWriter(store, settings)
        self._pool = ThreadPoolExecutor(_THREADS, "streamfmt-compress")
        self._threaded = threaded
        self._pilot: list[RawBlock] = []
        self._pilot_bytes = self._pilot_rows = 0
        self._queue: deque[tuple[Future[StoredBlock], int]] = deque()

    def extend(self, rows: Iterable[Row] | RawBlock) -> None:
        """Take the next rows, one by one or by column."""
        add = self.cutter.add
        blocks = self.cutter.add_columns(rows) if isinstance(rows, RawBlock) else filter(None, map(add, rows))
        for block in blocks:
            self.submit(block)

    def submit(self, block: RawBlock) -> None:
        """Take a block that `cutter` has filled."""
        self._pilot.append(block)
        self._pilot_bytes += block.size
        self._pilot_rows += block.rows
        enough = self._pilot_bytes >= PILOT_BYTES or self._pilot_rows >= _PILOT_ROWS
        if enough or not self._compressor.untrained(self._pilot[0]):
            self._end_pilot(more=True)

    def end_chunk(self, *, more: bool) -> None:
        """Let the next row begin a chunk. `more` says whether the dataset will get further rows.

        The bytes of the rows so far are never read again.
        """
        if block := self.cutter.flush():
            self._pilot.append(block)
        self.cutter = self._settings.cutter()
        self._end_pilot(more=more)
        self._drain(0)
        self._chunks.end_chunk()

    def finish(self, *, more: bool = False) -> Contents:
        """Store what is left, and return the description of all the chunks."""
        self.end_chunk(more=more)
        self._pool.shutdown()
        contents = self._chunks.finish()
        for name in set(contents.dictionaries) - self._stored_dictionaries:
            self._store.write(dictionary_path(name), self._compressor.dictionaries[name])
        return contents

    def abort(self) -> None:
        """Stop compressing and uploading."""
        self._pool.shutdown(cancel_futures=True)
        self._chunks.abort()
        self._pilot.clear()
        self._queue.clear()

    def _end_pilot(self, *, more: bool) -> None:
        """Train the dictionaries on the blocks that were held back, and send those on to be compressed."""
        self._compressor.train(self._pilot, more=more)
        for block in self._pilot:
            if self._threaded:
                self._queue.append((self._pool.submit(self._compressor.compress, block), block.size))
                self._drain(_THREADS + 1)
            else:
                self._chunks.add(self._compressor.compress(block))
        self._pilot.clear()
        self._pilot_bytes = self._pilot_rows = 0

    def _drain(self, max_pending: int) -> None:
        """Pass compressed blocks to the chunk writer, waiting while too many or too large ones are queued."""
        queue = self._queue
        while queue and (
            len(queue) > max_pending or queue[0][0].done() or sum(size for _, size in queue) > _QUEUED_BYTES
        ):
            self._chunks.add(queue.popleft()[0].result())
