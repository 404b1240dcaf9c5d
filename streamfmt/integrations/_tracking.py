"""Tells accelerate where a pass stands, as its own loaders do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accelerate import Accelerator


@dataclass(eq=False)
class _Standing:
    """What accelerate's GradientState reads of the active loader."""

    remainder: int
    end_of_dataloader: bool = False


def tracked(accelerator: Accelerator, batches: Iterable[Any], count: int, remainder: int) -> Iterator[Any]:
    """Yield a pass of `count` batches on the accelerator's device.

    `gather_for_metrics` keeps the first `remainder` rows of the last step, or for 0 all of them.
    """
    from accelerate.utils import send_to_device

    standing, state = _Standing(remainder), accelerator.gradient_state
    state._add_dataloader(standing)
    try:
        for step, batch in enumerate(batches, 1):
            standing.end_of_dataloader = step == count
            if accelerator.device_placement:
                batch = send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
            yield batch
    finally:
        # An abandoned pass may be collected after accelerate has been reset.
        if state.initialized:
            state._remove_dataloader(standing)
