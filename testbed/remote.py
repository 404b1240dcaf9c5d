"""Remote datasets whose every sample can be checked, and ways to read and to watch them."""

import contextlib
import dataclasses
import random
import warnings
from pathlib import Path

import streamfmt as sf
from streamfmt.errors import StreamfmtWarning


def payload(number, size):
    """Return the bytes of one sample. They do not compress."""
    return random.Random(number).randbytes(size)


@dataclasses.dataclass
class Remote:
    """A stored dataset of samples {"id": number, "data": payload(number, sample_bytes)}."""

    url: str
    ids: range
    sample_bytes: int
    block_samples: int

    @classmethod
    def write(cls, place, count, sample_bytes=2000, block_samples=20, first=0, **options):
        """Store a dataset whose chunks are one block each, unless the options say otherwise."""
        remote = cls(place.url, range(first, first + count), sample_bytes, block_samples)
        options = {"chunk_size": block_samples, **options}
        with sf.Writer(place.url, storage_options=place.options, **options) as writer:
            for number in remote.ids:
                writer.write({"id": number, "data": payload(number, sample_bytes)})
        return remote

    @property
    def size(self):
        return len(self.ids) * self.sample_bytes

    @property
    def block_bytes(self):
        return self.block_samples * self.sample_bytes

    def open(self, server, **options):
        """Return the dataset as a proxy or a server gives it."""
        return sf.StreamingDataset(self.url, storage_options=server.options, **options)

    def checked(self, samples):
        """Return the ids of some samples, having checked their data."""
        ids = []
        for sample in samples:
            assert sample["data"] == payload(sample["id"], self.sample_bytes)
            ids.append(sample["id"])
        return ids

    def read(self, batches):
        """Return the ids in some batches, having checked their data."""
        return self.checked(
            {"id": number, "data": data}
            for batch in batches
            for number, data in zip(batch["id"].tolist(), batch["data"], strict=True)
        )

    def assert_epoch(self, loader):
        """Read a pass, which must give every sample once."""
        assert sorted(self.read(loader)) == list(self.ids)


@contextlib.contextmanager
def caught_warnings():
    """Yield a list that ends up with the messages of streamfmt's warnings."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(one.message) for one in caught if one.category is StreamfmtWarning]


def entries(cache_dir):
    """Return the files of the blocks and ranges in a cache."""
    return [path for path in Path(cache_dir).glob("*/*") if path.name not in ("lock", "ledger")]
