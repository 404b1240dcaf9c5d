"""Views of what the present pass of a saved state has not delivered."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from streamfmt.datasets.columnar import columns
from streamfmt.datasets.columnar.grouping import find_groups
from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.packing.table import PackedTable
from streamfmt.datasets.packing.views import packed_rows
from streamfmt.datasets.selections import Selection
from streamfmt.datasets.states.matching import match, other_samples
from streamfmt.datasets.states.resuming import check_groups, resume
from streamfmt.datasets.states.saved import SavedProgress, SavedState
from streamfmt.datasets.view import View
from streamfmt.errors import StateError, StreamfmtWarning
from streamfmt.order.intervals import Intervals
from streamfmt.order.lanes import Layout
from streamfmt.order.order import passes_of
from streamfmt.order.permutation import Ints
from streamfmt.order.recipe import Recipe
from streamfmt.order.steps import Place

_MUCH_LEFT_OUT = 0.05
_AT_A_TIME = 1 << 17  # sequences, or documents

_log = logging.getLogger("streamfmt")


def unseen(mixture: Mixture, state: Any) -> list[View]:
    """Return the rest of each source's pass: its samples, or for a packed source its documents."""
    saved = SavedState(state)
    entries = _progress_of_sources(mixture, saved)
    left = _left(entries, saved.recipe)
    waiting = _waiting(mixture, saved, entries, left)
    views = []
    for number, (view, entry) in enumerate(zip(mixture.views, entries)):
        view = subset(view, Intervals.union(_rest(view, entry, left[number], saved), *waiting[number]))
        name = view.table.url if mixture.recipe is None else f"source {mixture.label(number)!r}"
        packed, _ = packed_rows(view, np.zeros(0, np.int64))
        views.append(view if packed is None else _whole_documents(view, packed, name))
    return views


def _progress_of_sources(mixture: Mixture, saved: SavedState) -> list[SavedProgress]:
    """Return how far each source has been read. All must be in the state."""
    entries, matched = saved.progress(), []
    way = "call unseen on what the loader read, and change the result afterwards"
    for number, entry_index in enumerate(match(mixture, entries)):
        fingerprint = mixture.views[number].fingerprint
        alike = [place for place, (source, _) in enumerate(entries) if source.fingerprint == fingerprint]
        if entry_index is None and len(alike) == 1:  # an inner mixture knows its sources by shorter names
            entry_index = alike[0]
        if entry_index is None and len(entries) + len(mixture.views) > 2:
            name = "This dataset" if mixture.recipe is None else f"Source {mixture.label(number)!r}"
            raise StateError(
                f"{name} ({mixture.views[number].table.url}, fingerprint {fingerprint}) is none of the "
                f"state's sources. Give it the same name, version and views, or {way}."
            )
        entry = entries[entry_index or 0]
        if entry.source.fingerprint != fingerprint:
            raise other_samples(mixture, number, entry.source, otherwise=way)
        if mixture.recipe is None and len(alike) > 1:
            raise StateError("Several of the state's sources have these samples. Call unseen on the mixture.")
        matched.append(entry)
    return matched


def _left(entries: list[SavedProgress], recipe: Recipe) -> list[int]:
    """Return the draws that are left of each source's present pass."""
    # Where a pass is an epoch, the next one waits for the next epoch. Otherwise it follows at once.
    waits = recipe.counts(recipe.length) == recipe.lengths
    return [so_far.left(source.samples) or (0 if waits else source.samples) for source, so_far in entries]


def _rest(view: View, entry: SavedProgress, left: int, saved: SavedState) -> Intervals:
    """Return the indices of the last draws of a source's present pass."""
    if left in (0, len(view)):
        return Intervals(np.array([0]), np.array([left]))
    lanes, so_far = entry.source.lanes if saved.shuffling.shuffle else 0, entry.progress
    return passes_of(view.selection.layout, lanes, saved.shuffling.seed, so_far.number).rest(so_far.draws)


def _waiting(
    mixture: Mixture, saved: SavedState, entries: list[SavedProgress], left: list[int]
) -> list[list[Intervals]]:
    """Return, for each source, the indices that its present pass has drawn and their group not delivered."""
    waiting: list[list[Intervals]] = [[] for _ in mixture.views]
    if not saved.queues:
        return waiting
    if [entry.source for entry in entries] != saved.sources:
        raise StateError("The state was saved inside an epoch with groups. Call unseen on the saved mixture.")
    order, (group_by, length, _) = resume(mixture, saved).order, saved.grouping
    grouping = find_groups(mixture, group_by, length, 1, None if length is None else 1)
    check_groups(grouping, saved, order)
    for positions in grouping.groups.waiting(order, Place(saved.epoch, saved.delivered, saved.queues)):
        for source, _, draws in order.timeline.draws(saved.epoch, positions):
            present = draws[
                draws >= entries[source].progress.draws + left[source] - len(mixture.views[source])
            ]
            if len(present):
                waiting[source].append(Intervals.of(order.indices_of(source, present)))
    return waiting


