"""Reads and writes what a loader's state says of its sources and their mixture.

torch.distributed.checkpoint fails on a key that a checkpoint lacks, but stores a list of plain values whole.
So the sources' names and the last change get no keys. They follow the phases in the mixture's "weights".
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.pipeline.job import ShuffleOptions
from streamfmt.errors import OptionError, StateError
from streamfmt.lazy import cached_property
from streamfmt.order.lanes import MAX_LANES
from streamfmt.order.order import ORDER_VERSION, Order
from streamfmt.order.recipe import Recipe
from streamfmt.order.timeline import Change, SourceProgress, Timeline
from streamfmt.order.weights import MAX_POSITION

#: The order version of a state saved inside a grouped epoch. It keeps a loader without groups from resuming.
GROUPED_ORDER_VERSION = 2

_NAMES, _CHANGE = "names", "change"
_MIXTURE_KEYS = ("weights", "epoch_size", "run_length", "tails")


class SavedSource(NamedTuple):
    """What a state knows of a source, apart from how far it has been read."""

    name: str | None
    fingerprint: str
    version: int
    samples: int
    lanes: int


class SavedProgress(NamedTuple):
    """A source of a state, and how far it has been read."""

    source: SavedSource
    progress: SourceProgress


class SavedState:
    """A loader's state, checked for its form but not yet against any data."""

    def __init__(self, state: Any) -> None:
        if isinstance(state, str | bytes):
            raise StateError("This is text, not a StreamingDataLoader's state. Give json.loads(text).")
        version = _field(state, "order_version", int)
        if version not in (ORDER_VERSION, GROUPED_ORDER_VERSION):
            raise StateError(
                f"The state has order_version={version}, but this release has {ORDER_VERSION}. "
                "Upgrade streamfmt."
            )
        self.shuffling = ShuffleOptions(
            *(_field(state, name, type(default)) for name, default in ShuffleOptions()._asdict().items())
        )
        self.epoch, self.position = _count(state, "epoch"), _count(state, "position")
        #: Inside a grouped epoch: its `group_by`, `length` and fingerprint, and each group's delivered
        #: samples and next position. `position` is then the furthest: nothing may change before it.
        self.grouping, self.queues = _groups(state.get("groups"))
        if version == GROUPED_ORDER_VERSION and not self.queues:
            raise StateError(
                "The state was saved inside an epoch with group_by or length, but its groups are missing. "
                "torch.distributed.checkpoint loads them only into a loader that has groups. Give this one "
                "the same option as then; groups can be switched off between epochs."
            )
        self.delivered = self.position
        if self.queues:
            self.position = max(position for _, position in self.queues)
        sources = _field(state, "sources", list)
        #: As `Recipe.describe` gave it, or None for one dataset.
        self.mixture: dict[str, Any] | None = None
        added: dict[str, Any] = {}
        if state.get("mixture") is not None:
            self.mixture, added = _split_mixture(state["mixture"], len(sources))
        if not sources or (self.mixture is None and len(sources) > 1):
            raise malformed("mixture" if sources else "sources")
        names = _list(added.get(_NAMES, [None] * len(sources)), len(sources), "list of names")
        self.sources = [
            _source({**source, "name": name} if isinstance(source, Mapping) else None)
            for source, name in zip(sources, names)
        ]
        self.change = self._read_change(added[_CHANGE]) if _CHANGE in added else None
        epoch, position, trained = self.change[:3] if self.change else (0, 0, 0)
        if (self.epoch, self.position) < (epoch, position) or self.delivered > self.position:
            raise malformed("epoch or position")
        length = self.sources[0].samples if self.mixture is None else self.mixture["epoch_size"]
        #: The samples since the start of training, which a schedule's keys count.
        self.trained: int = trained + (self.epoch - epoch) * length + self.position - position

    @cached_property
    def recipe(self) -> Recipe:
        """The recipe of the mixture that saved the state. One dataset counts as a mixture of one."""
        if self.mixture is None:
            return Recipe([self.sources[0].samples])
        return self._recipe(self.mixture, self.change)

    @cached_property
    def timeline(self) -> Timeline:
        """The draws of the mixture that saved the state."""
        if self.position > self.recipe.length or self.trained > MAX_POSITION:
            raise malformed("epoch or position")
        return self._timeline(self.recipe, self.change)

    def progress(self) -> list[SavedProgress]:
        """Return how far each source had been read: first the mixture's sources, then any dropped ones."""
        entries = list(map(SavedProgress, self.sources, self.timeline.progress(self.epoch, self.position)))
        for source, so_far in self.change.dropped if self.change else ():
            if self.change and self.epoch > self.change.epoch:
                so_far = SourceProgress(so_far.number, so_far.draws if self.shuffling.shuffle else 0)
            entries.append(SavedProgress(source, so_far))
        return entries

    def _recipe(self, mixture: Mapping[str, Any], change: Change | None) -> Recipe:
        each_once = bool(change and change.by_passes) and len(mixture["weights"]) == 1
        try:
            return Recipe.described([source.samples for source in self.sources], mixture, each_once=each_once)
        except OptionError as error:
            raise malformed("mixture") from error

    def _timeline(self, recipe: Recipe, change: Change | None) -> Timeline:
        if change is not None and change.position > recipe.length:
            raise malformed(_CHANGE)
        return Timeline(recipe, self.shuffling.shuffle, change)

    def _read_change(self, saved: Any) -> Change:
        *counts, by_passes, kept_progress, dropped, earlier = _list(saved, len(Change._fields), _CHANGE)
        if not all(map(_is_count, counts)) or not isinstance(by_passes, bool):
            raise malformed(_CHANGE)
        width, timeline = len(SavedSource._fields), None
        entries = [
            SavedProgress(
                _source(dict(zip(SavedSource._fields, _list(row, None, _CHANGE)))),
                _source_progress(row[width:]),
            )
            for row in _list(dropped, None, _CHANGE)
        ]
        if earlier is not None:
            *values, earlier_change = _list(earlier, len(_MIXTURE_KEYS) + 1, _CHANGE)
            mixture, _ = _split_mixture(dict(zip(_MIXTURE_KEYS, values)), len(self.sources))
            change = None if earlier_change is None else self._read_change(earlier_change)
            timeline = self._timeline(self._recipe(mixture, change), change)
        kept = list(map(_source_progress, _list(kept_progress, len(self.sources), _CHANGE)))
        return Change(counts[0], counts[1], counts[2], by_passes, kept, entries, timeline)


