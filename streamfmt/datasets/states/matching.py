"""Finds which of a state's sources each source of a mixture continues, and puts the result in words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.packing.views import explain_seq_len
from streamfmt.datasets.states.saved import SavedProgress, SavedSource, SavedState
from streamfmt.errors import StateError

NOT_STRICT = "load the state with strict=False"


def match(mixture: Mixture, readings: Sequence[SavedProgress]) -> list[int | None]:
    """Return which of the readings each source continues, or None for a new source.

    Names decide where both have one, and else fingerprints do, in order.
    """
    by_name = {reading.source.name: at for at, reading in reversed(list(enumerate(readings)))}
    found: list[int | None] = [None] * len(mixture.views)
    if mixture.names:
        found = [by_name.get(name) for name in mixture.names]
    taken = set(found)
    free: dict[str, list[int]] = {}
    for at, (source, _) in enumerate(readings):
        if at not in taken and not (mixture.names and source.name is not None):
            free.setdefault(source.fingerprint, []).append(at)
    for number, view in enumerate(mixture.views):
        if found[number] is None and free.get(view.fingerprint):
            found[number] = free[view.fingerprint].pop(0)
    return found


def check_kept(mixture: Mixture, readings: Sequence[SavedProgress], found: Sequence[int | None]) -> None:
    """Refuse a source that has a saved one's name and other samples, or its place and another seq_len."""
    taken = set(found)
    for number, (view, at) in enumerate(zip(mixture.views, found)):
        if at is not None and readings[at].source.fingerprint != view.fingerprint:
            way = f"to read it from its start as a new source, give it a new name and {NOT_STRICT}"
            raise other_samples(mixture, number, readings[at].source, otherwise=way)
        if at is None and number < len(readings) and number not in taken:
            source = readings[number].source
            named = mixture.names and source.name is not None
            # Only for a packed view itself is the explanation sure.
            if (
                not named
                and view.fingerprint == view.table.fingerprint
                and explain_seq_len(view, source.fingerprint)
            ):
                raise other_samples(mixture, number, source, otherwise="start anew without the state")


def other_samples(mixture: Mixture, number: int, saved: SavedSource, *, otherwise: str) -> StateError:
    """Return the error for a source whose fingerprint is not the saved one."""
    view = mixture.views[number]
    table = view.table
    which = table.url if mixture.recipe is None else f"source {mixture.label(number)!r}, {table.url},"
    if saved.version != table.version:
        way = f"If the dataset has been appended to or overwritten, open it with version={saved.version}"
    else:
        way = explain_seq_len(view, saved.fingerprint) or "Open the same dataset with the same views"
    return StateError(
        f"The state was saved on the fingerprint {saved.fingerprint} ({saved.samples} samples, version "
        f"{saved.version}), but {which} has {view.fingerprint} ({len(view)} samples, version "
        f"{table.version}). {way}, or {otherwise}."
    )


def names_moved(mixture: Mixture, saved: SavedState) -> bool:
    """Tell whether a name has another place than it had. Sources of equal samples may have swapped."""
    before = [source.name for source in saved.sources]
    known = set(before)
    return any(name != old and name in known for name, old in zip(mixture.names or (), before))


def summarise_match(
    mixture: Mixture, readings: Sequence[SavedProgress], found: Sequence[int | None], present: int
) -> str:
    """Return which sources are kept, added and dropped. The first `present` readings were in the mixture."""
    groups: dict[str, list[str]] = {"Kept": [], "Added": [], "Dropped": []}
    for number, at in enumerate(found):
        label = repr(mixture.label(number))
        if at is not None and at >= present:
            label += " (back where it stood)"
        groups["Added" if at is None or at >= present else "Kept"].append(label)
    for at in sorted(set(range(present)) - set(found)):
        name = readings[at].source.name
        groups["Dropped"].append(f"the state's source {at}" if name is None else repr(name))
    return ". ".join(f"{kind}: {', '.join(labels) or 'none'}" for kind, labels in groups.items())


def renamed_sources(
    mixture: Mixture, readings: Sequence[SavedProgress], found: Sequence[int | None]
) -> Iterator[str]:
    """Yield a note for each new source that has the samples of a dropped one, and so repeats them."""
    taken = set(found)
    dropped = {
        source.fingerprint: source.name
        for at, (source, standing) in enumerate(readings)
        if at not in taken and standing.draws
    }
    for number, (view, at) in enumerate(zip(mixture.views, found)):
        if at is None and view.fingerprint in dropped:
            yield (
                f"The added source {mixture.label(number)!r} has the samples of "
                f"{dropped[view.fingerprint]!r}, and reads them from the start. To go on where that one "
                "stood, give it that name."
            )
