"""Sets up the peers' environment and a release's source, and talks to the process of each library."""

from __future__ import annotations

import dataclasses
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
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
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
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


def release_source(ref: str, parent: Path) -> Path:
    """Return a folder, named for the commit, that holds the package as it is at a git ref."""
    git = ["git", "-C", str(HERE.parent)]
    name = ["rev-parse", "--verify", "--short", "--end-of-options", f"{ref}^{{commit}}"]
    found = subprocess.run([*git, *name], capture_output=True, text=True)
    if found.returncode:
        raise SystemExit(f"--release {ref} is no commit of the clone at {HERE.parent}. Give a tag or a hash.")
    folder = parent / found.stdout.strip()
    if not folder.exists():
        parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=parent))
        archive = subprocess.check_output([*git, "archive", folder.name, "streamfmt"])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(partial, filter="data")
        partial.rename(folder)
    return folder


def isolated_environment() -> dict[str, str]:
    """Return this process's variables, without the user's own cloud accounts, cluster and settings."""
    foreign = (
        "AWS_",
        "S3_",
        "FSSPEC_",
        "LIGHTNING_",
        "LITDATA_",
        "STREAMFMT_",
        "RANK",
        "WORLD_SIZE",
        "LOCAL_",
    )
    own = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    # Without cached bytecode, a worker that is a new interpreter would compile its imports on the clock.
    own.pop("PYTHONDONTWRITEBYTECODE", None)
    return own | OFFLINE


class Runner:
    """The near end of a `benchmarks.runner` process."""

    def __init__(self, python: Path, module: str, log: Path, variables: dict[str, str]) -> None:
        self._log = log
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [str(python), "-m", "benchmarks.runner", module],
                cwd=HERE.parent,
                env=isolated_environment() | variables,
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
