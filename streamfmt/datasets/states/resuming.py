"""Finds the order in which a dataset or a mixture goes on from a saved state, or says why it cannot."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from streamfmt.datasets.columnar.grouping import Grouping, describe_options
from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.states.matching import (
    NOT_STRICT,
    check_kept,
    match,
    names_moved,
    other_samples,
    renamed_sources,
    summarise_match,
)
from streamfmt.datasets.states.saved import SavedState, malformed
from streamfmt.errors import StateError
from streamfmt.order.order import Order
from streamfmt.order.recipe import Recipe
from streamfmt.order.timeline import Change, SourceProgress, Timeline

_BETWEEN_EPOCHS = "Resume as before, save a state at the epoch's end, and load that with strict=False"


class Resumed(NamedTuple):
    """An order, the position in the saved epoch at which it goes on, and what the user should be told."""

    order: Order
    position: int
    notes: Sequence[str] = ()


def resume(mixture: Mixture, saved: SavedState, *, strict: bool = True) -> Resumed:
    """Return how `mixture` goes on from a state. Unless `strict`, it may be another mixture."""
    recipe = mixture.recipe
    if recipe is None or strict:
        order = _same_order(mixture, saved)
    else:
        try:
            order = _same_order(mixture, saved)
        except StateError:
            if not _can_change(mixture, saved):
                raise
            return _changed(mixture, recipe, saved)
        if names_moved(mixture, saved):
            return _changed(mixture, recipe, saved)
    # Weights that equal the sources' lengths are saved like none, but take another way through an epoch.
    change = saved.change
    if recipe and change:
        if recipe.each_once and not change.by_passes:
            return _changed(mixture, recipe, saved)
        if change.by_passes and not recipe.each_once and saved.epoch == change.epoch:
            return _changed(mixture, recipe, saved)
    return Resumed(order, saved.position)


def check_groups(grouping: Grouping | None, saved: SavedState, order: Order) -> None:
    """Refuse other groups than those of a state from inside a grouped epoch."""
    group_by, length, fingerprint = saved.grouping
    was = f"The state was saved inside an epoch with {describe_options(group_by, length)}"
    advice = "Groups can change between epochs: resume as before, and save a state at the epoch's end."
    current = (None, None) if grouping is None else (grouping.group_by, grouping.length)
    if grouping is None or current != (group_by, length):
        raise StateError(f"{was}, but this loader has {describe_options(*current)}. {advice}")
    if grouping.fingerprint != fingerprint:
        raise StateError(
            f"{was}, but here that is another stored column. Zip and rename the same data as then. {advice}"
        )
    counts = [count for count, _ in saved.queues]
    if len(counts) != len(grouping.labels) or (grouping.groups.totals(order, saved.epoch) < counts).any():
        raise malformed("groups")


def _same_order(mixture: Mixture, saved: SavedState) -> Order:
    """Return the order that saved the state, if `mixture` has it too up to the saved position."""
    _check_sources(mixture, saved)
    order = saved.shuffling.order(mixture, [source.lanes for source in saved.sources], saved.change)
    if mixture.recipe is None and order.lanes != saved.shuffling.order(mixture).lanes:
        raise malformed("lanes")
    if mismatch := order.describe_mismatch(saved.mixture, saved.epoch, saved.position, saved.trained):
        advice = f" To go on with this mixture as it is, {NOT_STRICT}."
        raise StateError(mismatch + (advice if _can_change(mixture, saved) else ""))
    if saved.position > order.length:
        raise StateError(f"The state stands at sample {saved.position}, but an epoch has {order.length}.")
    return order


def _check_sources(mixture: Mixture, saved: SavedState) -> None:
    """Refuse other sources than the saved ones, or those in another order."""
    before = [source.fingerprint for source in saved.sources]
    now = [view.fingerprint for view in mixture.views]
    counts = f"The state was saved with {len(before)} sources, but this loader has {len(now)}."
    if mixture.recipe is None and saved.mixture is not None:
        raise StateError(
            f"{counts if len(before) > 1 else 'The state was saved from a mixture.'} To go on with this "
            f"dataset alone, give the loader a CombinedStreamingDataset of it, and {NOT_STRICT}."
        )
    if before == now:
        return
    if mixture.recipe is None:
        raise other_samples(mixture, 0, saved.sources[0], otherwise="start anew without the state")
    entries = saved.progress()
    found = match(mixture, entries)
    check_kept(mixture, entries, found)
    advice = f"{NOT_STRICT}, which would give this. {summarise_match(mixture, entries, found, len(before))}"
    if saved.queues:
        advice = f"wait, since the state was saved inside an epoch with groups. {_BETWEEN_EPOCHS}"
    if len(before) != len(now):
        raise StateError(f"{counts} Give it the same sources, or {advice}.")
    first = next(number for number, fingerprint in enumerate(now) if fingerprint != before[number])
    raise other_samples(mixture, first, saved.sources[first], otherwise=advice)


def _can_change(mixture: Mixture, saved: SavedState) -> bool:
    """Tell whether `mixture` can continue from another mixture's state.

    Inside a grouped epoch it needs the same sources, because earlier samples still wait for their steps.
    """
    recipe = mixture.recipe
    if recipe is None or not saved.queues:
        return recipe is not None
    if [view.fingerprint for view in mixture.views] != [source.fingerprint for source in saved.sources]:
        return False
    all_progress = saved.timeline.progress(saved.epoch, saved.position)
    return (
        not names_moved(mixture, saved)
        and all(share or not progress.in_epoch for share, progress in zip(mixture.shares, all_progress))
        and Change.to(recipe, saved.epoch, saved.position, saved.trained, all_progress).position
        == saved.position
    )


def _changed(mixture: Mixture, recipe: Recipe, saved: SavedState) -> Resumed:
    """Return the order in which each kept source goes on where it stood, under a new recipe."""
    if not _can_change(mixture, saved):
        raise StateError(
            f"The state was saved inside an epoch with groups, of another mixture. {_BETWEEN_EPOCHS}."
        )
    entries = saved.progress()
    found = list(range(len(mixture.views))) if saved.queues else match(mixture, entries)
    check_kept(mixture, entries, found)
    unused = max(entry.progress.number for entry in entries) + 1
    all_progress, lanes = [], []
    for entry_index in found:
        if entry_index is None:
            all_progress.append(SourceProgress(unused))
            lanes.append(0)
            unused += 1
        else:
            all_progress.append(entries[entry_index].progress)
            lanes.append(entries[entry_index].source.lanes)
    taken = set(found)
    change = Change.to(recipe, saved.epoch, saved.position, saved.trained, all_progress)._replace(
        dropped=[
            entry
            for entry_index, entry in enumerate(entries)
            if entry_index not in taken and entry.progress.draws
        ]
    )
    if saved.queues:
        change = change._replace(earlier=_of_this_epoch(saved))
    notes = [
        f"The mixture changes at sample {saved.position:,} of epoch {saved.epoch}. "
        f"{summarise_match(mixture, entries, found, len(saved.sources))}.",
        *renamed_sources(mixture, entries, found),
    ]
    if saved.position > recipe.length == change.position:
        notes.append(
            f"The state stands at sample {saved.position:,}, but this mixture's epochs have "
            f"{recipe.length:,}. So epoch {saved.epoch} is over: the next pass is empty, and the one after "
            f"it is epoch {saved.epoch + 1}. For a longer epoch, give epoch_size."
        )
    return Resumed(saved.shuffling.order(mixture, lanes, change), change.position, notes)


def _of_this_epoch(saved: SavedState) -> Timeline:
    """Return the saved timeline, without what its present epoch does not need."""
    change = saved.change
    if change is not None:
        change = change._replace(dropped=(), earlier=change.earlier if change.epoch == saved.epoch else None)
    return Timeline(saved.recipe, saved.shuffling.shuffle, change)


def narrow_sources(mixture: Mixture, order: Order, nodes: int) -> Iterator[str]:
    """Yield a note if sources that were kept through a change have too few lanes for the cluster."""
    change = order.timeline.change
    if change is None or not order.shuffle:
        return
    sources = zip(order.lanes, change.sources, mixture.shares)
    narrow = [
        f"{mixture.label(number)!r} has {lanes}"
        for number, (lanes, progress, share) in enumerate(sources)
        if share and progress.draws and lanes < nodes
    ]
    if narrow:
        yield (
            f"A kept source keeps its lanes, and {', '.join(narrow)} for {nodes} nodes, so several nodes "
            "download each of its blocks. To give it more, go on with a new loader of mix.unseen(state); or "
            "give ranks_per_node if ranks share machines."
        )
