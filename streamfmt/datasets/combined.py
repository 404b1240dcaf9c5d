"""CombinedStreamingDataset: datasets mixed by weight."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from streamfmt.datasets.base import SampleSequence, address, check_index, check_indices, fetch
from streamfmt.datasets.column_map import check_transform
from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.nesting import flatten
from streamfmt.datasets.states.unseen import unseen
from streamfmt.datasets.streaming import StreamingDataset, _dataset
from streamfmt.datasets.tokenizers import mixed_tokenizers
from streamfmt.datasets.view import Transform
from streamfmt.errors import ColumnError, OptionError, StreamfmtWarning
from streamfmt.keywords import LOADER_KEYWORDS, explain_keywords
from streamfmt.options import check_choice, check_int, suggest
from streamfmt.order.recipe import Recipe

Weights = Sequence[float] | Mapping[str, float]
Pair = tuple[int | str, int]

_NOT_SETTABLE = {
    "transform": "Use mix.map(fn).",
    "weights": "Give a schedule, or make a new mixture and load the loader's state with strict=False.",
    "epoch_size": "Make a new mixture.",
}
_KEYWORD_ADVICE = {
    **LOADER_KEYWORDS,
    "transform": _NOT_SETTABLE["transform"],
    "iterate_over_all": 'Give epoch_size="all_exhausted" or "first_exhausted".',
    "batching_method": "For one source in each step, give run_length=batch_size * world_size.",
}


class CombinedStreamingDataset(SampleSequence):
    """Datasets interleaved by weight. The shares are exact in every part of training, not left to chance.

    >>> mix = sf.CombinedStreamingDataset({"web": web, "code": code}, weights={"web": 0.7, "code": 0.3})

    Args:
        datasets: StreamingDatasets, their views or other mixtures, in a list or by name. An inner mixture's
            sources become this one's: their weights multiply, and their names join with "/".
        weights: One for each source, or a schedule of these by samples since the start of training.
            Without weights, an epoch holds every sample once.
        epoch_size: A number of samples, "first_exhausted" or "all_exhausted". By default, the summed
            lengths of the sources with weight.
        run_length: Draw this many samples from one source at a time.
        source_key: Add each sample's source, by name or number, under this key.
    """

    @explain_keywords(_KEYWORD_ADVICE)
    def __init__(
        self,
        datasets: Iterable[SampleSequence] | Mapping[str, SampleSequence],
        weights: Weights | Mapping[int, Weights | None] | None = None,
        epoch_size: int | str | None = None,
        *,
        run_length: int = 1,
        source_key: str | None = None,
    ) -> None:
        if type(self).__getitem__ is not CombinedStreamingDataset.__getitem__:
            raise OptionError("The loader would bypass a mixture's own __getitem__. Use mix.map(fn) instead.")
        names, sources = _check_sources(datasets)
        views, names, weights = flatten(
            sources, names, _weights_as_lists(weights, names), run_length, source_key
        )
        recipe = Recipe(list(map(len, views)), weights, epoch_size, run_length, names)
        self._mixture = Mixture(views, recipe, names, source_key)
        self._warned = False
        if source_key is not None:
            _check_source_key(self._mixture, source_key)
        for note in mixed_tokenizers(self._mixture):
            warnings.warn(note, StreamfmtWarning, stacklevel=3)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} of {len(self._mixture.views)} sources, {len(self):,} samples an epoch>"
        )

    def __getitem__(self, index: int | Pair) -> Any:
        """Return a sample of the unshuffled epoch, or that of a (source, index) pair from `indices_at`."""
        if isinstance(index, slice):
            _refuse("a slice")
        if _is_pair(index):
            return _fetch_pairs(self._mixture, [index])[0]
        position = check_index(index, len(self))
        self._warn_of_indexing()
        return fetch(self._mixture, *address(self._mixture, position))[0]

    def __getitems__(self, indices: Iterable[int] | Sequence[Pair]) -> list[Any]:
        """Return many samples at once: of the unshuffled epoch, or those of a list of pairs."""
        if isinstance(indices, list | tuple) and all(map(_is_pair, indices)):
            return _fetch_pairs(self._mixture, indices)
        self._warn_of_indexing()
        return fetch(self._mixture, *address(self._mixture, check_indices(indices, len(self))))

    def map(self, fn: Transform | Mapping[Any, Transform]) -> CombinedStreamingDataset:
        """Return the same mixture, whose samples go through `fn`, or some columns through a dict's."""
        schema = None if self._mixture.transformed else self._mixture.schema
        function = check_transform("fn", fn, schema, optional=False)
        mapped = object.__new__(type(self))
        vars(mapped).update(vars(self), _mixture=replace(self._mixture, maps=(*self._mixture.maps, function)))
        return mapped

    def unseen(self, state: Mapping[str, Any]) -> dict[str, StreamingDataset] | list[StreamingDataset]:
        """Return what each source's present pass has not delivered before a loader's state.

        The views come by name if the sources have names, and else in a list. See `StreamingDataset.unseen`.
        """
        names, sources = self._mixture.names, list(map(_dataset, unseen(self._mixture, state)))
        return dict(zip(names, sources)) if names else sources

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("select", "split", "filter", "pack", "zip", "rename", "balance"):
            _refuse(name)
        if name in ("column", "lengths", "indices", "to_arrow", "save", "compute"):
            raise _NoSuchView(
                f"A mixture has no {name}: each epoch holds other samples. Apply it to each source."
            )
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may keep its own arguments under these names.
        if type(self) is CombinedStreamingDataset and name in _NOT_SETTABLE:
            raise OptionError(f"Setting a mixture's {name} would have no effect. {_NOT_SETTABLE[name]}")
        super().__setattr__(name, value)

    def _warn_of_indexing(self) -> None:
        recipe = self._mixture.recipe
        if not self._warned and recipe is not None and not recipe.covers_all:
            self._warned = True
            warnings.warn(
                "Indexing this mixture always gives its one unshuffled epoch, so a stock sampler would never "
                "reach the rest of a down-sampled source, nor follow a schedule. "
                "Train with streamfmt.StreamingDataLoader.",
                StreamfmtWarning,
                stacklevel=3,
            )


