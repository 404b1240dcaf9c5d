"""s3fs, corrected: it suits stores that only resemble S3, and the requester pays for every request."""

from __future__ import annotations

import re
from typing import Any

from s3fs import S3FileSystem

_AWS = re.compile(r"\.(amazonaws\.com|api\.aws)\b")
_CHECKSUMS = "request_checksum_calculation"


class CorrectedS3FileSystem(S3FileSystem):  # type: ignore[misc]
    protocol = ("s3", "s3a", "streamfmts3")

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Before 2026.9, s3fs adds the requester's header to only some of its calls.
        self.s3_additional_kwargs: dict[str, Any] = {**self.req_kw, **self.s3_additional_kwargs}

    async def get_s3(self, bucket: str | None = None) -> Any:
        client = await super().get_s3(bucket)
        # Many other stores reject botocore's CRC32 headers. AWS needs them where objects are locked.
        if _CHECKSUMS not in self.config_kwargs and not _AWS.search(client.meta.endpoint_url):
            setattr(client.meta.config, _CHECKSUMS, "when_required")
        return client
