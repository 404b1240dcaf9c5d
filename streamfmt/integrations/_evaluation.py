"""The batches of a Trainer's evaluation, cut so that every sample counts once, in the loss too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply

from streamfmt.datasets.columnar.grouping import Grouping
from streamfmt.integrations._tracking import TrackedStep, tracked
from streamfmt.loader.loader import StreamingDataLoader
from streamfmt.order.groups import GroupedSteps, Groups
from streamfmt.order.permutation import Ints
from streamfmt.order.steps import Place

_NO_WORKERS = {"num_workers": 0, "persistent_workers": False, "prefetch_factor": None}


class EvaluationLoader:
    """A dataset in order, in steps where each rank's batch is either all real or all repeats.

    A model returns one loss for a batch, from which a repeat cannot be taken out again. So the full steps
    are followed by one that shares out as much of the rest as divides evenly, and then by one of a single
    sample a rank, in which the ranks that got a repeat are ignored. With groups, each has two such steps.

    Args:
        accelerator: The Trainer's.
        make: Returns an unshuffled loader of the dataset, given the options that differ.
        batch_size: Samples in each rank's full batch, unless a budget of length decides that.
        sharing: How many consecutive processes get the same batch.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        make: Callable[..., StreamingDataLoader],
        batch_size: int,
        sharing: int,
    ) -> None:
        self._accelerator, self._make, self._processes_per_rank = accelerator, make, sharing
        self._full = make(batch_size=batch_size, drop_last=True)
        self.dataset, self.batch_size = self._full.dataset, self._full.batch_size
        self._ranks = accelerator.num_processes // sharing
        steps = self._full._steps()
        self.grouped = isinstance(steps, GroupedSteps)
        if isinstance(steps, GroupedSteps):
            self._full._advised = True  # no group is dropped, whatever `drop_last` would warn of
            totals, sizes = steps.groups.totals(steps.order, 0), steps.groups.batch_sizes
        else:
            totals, sizes = np.array([len(self.dataset)]), np.array([batch_size])
        # What the full steps leave of each group: an equal share for each rank, and fewer than one a rank.
        self._shares, self._leftovers = np.divmod(totals % (sizes * self._ranks), self._ranks)
        self._length = int(
            (totals // (sizes * self._ranks) + (self._shares > 0) + (self._leftovers > 0)).sum()
        )
        # The rows in each batch of the step just delivered, and how many ranks had real samples in it.
        self._rows, self._real_ranks = batch_size, self._ranks
        # With groups, the indices of each step that this pass has delivered.
        self._delivered: list[Ints] = []

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return tracked(self._accelerator, self._tracked_steps())

    def gather(self, data: Any, *, loss_rows: int, as_objects: bool) -> Any:
        """Return the real ranks' results of the step just delivered, in order.

        The Trainer repeats a loss `loss_rows` times, however many rows the batch had.
        """
        if isinstance(data, torch.Tensor) and data.shape == (loss_rows,):
            data = data[: self._rows] if self._rows <= loss_rows else data[:1].repeat(self._rows)
        processes = self._accelerator.num_processes
        if processes == 1:
            return data
        kept = slice(0, self._real_ranks * self._processes_per_rank, self._processes_per_rank)
        leaves: list[Any] = []
        recursively_apply(leaves.append, data, test_type=lambda leaf: True)
        if as_objects or not all(map(torch.is_tensor, leaves)):
            return [item for part in gather_object([data])[kept] for item in part]
        return recursively_apply(
            lambda joined: torch.cat(joined.tensor_split(processes)[kept]), self._accelerator.gather(data)
        )

    def in_order(self, results: Any) -> Any:
        """Return a whole pass's results with the rows of each array in the dataset's order, not by group."""
        if not self._delivered:
            return results
        order = np.concatenate(self._delivered).argsort()
        return recursively_apply(
            lambda array: array[order],
            results,
            test_type=lambda leaf: isinstance(leaf, np.ndarray) and leaf.shape[:1] == order.shape,
        )

    def close(self) -> None:
        """End the workers."""
        self._full.close()

    def _tracked_steps(self) -> Iterator[TrackedStep]:
        # The same epoch each time, so that a random collator does not add noise to the metrics.
        self._full.set_epoch(0)
        batches = self._grouped_batches() if self.grouped else self._batches()
        for number, (batch, samples) in enumerate(batches, 1):
            self._rows, self._real_ranks = -(-samples // self._ranks), min(samples, self._ranks)
            trims = samples < self._ranks and self._processes_per_rank == 1
            yield TrackedStep(batch, number == len(self), samples if trims else 0)

    def _batches(self) -> Iterator[tuple[Any, int]]:
        """Yield each batch, and its step's real samples on all the ranks."""
        yield from ((batch, self._full._batch_size * self._ranks) for batch in self._full)
        share, leftover = int(self._shares[0]), int(self._leftovers[0])
        position = len(self.dataset) - leftover - share * self._ranks
        for rows, samples in ((share, share * self._ranks), (1, leftover)):
            if samples:
                loader = self._make(batch_size=rows, **_NO_WORKERS)
                loader.load_state_dict({**loader.state_dict(), "position": position})
                yield next(iter(loader)), samples
                position += samples

    def _grouped_batches(self) -> Iterator[tuple[Any, int]]:
        """Like `_batches`, for groups: a pass of full steps, one of equal shares, and one of single samples.

        Each pass goes on from where the one before left each group.
        """
        self._delivered, place = [], Place(0, 0)
        rest = ((np.maximum(self._shares, 1), True), (np.ones_like(self._shares), False))
        for loader in (self._full, *(self._resized(sizes, drop_last) for sizes, drop_last in rest)):
            if loader is not self._full:
                loader._progress.load(place)
            steps = cast(GroupedSteps, loader._steps())
            batches = iter(loader)
            for walked in steps.walk(place):
                for indices in np.split(walked.positions, walked.sizes.cumsum()[:-1]):
                    self._delivered.append(indices)
                    yield next(batches), len(indices)
                place = steps.places(place, walked.groups, walked.sizes, walked.ends)[-1]

    def _resized(self, sizes: Ints, drop_last: bool) -> StreamingDataLoader:
        """Return a loader of the same groups, with these batch sizes."""
        loader = self._make(
            drop_last=drop_last, group_by=None, length=None, max_batch_length=None, **_NO_WORKERS
        )
        grouping = cast(Grouping, self._full._grouping)
        groups = Groups(grouping.groups.codes, sizes, are_sources=grouping.groups.are_sources)
        loader._grouping, loader._advised = grouping._replace(groups=groups), True
        return loader
