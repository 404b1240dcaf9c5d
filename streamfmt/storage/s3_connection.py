"""A process's s3fs filesystem: made without retries of its own, and made again when credentials rotate."""

from __future__ import annotations

import threading
import time
from typing import Any

import fsspec
import s3fs
from botocore.config import Config
from fsspec.asyn import sync

from streamfmt.storage import connections


class S3Connection:
    def __init__(self, options: dict[str, Any], backstop: float) -> None:
        """`backstop` is botocore's own time limit, for the requests whose progress we cannot watch."""
        options = {**fsspec.config.conf.get("s3", {}), **options}
        config = {"max_pool_connections": connections.POOL_SIZE}
        config.update(dict.fromkeys(("connect_timeout", "read_timeout"), round(backstop)))
        self._options = {
            **options,
            "config_kwargs": {
                **config,
                # Our own checksums cover what is read.
                **_if_known("response_checksum_validation", "when_required"),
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
        self.has_worked = False
        self.filesystem = self._connect()
        self._lock = threading.Lock()
        self._looked = float("-inf")
        self._renewed = float("-inf")

    def _connect(self) -> Any:
        filesystem = s3fs.S3FileSystem(**self._options)
        filesystem.retries = 1
        connections.close_only_here(filesystem)
        filesystem.connect()
        return filesystem

    def renew(self, since: float) -> bool:
        """Look up the credentials afresh, and tell whether they have changed since a monotonic time."""
        if not self.can_rotate:
            return False
        with self._lock:
            if self._looked < since:  # requests that fail together look once
                fresh = self._connect()
                if sync(fresh.loop, _credentials, fresh) != sync(fresh.loop, _credentials, self.filesystem):
                    self.filesystem, self._renewed = fresh, time.monotonic()
                self._looked = time.monotonic()
            return self._renewed >= since


def _if_known(option: str, value: str) -> dict[str, str]:
    return {option: value} if option in Config.OPTION_DEFAULTS else {}


async def _credentials(filesystem: Any) -> object:
    credentials = await filesystem.session.get_credentials()
    return credentials and await credentials.get_frozen_credentials()
