"""Loopback servers for Azure (Azurite), GCS (an emulator behind a gate of ours) and the Hub (a stand-in)."""

import base64
import contextlib
import http.client
import importlib.util
import json
import re
import shutil
import sys
import threading
import uuid
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

from testbed.servers import (
    BUCKET,
    FileHandler,
    Handler,
    HttpServer,
    LoopbackServer,
    Place,
    ServerProcess,
)

TOKEN, WRONG_TOKEN = "streamfmt-test-token", "streamfmt-wrong-token"


def _need(*modules):
    for module in modules:
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"needs the package {module}")


class AzureServer(ServerProcess):
    """Azurite, with one container. It checks keys and honours conditions."""

    def __init__(self, folder):
        _need("adlfs")
        if not shutil.which("azurite-blob"):
            pytest.skip("needs azurite-blob on the PATH (npm install azurite)")
        from azure.storage.blob import BlobServiceClient

        command = ["azurite-blob", "--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence"]
        command += ["--silent", "--blobHost", "127.0.0.1", "--blobPort", "{port}"]
        super().__init__(folder, command, {"AZURITE_ACCOUNTS": f"tests:{self.key(TOKEN)}"})
        self.options, self.wrong_options = map(self._options, (TOKEN, WRONG_TOKEN))
        self.client = BlobServiceClient.from_connection_string(self.options["connection_string"])
        self.client.create_container(BUCKET)

    @staticmethod
    def key(token):
        return base64.b64encode(token.encode()).decode()

    def _options(self, token):
        parts = ["AccountName=tests", f"AccountKey={self.key(token)}", f"BlobEndpoint={self.endpoint}/tests"]
        return {"connection_string": ";".join(["DefaultEndpointsProtocol=http", *parts])}

    def place(self):
        return Place(f"az://{BUCKET}/{uuid.uuid4().hex[:12]}", dict(self.options), self.endpoint)


class GcsServer(LoopbackServer):
    """gcp-storage-emulator with one bucket, behind a gate that adds what the emulator lacks.

    That is: checking the token, `ifGenerationMatch=0`, and 416 past a file's end.
    """

    def __init__(self, folder):
        _need("gcsfs", "gcp_storage_emulator")
        command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--quiet", "--in-memory"]
        command += ["--host", "127.0.0.1", "--port", "{port}", "--default-bucket", BUCKET]
        self.emulator, self.lock = ServerProcess(folder, command), threading.Lock()
        super().__init__(_GcsGate)
        self.options, self.wrong_options = (
            {"endpoint_url": self.endpoint, "token": token} for token in (TOKEN, WRONG_TOKEN)
        )

    def place(self):
        return Place(f"gs://{BUCKET}/{uuid.uuid4().hex[:12]}", dict(self.options), self.endpoint)

    def close(self):
        super().close()
        self.emulator.close()


class _GcsGate(Handler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._fail(401, "Invalid Credentials")
        with self.server.lock:  # the emulator serves one request at a time
            if "uploadType=multipart" in self.path:
                return self._upload(body)
            status, headers, data = self._ask(self.command, self.path, body, dict(self.headers))
        if status == 206 and not data:
            return self._fail(416, "The requested range cannot be satisfied.")
        return self.answer(
            status, data, {name: headers[name] for name in ("Content-Range", "Location", "Range")}
        )

    do_GET = do_POST = do_PUT = do_DELETE = relay

    def _upload(self, body):
        kind = self.headers["Content-Type"]
        boundary = b"\n--" + re.search(r'boundary="(.*)"', kind)[1].encode()
        first, second, end = body.split(boundary)
        name = quote(json.loads(first.partition(b"\n\n")[2])["name"], safe="")
        path = f"{urlsplit(self.path).path.removeprefix('/upload')}/{name}"
        if "ifGenerationMatch=0" in self.path and self._ask("GET", path)[0] == 200:
            return self._fail(412, "The precondition did not hold.")
        # The emulator reads an upload as an e-mail, and would drop a carriage return at its end.
        head, _, data = second.partition(b"\n\n")
        second = head + b"\nContent-Transfer-Encoding: base64\n\n" + base64.b64encode(data)
        status, _, reply = self._ask(
            "POST", self.path, boundary.join([first, second, end]), {"Content-Type": kind}
        )
        return self.answer(status, reply)

    def _ask(self, method, path, body=None, headers=None):
        address = urlsplit(self.server.emulator.endpoint).netloc
        with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return reply.status, reply.headers, reply.read()

    def _fail(self, status, message):
        self.answer(status, json.dumps({"error": {"code": status, "message": message}}).encode())


class HubServer(HttpServer):
    """Publishes the folder `root` as the Hub's dataset repository at `url`. `gated` refuses its files.

    The folder is the branch main. `commit()` keeps its present files under the commit that main has now.
    """

    def __init__(self, root):
        _need("huggingface_hub")
        super().__init__(root, _HubHandler)
        self.commits, self.head = {}, uuid.uuid4().hex + "0" * 8
        self.url, self.gated = "hf://datasets/team/data", False
        self.options, self.wrong_options = (
            {"endpoint": self.endpoint, "token": token} for token in (TOKEN, WRONG_TOKEN)
        )

    def commit(self):
        self.commits[self.head] = shutil.copytree(self.root, self.root.with_name(self.head))
        self.head = uuid.uuid4().hex + "0" * 8


class _HubHandler(FileHandler):
    def do_GET(self):
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        route = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/?[^/]*)(?:/([\w-]+)/(main|\w{40})/?(.*))?", urlsplit(self.path).path
        )
        repository, verb, name = route[1], route[2], unquote(route[4] or "")
        self.root = self.server.commits.get(route[3], self.server.root)
        path = self.root / name
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.answer(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
        elif repository != "team/data":
            self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        elif verb == "resolve" and self.server.gated:
            self.answer(403, headers={"X-Error-Code": "GatedRepo"})
        elif verb == "resolve" and path.is_file():
            self.send_file(path)
        elif verb == "tree" and path.is_dir():
            self._describe(path.rglob("*") if "recursive=true" in self.path.lower() else path.iterdir())
        elif verb == "paths-info":
            self._describe(filter(Path.exists, (self.root / name for name in form["paths"])))
        elif verb in (None, "revision"):
            self.answer(200, json.dumps({"id": repository, "sha": self.server.head}).encode())
        else:
            self.answer(404, headers={"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_POST = do_GET

    def _describe(self, paths):
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(self.root)),
                "size": path.stat().st_size,
                "oid": "0" * 40,
            }
            for path in paths
        ]
        self.answer(200, json.dumps(entries).encode())


def places(kind, request):
    """Return a fresh Place to write to, and the one at which a store of that kind then has the same files."""
    if kind in ("local", "memory", "chained"):
        folder = request.getfixturevalue("tmp_path") / uuid.uuid4().hex
        place = Place({"local": "", "memory": "memory:/", "chained": "dir::file://"}[kind] + str(folder))
        return place, place
    server = request.getfixturevalue(f"{kind}_server")
    if kind in ("http", "hub"):
        published = Place(f"{server.url}/data", getattr(server, "options", None), server.endpoint)
        return Place(str(server.root / "data")), published
    place = server.place()
    return place, place


def through(proxy, place):
    """Return the same Place, reached through a proxy before its server."""
    moved = json.dumps([place.url, place.options]).replace(place.endpoint, proxy.endpoint)
    return Place(*json.loads(moved), proxy.endpoint)
