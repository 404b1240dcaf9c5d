"""`decode=` and functions by column: the same results in every way of reading, on any cluster."""

import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image

import streamfmt as sf
from streamfmt.errors import ColumnError, InputError, OptionError, SampleError
from streamfmt.media.decoder import Decoder
from streamfmt.media.seekable import Seekable
from tests.support.loading import ranks, store, wait_until
from tests.support.pictures import encoded, photo

COUNT = 48
RANDOM = {"image": sf.DecodeImage(8, crop="random", flip=True)}
CENTER = {"image": sf.DecodeImage(8, crop="center")}


def file_of(number):
    return encoded(photo(20 + number % 3, 30, number))


def write(folder, changes=None):
    """Store the usual samples, with other values for some images."""
    images = {number: sf.Image(file_of(number)) for number in range(COUNT)} | (changes or {})
    samples = ({"id": i, "image": image, "tags": ["a"] * (i % 3)} for i, image in images.items())
    store(folder, samples, chunk_size=16)
    return folder


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write(tmp_path_factory.mktemp("photos") / "data")


def by_id(batches):
    return {int(i): image.numpy().tobytes() for b in batches for i, image in zip(b["id"], b["image"])}


def identity(sample):
    return sample


def test_a_fixed_shape_gives_a_tensor_and_other_columns_keep_their_form(url):
    batch = next(iter(sf.StreamingDataLoader(sf.StreamingDataset(url, decode=RANDOM), 4)))
    assert list(batch) == ["id", "image", "tags"]
    assert (batch["image"].shape, batch["image"].dtype) == ((4, 3, 8, 8), torch.uint8)
    assert batch["image"].is_contiguous()
    assert (batch["id"].tolist(), batch["tags"]) == ([0, 1, 2, 3], [[], ["a"], ["a", "a"], []])


@pytest.mark.parametrize("workers", [0, 1])
def test_any_other_shape_gives_a_list_even_of_equal_images(url, workers):
    ds = sf.StreamingDataset(url, decode={"image": sf.DecodeImage()})[::3]
    for batch in sf.StreamingDataLoader(ds, 4, num_workers=workers):
        assert type(batch["image"]) is list
        assert [image.shape for image in batch["image"]] == [torch.Size([3, 20, 30])] * 4


def test_crops_are_the_same_on_any_cluster_and_after_a_resume(url):
    ds = sf.StreamingDataset(url, decode=RANDOM)
    expected = by_id(sf.StreamingDataLoader(ds, 8, True, num_threads=1))
    for view, options in [
        (ds, {"num_threads": 3}),
        (ds, {"num_workers": 2}),
        (ds, {"collate_fn": sf.collate}),
        (ds.map(identity), {"collate_fn": sf.collate, "num_workers": 1}),
        (ds.map({"image": identity}), {}),
    ]:
        assert by_id(sf.StreamingDataLoader(view, 5, True, **options)) == expected
    assert by_id(batch for loader in ranks(ds, 3, 4, True) for batch in loader) == expected
    first = sf.StreamingDataLoader(ds, 6, True)
    before, resumed = [next(iter(first))], ranks(ds, 2, 3, True)
    for loader in resumed:
        loader.load_state_dict(first.state_dict())
    assert by_id([*before, *resumed[0], *resumed[1]]) == expected
    assert by_id([first.batch_at(3, epoch=0)]).items() <= expected.items()


def test_crops_differ_by_epoch_seed_and_position(url):
    ds = sf.StreamingDataset(url, decode=RANDOM).select([0] * 8)
    loader = sf.StreamingDataLoader(ds, 8)
    batches = [*loader, *loader, *sf.StreamingDataLoader(ds, 8, seed=1)]
    assert len({image.numpy().tobytes() for batch in batches for image in batch["image"]}) == 24


def test_indexing_and_iteration_draw_from_torchs_generator(url):
    ds = sf.StreamingDataset(url, decode=RANDOM)
    for read in (lambda: ds[3]["image"], lambda: next(iter(ds))["image"]):
        torch.manual_seed(0)
        first, second = read(), read()
        torch.manual_seed(0)
        assert torch.equal(read(), first)
        assert not torch.equal(first, second)


