"""Real ranks, under torchrun with gloo. Launches are slow, so each serves several tests."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import streamfmt as sf
from streamfmt.cache import Cache
from testbed.disk import disk_used
from tests.support.loading import flat, lists, on_ranks, padded, real, store

SIZES = {"five": 5, "none": 0, "many": 1010}
BLOCKS, ROWS, ROW_BYTES = 256, 8, 2000


def read_on_one_node(folder):
    five, none, many = (sf.StreamingDataset(Path(folder, name)) for name in SIZES)
    early = sf.StreamingDataLoader(many, 10, shuffle=True)
    launcher = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE")}
    lengths = [len(early)]
    dist.init_process_group("gloo", rank=int(launcher["RANK"]), world_size=int(launcher["WORLD_SIZE"]))
    sources = [many[:800], many[800:870], many[870:940], many[940:]]
    mixed = sf.StreamingDataLoader(
        sf.CombinedStreamingDataset(sources, [80, 7, 7, 7]), 8, True, num_workers=1
    )
    totals = []
    for batch in mixed:
        dist.all_reduce(total := torch.tensor(len(batch)))
        totals.append(int(total))
    results = {
        "five": padded(sf.StreamingDataLoader(five, 2, shuffle=True, num_workers=2)),
        "none": padded(sf.StreamingDataLoader(none, 2, shuffle=True, num_workers=2)),
        "early": {"lengths": [*lengths, len(early)], "batches": padded(early)},
        "mixed": {"length": len(mixed), "totals": totals},
        "grouped": lists(sf.StreamingDataLoader(many, 5, True, rank=dist.get_rank() // 2, world_size=2)),
    }
    if dist.get_rank() == 0:  # a collective would now wait for ever
        alone = sf.StreamingDataLoader(many, 10, shuffle=True)
        alone.load_state_dict(alone.state_dict())
        results["alone"] = len(list(alone))
    return results


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """What each of four ranks on one node has read."""
    folder = tmp_path_factory.mktemp("node")
    for name, size in SIZES.items():
        store(folder / name, range(size), chunk_size=50)
    return on_ranks(read_on_one_node, folder, ranks=4)


def test_fewer_samples_than_ranks_need_make_one_padded_step(node):
    assert [[(len(batch), padding) for batch, padding in rank["five"]] for rank in node] == [
        [(2, padding)] for padding in (0, 0, 1, 2)
    ]
    assert sorted(real(step for rank in node for step in rank["five"])) == list(range(5))
    assert [rank["none"] for rank in node] == [[]] * 4


def test_a_loader_built_before_the_process_group_is_sharded_once_it_starts(node):
    assert [rank["early"]["lengths"] for rank in node] == [[101, 26]] * 4
    assert sorted(real(step for rank in node for step in rank["early"]["batches"])) == list(range(1010))


def test_all_ranks_end_a_mixture_on_the_step_that_len_gave(node):
    assert [rank["mixed"] for rank in node] == [{"length": 32, "totals": [32] * 31 + [20]}] * 4


def test_given_ranks_replace_the_process_groups(node):
    batches = [rank["grouped"] for rank in node]
    assert (batches[0], batches[2]) == (batches[1], batches[3])
    assert sorted(flat(batches[0] + batches[2])) == list(range(1010))


def test_one_rank_can_read_while_the_others_do_not(node):
    assert node[0]["alone"] == 26


def read_on_two_nodes(url, endpoint):
    dist.init_process_group("gloo")
    dataset = sf.StreamingDataset(url, storage_options={"endpoint_url": endpoint})
    loader = sf.StreamingDataLoader(dataset, 16, shuffle=True, shuffle_blocks=32, num_workers=1)
    epochs = []
    for _ in range(2):
        steps = [(batch["id"].tolist(), loader.state_dict()) for batch in loader]
        epochs.append({"steps": steps, "downloaded": loader.stats()["bytes_downloaded"]})
        dist.barrier()
    return epochs


def test_two_nodes_each_download_their_own_half_once(s3, proxy, tmp_path):
    def sample(number):
        return {"id": number, "data": np.random.default_rng(number).bytes(ROW_BYTES)}

    samples, size = map(sample, range(BLOCKS * ROWS)), BLOCKS * ROWS * ROW_BYTES
    dataset = store(s3.url, samples, s3.options, block_bytes=ROWS * ROW_BYTES, compression=None)
    caches = [tmp_path / "first", tmp_path / "second"]
    node_envs = [{"STREAMFMT_CACHE_DIR": cache} for cache in caches]
    results = on_ranks(read_on_two_nodes, s3.url, proxy.endpoint, node_envs=node_envs)
    first, both = (sum(epochs[epoch]["downloaded"] for epochs in results) for epoch in range(2))
    assert size <= first <= 1.1 * size
    assert both - first < 0.05 * size
    assert both <= proxy.bytes_served <= 1.15 * size
    assert all(0.45 * size < disk_used(Cache(cache).folder) < 0.8 * size for cache in caches)

    single = sf.StreamingDataLoader(dataset, 64, shuffle=True, shuffle_blocks=32)
    for epoch in range(2):
        steps = list(zip(*(epochs[epoch]["steps"] for epochs in results), strict=True))
        wanted = [sorted(single.indices_at(step, epoch=epoch)) for step in range(len(single))]
        assert [sorted(flat(batch for batch, _ in step)) for step in steps] == wanted
        assert all(state == step[0][1] for step in steps for _, state in step)
    single.load_state_dict(steps[9][3][1])
    assert [sorted(batch["id"].tolist()) for batch in itertools.islice(single, 3)] == wanted[10:13]
