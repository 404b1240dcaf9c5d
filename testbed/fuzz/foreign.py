"""What the fuzzer attacks of other formats: the files that say where their samples lie."""

from __future__ import annotations

import contextlib
import json
import random
import shutil
import warnings
from pathlib import Path
from typing import ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

import streamfmt as sf
from streamfmt.errors import SampleError
from testbed.fuzz.mutation import mutate_bytes, mutate_tree

_TESTS = Path(__file__).parents[2] / "tests"


class _FolderTarget:
    """An input is a byte that picks one file of some sound datasets, and the bytes to put in its place."""

    #: The folders that real writers have made.
    sources: ClassVar[list[Path]] = []

    def __init__(self, folder: Path) -> None:
        for source in self.sources:
            shutil.copytree(source, folder / source.name)
        self._files = sorted(path for path in folder.glob("*/*") if path.is_file())
        self.seeds = [bytes([number]) + path.read_bytes() for number, path in enumerate(self._files)]

    def __call__(self, data: bytes) -> bool:
        file = self._files[sum(data[:1]) % len(self._files)]
        sound = file.read_bytes()
        file.write_bytes(data[1:])
        try:
            with warnings.catch_warnings(action="ignore", category=sf.StreamfmtWarning):
                dataset = sf.StreamingDataset(file.parent, decode=False, max_cache_size=0)
                for samples in (dataset[:16], dataset[-2:]):
                    samples.__getitems__(range(len(samples)))
                if "tokens" in dataset.columns and len(dataset) < 1000:
                    dataset.lengths("tokens")
        except SampleError:  # which wraps any exception at all
            raise
        except sf.StreamfmtError:
            return False
        finally:
            file.write_bytes(sound)
        return True

    def mutate(self, data: bytes, rng: random.Random) -> bytes:
        """Return an input that differs in a field of its JSON, or else in its bytes."""
        with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            index = json.loads(data[1:])
            if "config" in index and rng.random() < 0.3:  # litdata's tree is JSON within JSON
                tree = mutate_tree(json.loads(index["config"]["data_spec"]), rng)
                index["config"]["data_spec"] = json.dumps(tree, default=repr)
            else:
                index = mutate_tree(index, rng)
            return data[:1] + json.dumps(index, default=repr).encode()
        return data[:1] + mutate_bytes(data[1:], rng)


class MdsTarget(_FolderTarget):
    sources: ClassVar = [_TESTS / "sources/mds" / name for name in ("plain", "zstd", "snappy", "br")]


class LitdataTarget(_FolderTarget):
    sources: ClassVar = [
        _TESTS / "converting/made" / name for name in ("arrow", "batch", "rich", "tokens", "tuples")
    ]


class MegatronTarget(_FolderTarget):
    sources: ClassVar = [_TESTS / "converting/made/megatron"]


class ParquetTarget(_FolderTarget):
    """The footer's parser is pyarrow's. What is made of its figures is ours."""

    def __init__(self, folder: Path) -> None:
        table = pa.table({"id": [1, None, 3], "text": ["a", "b", "a"], "tokens": [[1, 2], [3, 4], [5, 6]]})
        for number, with_schema in enumerate((False, True)):
            (folder / str(number)).mkdir(parents=True)
            pq.write_table(table, folder / str(number) / "a.parquet", 2, store_schema=with_schema)
        super().__init__(folder)


FOREIGN_TARGETS = {
    "parquet": ParquetTarget,
    "mds": MdsTarget,
    "litdata": LitdataTarget,
    "megatron": MegatronTarget,
}
