"""Errors keep their type and name their sample; skipping refills a slot, and hides no outage."""

import functools
import io
import json
import threading

import numpy as np
import PIL.Image
import pytest

import streamfmt as sf
from streamfmt.errors import CorruptDataError, SampleError, StallError, StorageError, WorkerError
from streamfmt.storage.files import OpenFile
from tests.support.loading import flat, lists, numbers, ranks, store


class OddError(Exception):
    """It can be built neither from one message nor from its own args."""

    def __init__(self, code, *, detail):
        super().__init__(f"code {code}: {detail}")
        self.code, self.lock = code, threading.Lock()


ERRORS = {
    KeyError: lambda: KeyError("label"),
    FileNotFoundError: lambda: FileNotFoundError(2, "No such file", "mask.png"),
    UnicodeDecodeError: lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
    json.JSONDecodeError: lambda: json.JSONDecodeError("Expecting value", "", 0),
    OddError: lambda: OddError(7, detail="odd"),
    EOFError: EOFError,
}


def fail_on(bad, make_error, number):
    if number in bad:
        raise make_error()
    return number


def failing(dataset, bad, make_error=ValueError):
    return dataset.map(functools.partial(fail_on, bad, make_error))


def read_until(kind, loader):
    """Return the numbers that came before the error, and the error."""
    seen = []
    with pytest.raises(kind) as caught:
        for batch in loader:
            seen += batch.tolist()
    return seen, caught.value


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_keeps_its_type_and_names_its_sample(tmp_path, kind, workers):
    loader = sf.StreamingDataLoader(
        failing(numbers(tmp_path, 40), [13], ERRORS[kind]), 4, num_workers=workers
    )
    seen, error = read_until(kind, loader)
    assert isinstance(error, SampleError)
    assert f"Sample 13 of {tmp_path}" in str(error)
    assert str(ERRORS[kind]()) in str(error)
    assert (seen, loader.state_dict()["position"]) == (list(range(12)), 12)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_local_and_odd_classes_cross_from_any_worker_with_their_traceback(tmp_path, method):
    class LocalError(OddError):
        pass

    dataset = failing(numbers(tmp_path, 8), [5], lambda: LocalError(7, detail="odd"))
    loader = sf.StreamingDataLoader(dataset, 4, num_workers=1, multiprocessing_context=method)
    _, error = read_until(LocalError, loader)
    assert error.code == 7
    assert "Sample 5 of" in str(error)
    assert "in fail_on" in str(error.__cause__)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stray_stop_iteration_does_not_end_the_epoch(tmp_path, workers):
    dataset, stop = numbers(tmp_path, 8), lambda _: next(iter(()))
    with pytest.raises(SampleError, match=r"Sample 0 of .*StopIteration"):
        list(sf.StreamingDataLoader(dataset.map(stop), num_workers=workers))
    with pytest.raises(SampleError, match=r"collate_fn failed.*StopIteration"):
        list(sf.StreamingDataLoader(dataset, collate_fn=stop, num_workers=workers))


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_samples_that_do_not_collate_ask_for_a_collate_fn(tmp_path, on_error):
    loader = sf.StreamingDataLoader(numbers(tmp_path, 8).map(np.arange), 4, on_error=on_error)
    with pytest.raises(RuntimeError, match=r"Sample 0 of .*give a collate_fn"):
        list(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_after_an_error_the_same_pass_tries_the_same_step_again(tmp_path, workers):
    bad = [13]
    batches = iter(sf.StreamingDataLoader(failing(numbers(tmp_path, 40), bad), 4, num_workers=workers))
    seen, _ = read_until(ValueError, batches)
    bad.clear()
    assert seen + flat(batches) == list(range(40))


def test_a_failing_worker_init_fn_is_reported(tmp_path):
    loader = sf.StreamingDataLoader(
        numbers(tmp_path, 8), 1, num_workers=2, worker_init_fn=lambda n: 1 / (1 - n)
    )
    seen, error = read_until(ZeroDivisionError, loader)
    assert seen == [0]
    assert "worker_init_fn(1)" in str(error)


class Unloadable:
    def __reduce__(self):
        return open, (None,)


@pytest.mark.parametrize(
    ("batch", "message"), [(threading.Lock, "cannot be pickled.*lock"), (Unloadable, "cannot be received")]
)
def test_a_batch_that_cannot_leave_its_worker_is_an_error(tmp_path, batch, message):
    loader = sf.StreamingDataLoader(numbers(tmp_path, 8), num_workers=1, collate_fn=lambda _: batch())
    with pytest.raises(WorkerError, match=f"{message}.*num_workers=0"):
        list(loader)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_transform_that_cannot_reach_a_worker_is_an_error(tmp_path, method):
    lock = threading.Lock()
    dataset = numbers(tmp_path, 8).map(lambda number: lock.locked())
    with pytest.raises(WorkerError, match=r"cannot be sent to a worker.*lock"):
        list(sf.StreamingDataLoader(dataset, num_workers=1, multiprocessing_context=method))


@pytest.fixture
def images(tmp_path):
    """100 images with their numbers. Image 37 is cut short."""

    def sample(number):
        pixels = np.random.default_rng(number).integers(0, 256, (16, 16), np.uint8)
        PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        return {"id": number, "image": sf.Image(file.getvalue()[: 150 if number == 37 else None])}

    return store(tmp_path, map(sample, range(100)), chunk_size=10)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_image_that_cannot_be_decoded_is_named(images, workers):
    healthy, failing_rank = ranks(images, 2, 5, num_workers=workers)
    assert len(list(healthy)) == 10
    with pytest.raises(OSError, match="Sample 37 of"):
        list(failing_rank)


@pytest.mark.parametrize("transformed", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_skipped_image_leaves_full_batches_and_equal_steps(images, caplog, workers, transformed):
    dataset = (
        images.map(lambda sample: {**sample, "image": np.array(sample["image"])}) if transformed else images
    )
    loaders = ranks(dataset, 2, 5, shuffle=True, num_workers=workers, on_error="skip")
    passes = list(map(list, loaders))
    assert [[len(batch["image"]) for batch in batches] for batches in passes] == [[5] * 10] * 2
    assert set(flat(batch["id"] for batches in passes for batch in batches)) == set(range(100)) - {37}
    assert sum(loader.stats()["skipped"] for loader in loaders) == 1
    [record] = caplog.records
    assert (record.name, record.levelname) == ("streamfmt", "WARNING")
    assert "Sample 37 of" in record.getMessage()


def test_a_stand_in_is_of_the_same_source_and_the_same_with_any_workers(tmp_path):
    sources = [failing(numbers(tmp_path, 60), range(10, 60)), numbers(tmp_path, 60, 100)]
    mixture = sf.CombinedStreamingDataset(sources)
    alone, helped = (
        lists(sf.StreamingDataLoader(mixture, 8, shuffle=True, on_error="skip", num_workers=workers))
        for workers in (0, 2)
    )
    assert alone == helped
    assert sum(number < 10 for number in flat(alone)) == 60


def test_skipping_gives_up_when_every_sample_fails(tmp_path):
    loader = sf.StreamingDataLoader(failing(numbers(tmp_path, 30), range(30), KeyError), on_error="skip")
    with pytest.raises(KeyError, match=r"Sample 0 of .*all failed too"):
        list(loader)


def test_a_damaged_file_is_never_skipped(tmp_path):
    dataset = store(tmp_path, (bytes([number]) * 5000 for number in range(20)), compression=None)
    chunk = max(
        (path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
    chunk.write_bytes(chunk.read_bytes().replace(b"\x07" * 100, b"\x08" * 100, 1))
    with pytest.raises(CorruptDataError, match=chunk.name):
        list(sf.StreamingDataLoader(dataset.map(len), 4, on_error="skip", num_workers=1))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_outage_is_never_skipped_and_the_pass_goes_on_after_it(s3, proxy, workers):
    store(s3.url, range(40), s3.options, chunk_size=4)
    dataset = sf.StreamingDataset(s3.url, transform=int, storage_options=proxy.options, retry_seconds=4)
    proxy.fault = lambda request: "down"
    loader = sf.StreamingDataLoader(dataset, 4, on_error="skip", num_workers=workers)
    batches = iter(loader)
    with pytest.raises(StorageError, match=s3.url):
        next(batches)
    proxy.fault = lambda request: None
    assert (flat(batches), loader.stats()["skipped"]) == (list(range(40)), 0)


def test_a_stalled_store_times_out_without_workers(s3, proxy):
    store(s3.url, range(40), s3.options)
    dataset = sf.StreamingDataset(s3.url, storage_options=proxy.options)
    proxy.fault = lambda request: "stall"
    with pytest.raises(StallError, match=r"the store within timeout=0\.2 s"):
        list(sf.StreamingDataLoader(dataset, timeout=0.2))


def test_a_stalled_disk_times_out_without_workers(tmp_path, monkeypatch):
    store(tmp_path, range(40))
    batches = iter(sf.StreamingDataLoader(sf.StreamingDataset(tmp_path), 4, timeout=0.2))
    answers, read = threading.Event(), OpenFile.__getitem__

    def stalled_read(file, part):
        assert answers.wait(20)
        return read(file, part)

    monkeypatch.setattr(OpenFile, "__getitem__", stalled_read)
    with pytest.raises(StallError, match=r"the store within timeout=0\.2 s"):
        next(batches)
    answers.set()
