"""What packing a filtered view, and whole packing, cost beside plain packing: `python -m benchmarks.packing`.

It prints the time and memory of planning, the bytes that 4 nodes download, and the rates of reading. The
documents have log-normal lengths, as chats and web pages do, and the filter keeps 70% of them at random.
"""

from __future__ import annotations

import functools
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

import streamfmt as sf
from benchmarks.markdown import megabytes, table
from benchmarks.trials import epoch_rate, in_new_process, medians, resident_bytes
from streamfmt import catalog
from streamfmt.format.contents import join
from streamfmt.storage.store import Store
from streamfmt.writing.commit import commit
from testbed.proxy import Proxy
from testbed.servers import S3Server

SEQ_LEN, BATCH_SIZE, NODES, KEPT = 4096, 16, 4, 0.7
WAYS = ("plain", "filtered", "whole")

# Planning reads only headers, so its index lists the chunks of this many documents again and again.
_DISTINCT_DOCUMENTS = 100_000


def write(url: str, count: int, median: int, **options: Any) -> None:
    """Store documents whose tokens are about as compressible as those of text."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(median), 0.9, count).astype(int) + 1
    text = (random.zipf(1.1, max(1 << 22, 2 * lengths.max())) % 50_000).astype(np.uint16)
    starts = random.integers(0, len(text) - lengths)
    with sf.Writer(url, **options) as writer:
        for start, length, score in zip(starts, lengths, random.random(count).tolist()):
            writer.write({"tokens": text[start : start + length], "score": score})


def documents_of(dataset: sf.StreamingDataset, way: str) -> sf.StreamingDataset:
    """Return the view that is packed. It is what `filter` gives, without a call for each document."""
    return dataset.select(np.flatnonzero(dataset.column("score") < KEPT)) if way == "filtered" else dataset


def plan(url: str, cache: str, way: str) -> tuple[float, float]:
    """Return the seconds that `pack` takes, and how many bytes its peak lies above the memory before it."""
    documents = documents_of(sf.StreamingDataset(url, cache_dir=cache), way)
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak so far
    before, began = resident_bytes(), time.perf_counter()
    packed = documents.pack(SEQ_LEN, whole=way == "whole")
    seconds = time.perf_counter() - began
    if len(packed[len(packed) // 2]["tokens"]) != SEQ_LEN:
        raise ValueError("a sequence has the wrong length")
    return seconds, resident_bytes(peak=True) - before


def on_planning(folder: Path, documents: int, median: int) -> None:
    url, distinct = str(folder / "repeated"), min(documents, _DISTINCT_DOCUMENTS)
    write(url, distinct, median)
    _, contents = catalog.open_version(Store(url), None)
    commit(Store(url), join([contents] * (documents // distinct)), "overwrite", {})
    lines = []
    for way in WAYS:
        line = [way]
        with tempfile.TemporaryDirectory() as cache:
            for _ in range(2):
                # Each run has a new interpreter, so that its peak is its own.
                seconds, peak = in_new_process(plan, url, cache, way)
                line += [f"{seconds:.2f} s", megabytes(peak)]
        lines.append(line)
    header = [f"Planning {documents:,} documents", "First time", "Memory", "After that", "Memory"]
    print(table(header, lines), end="\n\n", flush=True)


def on_downloads(folder: Path, documents: int, median: int) -> None:
    lines = []
    with S3Server(folder / "s3") as server, Proxy(server.endpoint, server.options) as proxy:
        write(url := server.place().url, documents, median, storage_options=server.options)
        for way in WAYS:
            proxy.reset()
            for node in range(NODES):
                with tempfile.TemporaryDirectory() as cache:
                    dataset = sf.StreamingDataset(url, cache_dir=cache, storage_options=proxy.options)
                    packed = documents_of(dataset, way).pack(SEQ_LEN, whole=way == "whole")
                    loader = sf.StreamingDataLoader(
                        packed, BATCH_SIZE, shuffle=True, rank=node, world_size=NODES
                    )
                    epoch_rate(loader, "tokens")
            lines.append([way, f"{proxy.bytes_served / dataset._view.table.stored_bytes:.3f}"])
    header = [f"{NODES} nodes", "Download, as a multiple of the blocks' bytes"]
    print(table(header, lines), end="\n\n", flush=True)


def on_rates(folder: Path, documents: int, median: int) -> None:
    write(url := str(folder / "local"), documents, median)
    dataset = sf.StreamingDataset(url, cache_dir=folder / "cache")
    views = {way: documents_of(dataset, way).pack(SEQ_LEN, whole=way == "whole") for way in WAYS}
    loaders = {way: sf.StreamingDataLoader(view, BATCH_SIZE, shuffle=True) for way, view in views.items()}
    epochs = {way: functools.partial(epoch_rate, loader, "tokens") for way, loader in loaders.items()}
    medians(epochs, 1)  # warms the page cache
    rates = medians(epochs, 5)
    lines = [[way, f"{rate:,.0f}", f"{rate / rates['plain']:.0%}"] for way, rate in rates.items()]
    print(table(["Shuffled, local", "Sequences a second", "Of plain packing's"], lines), end="\n\n")
    print(f"Whole packing fills {dataset.lengths('tokens').sum() / (len(views['whole']) * SEQ_LEN):.2%}.")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--planned", default=10_000_000, help="Documents for the table of planning; 0 leaves it out.")
@click.option("--read", default=400_000, help="Documents for downloads and rates; 0 leaves them out.")
@click.option("--median", default=400, help="The median document's tokens.")
def main(planned: int, read: int, median: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for measure, documents in ((on_planning, planned), (on_downloads, read), (on_rates, read)):
            if documents:
                measure(Path(folder), documents, median)


if __name__ == "__main__":
    main()
