"""Finds the order in which a dataset or a mixture goes on from a saved state, or says why it cannot."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from streamfmt.datasets.blend import Blend
from streamfmt.datasets.saved import Reading, SavedSource, SavedState, malformed
from streamfmt.errors import StateError
from streamfmt.order.order import Order
from streamfmt.order.recipe import Recipe
from streamfmt.order.timeline import Change, Standing

_NOT_STRICT = "load the state with strict=False"


class Resumed(NamedTuple):
    """An order, the position in the saved epoch at which it goes on, and what the user should be told."""

    order: Order
    position: int
    notes: Sequence[str] = ()


def resume(blend: Blend, saved: SavedState, *, strict: bool = True) -> Resumed:
    """Return how `blend` goes on from a state. Unless `strict`, it may be another mixture."""
    recipe = blend.recipe
    if recipe is None or strict:
        order = _same_order(blend, saved)
    else:
        try:
            order = _same_order(blend, saved)
        except StateError:
            return _changed(blend, recipe, saved)
        if _names_moved(blend, saved):
            return _changed(blend, recipe, saved)
    # Weights that equal the sources' lengths are saved like none, but take another way through an epoch.
    change = saved.change
    if recipe and change:
        if recipe.each_once and not change.by_passes:
            return _changed(blend, recipe, saved)
        if change.by_passes and not recipe.each_once and saved.epoch == change.epoch:
            return _changed(blend, recipe, saved)
    return Resumed(order, saved.position)


def match(blend: Blend, readings: Sequence[Reading]) -> list[int | None]:
    """Return which of the readings each source continues, or None for a new source.

    Names decide where both have one, and else fingerprints do, in order.
    """
    by_name = {reading.source.name: at for at, reading in enumerate(readings)}
    found = [by_name.get(name) for name in blend.names] if blend.names else [None] * len(blend.views)
    taken = set(found)
    free: dict[str, list[int]] = {}
    for at, (source, _) in enumerate(readings):
        if at not in taken and not (blend.names and source.name is not None):
            free.setdefault(source.fingerprint, []).append(at)
    for number, view in enumerate(blend.views):
        if found[number] is None and free.get(view.fingerprint):
            found[number] = free[view.fingerprint].pop(0)
    return found


def other_samples(blend: Blend, number: int, saved: SavedSource, *, otherwise: str) -> StateError:
    """Return the error for a source whose fingerprint is not the saved one."""
    view = blend.views[number]
    table = view.table
    which = table.url if blend.recipe is None else f"source {blend.label(number)!r}, {table.url},"
    way = "Open the same dataset with the same views"
    if saved.version != table.version:
        way = f"If the dataset has been appended to or overwritten, open it with version={saved.version}"
    return StateError(
        f"The state was saved on the fingerprint {saved.fingerprint} ({saved.samples} samples, version "
        f"{saved.version}), but {which} has {view.fingerprint} ({len(view)} samples, version "
        f"{table.version}). {way}, or {otherwise}."
    )


def _order(blend: Blend, saved: SavedState, lanes: list[int], change: Change | None) -> Order:
    layouts = [view.selection.layout for view in blend.views]
    return Order(layouts, blend.recipe, lanes=lanes, change=change, **saved.shuffling._asdict())


def _same_order(blend: Blend, saved: SavedState) -> Order:
    """Return the order that saved the state, if `blend` has it too up to the saved position."""
    _check_sources(blend, saved)
    order = _order(blend, saved, [source.lanes for source in saved.sources], saved.change)
    if blend.recipe is None and order.lanes != saved.shuffling.order(blend).lanes:
        raise malformed("lanes")
    if mismatch := order.describe_mismatch(saved.mixture, saved.epoch, saved.position, saved.trained):
        raise StateError(f"{mismatch} To go on with this mixture as it is, {_NOT_STRICT}.")
    if saved.position > order.length:
        raise StateError(f"The state stands at sample {saved.position}, but an epoch has {order.length}.")
    return order


def _check_sources(blend: Blend, saved: SavedState) -> None:
    """Refuse other sources than the saved ones, or those in another order."""
    before, now = [source.fingerprint for source in saved.sources], [view.fingerprint for view in blend.views]
    counts = f"The state was saved with {len(before)} sources, but this loader has {len(now)}."
    if blend.recipe is None and saved.mixture is not None:
        raise StateError(
            f"{counts if len(before) > 1 else 'The state was saved from a mixture.'} To go on with this "
            f"dataset alone, give the loader a CombinedStreamingDataset of it, and {_NOT_STRICT}."
        )
    if before == now:
        return
    if blend.recipe is None:
        raise other_samples(blend, 0, saved.sources[0], otherwise="start anew without the state")
    readings = saved.readings()
    found = match(blend, readings)
    _check_kept(blend, readings, found)
    way = f"{_NOT_STRICT}, which would give this. {_summary(blend, readings, found, len(before))}"
    if len(before) != len(now):
        raise StateError(f"{counts} Give it the same sources, or {way}.")
    first = next(number for number, fingerprint in enumerate(now) if fingerprint != before[number])
    raise other_samples(blend, first, saved.sources[first], otherwise=way)


def _check_kept(blend: Blend, readings: Sequence[Reading], found: Sequence[int | None]) -> None:
    """Refuse a source that has a saved one's name, and other samples."""
    for number, (view, at) in enumerate(zip(blend.views, found)):
        if at is not None and readings[at].source.fingerprint != view.fingerprint:
            way = f"to read it from its start as a new source, give it a new name and {_NOT_STRICT}"
            raise other_samples(blend, number, readings[at].source, otherwise=way)


