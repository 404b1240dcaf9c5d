"""A writer that is killed at any moment leaves the old version or the new one, whole."""

import json
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

from streamfmt import catalog
from streamfmt.reading import verify
from streamfmt.writing.prune import prune
from tests.support.folders import files, numbered, read, store_of, write
from tests.support.killed_writers import samples_of


def kills(place, rounds):
    """Yield what each killed writer had been asked to do. The next starts when the caller is ready."""
    command = [sys.executable, "-m", "tests.support.killed_writers", place.url, json.dumps(place.options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, str(rounds)], cwd=Path(__file__).parents[2], **pipes) as killer:
        for line in killer.stdout:
            yield json.loads(line)
            print(file=killer.stdin, flush=True)
    assert killer.returncode == 0


def test_a_writer_killed_at_random_moments_leaves_a_whole_version(place):
    rounds = 5 if place.options else 50
    store = store_of(write(place, numbered(0, 10)))
    versions, modes, outcomes = [numbered(0, 10)], [], Counter()
    for kill in kills(place, rounds):
        assert kill["status"] == -signal.SIGKILL
        modes.append(kill["mode"])
        newest = catalog.open_root(store).version
        outcomes["new" if newest > len(versions) else "old"] += 1
        outcomes["lagging"] += catalog.read_root(store, "index.json").version < newest
        # A request that S3 had already received may land a round later, so each version says whose it is.
        while len(versions) < newest:
            whose = read(place, len(versions) + 1)[-1]["round"]
            versions.append((versions[-1] if modes[whose] == "append" else []) + samples_of(whose))
        assert read(place, newest) == versions[-1]
    # Moments lay before the commit, after it, and between it and its copy.
    assert len(modes) == rounds
    assert min(outcomes["old"], outcomes["new"], outcomes["lagging"]) > 0

    write(place, numbered(0, 10), "append")
    assert prune(store, older_than=0).deleted
    found = verify(store)
    assert not found.faults
    assert sorted(files(place)) == sorted(found.sizes)
    assert [read(place, number + 1) for number in range(len(versions))] == versions
