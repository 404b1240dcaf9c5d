"""What is measured: the rows of the tables, and each library's settings for them."""

from __future__ import annotations

from dataclasses import dataclass, replace

OURS, RELEASE = "streamfmt", "release"
PEERS = ("litdata", "mosaic", "webdataset", "lance")
#: streamfmt on the same samples stored as JSON text, which the reading loop parses.
JSON_TEXT = "json"
#: No loaders, but bounds on one: they only decode, or only download, streamfmt's files.
DECODING, DOWNLOAD = "decoding", "download"
LIBRARIES = (OURS, RELEASE, *PEERS, JSON_TEXT, DECODING, DOWNLOAD)

MAIN_WORKLOADS = ("arrays", "text", "tokens", "packed", "jpeg")
STORED_WORKLOADS = ("arrays", "text", "tokens", "jpeg")
REMOTE_TASKS = ("s3", "delayed", "small-cache", "slow-link")
WRITING_TASKS = ("write", "optimize")
GROWTH = 10

DELAY_SECONDS = 0.03
LINK_BYTES_A_SECOND = 25e6
TRAINER_BYTES_A_SECOND = 10e6

LITDATA_THREADS = 2
LITDATA_PREFETCH = 8


@dataclass(frozen=True)
class Case:
    """One library doing one task with one setting."""

    library: str
    task: str
    workload: str
    layout: str = "zstd"
    workers: int = 0
    times: int = 1
    threads: int = 0  # litdata's workers, if they are threads
    prefetch: int = 0  # the chunks that litdata downloads ahead, if not its default

    @property
    def concurrency(self) -> str:
        readers = f"{self.threads} threads" if self.threads else f"{self.workers} workers"
        return f"{readers}, {self.prefetch} chunks ahead" if self.prefetch else readers

    @property
    def key(self) -> str:
        return f"{self.library}/{self.task}/{self.workload}/{self.layout}/{self.concurrency}/{self.times}x"

    @property
    def writer(self) -> str:
        """The library that stores the dataset which the case reads."""
        return OURS if self.library in (RELEASE, DECODING, DOWNLOAD) else self.library

    @property
    def dataset(self) -> str:
        return f"{self.writer}/{self.workload}-{self.layout}-{self.times}x"


@dataclass(frozen=True)
class Row:
    """A line of the tables. streamfmt is compared with the fastest of the `rivals`."""

    name: str
    title: str
    task: str
    workloads: tuple[str, ...] = MAIN_WORKLOADS
    workers: tuple[int, ...] = (0,)
    layout: str = "zstd"
    rivals: tuple[str, ...] = PEERS

    @property
    def reads(self) -> bool:
        return self.task not in WRITING_TASKS


ROWS = (
    Row("local", "local, zstd, no workers", "local"),
    Row("uncompressed", "local, uncompressed, no workers", "local", layout="plain"),
    Row("workers", "local, zstd, 2 workers", "local", workers=(2,)),
    Row("s3", "cold S3, zstd, best worker count", "s3", workers=(0, 2)),
    Row("delayed", "cold S3, 30 ms added to each request", "delayed", workers=(0, 2)),
    Row("small-cache", "cold S3, cache half the dataset", "small-cache", workers=(0, 2)),
    Row("columns", "rows of 40 numeric columns, no workers", "local", ("wide",)),
    Row("dicts", "a column of dicts, against JSON text and parsing", "local", ("chat",), rivals=(JSON_TEXT,)),
    Row("write", "`Writer.write`, zstd", "write", STORED_WORKLOADS),
    Row("optimize", "`optimize` from files, zstd, 2 workers", "optimize", ("text", "jpeg"), (2,)),
)


def cases(row: Row, workload: str, library: str) -> list[Case]:
    """Return the settings that a library may choose its best from, in one cell of a row."""
    own = [Case(library, row.task, workload, row.layout, workers) for workers in row.workers]
    if library in (OURS, RELEASE):
        return own
    if library in (DECODING, DOWNLOAD):
        limit = DOWNLOAD if row.task in REMOTE_TASKS else DECODING
        applies = library == limit and row.reads and workload in MAIN_WORKLOADS
        return [Case(library, row.task, workload, row.layout)] if applies else []
    if library not in row.rivals:
        return []
    return own if library == JSON_TEXT else _peer_cases(row, workload, library)


def _peer_cases(row: Row, workload: str, library: str) -> list[Case]:
    workload = "tokens" if workload == "packed" else workload
    # These two keep no cache, so a small one changes nothing for them.
    task = "s3" if row.task == "small-cache" and library in ("webdataset", "lance") else row.task
    plain = [Case(library, task, workload, layout) for layout in _peer_layouts(library, task, workload)]
    settings = [replace(case, workers=workers) for case in plain for workers in row.workers]
    if library != "litdata" or not row.reads:
        return settings
    # streamfmt reads on threads even without workers, so litdata may use its own in every row.
    settings += [replace(case, threads=LITDATA_THREADS) for case in plain]
    if task in REMOTE_TASKS:
        settings += [replace(case, prefetch=LITDATA_PREFETCH) for case in plain]
    if task == "small-cache":
        # It stalls unless the cache holds a few chunks for each reader, and those that it downloads ahead.
        settings = [case for case in settings if case in plain or "small" in case.layout]
    return settings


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


def slow_link_case(library: str) -> Case:
    """Return the case that feeds a trainer over a slow link."""
    return Case(library, "slow-link", "photos")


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
