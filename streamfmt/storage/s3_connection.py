"""A process's s3fs filesystem: made without retries of its own, and made again when credentials rotate."""

from __future__ import annotations

import email.utils
import functools
import threading
import time
from typing import Any

import fsspec
from aiobotocore.session import AioSession
from botocore.loaders import create_loader
from botocore.utils import parse_timestamp
from fsspec.asyn import sync

from streamfmt.storage import connections
from streamfmt.storage.s3_direct import DirectReader
from streamfmt.storage.s3_filesystem import CorrectedS3FileSystem


class S3Connection:
    def __init__(self, options: dict[str, Any], stall: float, *, direct: bool) -> None:
        """A request may be silent for `stall` seconds. `direct` asks for a `DirectReader` too."""
        library_timeout = 3 * stall  # botocore's own limit, for the requests whose progress we cannot watch
        options = {**fsspec.config.conf.get("s3", {}), **options}
        config = {
            "max_pool_connections": connections.POOL_SIZE,
            "connect_timeout": round(library_timeout),
            "read_timeout": round(library_timeout),
            "user_agent": "streamfmt",  # botocore would compose its own anew for each request
            "response_checksum_validation": "when_required",  # our own checksums cover what is read
        }
        self._options = {
            **options,
            "config_kwargs": {
                **config,
                **(options.get("config_kwargs") or {}),
                "retries": {"total_max_attempts": 1},
            },
            "use_listings_cache": False,
            "skip_instance_cache": True,
        }
        given = {**options, **(options.get("client_kwargs") or {})}
        self.can_rotate = not any(
            given.get(name) for name in ("anon", "key", "username", "aws_access_key_id")
        )
        self.filesystem = self._connect()
        self.direct = DirectReader(self.filesystem) if direct else None
        self._lock = threading.Lock()
        self._looked_up_at = float("-inf")
        self._renewed_at = float("-inf")

    def _connect(self) -> Any:
        filesystem = CorrectedS3FileSystem(**self._options)
        filesystem.retries = 1
        connections.close_only_here(filesystem)
        if filesystem.session is None:  # the user's own session may serve other clients
            filesystem.session = session = AioSession(**filesystem.kwargs)
            session.register_component("data_loader", _loader(session.get_config_variable("data_path")))
            session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
        filesystem.connect()
        return filesystem

    def renew(self, since: float) -> bool:
        """Look up the credentials afresh, and tell whether they have changed since a monotonic time."""
        if not self.can_rotate:
            return False
        with self._lock:
            if self._looked_up_at < since:  # requests that fail together look once
                fresh = self._connect()
                if sync(fresh.loop, _credentials, fresh) != sync(fresh.loop, _credentials, self.filesystem):
                    self.filesystem, self._renewed_at = fresh, time.monotonic()
                    self.direct = self.direct and DirectReader(fresh)
                self._looked_up_at = time.monotonic()
            return self._renewed_at >= since


# It keeps botocore's parsed description of S3, which a forked worker then need not read again.
_loader = functools.cache(create_loader)


def _parse_time(text: str) -> object:
    """Read the date in each answer's headers without botocore's general parser, which is slow."""
    try:
        return email.utils.parsedate_to_datetime(text)
    except (TypeError, ValueError, AttributeError):
        return parse_timestamp(text)


async def _credentials(filesystem: Any) -> object:
    credentials = await filesystem.session.get_credentials()
    return credentials and await credentials.get_frozen_credentials()
