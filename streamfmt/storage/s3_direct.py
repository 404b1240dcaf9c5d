"""The fast way to read ranges from S3: botocore builds and signs a request, and the calling thread sends it.

One signature serves every range of an object for a while, since the Range header is not signed. That spares
each request botocore's work and the event loop's copies, both of which hold the GIL. Refusals are left to
s3fs, which explains them, renews credentials and follows a bucket to its region.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import os
import ssl
import time
from typing import Any

from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from streamfmt.options import check_choice
from streamfmt.storage import failures
from streamfmt.storage.http_pool import HttpPool
from streamfmt.storage.retry import Attempt, Transient

VARIABLE = "STREAMFMT_S3_TRANSPORT"

# Settings of the connection itself, which only s3fs's own client can honour.
_S3FS_ONLY = ("client_cert", "connector_args", "http_session_cls", "proxies", "proxies_config")

_MAX_REFUSALS = 64  # in a row; a rotation of keys refuses all the requests that are in flight
_SIGNATURE_SECONDS = 30  # shorter than the time by which botocore renews credentials early

_signing = contextvars.ContextVar("signing", default=False)


def is_wanted() -> bool:
    """Tell whether the environment allows this transport."""
    return check_choice(VARIABLE, os.environ.get(VARIABLE) or "direct", ("direct", "s3fs")) == "direct"


class DirectReader:
    """Reads with the endpoint, credentials and certificates of one s3fs filesystem."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem
        endpoint = filesystem.s3.meta.endpoint_url
        proxied = endpoint.partition(":")[0] in get_environ_proxies(endpoint)
        self._is_usable = not proxied and not any(filesystem.config_kwargs.get(name) for name in _S3FS_ONLY)
        self._pool = HttpPool(_tls_context(filesystem) if endpoint.startswith("https") else None)
        self._signed: dict[str, Any] = {}
        self._signed_at = 0.0
        self._refusals = 0

    def read(self, path: str, get_object: Any, start: int, end: int, attempt: Attempt) -> bytes | None:
        """Return exactly that range, or None if s3fs should be asked.

        `get_object(filesystem)` is the coroutine with which s3fs would fetch the whole object at `path`.
        """
        if not self._is_usable or self._refusals >= _MAX_REFUSALS:
            return None
        if time.time() > self._signed_at + _SIGNATURE_SECONDS:
            self._signed, self._signed_at = {}, time.time()
        signed = self._signed
        if (request := signed.get(path)) is None:
            signing = _sign(self._filesystem, path.partition("/")[0], get_object)
            request = attempt.wait(asyncio.run_coroutine_threadsafe(signing, self._filesystem.loop))
            signed[path] = request
        try:
            data = self._pool.read(request.url, request.headers, start, end, attempt)
        except failures.StatusError as error:
            if isinstance(failures.classify_status(error.status, str(error)), Transient):
                raise
            signed.pop(path, None)
            self._refusals += 1
            return None
        self._refusals = 0
        return data


class _Signed(BaseException):
    """Carries a request that is ready to be sent past botocore's and s3fs's handlers of errors."""


async def _sign(filesystem: Any, bucket: str, get_object: Any) -> Any:
    """Return the request that s3fs would send, with all that the user's options add to it."""
    client = await filesystem.get_s3(bucket)
    client.meta.events.register_last("before-send.s3.GetObject", _intercept, unique_id=__name__)
    _signing.set(True)
    try:
        await get_object(filesystem)
    except _Signed as signed:
        return signed.args[0]


def _intercept(request: Any, **_: Any) -> None:
    if _signing.get():
        raise _Signed(request)


def _tls_context(filesystem: Any) -> ssl.SSLContext:
    verify = filesystem.client_kwargs.get("verify")
    if verify is None:
        verify = filesystem.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    return _context_trusting(verify if verify is False else get_cert_path(verify or True))


@functools.cache
def _context_trusting(certificates: Any) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if certificates is False:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        context.load_verify_locations(**{"capath" if os.path.isdir(certificates) else "cafile": certificates})
    return context
