"""StreamingDataLoader: exact batches on any ranks and workers, and a state that resumes on any others."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from multiprocessing.context import BaseContext
from typing import Any

from streamfmt.datasets.base import SampleSequence
from streamfmt.datasets.columnar.grouping import Grouping, check_grouping, find_groups
from streamfmt.datasets.pipeline.grouped_job import job_for
from streamfmt.datasets.pipeline.job import ShuffleOptions, Span
from streamfmt.datasets.states.resuming import narrow_sources
from streamfmt.errors import OptionError, OutOfRangeError, StreamfmtWarning
from streamfmt.keywords import explain_keywords
from streamfmt.lazy import cached_property
from streamfmt.loader import state
from streamfmt.loader.advice import dropped_groups, order_advice
from streamfmt.loader.batches import BatchBuilder, BatchOptions
from streamfmt.loader.cluster import check_rank, find_cluster, launcher_advice
from streamfmt.loader.feed_manager import FeedManager, WorkerOptions, check_start_method, check_timeout
from streamfmt.loader.passes import Pass, Progress
from streamfmt.loader.stats import Stats
from streamfmt.options import check_callable, check_choice, check_flag, check_int
from streamfmt.order.groups import GroupedSteps
from streamfmt.order.order import Order
from streamfmt.order.steps import Place, Remainder, Steps

_TORCH_KEYWORDS = {
    **dict.fromkeys(
        ("sampler", "batch_sampler"),
        "It shuffles and shards by itself: give shuffle=True, and choose samples with the dataset's select.",
    ),
    "generator": "Give seed.",
}


class _Default(int):
    """A default value. Its type shows that the caller did not pass the number."""


_BATCH_SIZE = _Default(64)


class StreamingDataLoader:
    """Batches of a StreamingDataset or a mixture. It shards itself: give it no sampler.

    It is not a torch DataLoader, which trainers would take apart and shard again.

    >>> loader = sf.StreamingDataLoader(ds, batch_size=64, shuffle=True, num_workers=4)
    >>> for batch in loader:
    ...     checkpoint["loader"] = loader.state_dict()

    Args:
        dataset: A StreamingDataset, a view of one, or a CombinedStreamingDataset.
        batch_size: Samples in each rank's batch.
        shuffle: Whether each epoch has its own order.
        seed: Fixes the order and the random transforms. Give every rank the same.
        drop_last: Leave out a last step that is not full.
        pad_last: Fill the last step with repeats.
        shuffle_blocks: How many blocks the whole cluster reads from at a time.
        rank: With `world_size`, the data-parallel rank. By default, that of torch.distributed or `RANK`.
        world_size: The number of data-parallel ranks.
        ranks_per_node: How many consecutive ranks share a cache. By default, what the launcher says.
        on_error: "raise", or "skip" to refill the slot of a sample that fails to decode or transform.
        group_by: A column. All the samples of a step, on every rank, have the same value in it.
        length: A column of sequences, or of numbers such as seconds. A step holds samples of like length.
        max_batch_length: With `length`, in place of `batch_size`: the most rows times the longest row.
        num_threads: The threads that run `decode=`, in this process or in each worker. By default, the cores,
            shared among this node's ranks and workers.

    The other options are as in torch's DataLoader.
    """

    #: Lightning reads this attribute from any loader that has a `sampler`.
    batch_sampler = None

    @explain_keywords(_TORCH_KEYWORDS)
    def __init__(
        self,
        dataset: SampleSequence,
        batch_size: int | None = _BATCH_SIZE,
        shuffle: bool = False,
        *,
        seed: int = 0,
        drop_last: bool = False,
        pad_last: bool = False,
        shuffle_blocks: int = 256,
        rank: int | None = None,
        world_size: int | None = None,
        ranks_per_node: int | None = None,
        on_error: str = "raise",
        group_by: str | int | None = None,
        length: str | int | None = None,
        max_batch_length: float | None = None,
        num_workers: int = 0,
        num_threads: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        multiprocessing_context: BaseContext | str | None = None,
        worker_init_fn: Callable[[int], object] | None = None,
        timeout: float = 0,
    ) -> None:
        if not isinstance(dataset, SampleSequence):
            raise OptionError(
                f"The dataset is a {type(dataset).__name__}. Give a StreamingDataset or a mixture; "
                "their select, split and map replace torch's Subset and other wrappers."
            )
        if len(dataset) != len(dataset._mixture):
            raise OptionError(
                f"{type(dataset).__name__} has its own __len__ ({len(dataset):,}, not "
                f"{len(dataset._mixture):,}), which the loader cannot follow. Use ds[:n], select or a "
                "mixture's epoch_size instead."
            )
        drop_last, pad_last = check_flag("drop_last", drop_last), check_flag("pad_last", pad_last)
        if drop_last and pad_last:
            raise OptionError("drop_last=True and pad_last=True exclude each other. Give one of them.")
        if batch_size is None and max_batch_length is not None:
            batch_size = _BATCH_SIZE
        check_grouping(group_by, length, max_batch_length, has_batch_size=type(batch_size) is not _Default)
        self._dataset = dataset
        self._batch_size = check_int("batch_size", batch_size, 1)
        self._remainder: Remainder = "short"
        if drop_last:
            self._remainder = "drop"
        elif pad_last:
            self._remainder = "pad"
        self._shuffle_options = ShuffleOptions(
            check_flag("shuffle", shuffle),
            check_int("seed", seed, None),
            check_int("shuffle_blocks", shuffle_blocks, 1),
        )
        self._given_place = check_rank(rank, world_size)
        self._ranks_per_node = (
            None if ranks_per_node is None else check_int("ranks_per_node", ranks_per_node, 1)
        )
        skip = check_choice("on_error", on_error, ("raise", "skip")) == "skip"
        self._batch_options = BatchOptions(
            check_callable("collate_fn", collate_fn), skip, self._shuffle_options.seed
        )
        self._worker_options = WorkerOptions(
            count=check_int("num_workers", num_workers),
            prefetch=2 if prefetch_factor is None else check_int("prefetch_factor", prefetch_factor, 1),
            persistent=check_flag("persistent_workers", persistent_workers) and num_workers > 0,
            start_method=check_start_method(multiprocessing_context),
            init_fn=check_callable("worker_init_fn", worker_init_fn),
            pin_memory=check_flag("pin_memory", pin_memory),
            timeout=check_timeout(timeout),
            threads=None if num_threads is None else check_int("num_threads", num_threads, 1),
        )
        self._grouping: Grouping | None = None
        if group_by is not None or length is not None:
            self._grouping = find_groups(
                dataset._mixture, group_by, length, self._batch_size, max_batch_length
            )
            if skip:
                self._batch_options = replace(self._batch_options, groups=self._grouping.groups)
        self._max_batch_length = max_batch_length
        self._progress = Progress()
        self._stats = Stats(dataset._mixture)
        self._feed_manager = FeedManager(dataset, self._batch_options, self._worker_options, self._stats)
        self._advised = False

    def __len__(self) -> int:
        """The steps in a whole epoch, on every rank. With groups, a mixture's epochs may differ a little."""
        epoch = self._progress.shown.epoch
        if self._order.timeline.start(epoch) > 0:
            # The mixture changed during this epoch, so only its rest is known. Count the next epoch instead.
            epoch += 1
        return self._steps().left(Place(epoch, 0))

    def __iter__(self) -> Iterator[Any]:
        return Pass(self._progress, self._feed_manager, self._stats, self._begin_pass)

    def __repr__(self) -> str:
        size = f"batch_size={self._batch_size}"
        if self._max_batch_length is not None:
            size = f"max_batch_length={self._max_batch_length}"
        return f"<StreamingDataLoader of {self._dataset!r}, {size}>"

    def __setattr__(self, name: str, value: Any) -> None:
        # Setting an option works on torch's loader, but would be silently ignored here. A subclass is exempt,
        # because it may keep its own arguments under these names.
        if type(self) is StreamingDataLoader and name in _OPTIONS:
            raise OptionError(f"A loader's {name} cannot be changed. Make a new loader, and load the state.")
        super().__setattr__(name, value)

    @property
    def dataset(self) -> SampleSequence:
        """The dataset or mixture."""
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        """The samples in each rank's batch, or None if `max_batch_length` decides that."""
        return self._batch_size if self._max_batch_length is None else None

    @property
    def num_workers(self) -> int:
        """The number of worker processes."""
        return self._worker_options.count

    @property
    def sampler(self) -> Progress:
        """An object for trainers that call `loader.sampler.set_epoch`."""
        return self._progress

    @property
    def padding(self) -> int:
        """How many rows at the end of the batch just delivered are repeats."""
        return self._progress.padding

    @property
    def remaining(self) -> int:
        """The steps that are left in the present epoch."""
        return self._steps().left(self._progress.shown)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A loaded position is kept if it lies in that epoch."""
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return a small JSON-safe dict, the same on every rank, that counts the batches delivered so far."""
        return state.save(
            self._dataset._mixture, self._shuffle_options, self._grouping, self._order, self._progress.shown
        )

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Go on from a state at the next batch. Any ranks, workers and batch size may have saved it.

        With `strict=False`, a mixture's sources may have been added, dropped, reordered or reweighted. Each
        kept one goes on where it stood, and a warning says which were kept, added and dropped.
        """
        mixture = self._dataset._mixture
        order, place, notes = state.restore(
            mixture, self._shuffle_options, self._grouping, state_dict, strict=check_flag("strict", strict)
        )
        if order.timeline.change is not None:
            cluster = find_cluster(self._given_place, self._ranks_per_node)
            nodes = -(-cluster.world_size // cluster.ranks_per_node)
            notes = [*notes, *narrow_sources(mixture, order, nodes)]
        for note in notes:
            warnings.warn(note, StreamfmtWarning, stacklevel=2)
        self._order, self._progress.timeline = order, order.timeline
        self._progress.load(place)

    def skip(self, steps: int) -> None:
        """Pass over the next steps without reading them, also inside a loop. Call it on every rank.

        Steps past the epoch's end are taken from the following epochs.
        """
        if count := check_int("steps", steps):
            self._progress.skip(self._steps(), count)

    def batch_at(
        self, step: int | None = None, *, epoch: int | None = None, position: int | None = None
    ) -> Any:
        """Return this rank's batch at a step of an epoch, by default the present one. It changes nothing.

        In place of the step, give the `position` at which it starts, as a state saved before it shows.
        """
        with contextlib.closing(
            BatchBuilder(self._dataset._mixture, self._batch_options, threads=0)
        ) as builder:
            builder.add(self._span_at(step, epoch, position))
            return builder.next_message().unpack(pin=False)[0]

    def indices_at(
        self, step: int | None = None, *, epoch: int | None = None, position: int | None = None
    ) -> list[Any]:
        """Return that batch's indices, or for a mixture (source, index) pairs. It reads no sample."""
        span, mixture = self._span_at(step, epoch, position), self._dataset._mixture
        indices: list[int] = span.indices.tolist()
        if mixture.recipe is None:
            return indices
        return list(zip(map(mixture.label, span.sources.tolist()), indices))

    def stats(self) -> dict[str, Any]:
        """Return times and counts since the loader was made, for this rank and its workers."""
        return self._stats.report()

    def close(self) -> None:
        """End the workers now, persistent ones too. A later pass starts new ones."""
        self._feed_manager.close()

    @cached_property
    def _order(self) -> Order:
        return self._shuffle_options.order(self._dataset._mixture)

    def _steps(self) -> Steps | GroupedSteps:
        """Return this rank's steps. The cluster is looked up anew, as torch.distributed may start later."""
        cluster = find_cluster(self._given_place, self._ranks_per_node)
        if self._grouping is not None:
            return GroupedSteps(self._order, cluster, self._grouping.groups, self._remainder)
        return Steps(self._order, cluster, self._batch_size, self._remainder)

    def _span_at(self, step: int | None, epoch: int | None, position: int | None) -> Span:
        """Return the rows of one step, without anything to read ahead."""
        if (step is None) == (position is None):
            raise OptionError("Give either a step or position=, the sample of the epoch at which it starts.")
        steps = self._steps()
        epoch = self._progress.shown.epoch if epoch is None else check_int("epoch", epoch)
        first, loaded = Place(epoch, 0), self._progress.loaded
        place: Place | None
        if step is not None:
            count = steps.left(first)
            if not -count <= check_int("step", step, None) < count:
                raise OutOfRangeError(f"Step {step} is outside an epoch of {count:,} steps.")
            place = steps.after(first, int(step) % count)
        else:
            start = check_int("position", position, None)
            # Grouped steps after a resume depend on the state, as well as on the position.
            resumed = loaded.epoch == epoch and loaded.position <= start
            place = steps.find(loaded if resumed else first, start)
        if place is None:
            raise OutOfRangeError(
                f"No step starts at position {position} of an epoch of {steps.order.length:,} samples."
            )
        steps.order.timeline.check(epoch, place.position)
        span, _ = job_for(self._dataset._mixture, steps, self._shuffle_options.seed).next_steps(place, 0)
        return replace(span, upcoming=[], early=None)

    def _begin_pass(self) -> Steps | GroupedSteps:
        """Return the steps for a new pass. The first pass also warns of doubtful options."""
        steps = self._steps()
        if not self._advised:
            self._advised = True
            dropped = dropped_groups(steps, self._grouping, self._progress.next.epoch)
            for advice in (*launcher_advice(self._given_place), *order_advice(steps), *dropped):
                warnings.warn(advice, StreamfmtWarning, stacklevel=3)
        return steps


_OPTIONS = frozenset(inspect.signature(StreamingDataLoader).parameters)
