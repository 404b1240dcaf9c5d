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
    #: The samples that were skipped. A message with any has one batch.
    skipped: list[str] = field(default_factory=list)
    counts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(int))
    troubles: dict[str, str] = field(default_factory=dict)

    def unpack(self, pin: bool) -> list[Any]:
        """Return the batches as the trainer gets them."""
        self.batches = self.batches.batches() if isinstance(self.batches, BatchColumns) else self.batches
        if pin:
            from torch.utils.data._utils.pin_memory import pin_memory

            self.batches = [pin_memory(batch) for batch in self.batches]
        return self.batches
