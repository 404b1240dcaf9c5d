"""Makes zipped and renamed views, or says why some datasets do not belong together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamfmt.datasets.base import fetch
from streamfmt.datasets.columnar.zipped import Origin, ZippedTable
from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.projection import renamed_functions
from streamfmt.datasets.view import Transform, View
from streamfmt.errors import ColumnError, OptionError
from streamfmt.format.rows import Key
from streamfmt.order.lanes import Layout
from streamfmt.order.permutation import Ints
from streamfmt.reading import check_columns

#: In the metadata of a computed dataset: the fingerprint of the view that it was computed from.
COMPUTED_FROM = "computed_from"

_ROWS_AT_A_TIME = 1 << 20

#: For each of a view's columns that is kept, its name in the new view.
Names = dict[Key, Key]


def zip_views(first: View, second: View) -> View:
    """Return the samples of both, joined, with the first's order and fingerprint."""
    views = [first, second]
    _check_pair(first, second)
    origins = {key: Origin(side, key) for side, view in enumerate(views) for key in _stored_keys(view)}
    # A column that is read wins over one that `columns=` left out.
    read = {key: Origin(side, key) for side, view in enumerate(views) for key in view.table.schema.keys}
    names: list[Names] = [{key: key for key in read if read[key].side == side} for side in range(len(views))]
    whole_samples = any(view.final_schema is None for view in views)
    if whole_samples:
        # Each side's functions need all of its columns, even one that the other side replaces.
        for key in first.table.schema.columns.keys() - names[0].keys():
            names[0][key] = _unused(f"{key} (replaced)", origins)
            read[names[0][key]] = origins[names[0][key]] = Origin(0, key)
    by_index = any(view.getitem is not None for view in views)
    table = ZippedTable(views, origins | read, [] if by_index else read)
    zipped = View(table, table.selection, first.fingerprint)
    if by_index:
        return replace(zipped, getitem=_JoinedByIndex(table.layout, [Mixture([view]) for view in views]))
    decoders = {
        new_names[key]: view.decoding[key]
        for view, new_names in zip(views, names)
        for key in view.decoding.keys() & new_names
    }
    zipped = replace(zipped, decoders=decoders, open_images=_opens_images(views, names))
    if whole_samples:
        joined = _Joined(
            [
                _Side(view.schema.form, new_names, view.table.schema.keys, view.functions)
                for view, new_names in zip(views, names)
            ]
        )
        return (
            replace(zipped, maps=(joined,))
            if first.maps or second.maps
            else replace(zipped, transform=joined)
        )
    return replace(zipped, maps=(*renamed_functions(first.functions, names[0]), *second.functions))


def rename(view: View, mapping: Any) -> View:
    """Return the same samples, with other names for some columns."""
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping.values()):
        raise OptionError(
            f'rename({mapping!r:.60}) is not allowed. Give old names and new ones: {{"cls": "label"}}.'
        )
    mapping = {old: str(new) for old, new in mapping.items()}
    if not mapping or not view.table.block_rows.any():
        return view
    if view.final_schema is None:
        return replace(view, maps=(*view.maps, _Renamed(mapping)))
    if view.schema.form != "dict":
        raise ColumnError(
            f"The samples of {view.table.url} are not dicts, so rename has no names. Make them so with map."
        )
    names = _new_names(view.schema.keys, mapping, view.table.url)
    unread = {key: key for key in _stored_keys(view) if key not in names}
    origins = {new: Origin(0, old) for old, new in (unread | names).items()}
    return replace(
        view,
        table=ZippedTable([View.of(view.table)], origins, names.values()),
        decoders={names[key]: decoder for key, decoder in view.decoding.items()},
        transform=None,
        maps=renamed_functions(view.functions, names),
    )


def _new_names(keys: Sequence[Key], mapping: Mapping[Key, str], where: str) -> Names:
    check_columns(mapping, keys, where)
    names: Names = {key: mapping.get(key, key) for key in keys}
    for old, new in mapping.items():
        if twins := [key for key in names if names[key] == new and key != old]:
            raise ColumnError(
                f"The columns {old!r} and {twins[0]!r} would both be named {new!r}. Rename the other too, "
                "or leave it out with columns=."
            )
    return names


def _stored_keys(view: View) -> list[Key]:
    """Return the keys of all the columns of a view's table, whether it reads them or not."""
    return view.table.with_columns(None).schema.keys


def _unused(name: str, taken: Mapping[Key, Origin]) -> str:
    while name in taken:
        name += "'"
    return name


def _opens_images(views: Sequence[View], names: Sequence[Names]) -> bool:
    choices = {
        view.open_images
        for view, new_names in zip(views, names)
        for key in new_names.keys() - view.decoding.keys()
        if any(kind.kind == "image" for kind in view.table.value_types(key))
    }
    if len(choices) > 1:
        raise OptionError(
            "Both datasets have images, but only one has decode=False. Give it to both, or to neither."
        )
    return choices.pop() if choices else all(view.open_images for view in views)


