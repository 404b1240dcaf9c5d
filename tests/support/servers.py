"""Real servers on loopback: S3 (MinIO if it is on the PATH, else moto's) and plain HTTP."""

import contextlib
import dataclasses
import http.client
import http.server
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from urllib.parse import unquote, urlsplit

KEY, SECRET = "streamfmt-test-key", "streamfmt-test-secret"
BUCKET = "streamfmt-tests"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclasses.dataclass
class Place:
    """Somewhere to keep a dataset: `url`, and `options` to pass as storage_options."""

    url: str
    options: dict | None = None
    endpoint: str | None = None


class S3Server:
    """An S3 server with one bucket. Only MinIO (`checks_keys`) refuses a wrong key."""

    def __init__(self, folder, key=KEY, secret=SECRET):
        self.checks_keys = shutil.which("minio") is not None
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for _ in range(3):  # another process may take the port first
            self.endpoint = f"http://127.0.0.1:{free_port()}"
            if self._start(folder, key, secret):
                break
        else:
            raise RuntimeError(f"The S3 server did not start:\n{(folder / 'log').read_text()}")
        self.options = {"endpoint_url": self.endpoint, "key": key, "secret": secret}
        try:
            self.client().create_bucket(Bucket=BUCKET)
        except BaseException:
            self.close()
            raise

    def _start(self, folder, key, secret):
        address = urlsplit(self.endpoint)
        if self.checks_keys:
            command = ["minio", "server", "--quiet", "--address", address.netloc]
            command += ["--certs-dir", str(folder / "certs"), str(folder / "data")]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(address.port)]
        settings = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret}
        settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        with open(folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                command, env=os.environ | settings, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), contextlib.closing(_connect(address)) as connection:
                connection.request("GET", "/minio/health/cluster" if self.checks_keys else "/")
                if connection.getresponse().status == 200:
                    return True
            time.sleep(0.05)
        self.close()
        return False

    def client(self):
        """Return a botocore client, to look at the server without the code under test."""
        import botocore.session

        return botocore.session.Session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.options["key"],
            aws_secret_access_key=self.options["secret"],
        )

    def place(self):
        """Return a prefix that nothing has used."""
        return Place(f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}", dict(self.options), self.endpoint)

    def close(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _connect(address):
    return http.client.HTTPConnection(address.hostname, address.port, timeout=30)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass


class LoopbackServer(http.server.ThreadingHTTPServer):
    """An HTTP server on threads of this process, which serves from when it is made until `close`."""

    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # a client that hangs up is no error
            super().handle_error(request, client_address)

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def __exit__(self, *_):
        self.close()


class HttpServer(LoopbackServer):
    """Publishes the folder `root` at `url`, with ranges and without listings."""

    def __init__(self, root):
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)
        super().__init__(_FileHandler)
        self.url = self.endpoint


class _FileHandler(Handler):
    def do_GET(self):
        path = (self.server.root / unquote(urlsplit(self.path).path).lstrip("/")).resolve()
        if not path.is_file() or not path.is_relative_to(self.server.root.resolve()):
            return self._answer(404)
        size = path.stat().st_size
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not asked:
            return self._answer(200, path.read_bytes())
        start, last = int(asked[1]), min(int(asked[2] or size), size - 1)
        if start >= size:
            return self._answer(416, content_range=f"bytes */{size}")
        with open(path, "rb") as file:
            file.seek(start)
            return self._answer(206, file.read(last + 1 - start), f"bytes {start}-{last}/{size}")

    do_HEAD = do_GET

    def _answer(self, status, body=b"", content_range=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if content_range:
            self.send_header("Content-Range", content_range)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
