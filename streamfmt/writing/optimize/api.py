"""`optimize`: a function run over many inputs in parallel, into one new version of a dataset."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from streamfmt.errors import OptionError, naming
from streamfmt.options import check_callable, check_choice, check_int, suggest
from streamfmt.processes.cores import usable_cpus
from streamfmt.processes.pickling import sending_code_of
from streamfmt.storage.retry import DEFAULT_RETRY_SECONDS
from streamfmt.storage.store import Store
from streamfmt.writing.commit import commit
from streamfmt.writing.optimize.executors import FuturesExecutor, InlineExecutor, JobExecutor
from streamfmt.writing.optimize.inputs import InputStream
from streamfmt.writing.optimize.jobs import JobContext
from streamfmt.writing.optimize.journal import Journal
from streamfmt.writing.optimize.process_executor import ProcessExecutor
from streamfmt.writing.optimize.ray_executor import RayExecutor
from streamfmt.writing.optimize.reporter import Reporter
from streamfmt.writing.optimize.schedule import Schedule
from streamfmt.writing.settings import Settings
from streamfmt.writing.skipped import Failure

_SETTINGS = tuple(inspect.signature(Settings.check).parameters)
_MAX_PROCESSES = 4096


@dataclass(frozen=True)
class Report:
    """What a run has done: the samples that it added, the version that holds them, and what it left out."""

    samples: int
    version: int
    failures: list[Failure]


def optimize(
    fn: Callable[[Any], Any],
    inputs: Iterable[Any],
    url: str | os.PathLike[str],
    num_workers: int | None = None,
    *,
    executor: str | Executor = "process",
    on_error: str = "raise",
    resume: bool = False,
    progress: bool = True,
    identity: Any = None,
    **writer_options: Any,
) -> Report:
    """Run `fn` on each input in parallel, and write the samples in the order of the inputs.

    >>> sf.optimize(lambda n: {"n": n, "square": n * n}, range(1000), "data/squares").samples
    1000

    Args:
        fn: Takes one input. It returns a sample, yields any number of them, or returns None.
        inputs: A sequence or a lazy iterable.
        url: The dataset's folder.
        num_workers: By default one for each processor. With 0, `fn` runs in this process.
        executor: "process", "ray" for a running Ray cluster, or a `concurrent.futures.Executor`.
        on_error: "skip" leaves out all the samples of an input that fails, and lists it in the report.
        resume: Whether to continue an interrupted run, if there is one.
        progress: Whether to show a progress bar.
        identity: Anything JSON-safe that a resume must match, beside the inputs and the options.
        writer_options: Those of `Writer`, such as `mode`, `compression` and `storage_options`.
    """
    check_callable("fn", fn, optional=False)
    skip = check_choice("on_error", on_error, ("raise", "skip")) == "skip"
    check_choice("resume", resume, (True, False))
    workers = None if num_workers is None else check_int("num_workers", num_workers)
    store, settings = _check_writer_options(url, writer_options)
    request = {**_describe(settings), "identity": _check_identity(identity)}
    stream = InputStream(inputs)
    with contextlib.ExitStack() as stack:
        stack.enter_context(sending_code_of(fn))
        job_executor = _make_executor(executor, workers, stream, store, stack)
        with contextlib.closing(job_executor):
            journal = Journal(store, settings.mode, {"inputs": stream.describe(), **request}, resume=resume)
            on_failure = stack.enter_context(contextlib.ExitStack())
            on_failure.callback(journal.stop)
            context = JobContext(fn, store, settings, skip, journal.heartbeat)
            job_executor.start(context)
            with contextlib.closing(Reporter(stream, progress)) as reporter:
                contents = Schedule(context, job_executor, stream, journal, reporter).run()
        if (root := journal.committed()) is None:
            journal.check_present(contents.files())
            root = commit(store, contents, settings.mode, settings.metadata, journal.token)
        on_failure.pop_all()
    journal.finish()
    return Report(contents.samples, root.version, reporter.failures)


def _check_writer_options(url: str | os.PathLike[str], options: dict[str, Any]) -> tuple[Store, Settings]:
    known = [*_SETTINGS, "storage_options", "retry_seconds"]
    for name in sorted(options.keys() - known):
        near = suggest(name, [*known, *inspect.signature(optimize).parameters])
        raise OptionError(
            f"optimize has no option {name!r}.{near} Its writer options are {', '.join(known)}."
        )
    store = Store(url, options.get("storage_options"), options.get("retry_seconds", DEFAULT_RETRY_SECONDS))
    return store, Settings.check(**{name: options[name] for name in _SETTINGS if name in options})


def _describe(settings: Settings) -> dict[str, Any]:
    """Return the settings under the names by which users know them."""
    fields = dataclasses.asdict(settings)
    level = fields.pop("level")
    return {**fields, "compression": level and f"zstd:{level}"}


def _check_identity(identity: Any) -> Any:
    try:
        return json.loads(json.dumps(identity, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(
            f"identity cannot be stored as JSON ({error}). Give a str, a number, a list or a dict."
        ) from error


def _make_executor(
    executor: Any, workers: int | None, stream: InputStream, store: Store, stack: contextlib.ExitStack
) -> JobExecutor:
    private = store.url.startswith("memory:")  # no other process can see it
    if isinstance(executor, Executor) or executor == "ray":
        if private and not isinstance(executor, ThreadPoolExecutor):
            raise OptionError(f"Other processes cannot write to {store.url}. Leave out executor.")
        if workers == 0:
            message = "num_workers=0 runs in this process. Leave out either it or executor."
            raise naming(OptionError(message), "num_workers")
        return FuturesExecutor(executor, workers) if isinstance(executor, Executor) else RayExecutor(workers)
    if executor != "process":
        raise OptionError(
            f'executor={executor!r} is not allowed. Give "process", "ray" or a concurrent.futures.Executor.'
        )
    count = usable_cpus() if workers is None else check_int("num_workers", workers, 0, _MAX_PROCESSES)
    count = count if stream.count is None else min(count, stream.count)
    if count and private:
        return FuturesExecutor(stack.enter_context(ThreadPoolExecutor(count)), None)
    return ProcessExecutor(count) if count else InlineExecutor()
