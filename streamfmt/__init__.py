"""streamfmt: a chunked, compressed, indexed dataset format and streaming loader for PyTorch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from streamfmt.errors import StreamfmtError, StreamfmtWarning

if TYPE_CHECKING:
    from streamfmt.datasets.combined import CombinedStreamingDataset
    from streamfmt.datasets.pipeline.collation import collate
    from streamfmt.datasets.streaming import StreamingDataset
    from streamfmt.format.images import Image
    from streamfmt.format.values import register_codec
    from streamfmt.loader.loader import StreamingDataLoader
    from streamfmt.media.audio import DecodeAudio
    from streamfmt.media.images import DecodeImage
    from streamfmt.media.seekable import Seekable
    from streamfmt.media.video import DecodeVideo
    from streamfmt.writing.merge import merge
    from streamfmt.writing.optimize import optimize
    from streamfmt.writing.skipped import Skipped
    from streamfmt.writing.writer import Writer

__version__ = "0.2.0"

__all__ = [
    "CombinedStreamingDataset",
    "DecodeAudio",
    "DecodeImage",
    "DecodeVideo",
    "Image",
    "Seekable",
    "Skipped",
    "StreamfmtError",
    "StreamfmtWarning",
    "StreamingDataLoader",
    "StreamingDataset",
    "Writer",
    "collate",
    "merge",
    "optimize",
    "register_codec",
]

# Each name is imported on first use, so that writing and the command never pay for torch.
_HOMES = {
    "CombinedStreamingDataset": "datasets.combined",
    "DecodeAudio": "media.audio",
    "DecodeImage": "media.images",
    "DecodeVideo": "media.video",
    "Image": "format.images",
    "Seekable": "media.seekable",
    "Skipped": "writing.skipped",
    "StreamingDataLoader": "loader.loader",
    "StreamingDataset": "datasets.streaming",
    "Writer": "writing.writer",
    "collate": "datasets.pipeline.collation",
    "merge": "writing.merge",
    "optimize": "writing.optimize",
    "register_codec": "format.values",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__", "errors"]
