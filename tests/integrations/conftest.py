"""Keeps the frameworks' global settings from passing between tests."""

import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def forget_accelerate():
    """accelerate keeps its settings in globals, which would leak from one test into the next."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models gain nothing from threads, which on a busy machine wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
