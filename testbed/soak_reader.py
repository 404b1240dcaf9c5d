"""One rank of the soak: it resumes from the last line of its log, and adds a line for each batch."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import streamfmt as sf
from streamfmt.errors import WorkerError
from testbed.remote import Remote, payload

RANKS = 2
WORKERS = 2

#: Each source's samples, the bytes of one, and the samples in a block.
SOURCES = ((6000, 8000, 64), (1500, 40_000, 16), (20_000, 600, 500))

# Long enough for any run of spoiled requests. A stalled one is tried again after a quarter of it.
_RETRY_SECONDS = 16

# Some lines of a log.
_TAIL_BYTES = 16 << 10


class Record(NamedTuple):
    """A batch's ids, those of them whose data was wrong, and the loader's state after it."""

    ids: list[int]
    wrong: list[int]
    state: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Job:
    """What all ranks share."""

    sources: list[Remote]
    options: dict[str, Any]
    folder: Path
    cache_size: int

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    def loader(self, rank: int) -> sf.StreamingDataLoader:
        settings = {
            "cache_dir": self.cache,
            "max_cache_size": self.cache_size,
            "retry_seconds": _RETRY_SECONDS,
        }
        sources = [source.open(self, **settings) for source in self.sources]
        return sf.StreamingDataLoader(
            sf.CombinedStreamingDataset(sources, weights=[0.5, 0.2, 0.3]),
            batch_size=64,
            shuffle=True,
            shuffle_blocks=32,
            rank=rank,
            world_size=RANKS,
            ranks_per_node=RANKS,
            num_workers=WORKERS,
            persistent_workers=True,
            multiprocessing_context="fork",
        )

    def log(self, rank: int) -> Path:
        return self.folder / f"rank-{rank}.jsonl"

    def log_size(self, rank: int) -> int:
        return self.log(rank).stat().st_size if self.log(rank).exists() else 0

    def records(self, rank: int) -> Iterator[Record]:
        """Yield a rank's batches so far. A line that a kill has cut short never happened."""
        with open(self.log(rank)) as log:
            yield from (Record(*json.loads(line)) for line in log if line.endswith("\n"))


def read(job: Job, rank: int) -> None:
    """Read until killed, or until a worker is."""
    loader = job.loader(rank)
    with open(job.log(rank), "a+b") as log:
        start = log.seek(max(0, log.tell() - _TAIL_BYTES))
        *lines, _ = log.read().split(b"\n")
        log.truncate(start + sum(len(line) + 1 for line in lines))
        if lines:
            loader.load_state_dict(Record(*json.loads(lines[-1])).state)
        with contextlib.suppress(WorkerError):
            while True:
                for batch in loader:
                    ids = batch["id"].tolist()
                    wrong = [n for n, data in zip(ids, batch["data"], strict=True) if data != _data(job, n)]
                    log.write(json.dumps(Record(ids, wrong, loader.state_dict())).encode() + b"\n")
                    log.flush()
                    _keep_in_step(job, rank)


def _keep_in_step(job: Job, rank: int) -> None:
    """Wait for a rank that is some steps behind, as an all-reduce would."""
    while job.log_size(rank) > min(map(job.log_size, range(RANKS))) + _TAIL_BYTES:
        time.sleep(0.01)


def _data(job: Job, number: int) -> bytes | None:
    return next(
        (payload(number, source.sample_bytes) for source in job.sources if number in source.ids), None
    )