def test_every_way_of_reading_a_view_decodes(url):
    class Subclass(sf.StreamingDataset):
        def __getitem__(self, index):
            return {**super().__getitem__(index), "tags": 0}

    ds = sf.StreamingDataset(url, decode=CENTER)
    expected = by_id(sf.StreamingDataLoader(ds, 16))
    odd = ds.filter(lambda sample: sample["image"].shape == (3, 8, 8) and sample["id"] % 2)
    assert len(odd) == COUNT // 2
    for view in (odd, pickle.loads(pickle.dumps(ds[5:20])), Subclass(url, decode=CENTER)):
        for batches in (sf.StreamingDataLoader(view, 7), [sf.collate(list(view))], [sf.collate([view[-1]])]):
            assert set() < by_id(batches).items() <= expected.items()
    assert len(ds.filter(lambda sample: isinstance(sample["image"], Image.Image), ["image"])) == COUNT


def test_files_bytes_pixels_and_hugging_faces_dicts_decode_alike(tmp_path):
    data = encoded(photo(20, 30), "PNG")
    values = [sf.Image(data), data, photo(20, 30), {"bytes": data, "path": "cat.jpg"}]
    store(tmp_path, [(value, 1) for value in values])
    ds = sf.StreamingDataset(tmp_path, decode={0: sf.DecodeImage((20, 30))}).map({1: str})
    ((images, labels),) = sf.StreamingDataLoader(ds, 4)
    assert (images.permute(0, 2, 3, 1).numpy() == np.asarray(photo(20, 30))).all()
    assert labels == ["1"] * 4


def test_a_mixture_stacks_equal_shapes_and_lists_others(url):
    small, other = sf.StreamingDataset(url, decode=CENTER), sf.StreamingDataset(url, decode=CENTER)[::-1]
    mix = sf.CombinedStreamingDataset([small, other], source_key="source").map({"source": str})
    batches = list(sf.StreamingDataLoader(mix, 8, True))
    assert by_id(batches) == by_id(sf.StreamingDataLoader(small, 8))
    assert set(batches[0]["source"]) == {"0", "1"}
    large = sf.StreamingDataset(url, decode={"image": sf.DecodeImage(9)})
    batch = next(iter(sf.StreamingDataLoader(sf.CombinedStreamingDataset([small, large]), 4)))
    assert sorted(image.shape[1] for image in batch["image"]) == [8, 8, 9, 9]


@pytest.mark.parametrize(
    "value", [sf.Image(file_of(5)[:-99]), "cat.jpg", {"bytes": None, "path": "cat.jpg"}], ids=type
)
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"collate_fn": list}], ids=str)
def test_a_damaged_file_names_its_sample_and_column(tmp_path, value, options):
    ds = sf.StreamingDataset(write(tmp_path, {5: value}), decode=RANDOM)
    batches = iter(sf.StreamingDataLoader(ds, 4, **options))
    assert next(batches)
    for read in (lambda: next(batches), lambda: ds[5], lambda: list(ds)):
        with pytest.raises(SampleError, match=r"^Sample 5 of .*column 'image'"):
            read()


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"collate_fn": sf.collate}], ids=["alone", "worker", "collate_fn"]
)
def test_damaged_files_are_skipped_and_counted_with_equal_steps(tmp_path, url, options):
    bad = {5: sf.Image(b"no image"), 6: sf.Image(file_of(6)[:-99]), 47: sf.Image(b"")}
    ds = sf.StreamingDataset(write(tmp_path, bad), decode=CENTER)
    loaders = ranks(ds, 2, 4, True, on_error="skip", **options)
    passes = [list(loader) for loader in loaders]
    assert [[len(batch["tags"]) for batch in own] for own in passes] == [[4] * 6] * 2
    assert sum(loader.stats()["skipped"] for loader in loaders) == 3
    sound = by_id(sf.StreamingDataLoader(sf.StreamingDataset(url, decode=CENTER), 16))
    for batch in passes[0] + passes[1]:
        assert [image.numpy().tobytes() for image in batch["image"]] == [
            sound[i] for i in batch["id"].tolist()
        ]
        assert [len(tags) for tags in batch["tags"]] == (batch["id"] % 3).tolist()
    assert by_id(passes[0] + passes[1]).keys() == sound.keys() - bad.keys()