def describe_mixture(mixture: Mixture, order: Order) -> dict[str, Any] | None:
    """Return the "mixture" of a state."""
    if mixture.recipe is None:
        return None
    described = mixture.recipe.describe()
    if mixture.names:
        described["weights"].append([_NAMES, list(mixture.names)])
    if change := order.timeline.change:
        described["weights"].append([_CHANGE, _describe_change(change)])
    return described


def _describe_change(change: Change) -> list[Any]:
    dropped, earlier = [[*source, *so_far] for source, so_far in change.dropped], None
    if timeline := change.earlier:
        mixture = timeline.recipe.describe()
        earlier = [
            *(mixture[key] for key in _MIXTURE_KEYS),
            timeline.change and _describe_change(timeline.change),
        ]
    return [*change[:4], list(map(list, change.sources)), dropped, earlier]


def malformed(name: str) -> StateError:
    """Return the error for a part of a state that `state_dict` cannot have written."""
    return StateError(
        f"This is not a StreamingDataLoader's state: its {name} is missing or malformed. "
        "Load what state_dict() returned, unchanged."
    )


def _split_mixture(mixture: Any, sources: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a saved mixture with only its phases in "weights", and the other entries by name."""
    entries = [_list(entry, 2, "mixture") for entry in _field(mixture, "weights", list)]
    added = {key: value for key, value in entries if key in (_NAMES, _CHANGE)}
    phases = [entry for entry in entries if entry[0] not in (_NAMES, _CHANGE)]
    for start, weights in phases:
        if not all(map(_is_count, [start, *_list(weights, None, "mixture")])):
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


def _groups(saved: Any) -> tuple[Sequence[Any], tuple[tuple[int, int], ...]]:
    """Return the three values that say what the groups are, and each group's two numbers."""
    if saved is None:
        return (), ()
    numbers = _list(saved, None, "groups")[3:]
    if len(saved) < 3 or len(numbers) % 2 or not all(map(_is_count, numbers)):
        raise malformed("groups")
    return saved[:3], tuple(zip(numbers[::2], numbers[1::2]))


def _source_progress(saved: Any) -> SourceProgress:
    if not all(map(_is_count, _list(saved, len(SourceProgress._fields), _CHANGE))):
        raise malformed(_CHANGE)
    return SourceProgress(*saved)


def _list(value: Any, length: int | None, name: str) -> Sequence[Any]:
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
