"""Progress bars."""

from __future__ import annotations

from typing import Any

from tqdm import tqdm


def progress_bar(label: str, total: int, unit: str = "B") -> Any:
    """Return a bar that shows only with a label, on a terminal, and if the work takes a while."""
    hidden = None if label else True
    return tqdm(desc=label, total=total, unit=unit, unit_scale=True, delay=1, leave=False, disable=hidden)