def subset(view: View, kept: Intervals) -> View:
    """Return a view of some of a view's samples, in its order."""
    parent = view.selection
    selection = (
        _InIntervals(parent, kept) if parent.layout.arrangement is None else parent.pick(kept.indices())
    )
    return view.narrowed(
        selection, "unseen", xxhash.xxh3_128_hexdigest(np.stack(kept, 1).astype("<i8").tobytes())
    )


class _InIntervals(Selection):
    """The samples in some intervals of a parent whose indices follow its blocks."""

    def __init__(self, parent: Selection, kept: Intervals) -> None:
        self._parent, self._starts = parent, kept.starts
        self._before = np.concatenate([[0], np.cumsum(kept.stops - kept.starts)])  # [intervals + 1]
        edges = parent.layout.starts
        # For each block: how many intervals start before it, and how far the last of them reaches into it.
        begun = kept.starts.searchsorted(edges)
        beyond = np.maximum(np.concatenate([[0], kept.stops])[begun] - edges, 0)
        super().__init__(Layout(np.diff(self._before[begun] - beyond)))

    def take(self, indices: Ints) -> Ints:
        intervals = self._before.searchsorted(indices, "right") - 1
        return self._parent.take(self._starts[intervals] + indices - self._before[intervals])

    def firsts(self) -> Ints | None:
        return None


def _whole_documents(view: View, table: PackedTable, name: str) -> View:
    """Return the documents that lie wholly in a view's sequences, and tell how much else these hold."""
    parts = []
    for indices in _in_parts(Intervals(np.array([0]), np.array([len(view)])), _AT_A_TIME):
        _, rows = packed_rows(view, indices)
        parts.append(Intervals.of(rows))
    sequences = Intervals.union(*parts)
    documents, left_out = _documents_within(table, sequences)
    share = left_out / max(1, int((sequences.stops - sequences.starts).sum()) * table.seq_len)
    note = (
        f"unseen leaves out {left_out:,} tokens of {name}, {share:.1%} of its undelivered sequences, since "
        "they belong to documents that these do not hold whole."
    )
    if share > _MUCH_LEFT_OUT:
        if table.packing.overflow is None:
            note += " With whole=True, a run loses only the rest of documents longer than a sequence."
        warnings.warn(note, StreamfmtWarning, stacklevel=4)
    elif left_out:
        _log.warning(note)
    return subset(table.documents, documents)


def _documents_within(table: PackedTable, rows: Intervals) -> tuple[Intervals, int]:
    """Return the documents whose tokens all lie in some rows, and the number of those rows' other tokens."""
    key, kept = next(iter(table.packing.keys.values())), []
    # The documents that have been met but are not yet whole, and their tokens so far:
    begun, tokens = np.zeros(0, np.int64), np.zeros(0, np.int64)
    documents_each = 1 + len(table.documents) // max(1, table.layout.length)
    for part in _in_parts(rows, 1 + _AT_A_TIME // documents_each):
        spans = table.spans(part)
        documents, places = np.unique(np.concatenate([begun, spans.documents]), return_inverse=True)
        found = np.bincount(places, np.concatenate([tokens, spans.stops - spans.starts])).astype(np.int64)
        lengths = columns.lengths(table.documents.picked(documents), key).astype(np.int64)
        if table.packing.overflow == "truncate":
            lengths = lengths.clip(max=table.seq_len)
        whole = found == lengths
        kept.append(Intervals.of(documents[whole]))
        begun, tokens = documents[~whole], found[~whole]
    return Intervals.union(*kept), int(tokens.sum())


def _in_parts(intervals: Intervals, size: int) -> Iterator[Ints]:
    """Yield the indices of some intervals, `size` at a time."""
    before = np.concatenate([[0], np.cumsum(intervals.stops - intervals.starts)])
    for first in range(0, before[-1], size):
        places = np.arange(first, min(first + size, before[-1]))
        interval = before.searchsorted(places, "right") - 1
        yield intervals.starts[interval] + places - before[interval]
