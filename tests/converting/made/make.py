"""Writes the folders beside it with pyarrow, litdata and megatron-core, which the tests do not need."""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER = Path(__file__).parent
COUNT = 5


def tokens(number):
    return np.arange(number + 2, dtype=np.uint16) + 100 * number


def plain_row(number):
    return {"id": number, "text": f"é{number}", "tags": ["a"] * (number + 1)}


def rich_row(number):
    return {
        **plain_row(number),
        "good": number % 2 == 0,
        "score": number / 2,
        "blob": b"\0",
        "tokens": tokens(number),
        "grid": np.eye(2, dtype=np.float32),
        "boxes": [{"x": 1.5, "kind": "cat", "n": number, "seen": True}],
        "sizes": [1, 2],
        "image": Image.new("L", (2, 2), number),
    }


def write_litdata(name, row, **options):
    from litdata.streaming import Cache

    cache = Cache(str(FOLDER / name), chunk_size=3, **options)
    for number in range(COUNT):
        cache[number] = row(number)
    cache.done()
    cache.merge()
    print(name, json.loads((FOLDER / name / "index.json").read_text())["config"])


def main():
    import pyarrow as pa
    import pyarrow.parquet as pq
    import torch
    from litdata.streaming.item_loader import TokensLoader
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    for folder in filter(Path.is_dir, FOLDER.iterdir()):
        shutil.rmtree(folder)
    write_litdata("arrow", plain_row, compression="zstd")
    write_litdata("rich", rich_row)
    for level in ("batch", "chunk", "sample"):
        write_litdata(level, rich_row, compression="zstd", compression_level=level)
    write_litdata("tuples", lambda number: (torch.full((2, 1), number), number))
    write_litdata("tokens", lambda number: torch.tensor(tokens(number).tolist()), item_loader=TokensLoader(2))
    (partition := FOLDER / "parquet/year=2024").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(list(map(plain_row, range(COUNT)))), partition / "a.parquet", 3)
    (FOLDER / "megatron").mkdir()
    builder = IndexedDatasetBuilder(str(FOLDER / "megatron/web_text_document.bin"), np.uint16)
    for number in range(COUNT):
        builder.add_document(torch.tensor(tokens(number).tolist()), [len(tokens(number))])
    builder.finalize(str(FOLDER / "megatron/web_text_document.idx"))


if __name__ == "__main__":
    main()
