"""streamfmt, with the messages of a chat stored as JSON text, which the reading loop parses."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.job import Job
from benchmarks.libraries import streamfmt
from benchmarks.workloads import Sample

VERSION = streamfmt.VERSION


def write(job: Job, samples: Iterable[Sample]) -> None:
    streamfmt.write(job, ({**sample, "messages": json.dumps(sample["messages"])} for sample in samples))


def batches(job: Job) -> Iterator[Any]:
    for batch in streamfmt.batches(job):
        yield {**batch, "messages": list(map(json.loads, batch["messages"]))}
