"""gcsfs, corrected: safe across a fork, and clear about a missing bucket."""

from __future__ import annotations

import inspect
import types
from typing import Any

# gcsfs's default class opens a gRPC channel, which crashes a forked worker. This one speaks only HTTP.
from gcsfs.core import GCSFileSystem

from streamfmt.storage.failures import BucketNotFoundError


class CorrectedGCSFileSystem(GCSFileSystem):  # type: ignore[misc]
    protocol = ("gs", "gcs", "streamfmtgs")

    def stop_retrying(self) -> None:
        """Send each request once. gcsfs would try even a wrong key for half a minute."""
        self._request = types.MethodType(inspect.unwrap(GCSFileSystem._request), self)

    async def _call(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        try:
            return await super()._call(method, path, *arguments, **options)
        except FileNotFoundError:
            if path.endswith("/o"):  # a listing or an upload, which needs nothing but the bucket
                raise BucketNotFoundError from None
            raise
