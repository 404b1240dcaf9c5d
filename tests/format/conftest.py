import itertools

import pytest

import streamfmt as sf


@pytest.fixture
def store(tmp_path):
    """Writes samples to a new folder, and returns that."""
    folders = (tmp_path / f"dataset-{number}" for number in itertools.count())

    def write(samples, **options):
        with sf.Writer(folder := next(folders), **options) as writer:
            for sample in samples:
                writer.write(sample)
        return folder

    return write


@pytest.fixture
def refusal(tmp_path):
    """Returns the message that refuses a sample, having checked that the writer goes on without it."""

    def refuse(sample):
        with sf.Writer(tmp_path / "refusing", "overwrite") as writer:
            writer.write("before")
            with pytest.raises(sf.errors.UnsupportedValueError, match=r"^Cannot write sample 1: ") as caught:
                writer.write(sample)
            writer.write("after")
        assert list(sf.StreamingDataset(tmp_path / "refusing")) == ["before", "after"]
        return str(caught.value)

    return refuse
