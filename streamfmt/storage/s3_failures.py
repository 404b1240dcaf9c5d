"""What the errors of S3 and of botocore mean."""

from __future__ import annotations

import re
from collections.abc import Callable

from botocore import exceptions as boto

from streamfmt.errors import AccessError, OptionError
from streamfmt.storage import failures
from streamfmt.storage.retry import Transient

_STALE_KEY = ("ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired")
# The request was damaged on its way, so these are retried whatever their status is.
_TRANSIENT_CODES = (
    "BadDigest",
    "IncompleteBody",
    "InternalError",
    "RequestTimeout",
    "XAmzContentSHA256Mismatch",
)
_THROTTLED = re.compile("Throttl|SlowDown|TooManyRequests|(Request|Bandwidth|Rate)LimitExceeded")
_NO_KEY = (
    boto.NoCredentialsError,
    boto.PartialCredentialsError,
    boto.CredentialRetrievalError,
    boto.TokenRetrievalError,
    boto.SSOError,
)
_BAD_OPTION = (boto.ParamValidationError, boto.ProfileNotFound, boto.ConfigParseError, boto.NoRegionError)


def outcome(error: BaseException) -> int:
    """Return the HTTP status behind an error of s3fs if it is about the object itself, else 0."""
    status, code, _ = _error_response(error)
    return (
        0 if code in (*_TRANSIENT_CODES, *_STALE_KEY, "NoSuchBucket") or _THROTTLED.search(code) else status
    )


def is_stale_key(error: BaseException) -> bool:
    """Tell whether the credentials are gone or out of date, rather than short of a permission."""
    return isinstance(error, _NO_KEY) or _error_response(error)[1] in _STALE_KEY


def classify(error: Exception, scrub: Callable[[str], str]) -> Exception:
    """Return a Transient, or one of our errors with the cause and the way out as its message."""
    status, code, message = _error_response(error)
    if status:
        words = f"HTTP {status} {'' if code == str(status) else code}".strip()
        cause = scrub(f"{words}: {message}" if message else words).rstrip(".")
    else:
        cause = failures.describe(error, scrub)
    if _THROTTLED.search(code):  # some stores say so with status 400 or 403
        return Transient(cause)
    if isinstance(error, _NO_KEY):
        return AccessError(
            f"no AWS credentials were found ({cause}). Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or a profile. For a public bucket, give anon=True in storage_options."
        )
    if code in _STALE_KEY or status in (401, 403):
        return AccessError(
            f"access was refused ({cause}). Check the key, its secret and its permissions; anon=True suits "
            "only a public bucket. S3 also answers so for a missing file, if you may not list the bucket."
        )
    if isinstance(error, _BAD_OPTION) or code == "InvalidBucketName":
        return OptionError(f"{cause}. Check the URL and storage_options.")
    if code == "NoSuchBucket":
        return failures.NoBucketError(
            "the bucket does not exist. Create it, or check the URL and the endpoint."
        )
    if code in _TRANSIENT_CODES or 0 < status < 300:
        return Transient(cause)
    return failures.classify_status(status, cause) if status else failures.classify(error, scrub, remote=True)


def _error_response(error: BaseException) -> tuple[int, str, str]:
    """Return the HTTP status, code and message behind an error; the status is 0 if there was no answer."""
    for inner in (error, error.__cause__):
        if isinstance(inner, boto.ClientError):
            details = inner.response.get("Error", {})
            status = inner.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            return status, details.get("Code") or "", details.get("Message") or ""
    return 0, "", ""
