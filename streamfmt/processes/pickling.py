"""Carries functions, inputs and errors between processes. Nothing here is ever stored."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from streamfmt.errors import WorkerError, naming, sample_error_of


class _ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # A row of a tensor would take the whole tensor along.
        is_tensor = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
        if is_tensor and not value.is_sparse and value._base is not None and not value.requires_grad:
            return value.clone().__reduce_ex__(self.proto)
        return super().reducer_override(value)


def dumps(value: Any, what: str, advice: str) -> bytes:
    """Return a value for `loads`."""
    file = io.BytesIO()
    try:
        _ValuePickler(file).dump(value)
    except Exception as error:
        message = (
            f"{what} cannot be sent to a worker ({type(error).__name__}: {error}). "
            f"{advice}, or give num_workers=0."
        )
        raise naming(WorkerError(message), "num_workers") from error
    return file.getvalue()


def dumps_by_name(value: Any, what: str, advice: str) -> bytes:
    """Like `dumps`, for a worker that imports the main script: what it can import stays the same object."""
    try:
        return bytes(ForkingPickler.dumps(value))
    except Exception:  # noqa: BLE001 - a lambda, perhaps
        return dumps(value, what, advice)


def loads(data: bytes, what: str) -> Any:
    """Return what the main process has sent."""
    try:
        return pickle.loads(data)
    except Exception as error:
        message = (
            f"A worker cannot load {what} ({type(error).__name__}: {error}). "
            "Install the modules that it needs where the workers run, or give num_workers=0."
        )
        raise naming(WorkerError(message), "num_workers") from error


@contextlib.contextmanager
def sending_code_of(fn: Any) -> Iterator[None]:
    """Within this block, send `fn`'s module along if it was loaded from where no import would find it."""
    name = getattr(getattr(fn, "func", fn), "__module__", None) or "__main__"
    known = (
        name == "__main__" or name not in sys.modules or name in cloudpickle.list_registry_pickle_by_value()
    )
    if known or any(finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path):
        yield
        return
    cloudpickle.register_pickle_by_value(sys.modules[name])
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # a run on another thread has done it
            cloudpickle.unregister_pickle_by_value(sys.modules[name])


class Raised:
    """Holds an error. It crosses to another process with its class and traceback, picklable or not."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __getstate__(self) -> dict[str, Any]:
        error = self.error
        # The class that `blame` mixtures in is made anew on the other side.
        classes = [cls for cls in type(error).__mro__ if issubclass(cls, BaseException)]
        return {
            "whole": _try_dumps(error),
            "classes": [_try_dumps(getattr(cls, "original", cls)) for cls in classes],
            "fields": {name: _try_dumps(value) for name, value in vars(error).items()},
            "message": str(error),
            "trace": f"In worker {os.getpid()}:\n{''.join(traceback.format_exception(error)).rstrip()}",
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        error = _try_loads(state["whole"])
        if not isinstance(error, BaseException) or str(error) != state["message"]:
            error = _rebuild(state)
        for name, data in state["fields"].items():
            vars(error).setdefault(name, _try_loads(data))
        error.__cause__ = WorkerError(state["trace"])
        self.error = error


def _rebuild(state: dict[str, Any]) -> BaseException:
    """Return an error of the nearest class that can be had, without calling its constructor."""
    for cls in filter(None, map(_try_loads, state["classes"])):
        with contextlib.suppress(Exception):
            error: BaseException = cls.__new__(cls)
            error.args = (state["message"],)
            vars(error).update({name: _try_loads(data) for name, data in state["fields"].items()})
            str(error)
            return error
    return WorkerError(state["message"])


class _ErrorPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type) or not issubclass(value, BaseException):
            return super().reducer_override(value)
        if "original" in vars(value):
            return sample_error_of, (vars(value)["original"],)
        return _find_class, (id(value), value.__qualname__, cloudpickle.dumps(value))


def _find_class(address: int, name: str, copy: bytes) -> Any:
    """Return the class itself if a forked worker inherited it: `except` would not catch a copy."""
    classes: list[type] = [BaseException]
    for cls in classes:
        if id(cls) == address and cls.__qualname__ == name:
            return cls
        classes += type.__subclasses__(cls)
    return pickle.loads(copy)


def _try_dumps(value: Any) -> Any:
    with contextlib.suppress(Exception), io.BytesIO() as file:
        _ErrorPickler(file).dump(value)
        return file.getvalue()
    return b""


def _try_loads(data: bytes) -> Any:
    with contextlib.suppress(Exception):
        return pickle.loads(data)
    return None
