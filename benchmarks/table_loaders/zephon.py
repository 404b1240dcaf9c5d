# mypy: disable-error-code="import-not-found, import-untyped"
"""Zephon, which reads Parquet, MDS and litdata's chunks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import torch
from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from benchmarks.job import Job
from benchmarks.libraries import mosaic  # noqa: F401 - Zephon decodes MDS with it

VERSION = metadata.version("zephon")


def batches(job: Job) -> Iterator[Any]:
    if job.endpoint:
        os.environ["S3_ENDPOINT_URL"] = job.endpoint
    # It delivers whole chunks of work only, so their size divides the epoch.
    chunk = max(size for size in range(1, 16385) if job.length % size == 0)
    source = StaticMixtureWorkSource(
        [Dataset.from_path("train", job.url)], {"train": 1.0}, chunk, shuffle_within_shard=True
    )
    pipeline = Pipeline(source).options(
        io_options={"cache": {"enabled": True, "root": job.scratch, "keep_zip": True}}
    )
    if job.prefetch and job.endpoint:
        pipeline = pipeline.prefetch(job.prefetch)
    pipeline = pipeline.fetch(job.threads or None, job.batch_size if job.threads else None)
    for batch in pipeline.batch(job.batch_size, drop_last=False):
        rows = [record.payload for record in batch.records]
        columns = {key: [row[key] for row in rows] for key in rows[0]}
        yield columns | {"id": torch.tensor([int(number) for number in columns["id"]])}