def test_none_stays_none_but_cannot_fill_a_tensor(tmp_path):
    ds = sf.StreamingDataset(write(tmp_path, {2: None}), decode=CENTER)
    assert ds[2]["image"] is None
    with pytest.raises(InputError, match=r"^Sample 2 of .*'image' has no value"):
        next(iter(sf.StreamingDataLoader(ds, 4)))
    assert next(iter(sf.StreamingDataLoader(ds, 4, on_error="skip")))["id"].tolist() == [0, 1, 3, 3]
    listed = sf.StreamingDataset(tmp_path, decode={"image": sf.DecodeImage()})
    assert next(iter(sf.StreamingDataLoader(listed, 4)))["image"][2] is None


def test_decode_false_keeps_files_wherever_they_lie(tmp_path):
    image = sf.Image(file_of(0))
    store(tmp_path, [{"image": image, "pages": [image]}] * 2)
    ds = sf.StreamingDataset(tmp_path, decode=False)
    assert ds[0] == next(iter(ds[1:])) == {"image": image, "pages": [image]}
    for workers in (0, 1):
        (batch,) = sf.StreamingDataLoader(ds, 2, num_workers=workers)
        assert batch == {"image": [image] * 2, "pages": [[image]] * 2}


def test_functions_by_column_change_only_their_columns(url):
    ds = sf.StreamingDataset(url, transform={"image": lambda image: image.width}).map({"image": float})
    assert ds[1] == {"id": 1, "image": 30.0, "tags": ["a"]}
    batch = next(iter(sf.StreamingDataLoader(ds, 3)))
    assert (batch["image"].tolist(), batch["tags"]) == ([30.0] * 3, [[], ["a"], ["a", "a"]])
    ragged = ds.map({"id": np.arange})
    assert [own.tolist() for own in next(iter(sf.StreamingDataLoader(ragged, 3)))["id"]] == [[], [0], [0, 1]]
    noisy = ds.map({"id": lambda _: torch.rand(2)})
    here, there = (next(iter(sf.StreamingDataLoader(noisy, 3, num_workers=count))) for count in (0, 1))
    assert torch.equal(here["id"], there["id"])


