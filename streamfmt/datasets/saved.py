"""Reads and writes what a loader's state says of its sources and their mixture.

torch.distributed.checkpoint fails on a key that a checkpoint lacks, but stores a list of plain values whole.
So the sources' names and the last change are no keys: they follow the phases in the mixture's "weights".
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from streamfmt.datasets.blend import Blend
from streamfmt.datasets.job import Shuffling
from streamfmt.errors import OptionError, StateError
from streamfmt.lazy import cached_property
from streamfmt.order.lanes import MAX_LANES
from streamfmt.order.order import ORDER_VERSION, Order
from streamfmt.order.recipe import Recipe
from streamfmt.order.timeline import Change, Standing, Timeline
from streamfmt.order.weights import MAX_POSITION

_NAMES, _CHANGE = "names", "change"


class SavedSource(NamedTuple):
    """What a state knows of a source, apart from how far it has been read."""

    name: str | None
    fingerprint: str
    version: int
    samples: int
    lanes: int


class Reading(NamedTuple):
    """A source of a state, and how far it has been read."""

    source: SavedSource
    standing: Standing


class SavedState:
    """A loader's state, checked for its form but not yet against any data."""

    def __init__(self, state: Any) -> None:
        version = _field(state, "order_version", int)
        if version != ORDER_VERSION:
            raise StateError(
                f"The state has order_version={version}, but this release has {ORDER_VERSION}. "
                "Upgrade streamfmt."
            )
        self.shuffling = Shuffling(
            *(_field(state, name, type(usual)) for name, usual in Shuffling()._asdict().items())
        )
        self.epoch, self.position = _count(state, "epoch"), _count(state, "position")
        sources = _field(state, "sources", list)
        #: As `Recipe.describe` gave it, or None for one dataset.
        self.mixture, added = _split_mixture(state.get("mixture"), len(sources))
        if not sources or (self.mixture is None and len(sources) > 1):
            raise malformed("mixture" if sources else "sources")
        names = _rows(added.get(_NAMES, [None] * len(sources)), len(sources), "list of names")
        self.sources = [
            _source({**source, "name": name} if isinstance(source, Mapping) else None)
            for source, name in zip(sources, names)
        ]
        self.change = _change(added[_CHANGE], len(sources)) if _CHANGE in added else None
        epoch, position, trained = self.change[:3] if self.change else (0, 0, 0)
        if (self.epoch, self.position) < (epoch, position):
            raise malformed("epoch or position")
        length = self.sources[0].samples if self.mixture is None else self.mixture["epoch_size"]
        #: The samples since the start of training, which a schedule's keys count.
        self.trained: int = trained + (self.epoch - epoch) * length + self.position - position

    @cached_property
    def recipe(self) -> Recipe:
        """That of the mixture that saved the state. One dataset counts as a mixture of one."""
        lengths = [source.samples for source in self.sources]
        try:
            return Recipe(lengths) if self.mixture is None else Recipe.described(lengths, self.mixture)
        except OptionError as error:
            raise malformed("mixture") from error

    def readings(self) -> list[Reading]:
        """Return how far each source had been read when it was saved: the mixture's, then dropped ones."""
        if self.position > self.recipe.length or self.trained > MAX_POSITION:
            raise malformed("epoch or position")
        timeline = Timeline(self.recipe, self.shuffling.shuffle, self.change)
        readings = list(map(Reading, self.sources, timeline.standings(self.epoch, self.position)))
        for source, standing in self.change.dropped if self.change else ():
            if self.change and self.epoch > self.change.epoch:
                standing = Standing(standing.number, standing.draws if self.shuffling.shuffle else 0)
            readings.append(Reading(source, standing))
        return readings


def describe_mixture(blend: Blend, order: Order) -> dict[str, Any] | None:
    """Return the "mixture" of a state."""
    if blend.recipe is None:
        return None
    mixture = blend.recipe.describe()
    if blend.names:
        mixture["weights"].append([_NAMES, list(blend.names)])
    if change := order.timeline.change:
        dropped = [[*source, *standing] for source, standing in change.dropped]
        mixture["weights"].append([_CHANGE, [*change[:4], list(map(list, change.sources)), dropped]])
    return mixture


def malformed(name: str) -> StateError:
    """Return the error for a part of a state that `state_dict` cannot have written."""
    return StateError(
        f"This is not a StreamingDataLoader's state: its {name} is missing or malformed. "
        "Load what state_dict() returned, unchanged."
    )


def _split_mixture(mixture: Any, sources: int) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """Return a saved mixture with only its phases in "weights", and the other entries by name."""
    if mixture is None:
        return None, {}
    entries = [_rows(entry, 2, "mixture") for entry in _field(mixture, "weights", list)]
    added = {key: value for key, value in entries if key in (_NAMES, _CHANGE)}
    phases = [entry for entry in entries if entry[0] not in (_NAMES, _CHANGE)]
    for start, weights in phases:
        if not all(map(_is_count, [start, *_rows(weights, None, "mixture")])):
            raise malformed("mixture")
        if len(weights) != sources:
            raise StateError(
                f"The state has weights for {len(weights)} sources, but lists {sources}. "
                "torch.distributed.checkpoint loads only the sources that the present mixture has. Load that "
                "checkpoint into a loader of the saved mixture, and give its state_dict() to this loader "
                'with strict=False. From then on, save json.dumps(state): see "torch.distributed.checkpoint" '
                "in docs/resuming.md."
            )
    for name in ("epoch_size", "run_length"):
        _count(mixture, name)
    _field(mixture, "tails", bool)
    return {**mixture, "weights": phases}, added


def _source(saved: Any) -> SavedSource:
    fingerprint, name = _field(saved, "fingerprint", str), _field(saved, "name", str | None)
    source = SavedSource(name, fingerprint, *(_count(saved, key) for key in SavedSource._fields[2:]))
    if source.lanes > MAX_LANES:
        raise malformed("lanes")
    return source


def _change(saved: Any, sources: int) -> Change:
    epoch, position, trained, by_passes, standings, dropped = _rows(saved, len(Change._fields), _CHANGE)
    if not all(map(_is_count, (epoch, position, trained))) or not isinstance(by_passes, bool):
        raise malformed(_CHANGE)
    width = len(SavedSource._fields)
    readings = [
        Reading(_source(dict(zip(SavedSource._fields, _rows(row, None, _CHANGE)))), _standing(row[width:]))
        for row in _rows(dropped, None, _CHANGE)
    ]
    kept = list(map(_standing, _rows(standings, sources, _CHANGE)))
    return Change(epoch, position, trained, by_passes, kept, readings)


def _standing(saved: Any) -> Standing:
    if not all(map(_is_count, _rows(saved, len(Standing._fields), _CHANGE))):
        raise malformed(_CHANGE)
    return Standing(*saved)


def _rows(value: Any, length: int | None, name: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple) or length not in (None, len(value)):
        raise malformed(name)
    return value


def _field(state: Any, name: str, kind: Any) -> Any:
    value = state.get(name) if isinstance(state, Mapping) else None
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise malformed(name)
    return value


def _count(state: Any, name: str) -> int:
    value: int = _field(state, name, int)
    if not _is_count(value):
        raise malformed(name)
    return value


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value <= MAX_POSITION
