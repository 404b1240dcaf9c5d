"""`optimize` and its machinery: workers encode inputs into parts, and store bundles of them as chunks."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamfmt.writing.optimize.api import Report, optimize

__all__ = ["Report", "optimize"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that a worker starts without the main process's modules.
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
