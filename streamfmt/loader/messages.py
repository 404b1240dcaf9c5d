"""What a reader hands to the training process: some batches, and what it counted while making them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from streamfmt.datasets.pipeline.batch import BatchColumns


@dataclass
class BatchMessage:
    """The next batches of one reader."""

    batches: BatchColumns | list[Any]
    #: The error of each sample that was skipped. A message with any holds only one batch.
    skipped: list[str] = field(default_factory=list)
    #: What to add to the loader's stats.
    counts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(int))
    #: Why a cache could not keep something, by its folder.
    cache_problems: dict[str, str] = field(default_factory=dict)

    def unpack(self, pin: bool) -> list[Any]:
        """Turn the batches into what the trainer gets, in place, and return them."""
        if isinstance(self.batches, BatchColumns):
            self.batches = self.batches.batches()
        if pin:
            from torch.utils.data._utils.pin_memory import pin_memory

            self.batches = [pin_memory(batch) for batch in self.batches]
        return self.batches
