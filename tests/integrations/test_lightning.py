"""Lightning takes the loader as it is, under DDP on 2 ranks."""

import pytest

from tests.integrations import toy

EVERY_SAMPLE = list(range(toy.SAMPLES))
# Each checkpoint, and the steps that it has taken.
STOPS = {
    "first batch": 14,
    "mid-epoch": 17,
    "before a validation": 19,
    "after a validation": 19,
    "last batch": 26,
    "epoch end": 13,
    "stopped by max_steps": 17,
    "last batch, by max_steps": 26,
}

JOB = "lightning_job.py"


def test_fit_trains_on_the_batches_of_a_plain_loop(ranks, folder):
    for number, rank in enumerate(ranks):
        loader = toy.training_loader(folder, rank=number, world_size=2, ranks_per_node=2)
        assert rank[None]["trained"] == [batch["id"].tolist() for _ in range(3) for batch in loader]


@pytest.mark.parametrize("stop", STOPS)
def test_a_resumed_fit_ends_with_the_weights_of_the_unbroken_one(ranks, stop):
    for rank in ranks:
        assert rank[stop]["trained"] == rank[None]["trained"][STOPS[stop] :]
        assert rank[stop]["weights"] == ranks[0][None]["weights"]


def test_every_validation_after_the_sanity_check_counts_each_sample_once(ranks):
    sanity, *runs = (first + second for first, second in zip(*(rank[None]["validated"] for rank in ranks)))
    assert sorted(sanity) == EVERY_SAMPLE[:40]
    assert list(map(sorted, runs)) == [EVERY_SAMPLE] * 6


def test_validate_counts_each_sample_once(ranks):
    assert sorted(ranks[0]["validate"] + ranks[1]["validate"]) == EVERY_SAMPLE


def test_predictions_joined_by_step_and_rank_are_in_order(ranks):
    steps = zip(*(rank["predict"] for rank in ranks), strict=True)
    assert [n for step in steps for batch in step for n in batch] == EVERY_SAMPLE