def _check_pair(first: View, second: View) -> None:
    urls = f"{first.table.url} and {second.table.url}"
    if len(first) != len(second):
        raise OptionError(
            f"Cannot zip {urls}: one has {len(first):,} samples, and the other {len(second):,}. Zip datasets "
            "of one length, and take views of the result."
        )
    for view in (first, second):
        form = view.table.schema.form
        if form == "mixed" or (form != "dict" and view.final_schema is not None):
            raise ColumnError(
                f"Cannot zip {urls}: the samples of {view.table.url} are not all dicts. "
                + ("Name their columns with columns=." if form == "mixed" else "Make them so with map.")
            )
    computed = [view for view in (second, first) if _is_computed(view)]
    if computed and not _are_aligned(first, second):
        raise OptionError(
            f"Cannot zip {urls}: {computed[0].table.url} was computed from other samples, or from these in "
            "another order, so the rows would not belong together. Zip all of it with the same version and "
            "view that compute was called on, and take views of the result; or compute it again."
        )


def _is_computed(view: View) -> bool:
    """Tell whether all of a view's columns were computed from other data."""
    if isinstance(view.table, ZippedTable):
        return all(_is_computed(side.view) for side in view.table.sides)
    return view.table.noun == "Sample" and isinstance(view.table.metadata.get(COMPUTED_FROM), str)


def _are_aligned(first: View, second: View) -> bool:
    """Tell whether each pair of samples stems from one sample of some dataset or view."""
    whole = second.fingerprint == second.table.fingerprint and not isinstance(second.table, ZippedTable)
    if whole and second.table.metadata.get(COMPUTED_FROM) == first.fingerprint:
        return True
    for start in range(0, len(first), _ROWS_AT_A_TIME):
        indices = np.arange(start, min(start + _ROWS_AT_A_TIME, len(first)))
        theirs = list(_ancestors(second, indices))
        if not any(
            name == other and np.array_equal(rows, other_rows)
            for name, rows in _ancestors(first, indices)
            for other, other_rows in theirs
        ):
            return False
    return True


def _ancestors(view: View, indices: Ints) -> Iterator[tuple[str, Ints]]:
    """Yield the fingerprint of each dataset or view that these samples stem from, and their indices in it."""
    table, rows = view.table, view.selection.take(indices)
    yield view.fingerprint, indices
    if isinstance(table, ZippedTable):
        for side in table.sides:
            yield from _ancestors(side.view, table.layout.indices_at(rows))
    elif table.noun == "Sample":  # a packed sequence is no row of its dataset
        yield table.fingerprint, rows
        if _is_computed(view):
            yield table.metadata[COMPUTED_FROM], rows


@dataclass(frozen=True)
class _Renamed:
    """Renames the columns of a sample that a function has made."""

    mapping: Mapping[Key, str]

    def __call__(self, sample: Any) -> dict[Key, Any]:
        names = _new_names(list(_as_dict(sample, "rename")), self.mapping, "it")
        return {names[key]: value for key, value in sample.items()}


@dataclass(frozen=True)
class _Side:
    """Makes one side's sample, of a sample that has the columns of both."""

    form: str
    names: Names
    keys: Sequence[Key]
    functions: Sequence[Transform]

    def __call__(self, both: Mapping[Key, Any]) -> Any:
        fields = {key: both[self.names[key]] for key in self.keys if self.names[key] in both}
        sample: Any = fields
        if self.form == "tuple":
            sample = tuple(fields.values())
        elif self.form != "dict":
            sample = fields[None]
        for function in self.functions:
            sample = function(sample)
        return sample


@dataclass(frozen=True)
class _Joined:
    """Puts each side's columns through that side's functions, and joins the results."""

    sides: Sequence[_Side]

    def __call__(self, both: Mapping[Key, Any]) -> dict[Key, Any]:
        return _join([side(both) for side in self.sides])


@dataclass(frozen=True)
class _JoinedByIndex:
    """Joins the samples of views that only give them by index, as a subclass with `__getitem__` does."""

    layout: Layout
    sides: Sequence[Mixture]

    def __call__(self, row: int) -> dict[Key, Any]:
        indices = self.layout.indices_at(np.array([row]))
        return _join([fetch(side, np.zeros_like(indices), indices)[0] for side in self.sides])


def _join(samples: Sequence[Any]) -> dict[Key, Any]:
    return {key: value for sample in samples for key, value in _as_dict(sample, "zip").items()}


def _as_dict(sample: Any, use: str) -> Mapping[Key, Any]:
    if not isinstance(sample, Mapping):
        raise ColumnError(
            f"{use} needs samples that are dicts, and a function has made a {type(sample).__name__} of this "
            f"one. Return a dict, or {use} first and then map."
        )
    return sample
