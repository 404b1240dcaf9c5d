"""What is measured: the rows of the tables, their targets, and each library's settings for them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from benchmarks.workloads import stored_as

OURS = "streamfmt"
PEERS = ("litdata", "mosaic", "webdataset", "lance")
LIBRARIES = (OURS, *PEERS)
MAIN_WORKLOADS = ("arrays", "text", "tokens", "packed", "jpeg")
REMOTE_TASKS = ("s3", "direct", "delayed", "small-cache")
DELAY_SECONDS = 0.03
GROWTH = 10
STORED_WORKLOADS = ("arrays", "text", "tokens", "jpeg")
SIZE_TARGETS = {"arrays": 1.1, "text": 1.3, "tokens": 1.1, "jpeg": 1.1}


@dataclass(frozen=True)
class Case:
    """One library doing one task with one setting. Rows that need the same case share its runs."""

    library: str
    task: str
    workload: str
    layout: str = "zstd"
    workers: int = 0
    times: int = 1

    @property
    def key(self) -> str:
        return (
            f"{self.library}/{self.task}/{self.workload}/{self.layout}/{self.workers} workers/{self.times}x"
        )

    @property
    def dataset(self) -> str:
        """The name of the stored dataset that the case reads."""
        return f"{self.library}/{stored_as(self.workload)}-{self.layout}-{self.times}x"


@dataclass(frozen=True)
class Row:
    """A line of the tables. `targets` gives, by workload, the least ratio to the fastest peer."""

    name: str
    title: str
    task: str
    targets: dict[str, float]
    workers: tuple[int, ...] = (0,)
    layout: str = "zstd"

    @property
    def reads(self) -> bool:
        return self.task not in ("write", "optimize")


def _targets(arrays: float, text: float, tokens: float, jpeg: float) -> dict[str, float]:
    return {"arrays": arrays, "text": text, "tokens": tokens, "packed": tokens, "jpeg": jpeg}


ROWS = (
    Row("local", "local, zstd, no workers", "local", _targets(5, 2.5, 2, 3)),
    Row("uncompressed", "local, uncompressed, no workers", "local", _targets(12, 5, 4, 4), layout="plain"),
    Row("workers", "local, zstd, 2 workers", "local", _targets(5, 4, 3, 2), (2,)),
    Row("s3", "cold S3, zstd, best worker count", "s3", _targets(3, 2, 1.5, 1.5), (0, 2)),
    Row("direct", "cold S3, with the direct transport", "direct", _targets(3, 2, 1.5, 1.5), (0, 2)),
    Row("write", "`Writer.write`, zstd", "write", {"arrays": 2, "text": 1.5, "tokens": 1.5, "jpeg": 1.5}),
    Row("optimize", "`optimize` from files, zstd, 2 workers", "optimize", {"text": 2, "jpeg": 2}, (2,)),
    Row("delayed", "cold S3, 30 ms added to each request", "delayed", _targets(1, 1, 1, 1), (0, 2)),
    Row("small-cache", "cold S3, cache half the dataset", "small-cache", _targets(1, 1, 1, 1), (0, 2)),
    Row("decode", "JPEG decoded and cropped to 224×224, 2 workers", "local", {"decoded": 1}, (2,)),
    Row("columns", "rows of 40 numeric columns, no workers", "local", {"wide": 1}),
)


def cases(row: Row, workload: str, library: str) -> list[Case]:
    """Return the settings that a library may choose its best from, in one cell of a row."""
    if library == OURS:
        return [Case(OURS, row.task, workload, row.layout, workers) for workers in row.workers]
    workload = "tokens" if workload == "packed" else workload
    # These two keep no cache, so a small one changes nothing for them.
    cacheless = row.task == "small-cache" and library in ("webdataset", "lance")
    task = "s3" if cacheless or row.task == "direct" else row.task
    settings = list(itertools.product(_peer_layouts(library, task, workload), row.workers))
    if (library, task) == ("litdata", "small-cache"):
        # Its workers stall unless the cache holds a few chunks for each of them.
        settings = [(layout, workers) for layout, workers in settings if not workers or "small" in layout]
    return [Case(library, task, workload, layout, workers) for layout, workers in settings]


def _peer_layouts(library: str, task: str, workload: str) -> list[str]:
    if task == "optimize":
        return ["zstd", "zstd-ordered"] if library == "litdata" else []
    if task == "write":
        choices = ["zstd", "zstd-chunk", *(["tokens-zstd-chunk"] if workload == "tokens" else [])]
        return {"litdata": choices, "mosaic": ["zstd"]}.get(library, [])
    # A file compressed whole is unpacked to disk and then read as a plain one, so it can win only remotely.
    remote = task in REMOTE_TASKS
    if library == "litdata":
        if workload == "tokens":
            return ["tokens-plain", "plain", *(["plain-small", "tokens-zstd-chunk"] if remote else ["zstd"])]
        if workload == "jpeg":  # which does not compress
            return ["plain", "plain-small" if remote else "zstd"]
        return ["plain", "zstd", *(["plain-small", "zstd-chunk"] if remote else [])]
    # mosaic refuses a cache of under four shards, and its zstd layout keeps the default, large ones.
    if library == "mosaic" and remote and task != "small-cache":
        return ["plain", "zstd"]
    return ["plain"]


def easier(case: Case) -> Case | None:
    """Return the case that `case` cannot beat, being the same read without the delay or the cache limit."""
    return replace(case, task="s3") if case.task in ("delayed", "small-cache") else None


def limit_case(workload: str) -> Case:
    """Return the case that only decodes streamfmt's frames."""
    return Case(OURS, "limit", workload)


def epochs_case(workload: str) -> Case:
    """Return the case that times the start of later epochs."""
    return Case(OURS, "epochs", workload, workers=2)


def growth_cases(workload: str) -> list[Case]:
    """Return the cases for the rate at the usual and at the larger size, then for the memory at each."""
    tasks = (("local", 0), ("memory", 2))
    return [
        Case(OURS, task, workload, "zstd", workers, times) for task, workers in tasks for times in (1, GROWTH)
    ]


def size_cases(workload: str) -> list[Case]:
    """Return the cases whose datasets stand in the table of sizes."""
    layouts = {OURS: "zstd", "mosaic": "zstd", "litdata": "zstd", "webdataset": "plain", "lance": "plain"}
    return [Case(library, "local", workload, layout) for library, layout in layouts.items()]
