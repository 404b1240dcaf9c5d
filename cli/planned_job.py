"""The job that the options of `streamfmt plan` describe."""

from __future__ import annotations

import json
import warnings
from typing import TYPE_CHECKING, Any, BinaryIO

import click
from click.core import ParameterSource

from streamfmt.errors import StreamfmtWarning

if TYPE_CHECKING:
    from streamfmt.datasets.columnar.grouping import Grouping
    from streamfmt.datasets.mixture import Mixture
    from streamfmt.datasets.planning import PlannedEpoch
    from streamfmt.datasets.states.saved import SavedState
    from streamfmt.order.order import Order
    from streamfmt.order.steps import Place

# A model's checkpoint, given by mistake, is refused without being read.
_LARGEST_STATE = 64 << 20


def planned_job(given: dict[str, Any]) -> PlannedEpoch:
    """Return the job, and warn as the mixture and the loader would."""
    from streamfmt.datasets.columnar.grouping import find_groups
    from streamfmt.datasets.large_shards import large_shards
    from streamfmt.datasets.pipeline.job import ShuffleOptions
    from streamfmt.datasets.planning import PlannedEpoch
    from streamfmt.datasets.tokenizers import mixed_tokenizers
    from streamfmt.order.steps import Place

    saved = None if given["state"] is None else _read_state(given["state"])
    mixture = _mixture(given, saved)
    _warn(*mixed_tokenizers(mixture))
    options = [given[name] for name in ("group_by", "length", "batch_size", "max_batch_length")]
    grouping = None if options[:2] == [None, None] else find_groups(mixture, *options)
    if saved is None:
        order = ShuffleOptions(given["shuffle"], given["seed"], given["shuffle_blocks"]).order(mixture)
        place = Place(given["epoch"], 0)
    else:
        order, place = _resumed(given, mixture, grouping, saved)
    _warn(*filter(None, [large_shards(order, given["nodes"])]))
    remainder: Any = "short"
    if given["drop_last"]:
        remainder = "drop"
    elif given["pad_last"]:
        remainder = "pad"
    cluster = given["nodes"], given["ranks_per_node"], given["batch_size"]
    return PlannedEpoch(
        mixture, order, *cluster, remainder, *place, groups=grouping.groups if grouping else None
    )


def _read_state(file: BinaryIO) -> SavedState:
    from streamfmt.datasets.states.saved import SavedState

    try:
        state = json.loads(file.read(_LARGEST_STATE))
    except (ValueError, RecursionError):
        raise click.BadParameter(
            f"{file.name} is not JSON. Save the state with json.dump(loader.state_dict(), file).",
            param_hint="--state",
        ) from None
    return SavedState(state)


def _mixture(given: dict[str, Any], saved: SavedState | None) -> Mixture:
    from streamfmt.datasets.mixture import Mixture
    from streamfmt.datasets.packing.views import pack
    from streamfmt.datasets.view import View
    from streamfmt.foreign import open_table
    from streamfmt.order.recipe import Recipe
    from streamfmt.storage.executors import in_parallel
    from streamfmt.storage.opening import open_stores

    stores = open_stores(given["sources"], given["storage_options"], given["retry_seconds"])
    tables = in_parallel(lambda store: open_table(store, given["columns"], version=given["version"]), stores)
    views = list(map(View.of, tables))
    if given["seq_len"]:
        column = given["pack_column"] or "tokens"
        rule = {"whole": given["whole"], "overflow": given["overflow"] or "split"}
        views = [pack(view, given["seq_len"], column, not given["keep_end"], **rule) for view in views]
    weights, epoch_size, run_length = given["weights"], given["epoch_size"], given["run_length"]
    plain = weights is None and epoch_size is None and run_length == 1
    if saved is not None and saved.mixture is not None:
        if plain and [view.fingerprint for view in views] == [source.fingerprint for source in saved.sources]:
            return Mixture(views, saved.recipe)
    elif plain and len(views) == 1:
        return Mixture(views)
    names = [store.url for store in stores]
    return Mixture(views, Recipe(list(map(len, views)), weights, epoch_size, run_length, names))


def _resumed(
    given: dict[str, Any], mixture: Mixture, grouping: Grouping | None, saved: SavedState
) -> tuple[Order, Place]:
    """Return the order that a loader has after the state with strict=False, and the place to show."""
    from streamfmt.datasets.states.resuming import check_groups, narrow_sources, resume
    from streamfmt.order.steps import Place

    if saved.queues and grouping is None:
        words = ("--group-by {}", "--length {} --max-batch-length N")
        missing = " ".join(word.format(key) for word, key in zip(words, saved.grouping) if key is not None)
        raise click.UsageError(f"The state was saved inside an epoch with groups. Give {missing}.")
    for name, value in saved.shuffling._asdict().items():
        if is_given(name) and given[name] != value:
            raise click.UsageError(
                f"The state was saved with {name}={value}, which cannot change. Leave that option out."
            )
    order, position, notes = resume(mixture, saved, strict=False)
    _warn(*notes, *narrow_sources(mixture, order, given["nodes"]))
    ended = 0 < position == order.length and not saved.queues
    next_epoch = saved.epoch + 1 if ended else saved.epoch
    epoch = given["epoch"] if is_given("epoch") else next_epoch
    if saved.queues and epoch == saved.epoch:
        check_groups(grouping, saved, order)
        return order, Place(epoch, saved.delivered, saved.queues)
    position = position if epoch == saved.epoch else order.timeline.start(epoch)
    order.timeline.check(epoch, position)
    return order, Place(epoch, position)


def is_given(name: str) -> bool:
    """Return whether the user gave this option, even if with its default value."""
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


def _warn(*notes: str) -> None:
    for note in notes:
        warnings.warn(note, StreamfmtWarning, stacklevel=2)
