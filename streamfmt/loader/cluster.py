"""Finds this process's place among the ranks. It never calls a collective."""

from __future__ import annotations

import os

import torch.distributed

from streamfmt.errors import OptionError
from streamfmt.options import check_int
from streamfmt.order.steps import Cluster


def check_place(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    """Return the rank and world size that the user gave, if any."""
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise OptionError(
            f"rank={rank} and world_size={world_size} were given. Give both, as the data-parallel rank and "
            "the number of data-parallel groups, or neither."
        )
    world_size = check_int("world_size", world_size, 1)
    return check_int("rank", 0 if rank is None else rank, 0, world_size - 1), world_size


def find_cluster(given: tuple[int, int] | None, ranks_per_node: int | None) -> Cluster:
    """Return the place that was given, else torch.distributed's, else the environment's."""
    rank, world_size = given or _launched()
    return Cluster(rank, world_size, ranks_per_node or _node_size(rank, world_size, given is not None))


def _launched() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world_size = _variable("RANK"), _variable("WORLD_SIZE")
    # Lightning sets WORLD_SIZE alone until its process group starts.
    if rank is None or world_size is None:
        return 0, 1
    if not 0 <= rank < world_size:
        raise OptionError(
            f"The environment has RANK={rank} and WORLD_SIZE={world_size}. Correct or unset them."
        )
    return rank, world_size


def _node_size(rank: int, world_size: int, given: bool) -> int:
    """Return how many consecutive ranks share this node, or 1 unless all of them are sure to agree."""
    size = _variable("LOCAL_WORLD_SIZE") or 1
    # torchrun and DeepSpeed allow nodes of different sizes, and their ranks need not be the ones given.
    uneven = "GROUP_RANK" in os.environ or "CROSS_RANK" in os.environ
    if uneven and given:
        return world_size if size == _variable("WORLD_SIZE") else 1
    if size < 1 or world_size % size or (uneven and rank % size != _variable("LOCAL_RANK")):
        return 1
    return size


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise OptionError(
            f"The environment has {name}={text!r}, which is no number. Correct or unset it."
        ) from None
