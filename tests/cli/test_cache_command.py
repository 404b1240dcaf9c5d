"""`streamfmt cache info` and `streamfmt cache clear`."""

import json
import subprocess
import sys
from pathlib import Path

from streamfmt.cache import Cache
from tests.support.caches import SIZE, entry, fetch, kept


def run(*arguments):
    command = [sys.executable, "-m", "cli.main", "cache", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, cwd=Path(__file__).parents[2])


def test_info_shows_the_default_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMFMT_CACHE_DIR", str(tmp_path))
    cache = Cache()
    assert run("info").stdout == f"{cache.folder}: 0 files (0 B)\n"
    fetch(cache, entry(1))
    fetch(cache, entry(2))
    shown = json.loads(run("info", "--json").stdout)
    assert (shown["folder"], shown["files"]) == (cache.folder, 2)
    assert shown["bytes"] >= 2 * SIZE


def test_clear_spares_what_a_running_job_uses(tmp_path):
    cache = Cache(tmp_path)
    in_use = [fetch(cache, entry(number)) for number in (1, 2, 3)][0]  # noqa: RUF015
    deleted, spared = run("clear", "--cache-dir", tmp_path).stdout.splitlines()
    assert deleted.startswith("Deleted 2 files")
    assert spared.startswith("Kept 1 file ")
    assert in_use
    assert kept(cache) == {1}


def test_a_url_is_no_cache_dir():
    result = run("clear", "--cache-dir", "s3://bucket/cache")
    assert result.returncode == 1
    assert result.stderr == "Error: cache_dir is a URL. Give the path of a folder on a local disk.\n"
