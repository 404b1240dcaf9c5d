"""The job that the options of `streamfmt plan` describe."""

from __future__ import annotations

import json
import warnings
from typing import TYPE_CHECKING, Any, BinaryIO

import click
from click.core import ParameterSource

from streamfmt.errors import StreamfmtWarning

if TYPE_CHECKING:
    from streamfmt.datasets.blend import Blend
    from streamfmt.datasets.planning import PlannedEpoch
    from streamfmt.datasets.saved import SavedState
    from streamfmt.order.order import Order

# A model's checkpoint, given by mistake, is refused without being read.
_LARGEST_STATE = 64 << 20


def planned_job(given: dict[str, Any]) -> PlannedEpoch:
    """Return the job, and warn as the mixture and the loader would."""
    from streamfmt.datasets.job import Shuffling
    from streamfmt.datasets.large_shards import large_shards
    from streamfmt.datasets.planning import PlannedEpoch
    from streamfmt.datasets.tokenizers import mixed_tokenizers

    saved = None if given["state"] is None else _read_state(given["state"])
    blend = _blend(given, saved)
    _warn(*mixed_tokenizers(blend))
    if saved is None:
        order = Shuffling(given["shuffle"], given["seed"], given["shuffle_blocks"]).order(blend)
        epoch, position = given["epoch"], 0
    else:
        order, epoch, position = _resumed(given, blend, saved)
    _warn(*filter(None, [large_shards(order, given["nodes"])]))
    remainder: Any = "drop" if given["drop_last"] else "pad" if given["pad_last"] else "short"
    cluster = given["nodes"], given["ranks_per_node"], given["batch_size"]
    return PlannedEpoch(blend, order, *cluster, remainder, epoch, position)


def _read_state(file: BinaryIO) -> SavedState:
    from streamfmt.datasets.saved import SavedState

    try:
        state = json.loads(file.read(_LARGEST_STATE))
    except (ValueError, RecursionError):
        raise click.BadParameter(
            f"{file.name} is not JSON. Save the state with json.dump(loader.state_dict(), file).",
            param_hint="--state",
        ) from None
    return SavedState(state)


def _blend(given: dict[str, Any], saved: SavedState | None) -> Blend:
    from streamfmt.datasets.blend import Blend
    from streamfmt.datasets.packing import pack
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
        views = [pack(view, given["seq_len"], column, not given["keep_end"]) for view in views]
    weights, epoch_size, run_length = mixing = [
        given[name] for name in ("weights", "epoch_size", "run_length")
    ]
    plain = mixing == [None, None, 1]
    if saved is not None and saved.mixture is not None:
        if plain and [view.fingerprint for view in views] == [own.fingerprint for own in saved.sources]:
            return Blend(views, saved.recipe)
    elif plain and len(views) == 1:
        return Blend(views)
    names = [store.url for store in stores]
    return Blend(views, Recipe(list(map(len, views)), weights, epoch_size, run_length, names))


def _resumed(given: dict[str, Any], blend: Blend, saved: SavedState) -> tuple[Order, int, int]:
    """Return the order that a loader has after the state with strict=False, and the place to show."""
    from streamfmt.datasets.resuming import narrow_sources, resume

    if saved.queues:
        raise click.UsageError(
            "The state was saved inside an epoch with group_by or length, whose steps this command does not "
            "form. Load it into the loader, and call indices_at; or give a state from an epoch's end."
        )
    for name, value in saved.shuffling._asdict().items():
        if _is_given(name) and given[name] != value:
            raise click.UsageError(
                f"The state was saved with {name}={value}, which cannot change. Leave that option out."
            )
    order, position, notes = resume(blend, saved, strict=False)
    _warn(*notes, *narrow_sources(blend, order, given["nodes"]))
    epoch = given["epoch"] if _is_given("epoch") else saved.epoch + (0 < position == order.length)
    position = position if epoch == saved.epoch else order.timeline.start(epoch)
    order.timeline.check(epoch, position)
    return order, epoch, position


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


def _warn(*notes: str) -> None:
    for note in notes:
        warnings.warn(note, StreamfmtWarning, stacklevel=2)
