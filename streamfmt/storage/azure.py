"""adlfs, corrected: a copy is complete when it returns, and a name may hold any character."""

from __future__ import annotations

import asyncio
from typing import Any

from adlfs import AzureBlobFileSystem
from fsspec.asyn import sync_wrapper

_POLL_SECONDS = 0.25


class CorrectedAzureFileSystem(AzureBlobFileSystem):  # type: ignore[misc]
    protocol = ("abfs", "az", "abfss", "streamfmtaz")

    def stop_retrying(self) -> None:
        """Send each request once. Azure's library would pause for 15 s before its first retry."""
        self.service_client._config.retry_policy.total_retries = 0

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if not isinstance(path, str):
            return super()._strip_protocol(path)
        if "://" not in path:
            return path.lstrip("/")  # adlfs would parse it as a URL, and cut it at a "#"
        return super()._strip_protocol(f"az://{path.partition('://')[2]}")

    async def _cp_file(self, path1: str, path2: str, **options: Any) -> None:
        await super()._cp_file(path1, path2, **options)  # which only starts the copy
        blob = self.service_client.get_blob_client(*self.split_path(path2)[:2])
        while (copy := (await blob.get_blob_properties()).copy).status == "pending":
            await asyncio.sleep(_POLL_SECONDS)
        if copy.status in ("aborted", "failed"):
            raise OSError(f"the copy has the status {copy.status}: {copy.status_description}")

    cp_file = sync_wrapper(_cp_file)
