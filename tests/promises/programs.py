"""Programs written against a release: they write small datasets, and build loaders over them.

Each release's record names the ones that it ran. So add to them, and never change one.
"""

import datetime
import decimal
import io
import random

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import torch

import streamfmt as sf

WORDS = "a loader reads each block of the stored data once and gives every rank an equal share".split()  # noqa: SIM905


def _note(number):
    words = random.Random(number).choices(WORDS, k=12)
    return {
        "id": number,
        "text": f"Note {number}, as it was written down and kept for the readers who come later: {words}",
        "vector": np.arange(3, dtype=np.float32) * number,
        "score": number / 8,
    }


def _document(number):
    tokens = np.arange(number % 23, dtype=np.uint16) + 100 * number
    return {"tokens": tokens, "loss_mask": tokens % 3 > 0}


def _assorted(number):
    file = io.BytesIO()
    PIL.Image.new("RGB", (3, 2), (number, 2, 3)).save(file, "png")
    return {
        "flag": number % 2 == 0,
        "mixed": [None, 2**70, "é\udc80", 1j, decimal.Decimal("1.50")][number % 5],
        "blob": bytes(range(number)),
        "ints": list(range(number % 4)),
        "chat": [{"role": "user", "content": str(number), "parts": (1, 2.0)}],
        "day": datetime.date(2030, 1, 1 + number),
        "scalar": np.int16(number),
        "tensor": torch.full((2, 2), number, dtype=torch.bfloat16),
        "file": sf.Image(file.getvalue()),
        "pixels": PIL.Image.new("L", (2, 2), number),
        **({"late": number} if number > 6 else {}),
    }


def write_datasets(folder):
    """Write every dataset. `notes` has two versions and a dictionary, and `documents` is not compressed."""

    def write(name, samples, **options):
        with sf.Writer(folder / name, **options) as writer:
            for sample in samples:
                writer.write(sample)

    cuts = {"block_bytes": "8KiB", "chunk_bytes": "10KiB"}
    write("notes", map(_note, range(500)), metadata={"licence": "CC0", "splits": [1, 2]}, **cuts)
    write("notes", map(_note, range(500, 560)), mode="append", **cuts)
    write("documents", map(_document, range(120)), compression=None, block_bytes=512, chunk_size=45)
    write("assorted", map(_assorted, range(14)), block_bytes=1024)
    write("pairs", ((np.full((2, 2), n, np.uint8), n % 3) for n in range(40)), block_bytes=128)
    write("numbers", range(30), chunk_size=12)
    notes = sf.StreamingDataset(folder / "notes")
    notes.compute(lambda batch: {"kind": batch["id"] ** 2 % 5}, folder / "kinds", ["id"], progress=False)
    (folder / "parquet").mkdir()
    table = pyarrow.table({"id": range(90), "tokens": [[number] * (number % 7) for number in range(90)]})
    pyarrow.parquet.write_table(table, folder / "parquet" / "train.parquet", row_group_size=10)


def _noisy(sample):
    return {"id": sample["id"], "noise": torch.randint(1000, (2,)), "pick": random.randrange(1000)}


def _sources(stored):
    return {
        "old": stored("notes", version=1)[:90],
        "new": stored("notes")[500:],
        "few": stored("notes")[::80],
    }


#: Each takes the function that opens a stored dataset by its name.
DATASETS = {
    "plain": lambda stored: stored("notes"),
    "first version": lambda stored: stored("notes", version=1, columns=["text", "id"]),
    "assorted": lambda stored: stored("assorted"),
    "pairs": lambda stored: stored("pairs"),
    "numbers": lambda stored: stored("numbers"),
    "slice": lambda stored: stored("notes")[35:410:3],
    "select": lambda stored: stored("notes").select([n * 37 % 540 for n in range(70)] + [0, 0]),
    "filter": lambda stored: stored("notes").filter(lambda sample: sample["id"] % 7 == 1, ["id"]),
    "split by sample": lambda stored: stored("notes").split([0.8, 0.2], seed=3)[1],
    "split by block": lambda stored: stored("notes").split([0.7, 0.3], seed=3, by="block")[1],
    "random map": lambda stored: stored("notes")[:80].map(_noisy),
    "packed": lambda stored: stored("documents").pack(16),
    "packed and padded": lambda stored: stored("documents")[7:100].pack(
        24, ["tokens"], drop_last=False, dtype=np.int32, pad_value=9
    ),
    "mixture": lambda stored: sf.CombinedStreamingDataset(
        _sources(stored), {"old": 0.5, "new": 0.3, "few": 0.2}, source_key="source"
    ),
    "mixture without weights": lambda stored: sf.CombinedStreamingDataset(
        [stored("notes")[:50], stored("documents")[:40]]
    ),
    "mixture of packed runs": lambda stored: sf.CombinedStreamingDataset(
        [stored("documents").pack(16), stored("documents")[60:].pack(16)],
        [2, 1],
        "all_exhausted",
        run_length=4,
    ),
    "schedule": lambda stored: sf.CombinedStreamingDataset(
        _sources(stored), {0: [1, 0, 1], 70: None, 170: [1, 3, 0]}, epoch_size=120
    ),
    "filtered and packed": lambda stored: (
        stored("documents").filter(lambda sample: len(sample["tokens"]) % 3, ["tokens"]).pack(16)
    ),
    "packed whole": lambda stored: stored("documents").pack(20, whole=True),
    "zipped": lambda stored: stored("notes").zip(stored("kinds")).rename({"text": "note"}),
    "balanced": lambda stored: stored("notes").zip(stored("kinds")).balance("kind"),
    "mixture of mixtures": lambda stored: sf.CombinedStreamingDataset(
        {"notes": sf.CombinedStreamingDataset(_sources(stored), [3, 2, 1]), "more": stored("notes")[100:160]},
        [3, 1],
        source_key="source",
    ),
    "parquet": lambda stored: stored("parquet"),
}

_SHUFFLED = {"shuffle": True, "seed": 5, "shuffle_blocks": 4}

#: A dataset's name, and the options that its loaders share.
LOADERS = {
    **{name: (name, _SHUFFLED) for name in DATASETS},
    "unshuffled": ("slice", {}),
    "unshuffled mixture": ("mixture", {}),
    "default shuffle, drop_last": ("plain", {"shuffle": True, "drop_last": True}),
    "pad_last": ("packed", {**_SHUFFLED, "pad_last": True}),
    "by group": ("zipped", {**_SHUFFLED, "group_by": "kind"}),
    "by length": ("parquet", {**_SHUFFLED, "length": "tokens", "max_batch_length": 12}),
}


def open_dataset(folder, name):
    return DATASETS[name](lambda stored, **options: sf.StreamingDataset(folder / stored, **options))


def make_loaders(folder, name, world_size, ranks_per_node):
    """Return one loader for each rank. An epoch has about five steps on one rank, and three on four."""
    dataset_name, options = LOADERS[name]
    dataset = open_dataset(folder, dataset_name)
    batch_size = None if "length" in options else max(1, len(dataset) // (3 + 2 * world_size))
    cluster = {"world_size": world_size, "ranks_per_node": ranks_per_node}
    return [
        sf.StreamingDataLoader(dataset, batch_size, rank=rank, **cluster, **options)
        for rank in range(world_size)
    ]
