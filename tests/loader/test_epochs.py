"""Which epoch a pass takes, and what the state says at each moment."""

import copy
import itertools
import pickle
import threading

import pytest

import streamfmt as sf
from tests.support.loading import flat, lists, numbers


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return numbers(tmp_path_factory.mktemp("epochs"), 100)


@pytest.fixture(scope="module")
def epochs(dataset):
    """The batches of an unbroken run."""
    loader = sf.StreamingDataLoader(dataset, 4, shuffle=True)
    return [lists(loader) for _ in range(6)]


@pytest.fixture(params=[{}, {"num_workers": 2, "persistent_workers": True}], ids=["alone", "persistent"])
def make(request, dataset):
    def make(state=None, batch_size=4, **options):
        loader = sf.StreamingDataLoader(dataset, batch_size, shuffle=True, **request.param, **options)
        if state is not None:
            loader.load_state_dict(state)
        return loader

    return make


def take(batches, count):
    return lists(itertools.islice(batches, count))


def place(loader):
    state = loader.state_dict()
    return state["epoch"], state["position"]


def saved_after(loader, steps):
    take(loader, steps)
    return loader.state_dict()


def test_each_pass_takes_the_next_epoch(make, epochs):
    loader = make()
    assert [lists(loader) for _ in range(3)] == epochs[:3]
    assert len(set(map(str, epochs))) == len(epochs)


def test_a_trainer_that_takes_exactly_the_length_moves_on_too(make, epochs):
    loader = make()
    assert [take(loader, len(loader)) for _ in range(3)] == epochs[:3]


def test_a_pass_of_one_step_is_no_peek(make):
    loader = make(batch_size=100)
    assert take(loader, 1) != take(loader, 1)


def test_a_pass_left_after_two_batches_uses_up_its_epoch(make, epochs):
    loader = make()
    take(loader, 2)
    assert (place(loader), loader.remaining) == ((0, 8), 23)
    assert lists(loader) == epochs[1]


def test_the_epoch_is_decided_at_the_first_next(make, epochs):
    loader = make()
    iter(loader)
    batches = iter(loader)
    loader.sampler.set_epoch(4)
    assert [lists(batches), lists(loader)] == epochs[4:6]


def test_set_epoch_repeats_an_epoch_or_goes_back(make, epochs):
    loader = make()
    for epoch in (2, 2, 3, 0):
        loader.set_epoch(epoch)
        assert place(loader) == (epoch, 0)
        assert lists(loader) == epochs[epoch]


@pytest.mark.parametrize("step", [0, 1, 24])
def test_set_epoch_within_a_pass_chooses_only_the_next_pass(make, epochs, step):
    loader = make()
    batches = iter(loader)
    head = take(batches, step + 1)
    loader.set_epoch(5)
    assert head + lists(batches) == epochs[0]
    assert place(loader) == (5, 0)
    assert lists(loader) == epochs[5]


def test_a_peek_uses_up_nothing_but_the_state_counts_its_batch(make, epochs):
    loader = make()
    for _ in range(3):
        assert next(iter(loader)).tolist() == epochs[0][0]
        assert place(loader) == (0, 4)
    assert lists(make(loader.state_dict())) == epochs[0][1:]
    assert lists(loader) == epochs[0]


def test_a_loaded_state_survives_a_peek_and_applies_to_one_pass(make, epochs):
    loader = make(saved_after(make(), 10))
    assert (len(loader), loader.remaining) == (25, 15)
    assert next(iter(loader)).tolist() == epochs[0][10]
    assert [lists(loader) for _ in range(3)] == [epochs[0][10:], epochs[1], epochs[2]]


def test_a_second_resume_counts_from_the_start_of_the_epoch(make, epochs):
    second = make(saved_after(make(batch_size=10), 3), batch_size=10)
    assert flat(make(saved_after(second, 2), batch_size=10)) == flat(epochs[0])[50:]


def test_a_loaded_state_is_saved_again_unchanged(make):
    state = saved_after(make(), 7)
    assert make(state).state_dict() == state


def test_set_epoch_keeps_a_loaded_position_only_in_the_same_epoch(make, epochs):
    first = make()
    first.set_epoch(2)
    state = saved_after(first, 10)
    for chosen, wanted in [([2], epochs[2][10:]), ([3], epochs[3]), ([0, 2], epochs[2])]:
        loader = make(state)
        for epoch in chosen:
            loader.set_epoch(epoch)
        assert (loader.remaining, lists(loader)) == (len(wanted), wanted)


@pytest.mark.parametrize("options", [{}, {"batch_size": 7, "drop_last": True}, {"batch_size": 7}])
def test_saved_on_the_last_batch_the_resumed_pass_is_empty(make, options):
    loader = make(**options)
    states = [loader.state_dict() for _ in loader]
    assert (states[-1]["epoch"], states[-1]["position"]) == (0, 100)
    resumed = make(states[-1], **options)
    assert (resumed.remaining, lists(resumed)) == (0, [])
    assert lists(resumed) == lists(loader)


def test_saved_after_the_loop_the_resumed_pass_is_the_next_epoch(make, epochs):
    loader = make()
    list(loader)
    assert (place(loader), loader.remaining) == ((1, 0), 25)
    assert lists(make(loader.state_dict())) == epochs[1]


def test_a_state_rewinds_the_loader_that_saved_it(make, epochs):
    loader = make()
    batches = iter(loader)
    take(batches, 5)
    state = loader.state_dict()
    take(batches, 9)
    loader.load_state_dict(state)
    assert [lists(loader), lists(loader)] == [epochs[0][5:], epochs[1]]


def test_a_pass_that_has_ended_stays_ended_and_moves_nothing(make, epochs):
    loader = make()
    old = iter(loader)
    take(old, 25)
    list(loader)
    take(loader, 3)
    assert (lists(old), lists(old), place(loader)) == ([], [], (2, 12))
    assert lists(loader) == epochs[3]


def test_passes_within_a_pass_take_the_later_epochs(make, epochs):
    loader = make()
    outer = iter(loader)
    head = take(outer, 5)
    assert [lists(loader), lists(loader)] == epochs[1:3]
    assert head + lists(outer) == epochs[0]
    assert lists(loader) == epochs[3]


def test_two_live_passes_each_get_their_own_batches(make, epochs):
    loader = make()
    first, second = iter(loader), iter(loader)
    head = take(first, 2)
    pairs = [(one.tolist(), other.tolist()) for one, other in zip(first, second)]
    assert head + [one for one, _ in pairs] == epochs[0]
    assert [other for _, other in pairs] + lists(second) == epochs[1]


def test_passes_on_several_threads_each_get_a_whole_epoch(make, epochs):
    loader, results = make(), []
    threads = [threading.Thread(target=lambda: results.append(lists(loader))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 3
    assert all(result in epochs for result in results)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_stands_where_the_loader_stood_and_goes_its_own_way(make, epochs, duplicate):
    loader = make()
    list(loader)
    batches = iter(loader)
    head = take(batches, 3)
    twin = duplicate(loader)
    assert twin.state_dict() == loader.state_dict()
    assert [lists(twin), lists(twin)] == epochs[2:4]
    twin.close()
    assert [head + lists(batches), lists(loader)] == epochs[1:3]
    assert (twin.stats()["batches"], loader.stats()["batches"]) == (78, 75)
