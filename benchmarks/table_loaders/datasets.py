# mypy: disable-error-code="import-untyped, no-untyped-call"
"""Hugging Face's `datasets` in streaming mode, and pyarrow as the writer of Parquet."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import s3fs  # noqa: F401
from torch.utils.data import DataLoader

from benchmarks.job import Job
from benchmarks.workloads import Sample

VERSION = datasets.__version__
FILE_BYTES = 8 << 20

# It sleeps for 5 s before the last batch of a shuffled epoch, which would outweigh a short one.
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0


def write(job: Job, samples: Iterable[Sample]) -> None:
    table = pa.Table.from_pylist(list(samples))
    rows = max(1, table.num_rows * FILE_BYTES // table.nbytes)
    Path(job.url).mkdir(parents=True)
    for first in range(0, table.num_rows, rows):
        pq.write_table(table.slice(first, rows), Path(job.url, f"part-{first // rows:05}.parquet"))


def batches(job: Job) -> Iterable[Any]:
    # `load_dataset` would also count the download on the Hub.
    dataset = datasets.IterableDataset.from_parquet(
        f"{job.url}/*.parquet",
        cache_dir=job.scratch,
        storage_options={"endpoint_url": job.endpoint} if job.endpoint else None,
    )
    return DataLoader(dataset.shuffle(seed=0), batch_size=job.batch_size, num_workers=job.workers)
