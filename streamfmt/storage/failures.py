"""Tells the failures that may pass from those that cannot, whichever library raised them."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable, Iterator

from streamfmt.errors import AccessError, MissingExtraError, NotFoundError, OptionError, StorageError
from streamfmt.storage.retry import Transient

_NETWORK_LIBRARIES = ("aiobotocore", "aiohttp", "azure", "botocore", "google", "requests", "urllib3")
_PASSING_ON_DISK = (errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN)  # from a network filesystem
_LASTING = (errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP, errno.EFBIG, errno.EINVAL)
_REFUSAL = re.compile("Credential|Authentication")  # in the class names of Google, Azure and SSH
_LONGEST_CAUSE = 300


class StatusError(Exception):
    """A web server answered with an error status."""

    def __init__(self, status: int, reason: str | None) -> None:
        super().__init__(f"HTTP {status} {reason or ''}")
        self.status = status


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


def judge_status(status: int, cause: str) -> Exception:
    """Return what an HTTP error status means."""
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


def judge(error: Exception, scrub: Callable[[str], str], remote: bool) -> Exception:
    """Return a Transient, or one of our errors with the cause and the way out as its message."""
    cause = describe(error, scrub)
    code = error.errno if isinstance(error, OSError) else None
    for inner in causes(error):
        if type(inner).__name__ == "SSLCertVerificationError":
            return AccessError(f"the server's certificate is not trusted ({describe(inner, scrub)}).")
    # fsspec reports a web server that is down as a missing file, with the real error as the cause.
    wrapped = error.__cause__ if isinstance(error, FileNotFoundError) else None
    if isinstance(wrapped, Exception) and _is_from_network(wrapped):
        return judge(wrapped, scrub, remote)
    for attribute in ("status", "status_code", "code"):
        if isinstance(status := getattr(error, attribute, None), int) and status >= 300:
            return judge_status(status, cause)
    if isinstance(error, FileNotFoundError):
        return NotFoundError("there is no such file. Check the path.")
    if isinstance(error, NotADirectoryError):
        return NotFoundError("a part of that path is a file, not a folder. Check the path.")
    if code == errno.EROFS:
        return AccessError("the filesystem is read-only. Write elsewhere.")
    if isinstance(error, PermissionError) or (remote and _REFUSAL.search(type(error).__name__)):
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
    broke = isinstance(error, OSError | EOFError) and code not in _LASTING
    if code in _PASSING_ON_DISK or (remote and (broke or _is_from_network(error))):
        return Transient(cause)
    return StorageError(f"{cause}.")


def _is_from_network(error: Exception) -> bool:
    return type(error).__module__.partition(".")[0] in _NETWORK_LIBRARIES
