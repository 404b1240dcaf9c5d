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

# Up to these bounds every step of every node is played through; past them, an even sample.
_MOST_NODES = 8
_MOST_POSITIONS = 1 << 23  # over all the nodes that are played
_MOST_ROWS = 1 << 21
_MOST_STRETCHES = 32
_MOST_CALLS = 2048  # the order is asked once for each source, node and stretch


class PlannedEpoch(NamedTuple):
    """An epoch of some sources on a cluster, from `position` on. With `groups`, they size the batches."""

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
        """The position from which nothing has been delivered."""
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
        """Return the samples that each source gives from the position on, and in all by the epoch's end."""
        timeline, length = self.order.timeline, self.order.length
        totals = timeline.counts(self.epoch, length)
        ahead = [end - before for end, before in zip(totals, timeline.counts(self.epoch, self.furthest))]
        for positions in self.groups.waiting(self.order, self.place) if self.groups else ():
            for source, _, draws in timeline.draws(self.epoch, positions):
                ahead[source] += len(draws)
        if not self.order.shuffle:  # the draws start anew in each epoch, and all after the first are alike
            first = timeline.change.epoch if timeline.change else 0
            totals = [
                own + (self.epoch - first) * each for own, each in zip(timeline.counts(first, length), totals)
            ]
        return ahead, totals


class _Seen(NamedTuple):
    """The rows of one source that one node got in the steps that were played."""

    block: Ints
    lane: Ints
    home: NDArray[np.bool_]


def summarise(job: PlannedEpoch) -> dict[str, Any]:
    """Return the epoch's steps, the passes over each source, and each node's download and cache."""
    steps, length, count = job.steps(), job.order.length, job.step_count()
    last, repeated, dropped = _last_steps(job)
    draws, totals = job.draws()
    # Grouped steps read the rows in the ordinary order.
    size = steps.batch_size if isinstance(steps, Steps) else steps.ungrouped.batch_size
    needs = _needs(job._replace(batch_size=size, position=job.furthest, queues=(), groups=None), draws)
    return {
        "epoch": job.epoch,
        "position": job.position,
        "shuffle": job.order.shuffle,
        "nodes": job.nodes,
        "ranks_per_node": job.ranks_per_node,
        "batch_size": job.batch_size,
        "groups": job.groups and job.groups.batch_sizes.tolist(),
        "epoch_size": length,
        "steps": count,
        "last_batch_size": last,
        "repeated": repeated,
        "dropped": dropped,
        "lanes_per_node": steps.lanes_per_node if job.order.shuffle else None,
        "sources": [_describe(*source) for source in zip(job.mixture.views, draws, totals)],
        "download_bytes_per_node": round(needs[:, 0].max()),
        "download_bytes": round(needs[:, 0].mean() * job.nodes),
        "cache_bytes_per_node": round(needs[:, 1].max()),
        "full_cache_bytes_per_node": round(needs[:, 2].max()),
    }


