"""What a training job would read, worked out from the indexes alone. It needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.packing.table import PackedTable
from streamfmt.datasets.view import View
from streamfmt.errors import OutOfRangeError
from streamfmt.order.groups import GroupedSteps, Groups
from streamfmt.order.lanes import FEW_BLOCKS_A_LANE
from streamfmt.order.order import Order
from streamfmt.order.permutation import Ints
from streamfmt.order.steps import Cluster, Place, Steps
from streamfmt.reading import StoredTable

_TOKENS = "tokens"

# Up to these bounds every step of every node is simulated. Past them, evenly spaced nodes and steps are.
_MOST_NODES = 8
_MOST_POSITIONS = 1 << 23  # over all the nodes that are simulated
_MOST_ROWS = 1 << 21
_MOST_RANGES = 32
_MOST_CALLS = 2048  # the order is asked once for each source, node and range


class PlannedEpoch(NamedTuple):
    """An epoch of some sources on a cluster, from `position` on. Any `groups` set the batch sizes."""

    mixture: Mixture
    order: Order
    nodes: int
    ranks_per_node: int
    batch_size: int
    remainder: Literal["drop", "short", "pad"]
    epoch: int
    position: int = 0
    queues: tuple[tuple[int, int], ...] = ()
    groups: Groups | None = None

    @property
    def place(self) -> Place:
        """Where the first planned step starts."""
        return Place(self.epoch, self.position, self.queues)

    @property
    def furthest(self) -> int:
        """The first position past every sample that has been delivered."""
        return max((position for _, position in self.queues), default=self.position)

    def steps(self, rank: int = 0) -> Steps | GroupedSteps:
        """Return one rank's steps."""
        cluster = Cluster(rank, self.nodes * self.ranks_per_node, self.ranks_per_node)
        if self.groups is not None:
            return GroupedSteps(self.order, cluster, self.groups, self.remainder)
        return Steps(self.order, cluster, self.batch_size, self.remainder)

    def step_count(self) -> int:
        """Return the steps from the position on."""
        return self.steps().left(self.place)

    def draws(self) -> tuple[list[int], list[int]]:
        """Return two counts for each source: its samples in the rest of the epoch, and in training so far.

        The second count runs to the end of this epoch.
        """
        timeline, length = self.order.timeline, self.order.length
        totals = timeline.counts(self.epoch, length)
        ahead = [end - before for end, before in zip(totals, timeline.counts(self.epoch, self.furthest))]
        for positions in self.groups.waiting(self.order, self.place) if self.groups else ():
            for source, _, draws in timeline.draws(self.epoch, positions):
                ahead[source] += len(draws)
        if not self.order.shuffle:  # the draws start anew in each epoch, and all after the first are alike
            first = timeline.change.epoch if timeline.change else 0
            totals = [
                in_first + (self.epoch - first) * per_epoch
                for in_first, per_epoch in zip(timeline.counts(first, length), totals)
            ]
        return ahead, totals


class _SampledRows(NamedTuple):
    """The rows of one source that one node got in the simulated steps."""

    block: Ints
    lane: Ints
    home: NDArray[np.bool_]


def summarise(planned: PlannedEpoch) -> dict[str, Any]:
    """Return the epoch's steps, the passes over each source, and each node's download and cache."""
    steps, length, count = planned.steps(), planned.order.length, planned.step_count()
    last, repeated, dropped = _last_steps(planned)
    draws, totals = planned.draws()
    # Grouped steps read the rows in the ordinary order.
    size = steps.batch_size if isinstance(steps, Steps) else steps.ungrouped.batch_size
    ungrouped = planned._replace(batch_size=size, position=planned.furthest, queues=(), groups=None)
    download, min_cache, full_cache = _estimate_bytes(ungrouped, draws).T
    return {
        "epoch": planned.epoch,
        "position": planned.position,
        "shuffle": planned.order.shuffle,
        "nodes": planned.nodes,
        "ranks_per_node": planned.ranks_per_node,
        "batch_size": planned.batch_size,
        "groups": planned.groups and planned.groups.batch_sizes.tolist(),
        "epoch_size": length,
        "steps": count,
        "last_batch_size": last,
        "repeated": repeated,
        "dropped": dropped,
        "lanes_per_node": steps.lanes_per_node if planned.order.shuffle else None,
        "sources": [_describe(*source) for source in zip(planned.mixture.views, draws, totals)],
        "download_bytes_per_node": round(download.max()),
        "download_bytes": round(download.mean() * planned.nodes),
        "cache_bytes_per_node": round(min_cache.max()),
        "full_cache_bytes_per_node": round(full_cache.max()),
    }


