"""Seeds the global random generators for one batch, and puts them back afterwards."""

from __future__ import annotations

import contextlib
import os
import random
import threading
from collections.abc import Iterator

import numpy as np
import torch

# The generators are the whole process's, so loaders on several threads must take turns.
_lock = threading.RLock()


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)


def seed_all(seed: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generators from 64 bits."""
    random.seed(seed)
    # NumPy and Python use the same algorithm, so the same seed words would give both the same numbers.
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])
    # torch.manual_seed would seed the trainer's accelerator too.
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run a block under `seed`, and leave the generators as they were."""
    with _lock:
        python_state = random.getstate()
        numpy_state = np.random.get_state(legacy=False)
        torch_state = torch.get_rng_state()
        try:
            seed_all(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.set_rng_state(torch_state)
