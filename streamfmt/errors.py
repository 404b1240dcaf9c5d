"""The errors that streamfmt raises. Each is a `StreamfmtError` and also the fitting builtin.

Every class is built from one message, so it crosses process boundaries with its type.
"""

from __future__ import annotations

import copyreg
import functools
import importlib
from types import ModuleType
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)


class StreamfmtError(Exception):
    """The base of every streamfmt error."""

    def __str__(self) -> str:
        # KeyError would quote the message, and OSError may reformat it.
        return Exception.__str__(self)


class OptionError(StreamfmtError, ValueError, TypeError):
    """An argument or option is wrong, or an object was used in a way that it does not allow."""


class ColumnError(OptionError, KeyError):
    """A named column does not exist, or does not suit its use."""


class OutOfRangeError(OptionError, IndexError):
    """A sample index or a step lies outside the dataset."""


class UnsupportedValueError(StreamfmtError, TypeError, ValueError):
    """A value cannot be stored so that it comes back equal and of the same type."""


class InputError(StreamfmtError, ValueError):
    """Raw input is malformed or ambiguous."""


class StateError(StreamfmtError, ValueError):
    """A saved loader state, or an interrupted run, does not fit what it is resumed with."""


class FormatVersionError(StreamfmtError, ValueError):
    """The dataset needs a newer streamfmt."""


class CorruptDataError(StreamfmtError, ValueError, OSError):
    """Stored bytes are damaged."""


class StorageError(StreamfmtError, OSError):
    """The store failed, or stayed down past the deadline."""


class NotFoundError(StorageError, FileNotFoundError):
    """A dataset, version, bucket or file does not exist."""


class ExistsError(StorageError, FileExistsError):
    """A dataset is already there."""


class AccessError(StorageError, PermissionError):
    """The store refused the credentials, or is read-only."""


class WorkerError(StreamfmtError, RuntimeError):
    """A worker process died, or could not be given its work or return its result."""


class StallError(WorkerError, TimeoutError):
    """No batch arrived within the loader's `timeout`."""


class MissingExtraError(StreamfmtError, ImportError):
    """An optional package is needed and not installed."""


class SampleError(StreamfmtError, RuntimeError):
    """One sample failed to decode, or user code failed on it.

    What is raised is also an instance of the original error's class, which is its `__cause__`.
    """


class StreamfmtWarning(UserWarning):
    """Something works, but probably not as well as intended."""


class _SampleErrorType(type):
    """The type of the classes that join `SampleError` with a user's error class."""

    original: type[BaseException]


@functools.cache
def sample_error_of(original: type[BaseException]) -> type[SampleError]:
    """Return the class that is both a `SampleError` and an `original`."""

    def initialise(self: BaseException, message: str) -> None:
        self.args = (message,)

    members = {
        "original": original,
        "__module__": __name__,
        "__init__": initialise,
        "__reduce__": lambda self: (type(self), self.args),
    }
    both: Any = _SampleErrorType(original.__name__, (SampleError, original), members)
    return both  # type: ignore[no-any-return]


# torch's own workers pickle an error's class, which a class made at run time must spell out.
copyreg.pickle(_SampleErrorType, lambda cls: (sample_error_of, (cls.original,)))  # type: ignore[arg-type,return-value]


def blame(error: Exception, where: str) -> StreamfmtError:
    """Return an error that starts with `where`, and that `except type(error)` still catches."""
    if isinstance(error, StreamfmtError):
        blamed = type(error)(f"{where}: {error}")
    else:
        message = f"{where}: {type(error).__name__}: {error}"
        # A StopIteration would end the caller's loop silently.
        stops = isinstance(error, StopIteration | StopAsyncIteration)
        kind: Any = type(error)
        try:
            blamed = SampleError(message) if stops else sample_error_of(kind)(message)
        except TypeError:  # the class cannot be subclassed, or not built from one message
            blamed = SampleError(message)
    for name, value in vars(error).items():
        vars(blamed).setdefault(name, value)
    blamed.__cause__ = error
    return blamed


def naming(error: E, *options: str) -> E:
    """Return `error`, with a record of the options that its message names, spelt as in the message.

    The command line shows its own flags in their place.
    """
    vars(error)["_options"] = options
    return error


def options_named(error: BaseException | None) -> list[str]:
    """Return what `naming` has recorded on an error, and on its causes, whose messages it may quote."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__
    return [option for link in chain for option in vars(link).get("_options", ())]


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'{purpose} needs the "{extra}" extra ({error}). '
            f'In a clone of streamfmt, run: pip install ".[{extra}]"'
        ) from error