def _last_steps(job: PlannedEpoch) -> tuple[int | None, int, int]:
    """Return the last batch's size, or None with groups, and the samples that are repeated and dropped."""
    steps, ranks = job.steps(), job.nodes * job.ranks_per_node
    if isinstance(steps, Steps):
        left, sizes = np.array([job.order.length - job.position]), np.array([job.batch_size])
    else:
        whole = GroupedSteps(job.order, steps.cluster, steps.groups, "short")
        left, sizes = whole.undelivered(job.place), steps.groups.batch_sizes
    rests = left % (sizes * ranks)
    lasts = {"drop": 0 * rests, "short": -(-rests // ranks), "pad": sizes * (rests > 0)}[job.remainder]
    excess = int((lasts * ranks - rests).sum())
    last = None if job.groups else int(lasts[0] or job.batch_size * (job.step_count() > 0))
    return last, max(0, excess), max(0, -excess)


def samples_of_step(job: PlannedEpoch, step: int, ranks: Sequence[int]) -> list[dict[str, Any]]:
    """Return the batch of each of these ranks: its sources, its indices in them, and its trailing repeats."""
    count, whole = job.step_count(), job.steps().left(Place(job.epoch + 1, 0))
    if not -count <= step < count:
        epochs, own = divmod(step - count, whole) if whole and step > 0 else (-1, 0)
        if job.groups and job.mixture.recipe and epochs > 0:  # its epochs differ in their numbers of steps
            epochs = -1
        later = f" Counted on through the epochs, it is step {own} of epoch {job.epoch + 1 + epochs}."
        where = (
            f"the {count:,} steps that the epoch has left" if job.position else f"an epoch of {count:,} steps"
        )
        raise OutOfRangeError(f"Step {step} is outside {where}.{later if epochs >= 0 else ''}")
    batches, place = [], job.steps().after(job.place, step % count)
    for steps, rank in zip(map(job.steps, ranks), ranks):
        if isinstance(steps, Steps):
            dealt = steps.take(job.epoch, place.position, 0, 1)
        else:
            dealt, _ = steps.deal(job.epoch, next(steps.walk(place))).split(1)
        listed = {"sources": dealt.source.tolist(), "indices": dealt.index.tolist()}
        batches.append({"rank": rank, **listed, "padding": int(dealt.padding[0])})
    return batches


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


def _needs(job: PlannedEpoch, draws: list[int]) -> NDArray[np.float64]:
    """Return [nodes played, 3]: what each downloads into an empty cache, holds at a time, and keeps."""
    nodes = np.linspace(0, job.nodes - 1, min(job.nodes, _MOST_NODES)).round().astype(int).tolist()
    needs = np.zeros((len(nodes), 3))
    costs = [_Costs(view) for view in job.mixture.views]
    # What a node reads depends on the sum of its ranks' batches alone, so one rank stands for them.
    size, count = job.batch_size * job.ranks_per_node, job.step_count()
    stretches = _stretches(count, size * len(nodes), job.nodes, len(costs) * len(nodes))
    for own, node in zip(needs, nodes if count else ()):
        steps = Steps(job.order, Cluster(node, job.nodes), size, job.remainder)
        taken = [steps.take(job.epoch, job.position, first, length) for first, length in stretches]
        sources, positions, blocks, home = (
            np.concatenate([getattr(dealt, name) for dealt in taken])
            for name in ("source", "position", "block", "home")
        )
        lanes = job.order.locate(job.epoch, positions).lane
        played = sum(length for _, length in stretches) / count
        by_source = np.split(np.argsort(sources, kind="stable"), np.cumsum(np.bincount(sources))[:-1])
        for source, rows in enumerate(by_source):
            if len(rows):
                seen, all_lanes = _Seen(blocks[rows], lanes[rows], home[rows]), job.order.lanes_in_use[source]
                own += costs[source].needs(seen, played, draws[source], all_lanes)
    return needs


def _stretches(steps: int, rows: int, nodes: int, calls: int) -> list[tuple[int, int]]:
    """Return the first step and the length of each stretch to play, if a step has so many rows."""
    affordable = max(1, min(_MOST_ROWS, _MOST_POSITIONS // nodes) // rows)
    if steps <= affordable:
        return [(0, steps)]
    count = max(1, min(_MOST_STRETCHES, affordable, _MOST_CALLS // (2 * calls)))
    length = affordable // count
    return [((2 * number + 1) * (steps - length) // (2 * count), length) for number in range(count)]


class _Costs:
    """What the blocks and the samples of one source cost to download."""

    def __init__(self, view: View) -> None:
        sizes = view.selection.layout.sizes
        self._samples, self._blocks = max(1, len(view)), np.count_nonzero(sizes)
        first, by_range, whole, kept = view.table.download_bytes(np.arange(len(sizes)))
        self._entry = first  # [blocks]: for any sample of the block
        self._rest = whole - first  # to have it whole
        self._sample = by_range / np.maximum(1, sizes)
        self._growth = float(kept.sum() / whole.sum()) if whole.any() else 1.0  # in the cache

    def needs(self, seen: _Seen, played: float, draws: int, lanes: int) -> tuple[float, float, float]:
        """Return a node's download, open bytes and kept bytes, from the share `played` of the steps."""
        passes = draws / self._samples
        # With few blocks, the order cuts its lanes anew for each pass.
        cuts = max(1.0, passes) if self._blocks <= FEW_BLOCKS_A_LANE * lanes else 1.0
        homes, home_lanes = np.unique(seen.block[seen.home]), len(np.unique(seen.lane[seen.home]))
        strays = seen.block[~np.isin(seen.block, homes)]

        def whole(costs: NDArray[np.float64], blocks: Ints, own_lanes: int) -> float:
            """A node that reads a lane reads all of it, in the steps that were not played too."""
            met, reach = costs[blocks].sum(), min(1.0, passes) * (1 - (1 - own_lanes / lanes) ** cuts)
            return float(max(met, min(met / played, costs.sum() * reach)))

        entries = whole(self._entry, np.unique(seen.block), len(np.unique(seen.lane)))
        rests = whole(self._rest, homes, home_lanes)
        # The cache keeps a sample that was read by byte range, so later passes do not fetch it again.
        singles = min(self._sample[strays].sum() / played, max(0.0, self._rest.sum() - rests))
        download = entries + rests + float(singles)
        # Each lane has one block open, and the next on its way.
        block = (self._entry + self._rest)[seen.block].mean()
        at_a_time = min(download, 2 * max(1, home_lanes) * float(block))
        return download, at_a_time * self._growth, download * self._growth
