"""Finds this process's rank, the world size and the size of a node. It never calls a collective."""

from __future__ import annotations

import os
from collections.abc import Iterator

import torch.distributed

from streamfmt.errors import OptionError
from streamfmt.options import check_int
from streamfmt.order.steps import Cluster

_SET_RANK = "set RANK=${} and WORLD_SIZE=${} in each"
_GIVE_XLA = "give rank=torch_xla.runtime.global_ordinal() and world_size=torch_xla.runtime.world_size()"
# Launchers that set no RANK, innermost first, with the variable that counts their processes. The loader only
# warns of these and does not shard by them, because the processes may be the separate runs of a sweep.
_OTHER_LAUNCHERS = (
    ("XLA", "PJRT_LOCAL_PROCESS_COUNT", _GIVE_XLA),
    ("XLA", "XRT_SHARD_WORLD_SIZE", _GIVE_XLA),
    ("mpirun", "OMPI_COMM_WORLD_SIZE", _SET_RANK.format("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")),
    ("mpirun", "MV2_COMM_WORLD_SIZE", _SET_RANK.format("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE")),
    ("mpirun", "PMI_SIZE", _SET_RANK.format("PMI_RANK", "PMI_SIZE")),
    ("srun", "SLURM_STEP_NUM_TASKS", _SET_RANK.format("SLURM_PROCID", "SLURM_NTASKS")),
    ("srun", "SLURM_NTASKS", _SET_RANK.format("SLURM_PROCID", "SLURM_NTASKS")),
)


def check_rank(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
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
    """Return the cluster. The rank is the one given, else torch.distributed's, else the environment's."""
    rank, world_size = given or _launcher_rank() or (0, 1)
    return Cluster(rank, world_size, ranks_per_node or _node_size(rank, world_size, given is not None))


def launcher_advice(given: tuple[int, int] | None) -> Iterator[str]:
    """Yield a warning if a launcher has started several processes, and none of them knows its rank."""
    if given or _launcher_rank():
        return
    for launcher, variable, fix in _OTHER_LAUNCHERS:
        if (count := os.environ.get(variable, "")).isdecimal():
            if int(count) > 1:
                yield (
                    f"This is one of {count} processes of {launcher} ({variable}), but it has no rank, so "
                    f"each of them reads every sample. To share the samples out, {fix}, or call "
                    "torch.distributed.init_process_group first. To read them all, give world_size=1."
                )
            return


def _launcher_rank() -> tuple[int, int] | None:
    """Return the rank and world size of torch.distributed or the environment, or None if there are none."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world_size = _int_from_environment("RANK"), _int_from_environment("WORLD_SIZE")
    # Lightning sets WORLD_SIZE alone until its process group starts.
    if rank is None or world_size is None:
        return None
    if not 0 <= rank < world_size:
        raise OptionError(
            f"The environment has RANK={rank} and WORLD_SIZE={world_size}. Correct or unset them."
        )
    return rank, world_size


def _node_size(rank: int, world_size: int, given: bool) -> int:
    """Return how many consecutive ranks form this node, or 1 if they might not all find the same number."""
    size = _int_from_environment("LOCAL_WORLD_SIZE") or 0
    if size < 1:
        return 1
    if size == (
        _int_from_environment("WORLD_SIZE") if given else world_size
    ):  # the whole job is on this node
        return world_size
    # Only torchrun and DeepSpeed promise consecutive ranks on a node, and only in their own numbering. Their
    # nodes may differ in size, but the ranks of one that starts at a multiple of its size all see that.
    consecutive = not given and ("GROUP_RANK" in os.environ or "CROSS_RANK" in os.environ)
    if consecutive and world_size % size == 0 and rank % size == _int_from_environment("LOCAL_RANK"):
        return size
    return 1


def _int_from_environment(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise OptionError(
            f"The environment has {name}={text!r}, which is no number. Correct or unset it."
        ) from None