class _NoSuchView(OptionError, AttributeError):
    """Raised for a method that only a single dataset has. As an AttributeError, it suits `hasattr`."""


def _refuse(view: str) -> NoReturn:
    raise _NoSuchView(
        f"A mixture cannot take {view}: each epoch holds other samples. Apply it to each source and mix the "
        "results, or shorten the epoch with epoch_size."
    )


def _is_pair(index: object) -> bool:
    return isinstance(index, tuple) and len(index) == 2


def _fetch_pairs(mixture: Mixture, pairs: Sequence[Any]) -> list[Any]:
    sources = [_source_number(mixture, label) for label, _ in pairs]
    indices = [
        check_index(index, len(mixture.views[source]))[0] for source, (_, index) in zip(sources, pairs)
    ]
    return fetch(mixture, np.array(sources), np.array(indices))


def _source_number(mixture: Mixture, label: Any) -> int:
    names = list(mixture.names or ())
    if not names or not isinstance(label, str):
        return check_int("source", label, 0, len(mixture.views) - 1)
    return names.index(check_choice("source", label, names))


def _check_sources(datasets: Any) -> tuple[list[str] | None, list[Mixture]]:
    """Return the names of the datasets, if they came in a dict, and what each of them reads."""
    if isinstance(datasets, SampleSequence | str | Set) or not isinstance(datasets, Iterable):
        raise OptionError(
            f"datasets={datasets!r} is not allowed. Give a list or a dict of StreamingDatasets."
        )
    names = list(datasets) if isinstance(datasets, Mapping) else None
    sources = list(datasets.values() if isinstance(datasets, Mapping) else datasets)
    for name in names or ():
        if not isinstance(name, str):
            raise OptionError(f"The source name {name!r} is not a str. Give names, or a list of datasets.")
    for label, source in zip(names or range(len(sources)), sources):
        if not isinstance(source, SampleSequence):
            raise OptionError(
                f"Source {label!r} is a {type(source).__name__}. Give a StreamingDataset, a view of one, "
                "or a mixture."
            )
        if len(source) != len(source._mixture):
            raise OptionError(
                f"Source {label!r} has its own __len__ ({len(source)}, not {len(source._mixture)}). "
                "Take a view of it, or give weights."
            )
    return names, [source._mixture for source in sources]


def _weights_as_lists(weights: Any, names: list[str] | None) -> Any:
    """Return weights, or a schedule of them, with lists in place of dicts by name."""
    if not isinstance(weights, Mapping):
        return weights
    is_schedule = any(
        phase is None or isinstance(phase, Mapping | list | tuple) for phase in weights.values()
    )
    if is_schedule or not any(isinstance(key, str) for key in weights):
        return {start: _weights_as_lists(phase, names) for start, phase in weights.items()}
    for key in weights:
        if key not in (names or ()):
            known = f"The sources are {names}." if names else "Give the datasets as a dict to name them."
            raise OptionError(
                f"The weights name {key!r}, which is no source.{suggest(key, names or ())} {known}"
            )
    if missing := [name for name in names or () if name not in weights]:
        raise OptionError(f"The source {missing[0]!r} has no weight. Give it one, or 0 to leave it out.")
    return [weights[name] for name in names or ()]


def _check_source_key(mixture: Mixture, key: object) -> None:
    if not isinstance(key, str):
        raise OptionError(f'source_key={key!r} is not allowed. Give a new column\'s name, such as "source".')
    for source, view in enumerate(mixture.views):
        schema, label = view.schema, mixture.label(source)
        if not view.functions and schema.form not in ("dict", "any"):
            raise ColumnError(
                f"source_key needs samples that are dicts. Make them so with map on source {label!r}."
            )
        if not view.functions and key in schema.columns:
            raise ColumnError(f"Source {label!r} already has a column {key!r}. Give another source_key.")
