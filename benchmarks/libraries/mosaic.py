# mypy: disable-error-code="import-not-found, import-untyped"
"""mosaic streaming. Layouts: plain and zstd."""

from __future__ import annotations

import importlib
import itertools
import json
import os
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import boto3.s3.transfer  # noqa: F401
import numpy as np
from torch.utils.data import DataLoader

from benchmarks.job import Job
from benchmarks.workloads import Sample

# It imports these for ready-made datasets and a loader subclass that are not used here, and torchvision
# would bring its own build of torch.
_STAND_INS = {
    "torchvision.datasets": ["VisionDataset"],
    "torchvision.transforms.functional": ["to_tensor"],
    "transformers.feature_extraction_utils": ["BatchFeature"],
    "transformers.models.auto.tokenization_auto": ["AutoTokenizer"],
    "transformers.tokenization_utils_base": ["BatchEncoding"],
}
for _module, _names in _STAND_INS.items():
    sys.modules[_module] = types.ModuleType(_module)
    vars(sys.modules[_module]).update({name: type(name, (), {}) for name in _names})
streaming = importlib.import_module("streaming")

VERSION = streaming.__version__


def _encoding(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"ndarray:{value.dtype}:{','.join(map(str, value.shape))}"
    return {int: "int", float: "float64", str: "str", bytes: "bytes"}[type(value)]


def write(job: Job, samples: Iterable[Sample]) -> None:
    rest = iter(samples)
    first = next(rest)
    columns = {name: _encoding(value) for name, value in first.items()}
    # It refuses a cache of under four shards, so the plain layout has small ones for the small-cache row.
    options = {"compression": "zstd"} if job.layout == "zstd" else {"size_limit": "16mb"}
    with streaming.MDSWriter(out=job.url, columns=columns, **options) as writer:
        for sample in itertools.chain([first], rest):
            writer.write(sample)


def count(job: Job) -> int:
    return sum(shard["samples"] for shard in json.loads(Path(job.url, "index.json").read_text())["shards"])


def batches(job: Job) -> Iterable[Any]:
    options: dict[str, Any] = {"local": job.url}
    if job.endpoint:
        os.environ["S3_ENDPOINT_URL"] = job.endpoint
        options = {"remote": job.url, "local": f"{job.scratch}/shards"}
    if job.cache_limit:
        # Its default shuffle mixes more shards than fit, and downloads them over and over.
        options |= {"cache_limit": job.cache_limit, "shuffle_algo": "py1s", "num_canonical_nodes": 1}
    dataset = streaming.StreamingDataset(**options, shuffle=True, batch_size=job.batch_size)
    return DataLoader(dataset, batch_size=job.batch_size, num_workers=job.workers)
