"""The loader's saved state: where it stands, and everything that fixes its order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from streamfmt.datasets.blend import Blend
from streamfmt.datasets.job import Shuffling
from streamfmt.errors import StateError
from streamfmt.order.order import ORDER_VERSION, Order


class Place(NamedTuple):
    """An epoch, and how many of its samples all the ranks together have delivered."""

    epoch: int
    position: int


def save(blend: Blend, shuffling: Shuffling, order: Order, place: Place) -> dict[str, Any]:
    """Return the state. It names no URL, so that it is the same on every rank and holds no secret."""
    return {
        "order_version": ORDER_VERSION,
        **place._asdict(),
        **shuffling._asdict(),
        "sources": [
            {
                "fingerprint": view.fingerprint,
                "version": view.table.version,
                "samples": len(view),
                "lanes": lanes,
            }
            for view, lanes in zip(blend.views, order.lanes)
        ],
        "mixture": None if blend.recipe is None else blend.recipe.describe(),
    }


def restore(blend: Blend, shuffling: Shuffling, state: Any) -> tuple[Order, Place]:
    """Return the order and the place of a saved state, if this loader can go on from it."""
    version = _field(state, "order_version", int)
    if version != ORDER_VERSION:
        raise StateError(
            f"The state has order_version={version}, but this release has {ORDER_VERSION}. Upgrade streamfmt."
        )
    for name, own in shuffling._asdict().items():
        if (saved := _field(state, name, type(own))) != own:
            raise StateError(
                f"The state was saved with {name}={saved!r}, but this loader has {name}={own!r}. "
                f"Give it {name}={saved!r}, or start anew without the state."
            )
    sources = _field(state, "sources", list)
    if len(sources) != len(blend.views):
        raise StateError(
            f"The state was saved with {len(sources)} sources, but this loader has {len(blend.views)}. "
            "Give it the same sources; a schedule can take one's weight to 0."
        )
    for number, source in enumerate(sources):
        _check_source(blend, number, source)
    place = Place(_field(state, "epoch", int), _field(state, "position", int))
    order = shuffling.order(blend, [_field(source, "lanes", int) for source in sources])
    if blend.recipe is None and order.lanes != shuffling.order(blend).lanes:
        raise _malformed("lanes")
    if min(place) < 0:
        raise _malformed("epoch or position")
    if mismatch := order.describe_mismatch(state.get("mixture"), *place):
        raise StateError(mismatch)
    if place.position > order.length:
        raise StateError(f"The state stands at sample {place.position}, but an epoch has {order.length}.")
    return order, place


def _check_source(blend: Blend, number: int, saved: Any) -> None:
    view, fingerprint, version = (
        blend.views[number],
        _field(saved, "fingerprint", str),
        _field(saved, "version", int),
    )
    if fingerprint != view.fingerprint:
        table = view.table
        which = table.url if blend.recipe is None else f"source {blend.label(number)!r}, {table.url},"
        way = "Open the same dataset with the same views"
        if version != table.version:
            way = f"If the dataset has been appended to or overwritten, open it with version={version}"
        raise StateError(
            f"The state was saved on the fingerprint {fingerprint} ({saved.get('samples')} samples, "
            f"version {version}), but {which} has {view.fingerprint} ({len(view)} samples, version "
            f"{table.version}). {way}, or start anew without the state."
        )


def _field(state: Any, name: str, kind: type) -> Any:
    value = state.get(name) if isinstance(state, Mapping) else None
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise _malformed(name)
    return value


def _malformed(name: str) -> StateError:
    return StateError(
        f"This is not a StreamingDataLoader's state: its {name} is missing or malformed. "
        "Load what state_dict() returned, unchanged."
    )
