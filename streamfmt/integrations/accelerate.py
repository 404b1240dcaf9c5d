"""Lets accelerate place, gather and checkpoint the batches of a StreamingDataLoader."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from streamfmt.errors import OptionError
from streamfmt.integrations._tracking import TrackedStep, tracked, trim_every_step
from streamfmt.loader.loader import StreamingDataLoader
from streamfmt.options import check_flag
from streamfmt.order.groups import GroupedSteps
from streamfmt.order.steps import Place, Steps

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["prepare_loader"]

_MICRO_BATCH = "train_micro_batch_size_per_gpu"


def prepare_loader(
    accelerator: Accelerator, loader: StreamingDataLoader, *, checkpoint: bool = True
) -> _PreparedLoader:
    """Return the loader with what `accelerator.prepare` adds to a DataLoader, except the sharding.

    Batches arrive on the accelerator's device, `gather_for_metrics` leaves out repeats, and `accumulate`
    syncs on the last step. Every method and attribute of the loader is still there.

    >>> train = prepare_loader(accelerator, sf.StreamingDataLoader(ds, batch_size=64, shuffle=True))

    Args:
        accelerator: The job's Accelerator.
        loader: A StreamingDataLoader. Its `batch_size` is each rank's, whatever `split_batches` says.
        checkpoint: Whether `save_state` and `load_state` cover this loader. Give False for evaluation.
    """
    if isinstance(loader, _PreparedLoader):
        return loader
    if not isinstance(loader, StreamingDataLoader):
        raise OptionError(
            f"The loader is a {type(loader).__name__}. Call prepare_loader(accelerator, loader) with a "
            "StreamingDataLoader, and accelerator.prepare with any other."
        )
    prepared = _PreparedLoader(accelerator, loader)
    _check_ranks(accelerator, loader)
    # `prepare` would take it from a torch DataLoader, and raises if it is given none.
    deepspeed = _deepspeed_config(accelerator)
    if deepspeed.get(_MICRO_BATCH) == "auto":
        # With max_batch_length there is no batch size, and DeepSpeed uses this one only in its reports.
        deepspeed[_MICRO_BATCH] = loader.batch_size or 1
    if loader._grouping is not None:
        trim_every_step(accelerator)
    if check_flag("checkpoint", checkpoint):
        accelerator.register_for_checkpointing(prepared)
    return prepared


class _PreparedLoader:
    """A StreamingDataLoader whose passes the accelerator knows of."""

    def __init__(self, accelerator: Accelerator, loader: StreamingDataLoader) -> None:
        self._accelerator, self._loader = accelerator, loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return tracked(self._accelerator, self._tracked_steps())

    def _tracked_steps(self) -> Iterator[TrackedStep]:
        # A generator, so that as in the loader nothing is decided before the first `next`.
        loader, progress = self._loader, self._loader._progress
        before = progress.next
        for batch in loader:
            steps, after = loader._steps(), progress.shown
            # Where processes share a batch, the repeats are not the tail of what is gathered.
            trims = steps.remainder != "drop" and steps.cluster.world_size == self._accelerator.num_processes
            yield TrackedStep(batch, not steps.left(after), _short_rows(steps, before, after) if trims else 0)
            before = progress.shown  # which a skip or a load inside the loop has moved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __repr__(self) -> str:
        return f"<prepared {self._loader!r}>"

    # Python 3.12's runtime protocols, by which checkpoint libraries know a stateful object, skip __getattr__.
    def state_dict(self) -> dict[str, Any]:
        """Return the loader's state."""
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        """Go on from a state. `strict` is passed on only if given, so that a subclass's default holds."""
        self._loader.load_state_dict(state_dict, *args, **kwargs)


def _short_rows(steps: Steps | GroupedSteps, before: Place, after: Place) -> int:
    """Return the real samples of the step between two places, on all ranks, or 0 if the step is full."""
    if isinstance(steps, Steps):
        return (after.position - before.position) % (steps.batch_size * steps.cluster.world_size)
    taken = steps.undelivered(before) - steps.undelivered(after)
    return int((taken % (steps.groups.batch_sizes * steps.cluster.world_size)).sum())


def _deepspeed_config(accelerator: Accelerator) -> dict[str, Any]:
    plugin = accelerator.state.deepspeed_plugin
    return {} if plugin is None else plugin.deepspeed_config


def _check_ranks(accelerator: Accelerator, loader: StreamingDataLoader) -> None:
    """Refuse a loader whose detected number of ranks is not the accelerator's data-parallel size."""
    found = loader._steps().cluster.world_size
    config = getattr(accelerator, "parallelism_config", None)
    processes_per_rank = 1 if config is None else config.tp_size * config.cp_size
    processes_per_rank = max(
        processes_per_rank, _deepspeed_config(accelerator).get("tensor_parallel", {}).get("autotp_size", 1)
    )
    wanted = accelerator.num_processes // processes_per_rank
    if loader._given_place is None and found != wanted:
        advice = (
            f"Give the loader rank={accelerator.process_index // processes_per_rank} and world_size={wanted}"
        )
        if accelerator.num_processes == 1:
            advice += ", or to train on several CPU processes, use Accelerator(cpu=True)"
        raise OptionError(
            f"The loader would shard the data over {found} ranks, but the accelerator has {wanted} "
            f"data-parallel ranks. {advice}."
        )
