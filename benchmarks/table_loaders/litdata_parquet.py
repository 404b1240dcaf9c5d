# mypy: disable-error-code="import-not-found, import-untyped"
"""litdata on Parquet, for which it first writes an index of its own beside the files."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import polars  # noqa: F401
from litdata.streaming.item_loader import ParquetLoader

from benchmarks.job import Job
from benchmarks.libraries.litdata import VERSION, litdata  # type: ignore[attr-defined]
from benchmarks.workloads import Sample

__all__ = ["VERSION", "batches", "write"]


def write(job: Job, samples: Iterable[Sample]) -> None:
    """Copy and index the Parquet files of the layout that `job.layout` names."""
    shutil.copytree(Path(job.url).with_name(job.layout), job.url)
    litdata.index_parquet_dataset(job.url)


def batches(job: Job) -> Any:
    dataset = litdata.StreamingDataset(
        job.url,
        cache_dir=job.scratch,
        shuffle=True,
        item_loader=ParquetLoader(),
        storage_options={"endpoint_url": job.endpoint} if job.endpoint else None,
    )
    # It refuses workers that are forked.
    options = (
        {"backend": "thread"} if job.threads else {"multiprocessing_context": "spawn"} if job.workers else {}
    )
    return litdata.StreamingDataLoader(
        dataset, batch_size=job.batch_size, num_workers=job.threads or job.workers, **options
    )