def test_a_columns_function_that_fails_is_named_or_skipped(url):
    ds = sf.StreamingDataset(url, decode=CENTER).map({"id": lambda number: 6 // (number - 2)})
    with pytest.raises(SampleError, match=r"^Sample 2 of .*column 'id': ZeroDivisionError"):
        next(iter(sf.StreamingDataLoader(ds, 4)))
    batch = next(iter(sf.StreamingDataLoader(ds, 4, on_error="skip")))
    assert batch["id"].tolist() == [-3, -6, 6, 6]
    assert torch.equal(batch["image"][2], ds[3]["image"])


def pixels_of(sample):
    return {"image": np.array(sample["image"].resize((4, 4)))}


@pytest.mark.parametrize(
    ("transform", "collate_fn"),
    [
        (pixels_of, None),
        (pixels_of, sf.collate),
        ({"image": lambda image: np.array(image.resize((4, 4)))}, None),
    ],
)
def test_a_grey_image_among_coloured_ones_is_named_with_its_key(tmp_path, transform, collate_fn):
    grey = sf.Image(encoded(photo(20, 30).convert("L")))
    ds = sf.StreamingDataset(write(tmp_path, {13: grey}), transform=transform)
    with pytest.raises(sf.StreamfmtError, match=r"^Sample 13 of .*\['image'\] has the shape \(4, 4\), but"):
        list(sf.StreamingDataLoader(ds, 8, collate_fn=collate_fn))


def test_bad_options_are_refused_at_once(url):
    for options, error, text in [
        ({"decode": {"imgae": CENTER["image"]}}, ColumnError, "Did you mean 'image'"),
        ({"decode": CENTER, "columns": ["id"]}, ColumnError, "columns= chooses has no column 'image'"),
        ({"decode": {"id": CENTER["image"]}}, ColumnError, "holds int"),
        ({"decode": {"image": len}}, OptionError, "goes in map"),
        ({"decode": CENTER["image"]}, OptionError, "a decoder for each column"),
        ({"transform": {"imgae": len}}, ColumnError, "Did you mean 'image'"),
        ({"transform": {"image": 3}}, OptionError, "cannot be called"),
    ]:
        with pytest.raises(error, match=text):
            sf.StreamingDataset(url, **options)
    with pytest.raises(ColumnError, match="no column 'imgae'"):
        sf.StreamingDataset(url, transform=identity).map({"imgae": len})[0]
    with pytest.raises(OptionError, match="num_threads"):
        sf.StreamingDataLoader(sf.StreamingDataset(url), num_threads=0)


class Watched(Decoder):
    """Counts its calls, and returns 8 MiB that it never touches."""

    def __init__(self, fixed, together=1):
        self.shape = (8 << 20,) if fixed else None
        self.calls, self.together = [], threading.Barrier(together, timeout=60)

    def decode(self, value, random, out=None):
        self.calls.append(threading.current_thread())
        self.together.wait()
        return np.empty(8 << 20, np.uint8) if out is None else out


def test_a_batch_is_decoded_by_num_threads_at_once(url):
    decoder = Watched(fixed=False, together=3)
    assert list(
        sf.StreamingDataLoader(sf.StreamingDataset(url, decode={"image": decoder})[:3], num_threads=3)
    )
    assert len(set(decoder.calls) - {threading.main_thread()}) == 3


@pytest.mark.parametrize(("fixed", "collate_fn"), [(True, None), (True, len), (False, None)])
@pytest.mark.parametrize("size", [2, 9])
def test_reading_ahead_counts_decoded_bytes_but_always_prepares_the_next_batch(url, fixed, collate_fn, size):
    decoder = Watched(fixed)
    ds = sf.StreamingDataset(url, decode={"image": decoder}).select(list(range(COUNT)) * 4)
    batches = iter(sf.StreamingDataLoader(ds, size, collate_fn=collate_fn))
    next(batches)
    for taken in (2, 3, 4):
        next(batches)
        wait_until(lambda: len(decoder.calls) >= (taken + 1) * size, 10)  # noqa: B023
        assert len(decoder.calls) <= (taken + 2.5) * size + 8


@pytest.mark.parametrize("columns", [None, ["file"]])
def test_large_values_that_are_read_as_files_are_not_downloaded_ahead(s3, columns):
    files = [np.random.default_rng(number).bytes(4 << 20) for number in range(3)]
    store(s3.url, [{"file": file, "id": i} for i, file in enumerate(files)], s3.options)
    ds = sf.StreamingDataset(s3.url, columns, decode={"file": Seekable()}, storage_options=s3.options)
    loader = sf.StreamingDataLoader(ds.map({"file": lambda file: file.read(9)}), 2)
    assert [start for batch in loader for start in batch["file"]] == [file[:9] for file in files]
    assert 0 < loader.stats()["bytes_downloaded"] < 3 << 20


def test_a_script_that_ends_while_threads_decode_exits_cleanly_and_starts_no_threads_of_torch(url):
    script = f"""
import psutil, threading, torch, streamfmt as sf
torch.set_num_threads(8)
before = psutil.Process().num_threads()
decoder = sf.DecodeImage(64, crop="center", crop_fraction=0.4)
ds = sf.StreamingDataset({str(url)!r}, decode={{"image": decoder}})
batches = iter(sf.StreamingDataLoader(ds.select([0] * 9999), 500, num_threads=4))
next(batches), next(batches)
assert psutil.Process().num_threads() - before <= threading.active_count()
assert torch.get_num_threads() == 8
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
