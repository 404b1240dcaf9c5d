"""The batches of a Trainer's evaluation, cut so that every sample counts once, in the loss too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply

from streamfmt.integrations._tracking import tracked
from streamfmt.loader.loader import StreamingDataLoader


class EvaluationLoader:
    """A dataset in order, in steps where each rank's batch is either all real or all repeats.

    A model returns one loss for a batch, from which a repeat cannot be taken out again. So the full steps
    are followed by one that shares out as much of the rest as divides evenly, and then by one of a single
    sample a rank, in which the ranks that got a repeat are ignored.

    Args:
        accelerator: The Trainer's.
        make: Returns an unshuffled loader of the dataset, given the options that differ.
        batch_size: Samples in each rank's full batch.
        sharing: How many consecutive processes get the same batch.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        make: Callable[..., StreamingDataLoader],
        batch_size: int,
        sharing: int,
    ) -> None:
        self._accelerator, self._make, self._sharing = accelerator, make, sharing
        self._full = make(batch_size=batch_size, drop_last=True)
        self.dataset, self.batch_size = self._full.dataset, batch_size
        self._ranks = accelerator.num_processes // sharing
        self._share, self._odd = divmod(len(self.dataset) % (batch_size * self._ranks), self._ranks)
        # Of the step just delivered:
        self._rows, self._real_ranks = batch_size, self._ranks

    def __len__(self) -> int:
        return len(self._full) + bool(self._share) + bool(self._odd)

    def __iter__(self) -> Iterator[Any]:
        return tracked(self._accelerator, self._batches(), len(self), self._odd if self._sharing == 1 else 0)

    def gather(self, data: Any, *, loss_rows: int, as_objects: bool) -> Any:
        """Return the real ranks' results of the step just delivered, in order.

        The Trainer repeats a loss `loss_rows` times, however short the batch was.
        """
        if isinstance(data, torch.Tensor) and data.shape == (loss_rows,):
            data = data[: self._rows]
        processes = self._accelerator.num_processes
        if processes == 1:
            return data
        kept = slice(0, self._real_ranks * self._sharing, self._sharing)
        leaves: list[Any] = []
        recursively_apply(leaves.append, data, test_type=lambda leaf: True)
        if as_objects or not all(map(torch.is_tensor, leaves)):
            return [item for part in gather_object([data])[kept] for item in part]
        return recursively_apply(
            lambda joined: torch.cat(joined.tensor_split(processes)[kept]), self._accelerator.gather(data)
        )

    def close(self) -> None:
        """End the workers."""
        self._full.close()

    def _batches(self) -> Iterator[Any]:
        # The same epoch each time, so that a random collator does not add noise to the metrics.
        self._full.set_epoch(0)
        self._rows, self._real_ranks = self.batch_size, self._ranks
        yield from self._full
        end = len(self.dataset) - self._odd
        if self._share:
            yield self._step_at(end - self._share * self._ranks, self._share, self._ranks)
        if self._odd:
            yield self._step_at(end, 1, self._odd)

    def _step_at(self, position: int, rows: int, real_ranks: int) -> Any:
        self._rows, self._real_ranks = rows, real_ranks
        loader = self._make(batch_size=rows, num_workers=0, persistent_workers=False, prefetch_factor=None)
        loader.load_state_dict({**loader.state_dict(), "position": position})
        return next(iter(loader))
