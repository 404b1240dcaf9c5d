"""Tells accelerate when a pass ends and how many rows are repeats, as its own loaders do."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from accelerate import Accelerator


class TrackedStep(NamedTuple):
    """A batch, and what accelerate should know of it."""

    batch: Any
    last: bool
    #: How many of all the ranks' rows `gather_for_metrics` keeps, or 0 for all of them.
    kept_rows: int


@dataclass(eq=False)
class _PassState:
    """What accelerate's GradientState reads of the active loader."""

    remainder: int = 0
    end_of_dataloader: bool = False


def tracked(accelerator: Accelerator, steps: Iterable[TrackedStep]) -> Iterator[Any]:
    """Yield the batches of a pass, on the accelerator's device."""
    from accelerate.utils import send_to_device

    pass_state, state = _PassState(), accelerator.gradient_state
    state._add_dataloader(pass_state)
    try:
        for batch, last, kept_rows in steps:
            pass_state.end_of_dataloader, pass_state.remainder = last, kept_rows
            if accelerator.device_placement:
                batch = send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
            yield batch
    finally:
        # An abandoned pass may be collected after accelerate has been reset.
        if state.initialized:
            state._remove_dataloader(pass_state)


def trim_every_step(accelerator: Accelerator) -> None:
    """Make `gather_for_metrics` leave out the repeats of any step, since each group has its own last one.

    accelerate trims only at the end of a pass. To claim that for a whole step would also sync the gradients.
    """
    if getattr(accelerator.gather_for_metrics, "func", None) is not _gather_trimmed:
        accelerator.gather_for_metrics = functools.partial(_gather_trimmed, accelerator)


def _gather_trimmed(accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
    active = accelerator.gradient_state.active_dataloader
    pass_state = active if isinstance(active, _PassState) else _PassState()
    was_last, pass_state.end_of_dataloader = pass_state.end_of_dataloader, True
    try:
        return type(accelerator).gather_for_metrics(accelerator, *args, **kwargs)
    finally:
        pass_state.end_of_dataloader = was_last
