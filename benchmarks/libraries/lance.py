# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-call"
"""Lance. A batch is one `take` of random rows, turned into tensors column by column."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import lance
import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.job import Job
from benchmarks.workloads import Sample

VERSION = lance.__version__


def _to_arrow(values: list[Any]) -> Any:
    if isinstance(values[0], np.ndarray):
        return pa.FixedSizeListArray.from_arrays(np.stack(values).ravel(), values[0].size)
    return pa.array(values)


def _from_arrow(column: Any) -> Any:
    column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_fixed_size_list(column.type):
        return torch.from_numpy(column.flatten().to_numpy().reshape(len(column), -1))
    return torch.from_numpy(column.to_numpy()) if pa.types.is_primitive(column.type) else column.to_pylist()


def write(job: Job, samples: Iterable[Sample]) -> None:
    rows = list(samples)
    lance.write_dataset(pa.table({name: _to_arrow([row[name] for row in rows]) for name in rows[0]}), job.url)


class _Batches(Dataset[Sample]):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.order = np.random.default_rng(0).permutation(job.length)

    @functools.cached_property
    def table(self) -> Any:
        """The dataset, opened in the process that reads it: its threads do not survive a fork."""
        options = {"aws_endpoint": self.job.endpoint, "allow_http": "true"} if self.job.endpoint else None
        return lance.dataset(self.job.url, storage_options=options)

    def __len__(self) -> int:
        return -(-self.job.length // self.job.batch_size)

    def __getitem__(self, step: int) -> Sample:
        start = step * self.job.batch_size
        rows = self.table.take(np.sort(self.order[start : start + self.job.batch_size]))
        return dict(zip(rows.column_names, map(_from_arrow, rows.columns)))


def _unchanged(batch: Any) -> Any:
    return batch


def batches(job: Job) -> Iterable[Any]:
    return DataLoader(_Batches(job), batch_size=None, num_workers=job.workers, collate_fn=_unchanged)
