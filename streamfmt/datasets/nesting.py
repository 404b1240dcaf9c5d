"""Flattens a mixture whose sources are mixtures: weights multiply, and names join."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from streamfmt.datasets.mixture import Mixture, add_label
from streamfmt.datasets.view import View
from streamfmt.errors import ColumnError, OptionError
from streamfmt.order.recipe import Recipe
from streamfmt.order.weights import parse_count, parse_schedule


class Flattened(NamedTuple):
    """The sources of a mixture, none of which is a mixture, with their names and weights."""

    views: list[View]
    names: list[str] | None
    weights: Any


def flatten(
    sources: Sequence[Mixture], names: list[str] | None, weights: Any, run_length: Any, source_key: str | None
) -> Flattened:
    """Return a mixture's sources, with each inner mixture replaced by the sources that it mixes.

    `weights` is None, a list in the order of `sources`, or a schedule of such lists.
    """
    if all(source.recipe is None for source in sources):
        return Flattened([source.views[0] for source in sources], names, weights)
    labels: Sequence[str | int] = names or range(len(sources))
    views, joined, shares = [], [], []
    for label, source in zip(labels, sources):
        if source.recipe is None:
            views.append(source.views[0])
            joined.append(str(label))
            shares.append([Fraction(1)])
            continue
        _check_inner(label, source.recipe, parse_count("run_length", run_length, 1))
        for number in range(len(source.views)):
            views.append(_inner_view(source, number, label, source_key))
            joined.append(f"{label}/{source.label(number)}")
        shares.append(source.recipe.shares())
    if duplicates := [name for name, count in Counter(joined).items() if count > 1]:
        raise OptionError(
            f"Two sources are called {duplicates[0]!r} once their names are joined. Rename one."
        )
    if weights is not None or any(source.recipe and not source.recipe.each_once for source in sources):
        outer = parse_schedule(weights, list(map(len, sources)), [f"source {label!r}" for label in labels])
        weights = {
            start: [weight * share for weight, inner in zip(phase, shares) for share in inner]
            for start, phase in outer
        }
    named = names or any(source.names for source in sources)
    return Flattened(views, joined if named else None, weights)


def _check_inner(label: str | int, recipe: Recipe, run_length: int) -> None:
    """Refuse what only the outermost mixture can decide."""
    if recipe.epoch_size is not None:
        raise OptionError(
            f"Source {label!r} is a mixture with epoch_size={recipe.epoch_size!r}, but only the outer one "
            "has epochs. Give epoch_size to that, and set the inner one's share with weights."
        )
    if recipe.has_schedule:
        raise OptionError(
            f"Source {label!r} is a mixture with a schedule of weights, but only the outer one counts the "
            "samples of training. List its sources in the outer mixture, and give that the schedule."
        )
    if recipe.run_length != run_length:
        raise OptionError(
            f"Source {label!r} is a mixture with run_length={recipe.run_length}, but the outer one has "
            f"run_length={run_length}. Give both the same."
        )


def _inner_view(inner: Mixture, number: int, label: str | int, outer_key: str | None) -> View:
    """Return a source of an inner mixture, with that mixture's `source_key` and maps added to its own."""
    view, maps = inner.views[number], inner.maps
    if inner.source_key is not None and inner.source_key != outer_key:
        maps = (functools.partial(add_label, key=inner.source_key, label=inner.label(number)), *maps)
    elif inner.source_key is not None and maps:
        raise ColumnError(
            f"Source {label!r} is a mixture whose map gets source_key={outer_key!r}, which the outer one "
            "would overwrite. Give one of them another source_key."
        )
    return replace(view, maps=(*view.maps, *maps))
