"""A program written against a release finds every name, argument, flag and variable that it uses."""

import pytest

from tests.promises import interface
from tests.promises.record import list_releases, load


@pytest.fixture(scope="module")
def present(tmp_path_factory):
    return interface.describe(tmp_path_factory.mktemp("interface"))


@pytest.mark.parametrize("release", list_releases())
def test_nothing_released_is_removed_or_changed(release, present):
    breaks = interface.find_breaks(load(release, "interface"), present)
    assert not breaks, "\n".join(breaks)


def breaks_of(function):
    released = interface.describe_parameters(lambda url, size=1, *, seed=0: None)
    return interface.find_breaks(released, interface.describe_parameters(function))


@pytest.mark.parametrize(
    "function",
    [
        lambda url, size=1, *, new=None, seed=0: None,
        lambda url, size=1, new=None, seed=0: None,
        lambda url=None, size=1, *, seed=0, **more: None,
    ],
)
def test_a_compatible_signature_passes(function):
    assert breaks_of(function) == []


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda url, size=1: None, "seed is gone"),
        (lambda path, size=1, *, seed=0: None, "url is gone"),
        (lambda url, size=2, *, seed=0: None, "size > default was 1, and is 2"),
        (lambda url, size, *, seed=0: None, "size > default was 1, and is required"),
        (lambda url, new=0, size=1, *, seed=0: None, "size > place was 1, and is 2"),
        (lambda url, *, size=1, seed=0: None, "size > place is gone"),
        (lambda url, /, size=1, *, seed=0: None, "url > keyword is gone"),
        (lambda url, size=1, *, seed=0, new: None, "new is new and required"),
    ],
)
def test_an_incompatible_signature_is_named(function, message):
    assert f"parameters > {message}" in breaks_of(function)


def test_a_lost_flag_base_class_or_variable_is_named():
    changed = load("0.1.0", "interface")
    del changed["commands"]["streamfmt convert"]["parameters"]["--workers"]
    changed["errors"]["ColumnError"].remove("KeyError")
    changed["variables"].remove("STREAMFMT_CACHE_DIR")
    assert interface.find_breaks(load("0.1.0", "interface"), changed) == [
        "errors > ColumnError > KeyError is gone",
        "commands > streamfmt convert > parameters > --workers is gone",
        "variables > STREAMFMT_CACHE_DIR is gone",
    ]
