"""The bytes that an S3 server serves to a cluster, counted by a proxy: `python -m testbed.transfer`.

Each node is a loader with its own rank and its own cache. Bytes do not depend on the machine or its load.
"""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

import streamfmt as sf
from testbed.proxy import Proxy
from testbed.servers import S3Server

NODES = (2, 3, 4, 8)
BATCH_SIZE = 64

_BLOCK_SAMPLES = 30  # as many as a default block has of 70 KB photos
_SAMPLE_BYTES = 4096
_PHOTO_BYTES = 70_000


@dataclasses.dataclass(frozen=True)
class Stored:
    """Some datasets on the server, whose ids count up from 0, and the bytes of all their files."""

    urls: list[str]
    samples: int
    size: int


def write(server: S3Server, counts: Sequence[int], sample_bytes: int, **options: Any) -> Stored:
    """Store a dataset for each count, of samples that do not compress."""
    random, urls, first, size = np.random.default_rng(0), [], 0, 0
    for count in counts:
        urls.append(url := server.place().url)
        with sf.Writer(url, storage_options=server.options, **options) as writer:
            for number in range(first, first + count):
                writer.write({"id": number, "data": random.bytes(sample_bytes)})
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        pages = server.client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        size += sum(file["Size"] for page in pages for file in page["Contents"])
        first += count
    return Stored(urls, first, size)


def write_blocks(server: S3Server, blocks: int, sources: int = 1) -> Stored:
    """Store at least this many blocks, in sources whose sizes are as 1 : 2 : 3 and so on."""
    parts = np.arange(1, sources + 1)
    counts = -(-blocks * _BLOCK_SAMPLES * parts // parts.sum()) + 7  # no multiple of any block or step
    return write(server, counts.tolist(), _SAMPLE_BYTES, block_bytes=_BLOCK_SAMPLES * _SAMPLE_BYTES)


def served(
    proxy: Proxy, stored: Stored, nodes: int, epochs: int, cache_size: int | None = None, **options: Any
) -> list[float]:
    """Return what all nodes download in each epoch, as a multiple of the data. Indexes count too."""
    totals, seen = [0] * epochs, np.zeros((epochs, stored.samples), int)
    for node in range(nodes):
        with tempfile.TemporaryDirectory() as cache:
            proxy.reset()
            sources = [
                sf.StreamingDataset(
                    url, cache_dir=cache, max_cache_size=cache_size, storage_options=proxy.options
                )
                for url in stored.urls
            ]
            dataset = sources[0] if len(sources) == 1 else sf.CombinedStreamingDataset(sources)
            loader = sf.StreamingDataLoader(dataset, BATCH_SIZE, rank=node, world_size=nodes, **options)
            for epoch in range(epochs):
                for batch in loader:
                    ids = batch["id"].numpy()
                    np.add.at(seen[epoch], ids[: len(ids) - loader.padding], 1)
                totals[epoch] += proxy.bytes_served
                proxy.reset()
    if (seen != 1).any():
        raise click.ClickException(f"{np.count_nonzero(seen != 1)} samples were not read once an epoch.")
    return [total / stored.size for total in totals]


def on_nodes(server: S3Server, proxy: Proxy, blocks: int) -> None:
    one, ten = write_blocks(server, blocks), write_blocks(server, blocks, 10)
    print("| Nodes | Shuffled, epoch 1 | Epoch 2 | Unshuffled | Mixture of 10, epoch 1 | Epoch 2 |")
    print("|---|---|---|---|---|---|")
    for nodes in NODES:
        figures = [
            *served(proxy, one, nodes, 2, shuffle=True),
            *served(proxy, one, nodes, 1),
            *served(proxy, ten, nodes, 2, shuffle=True),
        ]
        print(f"| {nodes} | {' | '.join(f'{figure:.3f}' for figure in figures)} |", flush=True)


def on_small_caches(server: S3Server, proxy: Proxy, size: int) -> None:
    stored = write(server, [size // _PHOTO_BYTES], _PHOTO_BYTES)
    print("| Cache | Workers | Epoch 1 | Epoch 2 |")
    print("|---|---|---|---|")
    for share, workers in ((0.5, 0), (0.5, 2), (0.32, 2)):
        figures = served(proxy, stored, 1, 2, int(share * stored.size), shuffle=True, num_workers=workers)
        print(f"| {share:.0%} | {workers} | {figures[0]:.3f} | {figures[1]:.3f} |", flush=True)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--blocks", default=2000, help="Blocks for the table of nodes; 0 leaves it out.")
@click.option("--gigabytes", default=2.0, help="Data for the table of caches; 0 leaves it out.")
def main(blocks: int, gigabytes: float) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        S3Server(Path(folder)) as server,
        Proxy(server.endpoint, server.options) as proxy,
    ):
        if gigabytes:
            on_small_caches(server, proxy, int(gigabytes * 1e9))
        if blocks:
            on_nodes(server, proxy, blocks)


if __name__ == "__main__":
    main()
