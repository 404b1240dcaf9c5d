"""The cases that the project exists for. F4, with transformers' Trainer, is in tests/integrations."""

import zlib

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import streamfmt as sf
from streamfmt.cache import Cache
from testbed.disk import disk_used, watch_disk
from tests.support.loading import flat, lists, numbers, on_ranks, store

MB = 1_000_000


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [2, 4])
@pytest.mark.parametrize("make", [sf.StreamingDataLoader, torch.utils.data.DataLoader], ids=["ours", "stock"])
def test_f1_workers_give_each_sample_once(tmp_path, make, workers):
    loader = make(numbers(tmp_path, 1000), batch_size=10, shuffle=True, num_workers=workers)
    assert sorted(flat(loader)) == list(range(1000))


def read_f2(url):
    dist.init_process_group("gloo")
    dataset = sf.StreamingDataset(url)
    loader = sf.StreamingDataLoader(dataset, batch_size=10, shuffle=True, num_workers=4, drop_last=True)
    sampler = torch.utils.data.DistributedSampler(dataset)
    stock = torch.utils.data.DataLoader(dataset, batch_size=10, sampler=sampler, drop_last=True)
    return {"lengths": [len(loader), len(stock)], "batches": lists(loader)}


def test_f2_the_length_is_the_number_of_batches_on_every_rank(tmp_path):
    store(tmp_path, range(800), chunk_size=37)
    results = on_ranks(read_f2, tmp_path, ranks=4)
    assert [result["lengths"] for result in results] == [[20, 20]] * 4
    assert [list(map(len, result["batches"])) for result in results] == [[10] * 20] * 4
    assert sorted(number for result in results for number in flat(result["batches"])) == list(range(800))


def test_f3_a_tiny_source_leaves_every_batch_full(tmp_path, tiny_chunks):
    sources = [numbers(tmp_path, 10, -10, chunk_size=2), sf.StreamingDataset(tiny_chunks)]
    mixture = sf.CombinedStreamingDataset(sources, weights=[0.01, 0.99])
    loader = sf.StreamingDataLoader(
        mixture, batch_size=100, shuffle=True, drop_last=True, num_workers=3, persistent_workers=True
    )
    for _ in range(2):
        batches = list(loader)
        assert len(batches) == len(loader) == 100
        assert all(type(batch) is torch.Tensor and batch.shape == (100,) for batch in batches)
        assert (torch.cat(batches) < 0).sum() == 100


def test_f3_a_down_sampled_source_shows_every_sample_before_it_repeats_one(tmp_path):
    with sf.Writer(tmp_path / "large", chunk_size=10_000) as writer:
        for number in range(1_000_000):
            writer.write(number)
    sources = [numbers(tmp_path, 10, -10), sf.StreamingDataset(tmp_path / "large")]
    mixture = sf.CombinedStreamingDataset(sources, weights=[1, 100], epoch_size=101_000)
    loader = sf.StreamingDataLoader(mixture, batch_size=100, shuffle=True)
    seen = torch.cat([batch for _ in range(10) for batch in loader])
    assert torch.equal(seen[seen >= 0].sort().values, torch.arange(1_000_000))
    assert (seen < 0).sum() == 10_000


def read_f5(url, limit):
    dist.init_process_group("gloo")
    dataset = sf.StreamingDataset(url, max_cache_size=int(limit))
    loader = sf.StreamingDataLoader(dataset, 1, shuffle=True, num_workers=2, persistent_workers=True)
    epochs = []
    for _ in range(10):
        samples = [(int(batch["id"]), zlib.crc32(batch["data"].numpy())) for batch in loader]
        dist.barrier()
        family = [psutil.Process(), *psutil.Process().children()]
        memory = [process.memory_info().rss for process in family]
        epochs.append({"samples": samples, "memory": memory, "disk": disk_used(Cache().folder)})
    return epochs


def test_f5_a_small_cache_holds_its_limit_through_ten_epochs(s3):
    count, limit, checksums = 20, 32 * MB, []
    with sf.Writer(s3.url, storage_options=s3.options, compression=None, chunk_size=2) as writer:
        for number in range(count):
            data = np.frombuffer(np.random.default_rng(number).bytes(8 * MB), np.uint8)
            writer.write({"id": number, "data": data})
            checksums.append([number, zlib.crc32(data)])
    with watch_disk(Cache().folder) as sizes:
        results = on_ranks(read_f5, s3.url, limit)
    assert 8 * MB < max(sizes) <= limit
    orders = [first["samples"] + second["samples"] for first, second in zip(*results)]
    assert all(sorted(order) == checksums for order in orders)
    assert len({str(order) for order in orders}) == 10
    for epochs in results:
        assert all(epoch["disk"] <= limit for epoch in epochs)
        # [epochs, processes]. What is in flight varies, but samples that are kept would lift the floor.
        memory = np.array([epoch["memory"] for epoch in epochs])
        assert (memory[7:].min(axis=0) < memory[1:4].max(axis=0) + 64 * MB).all(), memory // MB
