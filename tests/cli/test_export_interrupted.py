"""`streamfmt export` as a real process that is stopped in mid-run, while a download is held back."""

import signal
import subprocess
import sys

import pytest

from testbed.proxy import Proxy
from tests.support.folders import numbered, write
from tests.support.loading import wait_until


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stopped_export_leaves_no_file(http_server, tmp_path, number):
    write(http_server.root, numbered(0, 10))
    with Proxy(http_server.url) as proxy:
        proxy.fault = lambda request: "stall" if "chunks" in request.path else None
        command = [sys.executable, "-m", "streamfmt_cli.main", "export", proxy.endpoint, tmp_path / "a.jsonl"]
        with subprocess.Popen(command) as process:
            try:
                wait_until(lambda: list(tmp_path.iterdir()) and any(request.fault for request in proxy.log))
                process.send_signal(number)
                assert process.wait(60) == 128 + number
            finally:
                process.kill()
    assert list(tmp_path.iterdir()) == []
