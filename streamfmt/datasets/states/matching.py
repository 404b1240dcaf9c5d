"""Finds which of a state's sources each source of a mixture continues, and puts the result in words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.packing.views import explain_seq_len
from streamfmt.datasets.states.saved import SavedProgress, SavedSource, SavedState
from streamfmt.errors import StateError

NOT_STRICT = "load the state with strict=False"


def match(mixture: Mixture, entries: Sequence[SavedProgress]) -> list[int | None]:
    """Return the index of the entry that each source continues, or None for a new source.

    Names decide where both have one, and else fingerprints do, in order.
    """
    by_name = {entry.source.name: entry_index for entry_index, entry in reversed(list(enumerate(entries)))}
    found: list[int | None] = [None] * len(mixture.views)
    if mixture.names:
        found = [by_name.get(name) for name in mixture.names]
    taken = set(found)
    free: dict[str, list[int]] = {}
    for entry_index, (source, _) in enumerate(entries):
        if entry_index not in taken and not (mixture.names and source.name is not None):
            free.setdefault(source.fingerprint, []).append(entry_index)
    for number, view in enumerate(mixture.views):
        if found[number] is None and free.get(view.fingerprint):
            found[number] = free[view.fingerprint].pop(0)
    return found


def check_kept(mixture: Mixture, entries: Sequence[SavedProgress], found: Sequence[int | None]) -> None:
    """Refuse a source that has a saved source's name but other samples, or its place but another seq_len."""
    taken = set(found)
    for number, (view, entry_index) in enumerate(zip(mixture.views, found)):
        if entry_index is not None and entries[entry_index].source.fingerprint != view.fingerprint:
            advice = f"to read it from its start as a new source, give it a new name and {NOT_STRICT}"
            raise other_samples(mixture, number, entries[entry_index].source, otherwise=advice)
        if entry_index is None and number < len(entries) and number not in taken:
            source = entries[number].source
            named = mixture.names and source.name is not None
            # The seq_len explanation is certain only for a whole packed view, and not for a view of one.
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
        advice = f"If the dataset has been appended to or overwritten, open it with version={saved.version}"
    else:
        advice = explain_seq_len(view, saved.fingerprint) or "Open the same dataset with the same views"
    return StateError(
        f"The state was saved on the fingerprint {saved.fingerprint} ({saved.samples} samples, version "
        f"{saved.version}), but {which} has {view.fingerprint} ({len(view)} samples, version "
        f"{table.version}). {advice}, or {otherwise}."
    )


def names_moved(mixture: Mixture, saved: SavedState) -> bool:
    """Tell whether a name has another place than it had. Sources of equal samples may have swapped."""
    before = [source.name for source in saved.sources]
    known = set(before)
    return any(name != old and name in known for name, old in zip(mixture.names or (), before))


def summarise_match(
    mixture: Mixture, entries: Sequence[SavedProgress], found: Sequence[int | None], present: int
) -> str:
    """Return which sources are kept, added and dropped. The first `present` entries were in the mixture."""
    groups: dict[str, list[str]] = {"Kept": [], "Added": [], "Dropped": []}
    for number, entry_index in enumerate(found):
        label = repr(mixture.label(number))
        if entry_index is not None and entry_index >= present:
            label += " (back where it stood)"
        groups["Added" if entry_index is None or entry_index >= present else "Kept"].append(label)
    for entry_index in sorted(set(range(present)) - set(found)):
        name = entries[entry_index].source.name
        groups["Dropped"].append(f"the state's source {entry_index}" if name is None else repr(name))
    return ". ".join(f"{kind}: {', '.join(labels) or 'none'}" for kind, labels in groups.items())


def renamed_sources(
    mixture: Mixture, entries: Sequence[SavedProgress], found: Sequence[int | None]
) -> Iterator[str]:
    """Yield a note for each new source that has the samples of a dropped one, and so repeats them."""
    taken = set(found)
    dropped = {
        source.fingerprint: source.name
        for entry_index, (source, progress) in enumerate(entries)
        if entry_index not in taken and progress.draws
    }
    for number, (view, entry_index) in enumerate(zip(mixture.views, found)):
        if entry_index is None and view.fingerprint in dropped:
            yield (
                f"The added source {mixture.label(number)!r} has the samples of "
                f"{dropped[view.fingerprint]!r}, and reads them from the start. To go on where that one "
                "stood, give it that name."
            )
