"""Gives our samples the form that TRL's SFTTrainer and DPOTrainer give those of a Hugging Face dataset."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import datasets  # type: ignore[import-untyped]
import numpy as np
import torch

from streamfmt.datasets.base import SampleSequence, address, fetch
from streamfmt.datasets.packing.table import MASK, POSITIONS
from streamfmt.errors import ColumnError, OptionError
from streamfmt.integrations._causal_lm import LOSS_MASKS, TOKEN_COLUMNS, read_tokens

_PER_TOKEN = (*TOKEN_COLUMNS, "labels", MASK, *LOSS_MASKS)
_ARRAYS = (np.ndarray, torch.Tensor)
_PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")

# The sample that TRL's lazy preparation is to read next on this thread.
_current = threading.local()


class StandIn(datasets.Dataset):  # type: ignore[misc]
    """Passes TRL's check of a dataset's type, and shows the first sample, by which it judges the layout."""

    def __init__(self, dataset: SampleSequence) -> None:
        self.real, self._first = dataset, _first_sample(dataset)
        super().__init__(datasets.Dataset.from_dict({name: [0] for name in self._first}).data)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        yield self._first


def _check_arguments(args: Any) -> None:
    """Refuse the options of TRL that rewrite a whole dataset."""
    if getattr(args, "packing", False) or getattr(args, "eval_packing", False):
        raise OptionError(
            "TRL cannot pack a streamfmt dataset. Set packing=False, and give the trainer "
            f"dataset.pack({args.max_length or 4096}, whole=True) of tokenized samples."
        )
    if getattr(args, "precompute_ref_log_probs", False):
        raise OptionError(
            "TRL cannot add the reference model's log-probabilities to a streamfmt dataset. Set "
            "precompute_ref_log_probs=False."
        )


def _check_layout(sample: Mapping[str, Any], for_sft: bool) -> None:
    """Refuse the other trainer's data, on which TRL would raise a bare KeyError once training has begun."""
    if not for_sft and not {"chosen", "rejected"} <= sample.keys():
        raise ColumnError(
            f"DPOTrainer needs the columns 'chosen' and 'rejected', and a sample has {list(sample)!r:.200}. "
            "Convert a file of preference pairs without --tokenize, or rename its columns."
        )
    if for_sft and "prompt" in sample and "completion" not in sample:
        raise ColumnError(
            f"SFTTrainer needs a 'completion' beside a 'prompt', and a sample has {list(sample)!r:.200}. "
            "Rename the answer's column to 'completion', or leave 'prompt' out with columns=."
        )


def prepared(dataset: Any, prepare: Callable[[Any, Any], Any], args: Any, *, for_sft: bool) -> Any:
    """Return a view whose samples are as TRL's preparation would leave them.

    It has the same length, so TRL must not filter. `prepare(dataset, args)` is the trainer's own method.
    """
    _check_arguments(args)
    first, pipeline = _first_sample(dataset), None
    if not any(isinstance(first.get(name), list) for name in (TOKEN_COLUMNS if for_sft else _PAIR_COLUMNS)):
        _check_layout(first, for_sft)
        unfiltered = copy.copy(args)
        unfiltered.max_length, unfiltered.shuffle_dataset = None, False
        _current.sample = first
        pipeline = prepare(datasets.IterableDataset.from_generator(_yield_current_sample), unfiltered)
    return dataset.map(_Preparation(pipeline, _kept_tokens(args) if for_sft else None))


def collate_for_sft(collator: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
    """Return the batch that SFTTrainer's own collator makes of samples of tokens, plain or packed."""
    return collator(list(map(_sft_example, samples)))


def _sft_example(sample: Any) -> dict[str, Any]:
    if isinstance(sample, Mapping) and "seq_lengths" in sample:
        return dict(sample)
    tokens = read_tokens(sample, "A sample")
    example = {"input_ids": tokens.ids.tolist(), "labels": tokens.labels.tolist()}
    if tokens.packed:
        starts = np.flatnonzero(tokens.positions[1:] == 0) + 1
        example["seq_lengths"] = np.diff([0, *starts, len(tokens.ids)]).tolist()
    return example


class _Preparation:
    """Prepares one sample: by TRL's lazy pipeline if it is not tokenized yet, and then cut to length."""

    def __init__(self, pipeline: Any, kept: slice | None) -> None:
        """`kept` is the tokens to keep. It is None for DPO, whose collator cuts them and needs lists."""
        self._pipeline, self._kept = pipeline, kept

    def __call__(self, sample: Any) -> Any:
        if self._pipeline is not None:
            _current.sample = _with_lists(sample)
            # Unlike plain iteration, `iter` does not share the samples among a loader's workers.
            sample = {name: values[0] for name, values in next(self._pipeline.iter(1)).items()}
        if self._kept is None:
            return _with_lists(sample)
        if POSITIONS in sample or "seq_lengths" in sample:  # as in TRL, a packed sequence is not cut
            return sample
        cut = (name for name in _PER_TOKEN if isinstance(sample.get(name), (list, *_ARRAYS)))
        return {**sample, **{name: sample[name][self._kept] for name in cut}}


def _yield_current_sample() -> Iterator[dict[str, Any]]:
    yield _current.sample


def _kept_tokens(args: Any) -> slice:
    if args.max_length is not None and getattr(args, "truncation_mode", None) == "keep_end":
        return slice(-args.max_length, None)
    return slice(args.max_length)


def _first_sample(dataset: Any) -> dict[str, Any]:
    if not len(dataset):
        raise OptionError("The dataset has no samples. Give the trainer one that has some.")
    # Not by indexing, which on a mixture warns that a stock sampler would misread it.
    (sample,) = fetch(dataset._mixture, *address(dataset._mixture, np.zeros(1, np.int64)))
    if not isinstance(sample, Mapping):
        raise ColumnError(
            f"TRL needs samples with named columns, and the first is a {type(sample).__name__}. "
            "Make dicts of them with dataset.map(fn)."
        )
    return _with_lists(sample)


def _with_lists(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Return a sample with lists for arrays, since TRL joins sequences with +."""
    return {name: value.tolist() if isinstance(value, _ARRAYS) else value for name, value in sample.items()}
