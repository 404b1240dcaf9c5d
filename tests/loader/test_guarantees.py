"""Random datasets, mixtures, clusters and resume points, held to every guarantee on batches and resume."""

import itertools
import json
import math
import random
from collections import Counter

import pytest

import streamfmt as sf
from tests.support.loading import flat, numbers, ranks, real

pytestmark = pytest.mark.filterwarnings("ignore:.*weak shuffle")

APART = 1000  # between the first numbers of two sources


def draw_dataset(generator, folder):
    """Return a dataset or a mixture, its sources' lengths, and its weights."""
    lengths = [generator.choice([1, 2, 7, 31, 64, 150]) for _ in range(generator.choice([1, 1, 2, 3]))]
    sources = [
        numbers(folder, length, APART * source, generator.choice([2, 5, 16, 1000]))
        for source, length in enumerate(lengths)
    ]
    if len(sources) == 1:
        return sources[0], lengths, None
    if generator.random() < 0.3:
        return sf.CombinedStreamingDataset(sources), lengths, None
    weights = [generator.choice([1, 2, 5, 30]) for _ in sources]
    return sf.CombinedStreamingDataset(sources, weights, generator.choice([None, 40, 101])), lengths, weights


def draw_cluster(generator, dataset, order):
    world_size, workers = generator.randint(1, 5), generator.choice([0] * 12 + [1, 2, 3])
    rule = generator.choice(["drop_last", "pad_last", None])
    loaders = ranks(
        dataset,
        world_size,
        generator.randint(1, 9),
        ranks_per_node=generator.randint(1, world_size),
        num_workers=workers if world_size < 4 else 0,
        persistent_workers=generator.random() < 0.5,
        **order,
        **({rule: True} if rule else {}),
    )
    return loaders, rule


def check_pass(loaders, rule, left, shuffle, stop=None):
    """Check a pass, or its first steps, against the order that is left. Return what is left after it."""
    size, world_size = loaders[0].batch_size, len(loaders)
    width = size * world_size
    count = len(left) // width if rule == "drop_last" else math.ceil(len(left) / width)
    assert [loader.remaining for loader in loaders] == [count] * world_size
    delivered = 0
    for batches in itertools.islice(zip(*loaders, strict=True), stop):
        wanted, left, delivered = left[:width], left[width:], delivered + 1
        step = [(batch.tolist(), loader.padding) for batch, loader in zip(batches, loaders)]
        rows = size if rule else math.ceil(len(wanted) / world_size)
        assert [len(batch) for batch, _ in step] == [rows] * world_size
        repeats = [row >= rows - padding for _, padding in step for row in range(rows)]
        assert repeats == [False] * len(wanted) + [True] * (rows * world_size - len(wanted))
        assert sorted(real(step)) == sorted(wanted)
        assert shuffle or real(step) == wanted
        assert set(flat(batch for batch, _ in step)) == set(wanted)
        states = [loader.state_dict() for loader in loaders]
        assert states == states[:1] * world_size
        assert [loader.remaining for loader in loaders] == [count - delivered] * world_size
    assert delivered == (count if stop is None else stop)
    return left if delivered < count or not count else []


def check_orders(epochs, lengths, weights, shuffle):
    everything = [APART * source + index for source, length in enumerate(lengths) for index in range(length)]
    if weights is None:
        assert all(sorted(epoch) == everything for epoch in epochs)
    if not shuffle:
        assert epochs == epochs[:1] * len(epochs)
    order = [number for epoch in epochs[: None if shuffle else 1] for number in epoch]
    shares = [weight / sum(weights or lengths) for weight in weights or lengths]
    counts = Counter()
    for prefix, number in enumerate(order, 1):
        counts[number // APART] += 1
        worst = max(abs(counts[source] - prefix * share) for source, share in enumerate(shares))
        assert worst <= 1 + math.log2(len(lengths))
    for source, length in enumerate(lengths):
        own = [number for number in order if number // APART == source]
        passes = [own[start : start + length] for start in range(0, len(own), length)]
        assert all(len(set(one)) == len(one) for one in passes)


@pytest.mark.parametrize("case", range(60))
def test_any_cluster_resumes_anywhere_on_the_one_order(tmp_path, case):
    generator = random.Random(case)
    dataset, lengths, weights = draw_dataset(generator, tmp_path)
    shuffle = generator.random() < 0.75
    order = {"shuffle": shuffle, "seed": case, "shuffle_blocks": generator.choice([1, 3, 8, 256])}
    whole = sf.StreamingDataLoader(dataset, len(dataset), **order)
    epochs = [flat(whole) for _ in range(3)]
    check_orders(epochs, lengths, weights, shuffle)

    state, left = None, epochs[0]
    for leg in range(3):
        loaders, rule = draw_cluster(generator, dataset, order)
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))
        if leg < 2:
            left = check_pass(loaders, rule, left, shuffle, generator.randint(0, loaders[0].remaining))
            state = loaders[-1].state_dict()
    check_pass(loaders, rule, left, shuffle)
    for loader in loaders:
        assert loader.state_dict()["epoch"] == 1
    for epoch in epochs[1:]:
        assert [len(loader) for loader in loaders] == [loader.remaining for loader in loaders]
        check_pass(loaders, rule, epoch, shuffle)
