# mypy: disable-error-code="import-untyped"
"""streamfmt, with its default settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import s3fs  # noqa: F401

from benchmarks.job import Job
from benchmarks.workloads import SEQ_LEN, Sample
from streamfmt import StreamingDataLoader, StreamingDataset, Writer, __version__
from streamfmt import optimize as convert

VERSION = __version__


def write(job: Job, samples: Iterable[Sample]) -> None:
    with Writer(job.url, compression="zstd" if job.layout == "zstd" else None) as writer:
        for sample in samples:
            writer.write(sample)


def count(job: Job) -> int:
    return len(StreamingDataset(job.url))


def optimize(job: Job, fn: Callable[[str], Any], inputs: list[str]) -> None:
    convert(fn, inputs, job.url, num_workers=job.workers)


def batches(job: Job, **options: Any) -> Any:
    dataset: Any = StreamingDataset(
        job.url,
        cache_dir=job.scratch,
        max_cache_size=job.cache_limit,
        storage_options={"endpoint_url": job.endpoint} if job.endpoint else None,
    )
    if job.workload == "packed":
        dataset = dataset.pack(SEQ_LEN, dtype=np.uint16)
    return StreamingDataLoader(
        dataset, batch_size=job.batch_size, shuffle=True, num_workers=job.workers, **options
    )