def _last_steps(planned: PlannedEpoch) -> tuple[int | None, int, int]:
    """Return the last batch's size, or None with groups, and the samples that are repeated and dropped."""
    steps, ranks = planned.steps(), planned.nodes * planned.ranks_per_node
    if isinstance(steps, Steps):
        left, sizes = np.array([planned.order.length - planned.position]), np.array([planned.batch_size])
    else:
        whole = GroupedSteps(planned.order, steps.cluster, steps.groups, "short")
        left, sizes = whole.undelivered(planned.place), steps.groups.batch_sizes
    # [groups]: the samples that do not fill a step, and the size of the batches that they end up in
    leftover = left % (sizes * ranks)
    if planned.remainder == "drop":
        last_sizes = np.zeros_like(leftover)
    elif planned.remainder == "short":
        last_sizes = -(-leftover // ranks)
    else:
        last_sizes = np.where(leftover > 0, sizes, 0)
    excess = int((last_sizes * ranks - leftover).sum())
    repeated, dropped = max(0, excess), max(0, -excess)
    if planned.groups:
        return None, repeated, dropped
    last = int(last_sizes[0])
    if not last and planned.step_count() > 0:
        last = planned.batch_size
    return last, repeated, dropped


def samples_of_step(planned: PlannedEpoch, step: int, ranks: Sequence[int]) -> list[dict[str, Any]]:
    """Return the batch of each of these ranks: its sources, its indices in them, and its trailing repeats."""
    count = planned.step_count()
    if not -count <= step < count:
        where = f"an epoch of {count:,} steps"
        if planned.position:
            where = f"the {count:,} steps that the epoch has left"
        raise OutOfRangeError(f"Step {step} is outside {where}.{_later_epoch_hint(planned, step, count)}")
    batches, place = [], planned.steps().after(planned.place, step % count)
    for steps, rank in zip(map(planned.steps, ranks), ranks):
        if isinstance(steps, Steps):
            rank_batches = steps.take(planned.epoch, place.position, 0, 1)
        else:
            rank_batches, _ = steps.deal(planned.epoch, next(steps.walk(place))).split(1)
        listed = {"sources": rank_batches.source.tolist(), "indices": rank_batches.index.tolist()}
        batches.append({"rank": rank, **listed, "padding": int(rank_batches.padding[0])})
    return batches


def _later_epoch_hint(planned: PlannedEpoch, step: int, steps_left: int) -> str:
    """Return a sentence on the later epoch in which a step falls, or "" if that cannot be known."""
    steps_per_epoch = planned.steps().left(Place(planned.epoch + 1, 0))
    if not steps_per_epoch or step <= 0:
        return ""
    epochs, step_in_epoch = divmod(step - steps_left, steps_per_epoch)
    if planned.groups and planned.mixture.recipe and epochs > 0:  # the epochs differ in length
        return ""
    return (
        f" Counted on through the epochs, it is step {step_in_epoch} of epoch {planned.epoch + 1 + epochs}."
    )


def _describe(view: View, draws: int, total: int) -> dict[str, Any]:
    table, length, tokens = view.table, len(view), _tokens(view)
    return {
        "url": table.url,
        "version": table.version,
        "local": table.cache is None,
        "samples": length,
        "stored_bytes": table.stored_bytes,
        "samples_in_epoch": draws,
        "tokens": tokens,
        "tokens_in_epoch": tokens and draws * tokens // length,
        "passes_in_epoch": draws / max(1, length),
        "passes_by_its_end": total / max(1, length),
    }


def _tokens(view: View) -> int | None:
    """Return the tokens in a whole dataset or in its sequences, if the index tells."""
    table = view.table
    if isinstance(table, PackedTable):
        return len(view) * table.seq_len
    if isinstance(table, StoredTable) and _TOKENS in table.schema.columns:
        vectors = any(kind.is_vector for kind in table.value_types(_TOKENS))
        if vectors and _TOKENS in table.contents.elements:
            return int(table.contents.elements[_TOKENS].sum())
    return None


def _estimate_bytes(planned: PlannedEpoch, draws: list[int]) -> NDArray[np.float64]:
    """Return [simulated nodes, 3]: the bytes each downloads into an empty cache, holds at once, and keeps."""
    nodes = np.linspace(0, planned.nodes - 1, min(planned.nodes, _MOST_NODES)).round().astype(int).tolist()
    needs = np.zeros((len(nodes), 3))
    costs = [_DownloadCosts(view) for view in planned.mixture.views]
    # What a node reads depends on the sum of its ranks' batches alone, so one rank stands for them.
    size, count = planned.batch_size * planned.ranks_per_node, planned.step_count()
    ranges = _sample_steps(count, size * len(nodes), planned.nodes, len(costs) * len(nodes))
    if not count:
        return needs
    for node_needs, node in zip(needs, nodes):
        steps = Steps(planned.order, Cluster(node, planned.nodes), size, planned.remainder)
        taken = [steps.take(planned.epoch, planned.position, first, length) for first, length in ranges]
        sources, positions, blocks, home = (
            np.concatenate([getattr(rank_batches, name) for rank_batches in taken])
            for name in ("source", "position", "block", "home")
        )
        lanes = planned.order.locate(planned.epoch, positions).lane
        fraction = sum(length for _, length in ranges) / count
        by_source = np.split(np.argsort(sources, kind="stable"), np.cumsum(np.bincount(sources))[:-1])
        for source, rows in enumerate(by_source):
            if len(rows):
                sampled = _SampledRows(blocks[rows], lanes[rows], home[rows])
                all_lanes = planned.order.lanes_in_use[source]
                node_needs += costs[source].needs(sampled, fraction, draws[source], all_lanes)
    return needs


def _sample_steps(steps: int, rows: int, nodes: int, calls: int) -> list[tuple[int, int]]:
    """Return the first step and the length of each range of steps to simulate.

    A step has `rows` rows, and each range costs `calls` calls of the order.
    """
    affordable = max(1, min(_MOST_ROWS, _MOST_POSITIONS // nodes) // rows)
    if steps <= affordable:
        return [(0, steps)]
    count = max(1, min(_MOST_RANGES, affordable, _MOST_CALLS // (2 * calls)))
    length = affordable // count
    return [((2 * number + 1) * (steps - length) // (2 * count), length) for number in range(count)]


class _DownloadCosts:
    """What the blocks and the samples of one source cost to download."""

    def __init__(self, view: View) -> None:
        sizes = view.selection.layout.sizes
        self._samples, self._blocks = max(1, len(view)), np.count_nonzero(sizes)
        first, by_range, whole, kept = view.table.download_bytes(np.arange(len(sizes)))
        self._first_bytes = first  # [blocks]: downloaded to read any sample of the block
        self._rest_bytes = whole - first  # [blocks]: the further bytes to have all of it
        self._sample_bytes = by_range / np.maximum(1, sizes)
        self._cache_ratio = float(kept.sum() / whole.sum()) if whole.any() else 1.0  # cached per downloaded

    def needs(
        self, sampled: _SampledRows, fraction: float, draws: int, lanes: int
    ) -> tuple[float, float, float]:
        """Return a node's download, open bytes and kept bytes, scaled up from the sampled rows.

        Those rows come from this `fraction` of the steps.
        """
        passes = draws / self._samples
        # With few blocks, the order cuts its lanes anew for each pass.
        cuts = max(1.0, passes) if self._blocks <= FEW_BLOCKS_A_LANE * lanes else 1.0
        home_blocks = np.unique(sampled.block[sampled.home])
        home_lanes = len(np.unique(sampled.lane[sampled.home]))
        other_blocks = sampled.block[~np.isin(sampled.block, home_blocks)]

        def epoch_total(costs: NDArray[np.float64], blocks: Ints, node_lanes: int) -> float:
            """Return the cost over all steps. A node that reads part of a lane reads all of it."""
            observed = costs[blocks].sum()
            coverage = min(1.0, passes) * (1 - (1 - node_lanes / lanes) ** cuts)
            return float(max(observed, min(observed / fraction, costs.sum() * coverage)))

        first_bytes = epoch_total(self._first_bytes, np.unique(sampled.block), len(np.unique(sampled.lane)))
        rest_bytes = epoch_total(self._rest_bytes, home_blocks, home_lanes)
        # The cache keeps a sample that was read by byte range, so later passes do not fetch it again.
        by_range = min(
            self._sample_bytes[other_blocks].sum() / fraction, max(0.0, self._rest_bytes.sum() - rest_bytes)
        )
        download = first_bytes + rest_bytes + float(by_range)
        # Each lane has one block open, and the next on its way.
        block = (self._first_bytes + self._rest_bytes)[sampled.block].mean()
        open_bytes = min(download, 2 * max(1, home_lanes) * float(block))
        return download, open_bytes * self._cache_ratio, download * self._cache_ratio
