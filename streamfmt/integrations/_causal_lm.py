"""Makes the inputs of a causal language model from samples of tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from streamfmt.datasets.packing.table import MASK, POSITIONS, SEGMENTS
from streamfmt.errors import ColumnError, OptionError
from streamfmt.options import check_flag

IGNORED = -100
#: The names under which a sample may have its token ids.
TOKEN_COLUMNS = ("input_ids", "tokens")
#: Columns that are 0 where a token is not to be predicted.
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")

Row = NDArray[np.int64]


class Tokens(NamedTuple):
    """One sample's tokens, without its padding."""

    ids: Row
    labels: Row
    positions: Row
    packed: bool
    #: Its length with the padding.
    width: int


def causal_lm_collate(samples: Sequence[Any], padding_free: bool = False) -> dict[str, torch.Tensor]:
    """Return a batch for a causal language model of transformers, as int64 tensors.

    It has `input_ids` and `labels`, which are unshifted, and -100 at padding. Plain samples are padded on the
    right, and get an `attention_mask`. Packed samples get `position_ids` instead, by which a model that runs
    with `use_cache=False` keeps their documents apart, and no document is trained to predict the next.

    >>> loader = sf.StreamingDataLoader(chats.pack(4096, whole=True), 8, collate_fn=causal_lm_collate)

    Args:
        samples: Arrays of token ids, or dicts with `tokens` or `input_ids`. Without `labels`, every token is
            trained on, except where a `loss_mask` is 0.
        padding_free: Join all samples into one row with `position_ids`, and leave out all padding.
    """
    if not len(samples):
        raise OptionError("causal_lm_collate got no samples. Give it a list of at least one.")
    rows = [read_tokens(sample, f"Sample {number} of the batch") for number, sample in enumerate(samples)]
    by_position = check_flag("padding_free", padding_free) or any(row.packed for row in rows)
    lengths = np.array([len(row.ids) for row in rows])
    if padding_free:
        real = np.ones((1, lengths.sum()), bool)
    else:
        real = np.arange(max(row.width for row in rows)) < lengths[:, None]

    def joined(parts: list[Row], padding: int) -> torch.Tensor:
        array = np.full(real.shape, padding, np.int64)
        array[real] = np.concatenate(parts)
        return torch.from_numpy(array)

    batch = {
        "input_ids": joined([row.ids for row in rows], 0),
        "labels": joined([row.labels for row in rows], IGNORED),
    }
    if by_position:
        batch[POSITIONS] = joined([row.positions for row in rows], 0)
        batch["labels"][batch[POSITIONS] == 0] = IGNORED
    else:
        batch[MASK] = torch.from_numpy(real.astype(np.int64))
    return batch


def read_tokens(sample: Any, name: str) -> Tokens:
    """Return what a model needs of a sample, which errors call `name`."""
    columns = sample if isinstance(sample, Mapping) else {"tokens": sample}
    key = next((key for key in TOKEN_COLUMNS if key in columns), None)
    if key is None:
        raise ColumnError(
            f"{name} has no column 'tokens' or 'input_ids', only {list(columns)!r:.200}. Convert text "
            "with --tokenize, or rename the column of ids. For a stock Trainer, set "
            "remove_unused_columns=False."
        )
    ids = _integers(columns[key], name, key)

    def per_token(other: str, default: Row) -> Row:
        values = default if columns.get(other) is None else _integers(columns[other], name, other)
        if len(values) != len(ids):
            raise ColumnError(
                f"{name} has {len(ids):,} {key} and {len(values):,} {other}. Store one for each token."
            )
        return values

    ones = np.ones_like(ids)
    labels = per_token("labels", ids)
    for mask in LOSS_MASKS:
        labels = np.where(per_token(mask, ones), labels, IGNORED)
    real = (per_token(MASK, ones) != 0) & (per_token(SEGMENTS, ones) != 0)
    positions = per_token(POSITIONS, real.cumsum() - 1)
    return Tokens(ids[real], labels[real], positions[real], POSITIONS in columns, len(ids))


def _integers(value: Any, name: str, key: str) -> Row:
    array = np.asarray(value)
    is_mask = key in LOSS_MASKS and array.dtype.kind == "f"
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub" and not is_mask):
        raise ColumnError(f"{name} has {value!r:.60} as {key!r}. Store a flat list or array of integers.")
    return (array != 0 if is_mask else array).astype(np.int64)
