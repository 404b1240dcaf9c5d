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


class ServerProcess:
    """A program that serves HTTP at `endpoint`, on the "{port}" of its command. It is ready on return."""

    def __init__(self, folder, command, variables=None, health="/"):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for _ in range(3):  # another process may take the port first
            port = free_port()
            self.endpoint = f"http://127.0.0.1:{port}"
            with open(folder / "log", "wb") as log:
                self.process = subprocess.Popen(
                    [word.replace("{port}", str(port)) for word in command],
                    cwd=folder,
                    env=os.environ | (variables or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            if self._becomes_ready(port, health):
                return
            self.close()
        raise RuntimeError(f"{command[0]} did not start:\n{(folder / 'log').read_text()}")

    def _becomes_ready(self, port, health):
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
            with contextlib.suppress(OSError), contextlib.closing(connection):
                connection.request("GET", health)
                if connection.getresponse().status < 500:
                    return True
            time.sleep(0.05)
        return False

    def close(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class S3Server(ServerProcess):
    """An S3 server with one bucket. Only MinIO (`checks_keys`) refuses a wrong key."""

    def __init__(self, folder, key=KEY, secret=SECRET):
        self.checks_keys = shutil.which("minio") is not None
        if self.checks_keys:
            command = ["minio", "server", "--quiet", "--address", "127.0.0.1:{port}"]
            settings = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret}
            settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
            super().__init__(
                folder, [*command, "--certs-dir", "certs", "data"], settings, "/minio/health/cluster"
            )
        else:
            super().__init__(folder, [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "{port}"])
        self.options = {"endpoint_url": self.endpoint, "key": key, "secret": secret}
        self.wrong_options = {**self.options, "secret": "streamfmt-wrong-secret"}
        try:
            self.client().create_bucket(Bucket=BUCKET)
        except BaseException:
            self.close()
            raise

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


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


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


class FileHandler(Handler):
    def do_GET(self):
        path = (self.server.root / unquote(urlsplit(self.path).path).lstrip("/")).resolve()
        if not path.is_file() or not path.is_relative_to(self.server.root.resolve()):
            return self.answer(404)
        return self.send_file(path)

    do_HEAD = do_GET

    def send_file(self, path):
        size = path.stat().st_size
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not asked:
            return self.answer(200, path.read_bytes())
        start, last = int(asked[1]), min(int(asked[2] or size), size - 1)
        if start >= size:
            return self.answer(416, headers={"Content-Range": f"bytes */{size}"})
        with open(path, "rb") as file:
            file.seek(start)
            return self.answer(
                206, file.read(last + 1 - start), {"Content-Range": f"bytes {start}-{last}/{size}"}
            )


class HttpServer(LoopbackServer):
    """Publishes the folder `root` at `url`, with ranges and without listings."""

    def __init__(self, root, handler=FileHandler):
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)
        super().__init__(handler)
        self.url = self.endpoint