def _names_moved(blend: Blend, saved: SavedState) -> bool:
    """Tell whether a name has another place than it had. Sources of equal samples may have swapped."""
    before = [source.name for source in saved.sources]
    return any(name != old and name in before for name, old in zip(blend.names or (), before))


def _changed(blend: Blend, recipe: Recipe, saved: SavedState) -> Resumed:
    """Return the order in which each kept source goes on where it stood, under a new recipe."""
    readings = saved.readings()
    found = match(blend, readings)
    _check_kept(blend, readings, found)
    unused = max(reading.standing.number for reading in readings) + 1
    standings, lanes = [], []
    for at in found:
        standings.append(Standing(unused) if at is None else readings[at].standing)
        lanes.append(0 if at is None else readings[at].source.lanes)
        unused += at is None
    taken = set(found)
    change = Change.to(recipe, saved.epoch, saved.position, saved.trained, standings)._replace(
        dropped=[own for at, own in enumerate(readings) if at not in taken and own.standing.draws]
    )
    notes = [
        f"The mixture changes at sample {saved.position:,} of epoch {saved.epoch}. "
        f"{_summary(blend, readings, found, len(saved.sources))}.",
        *_renamed(blend, readings, found),
    ]
    if saved.position > recipe.length == change.position:
        notes.append(
            f"The state stands at sample {saved.position:,}, but this mixture's epochs have "
            f"{recipe.length:,}. So epoch {saved.epoch} is over: the next pass is empty, and the one after "
            f"it is epoch {saved.epoch + 1}. For a longer epoch, give epoch_size."
        )
    return Resumed(_order(blend, saved, lanes, change), change.position, notes)


def _summary(blend: Blend, readings: Sequence[Reading], found: Sequence[int | None], present: int) -> str:
    """Return which sources are kept, added and dropped. The first `present` readings were in the mixture."""
    groups: dict[str, list[str]] = {"Kept": [], "Added": [], "Dropped": []}
    for number, at in enumerate(found):
        label = repr(blend.label(number))
        if at is not None and at >= present:
            label += " (back where it stood)"
        groups["Added" if at is None or at >= present else "Kept"].append(label)
    for at in sorted(set(range(present)) - set(found)):
        name = readings[at].source.name
        groups["Dropped"].append(f"the state's source {at}" if name is None else repr(name))
    return ". ".join(f"{kind}: {', '.join(labels) or 'none'}" for kind, labels in groups.items())


def _renamed(blend: Blend, readings: Sequence[Reading], found: Sequence[int | None]) -> Iterator[str]:
    """Yield a note for each new source that has the samples of a dropped one, and so repeats them."""
    taken = set(found)
    dropped = {
        source.fingerprint: source.name
        for at, (source, standing) in enumerate(readings)
        if at not in taken and standing.draws
    }
    for number, (view, at) in enumerate(zip(blend.views, found)):
        if at is None and view.fingerprint in dropped:
            yield (
                f"The added source {blend.label(number)!r} has the samples of {dropped[view.fingerprint]!r}, "
                "and reads them from the start. To go on where that one stood, give it that name."
            )


def narrow_sources(blend: Blend, order: Order, nodes: int) -> Iterator[str]:
    """Yield a note if sources that were kept through a change have too few lanes for the cluster."""
    change = order.timeline.change
    if change is None or not order.shuffle:
        return
    sources = zip(order.lanes, change.sources, blend.shares)
    narrow = [
        f"{blend.label(number)!r} has {lanes}"
        for number, (lanes, standing, share) in enumerate(sources)
        if share and standing.draws and lanes < nodes
    ]
    if narrow:
        yield (
            f"A kept source keeps its lanes, and {', '.join(narrow)} for {nodes} nodes, so several nodes "
            "download each of its blocks. To give it more, go on with a new loader of mix.unseen(state); or "
            "give ranks_per_node if ranks share machines."
        )
