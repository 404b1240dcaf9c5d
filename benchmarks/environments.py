"""Sets up the peers' virtual environment, and talks to the process that runs each library."""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.job import Figures, Job

HERE = Path(__file__).parent
PEERS = HERE / "peers.txt"
DEPENDENCIES = HERE / "peers-dependencies.txt"

# No library may look for updates or for a cloud's metadata service.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_REGION": "us-east-1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


def peers_python(folder: Path) -> Path:
    """Return the interpreter of the peers' environment, which is made if it is missing or outdated."""
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    torch = "torch==" + metadata.version("torch").split("+")[0]
    wanted = f"{torch}\n{DEPENDENCIES.read_text()}{PEERS.read_text()}"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing the peers into {folder}", file=sys.stderr)
        if not python.exists():
            venv.create(folder, with_pip=True, symlinks=True)
        install = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        for arguments in ([torch], ["-r", str(DEPENDENCIES)], ["--no-deps", "-r", str(PEERS)]):
            subprocess.run([*install, *arguments], check=True)
        stamp.write_text(wanted)
    return python


class Runner:
    """The near end of a `benchmarks.runner` process."""

    def __init__(self, python: Path, library: str, log: Path, variables: dict[str, str]) -> None:
        self._log = log
        # The user's own cloud accounts and cluster must not reach the libraries.
        foreign = ("AWS_", "S3_", "LIGHTNING_", "LITDATA_", "RANK", "WORLD_SIZE", "LOCAL_")
        own = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [str(python), "-m", "benchmarks.runner", library],
                cwd=HERE.parent,
                env=own | OFFLINE | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                text=True,
            )
        self.version: str = self._answer()["version"]

    def _answer(self) -> Any:
        if self._process.stdout is None or not (line := self._process.stdout.readline()):
            raise SystemExit(f"A library's process has ended. Its output is in {self._log}")
        return json.loads(line)

    def run(self, job: Job) -> Figures:
        print(json.dumps(dataclasses.asdict(job)), file=self._process.stdin, flush=True)
        return dict(self._answer())

    def close(self) -> None:
        self._process.terminate()
        self._process.communicate()
