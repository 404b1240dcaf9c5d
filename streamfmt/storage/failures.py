"""Tells transient failures from permanent ones, whichever library raised them."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable, Iterator

from streamfmt.errors import AccessError, MissingExtraError, NotFoundError, OptionError, StorageError
from streamfmt.storage.retry import Transient

_NETWORK_LIBRARIES = re.compile(r"aiobotocore|aiohttp|azure|botocore|google|httpx\d*|requests|urllib3")
_TRANSIENT_ON_DISK = (errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN)  # from a network filesystem
_PERMANENT = (errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP, errno.EFBIG, errno.EINVAL)
_REFUSAL = re.compile("Credential|Authentication|Signing")  # in the class names of Google, Azure and SSH
# What the libraries call a bucket that is not there, in a class name or an error code.
_NO_BUCKET = re.compile("(Bucket|Container|Repository|Revision)NotFound")
# What Google's and Azure's libraries raise if they cannot get a token.
_CREDENTIAL_LOOKUP_ERRORS = (
    "ClientAuthenticationError",
    "CredentialUnavailableError",
    "DefaultCredentialsError",
    "RefreshError",
)
_LONGEST_CAUSE = 300


class StatusError(Exception):
    """A web server answered with an error status."""

    def __init__(self, status: int, reason: str | None) -> None:
        super().__init__(f"HTTP {status} {reason or ''}")
        self.status = status


class BucketNotFoundError(Exception):
    """A library's way to report a missing bucket, where it has none of its own."""


class NoBucketError(NotFoundError):
    """The bucket, container or repository itself is missing, and not just a file in it."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those that it wraps."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def describe(error: BaseException, scrub: Callable[[str], str]) -> str:
    """Return an error's own words, on one line and with no secret."""
    if isinstance(error, StatusError):
        words = str(error)
    elif isinstance(error, OSError) and type(error).__module__ == "builtins" and error.strerror:
        words = error.strerror
    else:
        words = f"{type(error).__name__}: {error}"
    return " ".join(scrub(words).split())[:_LONGEST_CAUSE].rstrip(".: ")


def status_of(error: BaseException) -> int:
    """Return the HTTP error status that a library's error reports, or 0."""
    if type(error) is OSError and str(error).startswith("Forbidden"):  # from gcsfs
        return 403
    for holder in (error, getattr(error, "response", None)):
        for attribute in ("status", "status_code", "code"):
            if isinstance(status := getattr(holder, attribute, None), int) and status >= 300:
                return status
    return 0


def is_credential_lookup_failure(error: BaseException) -> bool:
    """Tell whether no credentials could be had, as opposed to the store refusing them."""
    return any(
        type(inner).__name__ in _CREDENTIAL_LOOKUP_ERRORS and not status_of(inner) for inner in causes(error)
    )


def classify_status(status: int, cause: str) -> Exception:
    """Return a Transient for an HTTP error status that is worth retrying, and else one of our errors."""
    if status in (404, 410):
        return NotFoundError(f"there is no such file ({cause}). Check the URL.")
    if status in (401, 403, 407):
        return AccessError(
            f"access was refused ({cause}). Check the credentials in storage_options, and the URL: "
            "some stores answer so for a missing file."
        )
    if status == 507:
        return StorageError(f"the store is full ({cause}). Free some space, or write elsewhere.")
    if status in (408, 409, 425, 429, 499) or (status >= 500 and status not in (501, 505)):
        return Transient(cause)
    return StorageError(f"the store refused the request ({cause}). Check the URL and storage_options.")


def classify(error: Exception, scrub: Callable[[str], str], remote: bool) -> Exception:
    """Return a Transient, or one of our errors with the cause and the way out as its message."""
    cause = describe(error, scrub)
    code = error.errno if isinstance(error, OSError) else None
    for inner in causes(error):
        if type(inner).__name__ == "SSLCertVerificationError":
            return AccessError(f"the server's certificate is not trusted ({describe(inner, scrub)}).")
        missing = _NO_BUCKET.search(f"{type(inner).__name__} {getattr(inner, 'error_code', '')!r}")
        if missing and status_of(inner) in (0, 404):
            return NoBucketError(
                f"the {missing[1].lower()} does not exist. Check the URL, and the account or endpoint."
            )
    # fsspec reports a server that is down or refuses as a missing file, with the real error as the cause.
    wrapped = error.__cause__ if isinstance(error, FileNotFoundError) else None
    if isinstance(wrapped, Exception) and (_is_from_network(wrapped) or status_of(wrapped)):
        return classify(wrapped, scrub, remote)
    if status := status_of(error):
        return classify_status(status, cause)
    if isinstance(error, FileNotFoundError):
        return NotFoundError("there is no such file. Check the path.")
    if isinstance(error, NotADirectoryError):
        return NotFoundError("a part of that path is a file, not a folder. Check the path.")
    if code == errno.EROFS:
        return AccessError("the filesystem is read-only. Write elsewhere.")
    refused = _REFUSAL.search(type(error).__name__) or is_credential_lookup_failure(error)
    if isinstance(error, PermissionError) or (remote and refused):
        check = "the credentials in storage_options" if remote else "its permissions, and its folder's"
        return AccessError(f"access was refused ({cause}). Check {check}.")
    if code in (errno.ENOSPC, errno.EDQUOT):
        return StorageError(f"the disk is full ({cause}). Free some space, or write elsewhere.")
    if isinstance(error, ImportError):
        return MissingExtraError(f"a package is missing ({cause}). Install it with pip.")
    if isinstance(error, NotImplementedError):
        return AccessError("this kind of store does not allow that. It may be read-only.")
    if isinstance(error, ValueError | TypeError | KeyError):
        return OptionError(f"{cause}. Check the URL and storage_options.")
    broke = isinstance(error, OSError | EOFError) and code not in _PERMANENT
    if code in _TRANSIENT_ON_DISK or (remote and (broke or _is_from_network(error))):
        return Transient(cause)
    return StorageError(f"{cause}.")


def _is_from_network(error: Exception) -> bool:
    return bool(_NETWORK_LIBRARIES.fullmatch(type(error).__module__.partition(".")[0]))
