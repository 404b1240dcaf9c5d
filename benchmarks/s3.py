# mypy: disable-error-code="no-untyped-call"
"""MinIO on loopback, whose contents outlast a run, and the slower links to it."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

import s3fs

from benchmarks.cases import DELAY_SECONDS, LINK_BYTES_A_SECOND
from benchmarks.link import Link
from testbed import servers

BUCKET = "benchmarks"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": servers.KEY, "AWS_SECRET_ACCESS_KEY": servers.SECRET}


class Server(contextlib.ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        if shutil.which("minio") is None:
            raise SystemExit(
                "The S3 rows need MinIO's server, `minio`, on the PATH (conda-forge's minio-server). "
                "Install it, then continue with --resume."
            )
        self._folder = folder
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(servers.S3Server(folder))
            # The links fork, so they start before s3fs's threads do.
            self.delayed_link = stack.enter_context(Link(server.endpoint, DELAY_SECONDS))
            self.slow_link = stack.enter_context(Link(server.endpoint, DELAY_SECONDS, LINK_BYTES_A_SECOND))
            self._files = s3fs.S3FileSystem(**server.options, use_listings_cache=False)
            # The server's next start makes this bucket, and needs it absent.
            self._files.rmdir(servers.BUCKET)
            if not self._files.exists(BUCKET):
                self._files.mkdir(BUCKET)
            self._endpoint: str = server.endpoint
            #: The storage_options that reach the server directly.
            self.options: dict[str, str] = server.options
            self.push(stack.pop_all())

    def endpoint(self, task: str = "s3") -> str:
        """Return the server's address, behind the link that the task has."""
        link = {"delayed": self.delayed_link, "slow-link": self.slow_link}.get(task)
        return link.endpoint if link else self._endpoint

    def url(self, name: str) -> str:
        return f"s3://{BUCKET}/{name}"

    def folder(self, name: str) -> Path:
        """Return the folder in which MinIO keeps the objects under `name`."""
        return self._folder / "data" / BUCKET / name

    def upload(self, source: Path, name: str) -> None:
        """Replace what is under `name` by the files of `source`."""
        if outdated := self._files.find(f"{self.url(name)}/"):
            self._files.rm(outdated)
        for path in source.rglob("*"):
            if path.is_file():
                self._files.put_file(str(path), f"{self.url(name)}/{path.relative_to(source)}")
