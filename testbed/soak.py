"""Reads a mixture through a faulty store and a small cache, under random kills: `python -m testbed.soak`.

Two ranks of two workers share the cache. Every sample is checked against the plan and for its content, and
the cache's size and each process's memory and descriptors are polled. Any violation makes the exit code 1.
"""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click
import psutil

from testbed.disk import disk_used
from testbed.proxy import Proxy, at_random
from testbed.remote import Remote
from testbed.servers import S3Server
from testbed.soak_reader import RANKS, SOURCES, Job, read

SPOILED = 0.05

_POLL_SECONDS = 0.02
_HANG_SECONDS = 120
# Over the run, a process's median may rise by this much and still count as flat.
_MEMORY_SLACK, _DESCRIPTOR_SLACK = 32 << 20, 16
# The last part of the run has no kills, so that a leak has time to show.
_CALM_SHARE = 0.3


class Use(NamedTuple):
    """What a process holds: memory that is not a file's, and descriptors."""

    memory: float
    descriptors: float


@dataclasses.dataclass
class Report:
    """What a run saw."""

    kills: Counter[str] = dataclasses.field(default_factory=Counter)
    samples: int = 0
    epochs: int = 0
    requests: int = 0
    spoiled: int = 0
    most_disk: int = 0
    limit: int = 0
    #: For each process of the calm part: its median use in the second and in the last quarter of that part.
    uses: list[tuple[Use, Use]] = dataclasses.field(default_factory=list)
    violations: list[str] = dataclasses.field(default_factory=list)


class Rank:
    """One rank's reader, which is started again whenever it has been hurt."""

    def __init__(self, job: Job, number: int) -> None:
        self._job, self.number = job, number
        self.start()

    def start(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["testbed.soak_reader", "streamfmt.loader.loader", "s3fs"])
        self.process = context.Process(target=read, args=(self._job, self.number))
        self.process.start()
        self.hurt = False

    def family(self) -> list[psutil.Process]:
        """Return the reader and its workers."""
        with contextlib.suppress(psutil.Error):
            reader = psutil.Process(self.process.pid)
            return [reader, *reader.children()]
        return []

    def kill(self, whom: str) -> bool:
        """Send SIGKILL to "reader", "worker" or "all", and tell whether there was a reader at work."""
        family = self.family()
        if self.hurt or len(family) < 2:
            return False
        self.hurt = True
        for process in {"reader": family[:1], "worker": family[-1:], "all": family}[whom]:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        return True

    def stop(self) -> None:
        workers = self.family()[1:]
        self.process.kill()
        self.process.join()
        for worker in workers:
            with contextlib.suppress(psutil.Error):
                worker.kill()


