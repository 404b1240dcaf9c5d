"""Loading a state and skipping steps, before a loop and inside one, and looking at a position."""

import itertools

import pytest

import streamfmt as sf
from streamfmt.errors import OptionError, OutOfRangeError
from tests.support.loading import lists, numbers, ranks


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return numbers(tmp_path_factory.mktemp("jumps"), 42)


@pytest.fixture(scope="module")
def epochs(dataset):
    """The batches of an unbroken run, 11 an epoch."""
    loader = make(dataset)
    return [lists(loader) for _ in range(4)]


def make(dataset, batch_size=4, **options):
    return sf.StreamingDataLoader(dataset, batch_size, shuffle=True, **options)


def take(batches, count):
    return lists(itertools.islice(batches, count))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}])
def test_a_load_and_a_skip_inside_a_loop_take_effect_at_the_next_batch(dataset, epochs, options):
    loader = make(dataset, **options)
    batches = iter(loader)
    take(batches, 2)
    state = loader.state_dict()
    take(batches, 4)
    loader.load_state_dict(state)
    assert take(batches, 1) == epochs[0][2:3]
    loader.skip(3)
    assert lists(batches) == epochs[0][6:]
    assert lists(loader) == epochs[1]


def test_a_load_on_the_last_batch_rolls_back_even_to_an_earlier_epoch(dataset, epochs):
    loader = make(dataset)
    state = [loader.state_dict() for _ in loader][4]
    batches = iter(loader)
    take(batches, 11)
    loader.load_state_dict(state)
    assert [lists(batches), lists(loader)] == [epochs[0][5:], epochs[1]]
    loader.load_state_dict(state)
    assert [lists(batches), lists(loader)] == [[], epochs[0][5:]]


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"rank": 1, "world_size": 3}])
def test_a_skip_leaves_the_state_that_training_would(dataset, options):
    trained = make(dataset, **options)
    states = [trained.state_dict()] + [trained.state_dict() for _ in range(3) for _ in trained]
    for first, second in itertools.combinations_with_replacement(range(0, len(states), 2), 2):
        loader = make(dataset, **options)
        loader.skip(first)
        loader.skip(second - first)
        assert loader.state_dict() == states[second]


def test_a_skip_past_the_epoch_ends_the_loop_and_goes_on_in_the_next(dataset, epochs):
    loader = make(dataset)
    batches = iter(loader)
    take(batches, 9)
    loader.skip(5)
    assert lists(batches) == []
    loader.set_epoch(1)
    assert [lists(loader), lists(loader)] == [epochs[1][3:], epochs[2]]


def test_a_skip_after_the_first_batch_suits_both_a_loop_and_a_peek(dataset, epochs):
    looped, peeked = make(dataset), make(dataset)
    batches = iter(looped)
    next(batches), next(iter(peeked))
    looped.skip(2), peeked.skip(2)
    assert [lists(batches), lists(looped)] == [epochs[0][3:], epochs[1]]
    assert [lists(peeked), lists(peeked)] == [epochs[0][2:], epochs[1]]


def test_a_skip_reads_nothing_that_it_passes_over(dataset):
    read = []
    loader = sf.StreamingDataLoader(dataset.map(lambda number: read.append(number) or number), 4)
    loader.skip(9)
    assert (len(list(loader)), read) == (2, list(range(36, 42)))


def test_a_skip_that_cannot_be_made_is_refused(dataset):
    for steps in (-1, 1.5, "2"):
        with pytest.raises(OptionError, match="steps"):
            make(dataset).skip(steps)
    with pytest.raises(OutOfRangeError, match="an epoch has none"):
        make(dataset, 50, drop_last=True).skip(1)


def test_a_position_shows_the_batches_of_a_run_that_changed_its_batch_size(dataset):
    first = make(dataset, 3)
    take(first, 5)
    for loader in ranks(dataset, 2, 4, shuffle=True):
        loader.load_state_dict(first.state_dict())
        for position, batch in zip(range(15, 42, 8), lists(loader), strict=True):
            assert loader.indices_at(position=position, epoch=0) == batch
            assert loader.batch_at(position=position, epoch=0).tolist() == batch


def test_a_position_at_which_no_step_starts_is_refused(dataset):
    loader = make(dataset, drop_last=True)
    for position in (-1, 39, 42):
        with pytest.raises(OutOfRangeError, match=f"position {position} "):
            loader.indices_at(position=position)
    for arguments in ({}, {"step": 1, "position": 4}):
        with pytest.raises(OptionError, match="either a step or position"):
            loader.batch_at(**arguments)
