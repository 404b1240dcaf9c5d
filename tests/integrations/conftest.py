"""One torchrun launch for each test module, and no global setting passed from test to test."""

import sys

import pytest
import torch

from tests.integrations import toy
from tests.support.launch import torchrun


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the module's job finds its dataset, `data`, and leaves its checkpoints."""
    return tmp_path_factory.mktemp("job")


@pytest.fixture(scope="module")
def ranks(request, folder):
    """What each of 2 ranks found when it ran the module's `JOB`."""
    toy.write(folder / "data")
    toy.write_grouped(folder / "grouped")
    torchrun(request.path.with_name(request.module.JOB), folder, cwd=folder, timeout=280)
    return [torch.load(folder / f"findings-{rank}.pt", weights_only=False) for rank in range(2)]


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
