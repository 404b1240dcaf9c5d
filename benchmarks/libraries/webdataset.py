# mypy: disable-error-code="import-not-found, import-untyped"
"""webdataset. A sample is one tar member with no encoding, which is its cheapest form to read."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import boto3
import numpy as np
import webdataset
from torch.utils.data import DataLoader

from benchmarks.job import Job
from benchmarks.workloads import Sample

VERSION = metadata.version("webdataset")
SHARDS = 16
WIDE = struct.Struct("<20q19d")
WIDE_NAMES = [f"sum{i}" for i in range(20)] + [f"mean{i}" for i in range(19)]


def _pack(workload: str, sample: Sample) -> Any:
    if workload == "arrays":
        return sample["image"].tobytes() + bytes([sample["label"]])
    if workload == "text":
        return sample["text"].encode()
    if workload == "tokens":
        return sample["tokens"].tobytes()
    if workload == "wide":
        return WIDE.pack(*(sample[name] for name in WIDE_NAMES))
    return sample["jpeg"]


def _unpack(workload: str, member: Sample) -> Sample:
    key, data = int(member["__key__"]), member["bin"]
    if workload == "arrays":
        return {"id": key, "image": np.frombuffer(data, np.uint8, 784).reshape(28, 28), "label": data[784]}
    if workload == "text":
        return {"id": key, "text": data.decode()}
    if workload == "tokens":
        return {"id": key, "tokens": np.frombuffer(data, np.uint16)}
    if workload == "wide":
        return {"id": key, **dict(zip(WIDE_NAMES, WIDE.unpack(data)))}
    return {"id": key, "jpeg": data}


def _shard_size(job: Job) -> int:
    return -(-job.length // SHARDS)


def write(job: Job, samples: Iterable[Sample]) -> None:
    Path(job.url).mkdir(parents=True)
    with webdataset.ShardWriter(
        f"{job.url}/%02d.tar", maxcount=_shard_size(job), encoder=False, verbose=0, mtime=0
    ) as writer:
        for sample in samples:
            writer.write({"__key__": str(sample["id"]), "bin": _pack(job.workload, sample)})


def batches(job: Job) -> Iterable[Any]:
    # In place of its usual "pipe:aws s3 cp", which starts a process for each shard.
    client = functools.cache(lambda: boto3.client("s3", endpoint_url=job.endpoint))

    def open_object(url: str, *_: Any, **__: Any) -> Any:
        bucket, key = url.removeprefix("s3://").split("/", 1)
        return client().get_object(Bucket=bucket, Key=key)["Body"]

    webdataset.gopen_schemes["s3"] = open_object
    urls = [f"{job.url}/{i:02}.tar" for i in range(-(-job.length // _shard_size(job)))]
    dataset = webdataset.WebDataset(urls, shardshuffle=SHARDS).shuffle(1000)
    dataset = dataset.map(functools.partial(_unpack, job.workload))
    return DataLoader(dataset, batch_size=job.batch_size, num_workers=job.workers)
