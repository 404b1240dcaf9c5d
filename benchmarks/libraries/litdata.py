# mypy: disable-error-code="import-not-found, import-untyped"
"""litdata.

Layouts: plain; zstd, its default of 256 samples a frame; zstd-chunk, compressed whole.
The prefix "tokens-" is for TokensLoader, and the suffix "-small" for small chunks.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import litdata
import obstore.store  # noqa: F401
import pyarrow.ipc  # noqa: F401
import zstd  # noqa: F401
from litdata.streaming import Cache, TokensLoader, downloader

from benchmarks.job import Job
from benchmarks.workloads import SEQ_LEN, Sample

VERSION = litdata.__version__
CHUNK_BYTES, SMALL_CHUNK_BYTES = "64MB", "8MB"

# Its obstore downloader refuses a plain-http endpoint, and no public option reaches this setting.
downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True


def write(job: Job, samples: Iterable[Sample]) -> None:
    tokens = job.layout.startswith("tokens")
    Path(job.url).mkdir(parents=True)
    cache = Cache(
        job.url,
        chunk_bytes=SMALL_CHUNK_BYTES if job.layout.endswith("small") else CHUNK_BYTES,
        compression="zstd" if "zstd" in job.layout else None,
        compression_level="chunk" if job.layout.endswith("chunk") else None,
        item_loader=TokensLoader(SEQ_LEN) if tokens else None,
    )
    for i, sample in enumerate(samples):
        cache[i] = sample["tokens"] if tokens else sample
    cache.done()
    cache.merge()


def count(job: Job) -> int:
    index = json.loads(Path(job.url, "index.json").read_text())
    return sum(chunk["chunk_size"] for chunk in index["chunks"])


def optimize(job: Job, fn: Callable[[str], Any], inputs: list[str]) -> None:
    litdata.optimize(
        fn,
        inputs,
        job.url,
        num_workers=job.workers,
        chunk_bytes=CHUNK_BYTES,
        compression="zstd",
        keep_data_ordered=job.layout.endswith("ordered"),
        start_method="fork",  # Its default, spawn, imports torch again in each worker.
        reorder_files=False,
        verbose=False,
    )


def batches(job: Job) -> Any:
    dataset = litdata.StreamingDataset(
        job.url,
        cache_dir=job.scratch,
        shuffle=True,
        item_loader=TokensLoader(SEQ_LEN) if job.layout.startswith("tokens") else None,
        max_cache_size=job.cache_limit,
        storage_options={"endpoint_url": job.endpoint} if job.endpoint else None,
        **({"max_pre_download": job.prefetch} if job.prefetch else {}),
    )
    return litdata.StreamingDataLoader(
        dataset,
        batch_size=job.batch_size,
        num_workers=job.threads or job.workers,
        backend="thread" if job.threads else "process",
    )