def soak(server: S3Server, folder: Path, seconds: float, kills: int, scale: float = 1.0) -> Report:
    """Run for at least `seconds`, and until there have been `kills` and the readers have gone on."""
    sources, first = [], 0
    for count, sample_bytes, block_samples in SOURCES:
        count = int(count * scale)
        sources.append(Remote.write(server.place(), count, sample_bytes, block_samples, first))
        first += count
    report = Report()
    with Proxy(server.endpoint, server.options) as proxy:
        proxy.fault = at_random(SPOILED)
        job = Job(sources, proxy.options, folder, sum(source.size for source in sources) // 4)
        report.limit = job.cache_size
        ranks = [Rank(job, number) for number in range(RANKS)]
        try:
            _supervise(job, ranks, seconds, kills, report)
        finally:
            for rank in ranks:
                rank.stop()
        report.requests, report.spoiled = proxy.requests, sum(bool(one.fault) for one in proxy.log)
    if report.most_disk > job.cache_size:
        report.violations.append(f"The cache took {report.most_disk} bytes, past its {job.cache_size}.")
    for early, late in report.uses:
        if (
            late.memory > early.memory + _MEMORY_SLACK
            or late.descriptors > early.descriptors + _DESCRIPTOR_SLACK
        ):
            report.violations.append(f"A process grew from {early} to {late}.")
    report.violations += audit(dataclasses.replace(job, options=server.options), report)
    return report


def audit(job: Job, report: Report) -> Iterator[str]:
    """Yield each way in which the ranks' logs differ from the plan of a loader that was never stopped."""
    for rank in range(RANKS):
        loader = job.loader(rank)
        for number, record in enumerate(job.records(rank)):
            epoch, step = divmod(number, len(loader))
            planned = [
                job.sources[source].ids[index] for source, index in loader.indices_at(step, epoch=epoch)
            ]
            if record.ids != planned or record.wrong:
                yield f"Rank {rank}, epoch {epoch}, step {step}: {record} where the plan has {planned}."
                break
            report.samples, report.epochs = report.samples + len(planned), max(report.epochs, epoch)


def _supervise(job: Job, ranks: list[Rank], seconds: float, kills: int, report: Report) -> None:
    chance, began = random.Random(0), time.monotonic()
    moments = sorted((chance.uniform(0, (1 - _CALM_SHARE) * seconds) for _ in range(kills)), reverse=True)
    uses: dict[int, list[Use]] = defaultdict(list)
    sizes, moved = [0] * RANKS, [began] * RANKS
    harmed = [began] * RANKS  # when each rank was last started
    while True:
        now = time.monotonic()
        for rank in ranks:
            if (size := job.log_size(rank.number)) > sizes[rank.number]:
                sizes[rank.number], moved[rank.number] = size, now
            if now > moved[rank.number] + _HANG_SECONDS:
                report.violations.append(f"Rank {rank.number} gave no batch for {_HANG_SECONDS} s.")
            if not rank.process.is_alive():
                if not rank.hurt:
                    report.violations.append(f"Rank {rank.number} ended with code {rank.process.exitcode}.")
                rank.start()
                harmed[rank.number] = now
        resumed = all(map(float.__gt__, moved, harmed)) and not any(rank.hurt for rank in ranks)
        if report.violations or (resumed and not moments and now > began + seconds):
            break
        if moments and now > began + moments[-1]:
            whom = chance.choice(["reader", "worker", "all"])
            if chance.choice(ranks).kill(whom):
                report.kills[whom] += 1
                moments.pop()
        elif resumed and not moments:
            for process in (process for rank in ranks for process in rank.family()):
                with contextlib.suppress(psutil.Error):
                    memory = process.memory_info()
                    uses[process.pid].append(
                        Use(memory.rss - getattr(memory, "shared", 0), process.num_fds())
                    )
        for _ in range(10):
            report.most_disk = max(report.most_disk, sum(map(disk_used, job.cache.glob("*"))))
            time.sleep(_POLL_SECONDS)
    report.uses = [_quarters(series) for series in uses.values() if len(series) >= 100]


def _quarters(series: list[Use]) -> tuple[Use, Use]:
    quarter = len(series) // 4
    early, late = (
        Use(*map(median, zip(*part))) for part in (series[quarter : 2 * quarter], series[-quarter:])
    )
    return early, late


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--seconds", default=600.0)
@click.option("--kills", default=40)
def main(seconds: float, kills: int) -> None:
    with tempfile.TemporaryDirectory() as folder, S3Server(Path(folder, "s3")) as server:
        report = soak(server, Path(folder), seconds, kills)
    print(f"Kills: {report.kills.total()} ({', '.join(f'{n} {whom}' for whom, n in report.kills.items())})")
    print(f"Samples checked: {report.samples:,} in {report.epochs} whole epochs")
    print(f"Requests: {report.requests:,}, of which {report.spoiled:,} were spoiled")
    print(f"Most disk used: {report.most_disk:,} bytes of {report.limit:,}")
    for early, late in report.uses:
        print(
            f"A process: {early.memory / 2**20:.0f} to {late.memory / 2**20:.0f} MiB, "
            f"{early.descriptors:.0f} to {late.descriptors:.0f} descriptors"
        )
    print("\n".join(report.violations) or "No violations.")
    raise SystemExit(bool(report.violations))


if __name__ == "__main__":
    main()
