"""An optional, faster way to read ranges from S3: s3fs signs a URL, and the calling thread fetches it.

It spares each request botocore's work and the event loop's copies, both of which hold the GIL. It explains
no failure and retries none: s3fs then makes the request.
"""

from __future__ import annotations

import functools
import os
import time
import warnings
from typing import Any

from botocore.awsrequest import AWSRequest
from botocore.httpsession import URLLib3Session
from botocore.utils import get_environ_proxies

from streamfmt.errors import StreamfmtWarning
from streamfmt.options import check_choice
from streamfmt.storage import connections, ranges

VARIABLE = "STREAMFMT_S3_TRANSPORT"

_PARTIAL = 206
_REFUSALS = (200, 301, 307, 400, 401, 403)
_MOST_REFUSALS = 64  # in a row; a rotation of keys refuses all the requests that are in flight

_URL_SECONDS = 300  # a URL is used this long, and is valid three times as long
_MOST_URLS = 4096


def is_wanted() -> bool:
    """Tell whether the environment asks for this transport."""
    return check_choice(VARIABLE, os.environ.get(VARIABLE) or "s3fs", ("s3fs", "direct")) == "direct"


class DirectReader:
    """Reads with the endpoint, credentials, proxies and certificates of one s3fs filesystem."""

    def __init__(self, filesystem: Any, stall: float) -> None:
        meta = filesystem.s3.meta
        verify = filesystem.client_kwargs.get("verify")
        if verify is None:
            verify = filesystem.session.get_config_variable("ca_bundle") or os.environ.get(
                "REQUESTS_CA_BUNDLE"
            )
        self._http = URLLib3Session(
            verify=True if verify is None else verify,
            proxies=meta.config.proxies or get_environ_proxies(meta.endpoint_url),
            proxies_config=meta.config.proxies_config,
            client_cert=meta.config.client_cert,
            timeout=stall,
            max_pool_connections=connections.POOL_SIZE,
        )
        self._url = functools.lru_cache(_MOST_URLS)(lambda path, _: filesystem.url(path, 3 * _URL_SECONDS))
        self._refusals = 0

    @property
    def is_usable(self) -> bool:
        """Whether the store still seems to serve signed URLs."""
        return self._refusals < _MOST_REFUSALS

    def read(self, path: str, start: int, end: int) -> bytes | None:
        """Return exactly that range, or None."""
        try:
            url = self._url(path, time.time() // _URL_SECONDS)
            request = AWSRequest("GET", url, ranges.range_header(start, end), stream_output=True)
            reply = self._http.send(request.prepare()).raw
            try:
                if reply.status == _PARTIAL and ranges.is_exactly(
                    reply.headers.get("Content-Range"), start, end
                ):
                    data: bytes = reply.read(end - start)
                    self._refusals = 0
                    return data if len(data) == end - start else None
            finally:
                reply.close()  # a connection whose answer was read to its end is back in the pool already
                reply.release_conn()
        except Exception:  # noqa: BLE001 - its words would show the signature
            return None
        if reply.status in _REFUSALS:
            self._note_refusal(reply.status)
        return None

    def _note_refusal(self, status: int) -> None:
        self._url.cache_clear()
        self._refusals += 1
        if self._refusals == _MOST_REFUSALS:
            warnings.warn(
                f"The store does not serve ranges of signed URLs (HTTP {status}), so reading goes on through "
                f"s3fs. Set the bucket's region, as in AWS_DEFAULT_REGION, or unset {VARIABLE}.",
                StreamfmtWarning,
                stacklevel=1,
            )
