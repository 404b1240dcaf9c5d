"""A real HTTP proxy on loopback, which counts what passes through it and spoils requests on demand.

with Proxy(server.endpoint, server.options) as proxy:
    proxy.fault = lambda request: Fault.CUT if request.number == 0 else None
    read_something(storage_options=proxy.options)
"""

import dataclasses
import enum
import http.client
import random
import socket
import struct
import threading
from urllib.parse import urlsplit

from testbed.servers import Handler, LoopbackServer

_HOP_HEADERS = ("connection", "content-length", "keep-alive", "transfer-encoding")
_TRICKLE_PIECES = 10


class Fault(enum.StrEnum):
    CUT = "cut"  # half of the body, then the connection closes
    UNAVAILABLE = "503"
    NOT_IMPLEMENTED = "501"
    STALL = "stall"  # no answer, until the client hangs up
    STALL_BODY = "stall_body"  # half of the body, then nothing
    RESET = "reset"
    FLIP = "flip"  # one bit of a download's body
    IGNORE_RANGE = "ignore_range"
    DELAY = "delay"  # a right answer, `proxy.delay` seconds late
    TRICKLE = "trickle"  # a right answer, in ten pieces that are `proxy.delay` seconds apart
    DOWN = "down"  # the connection closes with no answer
    LOSE_REPLY = "lose_reply"  # the server does the work, and its answer is lost
    FAIL_AFTER = "fail_after"  # the server does the work, and the answer is 503
    FORBIDDEN = "403"


SPOILERS = (Fault.CUT, Fault.UNAVAILABLE, Fault.STALL, Fault.RESET, Fault.FLIP, Fault.IGNORE_RANGE)


@dataclasses.dataclass
class Request:
    number: int  # from 0, since the last reset
    method: str
    path: str
    headers: dict  # by lower-case name
    fault: Fault | None = None


def first(count, fault, method=None):
    """Return a `proxy.fault` that spoils the next `count` requests, or those of one method."""
    faults = iter([fault] * count)
    return lambda request: next(faults, None) if method in (None, request.method) else None


def at_random(share, faults=SPOILERS, seed=0):
    """Return a `proxy.fault` that spoils a share of the requests."""
    generator = random.Random(seed)
    return lambda request: generator.choice(faults) if generator.random() < share else None


class Proxy(LoopbackServer):
    """Stands before the server at `upstream`.

    `options` are the server's storage_options, pointed here. `fault(request)` returns a Fault, its string,
    or None. `requests` counts requests, `log` lists them, and `bytes_served` sums the bodies of answers.
    """

    def __init__(self, upstream, options=None):
        self.upstream = urlsplit(upstream)
        self.fault = None
        self.delay = 0.03
        self.edit = lambda name, value: value  # may change the headers of an answer
        self._lock = threading.Lock()
        self.reset()
        super().__init__(_Relay)
        self.options = {**(options or {}), "endpoint_url": self.endpoint}

    def reset(self):
        """Set the counts back to nothing. The fault stays."""
        with self._lock:
            self.log, self.bytes_served = [], 0

    @property
    def requests(self):
        return len(self.log)

    def admit(self, method, path, headers):
        with self._lock:
            request = Request(len(self.log), method, path, {k.lower(): v for k, v in headers.items()})
            self.log.append(request)
        chosen = self.fault and self.fault(request)
        request.fault = Fault(chosen) if chosen else None
        return request

    def count(self, size):
        with self._lock:
            self.bytes_served += size


class _Relay(Handler):
    def setup(self):
        super().setup()
        self.origin = http.client.HTTPConnection(self.server.upstream.netloc, timeout=120)

    def finish(self):
        self.origin.close()
        super().finish()

    def relay(self):
        length = int(self.headers.get("Content-Length", 0))
        upload = self.rfile.read(length)
        if len(upload) < length or self.server.closed.is_set():
            return self._hang_up()
        request = self.server.admit(self.command, self.path, self.headers)
        fault = request.fault
        if fault in (Fault.DOWN, Fault.RESET, Fault.STALL):
            return self._hang_up(fault)
        if fault == Fault.UNAVAILABLE:
            body = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
            return self._answer(503, [], body)
        if fault == Fault.NOT_IMPLEMENTED:
            return self._answer(501, [], b"<Error><Code>NotImplemented</Code></Error>")
        if fault == Fault.FORBIDDEN:
            return self._answer(403, [], b"<Error><Code>AccessDenied</Code></Error>")
        if fault == Fault.DELAY:
            self.server.closed.wait(self.server.delay)
        status, headers, body = self._forward(upload)
        if fault == Fault.FAIL_AFTER:
            return self._answer(503, [], b"")
        if fault == Fault.LOSE_REPLY or (fault in (Fault.CUT, Fault.STALL_BODY) and not body):
            return self._hang_up()
        if fault == Fault.IGNORE_RANGE and status == 206:
            status, headers, body = self._forward_without_range(request)
        # A listing has no checksum but TLS's, so only files are flipped.
        if (
            fault == Fault.FLIP
            and body
            and self.command == "GET"
            and status < 300
            and "list-type" not in self.path
        ):
            body = bytearray(body)
            body[random.Random(request.number).randrange(len(body))] ^= 1
        return self._answer(status, headers, body, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _forward(self, upload, headers=None):
        # The Host header stays ours, because the client has signed it.
        headers = headers or dict(self.headers)
        try:
            self.origin.request(self.command, self.path, upload or None, headers)
            reply = self.origin.getresponse()
        except ConnectionError:  # the server had closed the idle connection
            self.origin.close()
            self.origin.request(self.command, self.path, upload or None, headers)
            reply = self.origin.getresponse()
        return reply.status, reply.getheaders(), reply.read()

    def _forward_without_range(self, request):
        headers = {name: value for name, value in self.headers.items() if name.lower() != "range"}
        if "range" in request.headers.get("authorization", ""):
            headers = self._sign_again(headers)
        return self._forward(b"", headers)

    def _sign_again(self, headers):
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        unsigned = AWSRequest(self.command, f"http://{headers['Host']}{self.path}")
        credentials = Credentials(self.server.options["key"], self.server.options["secret"])
        S3SigV4Auth(credentials, "s3", "us-east-1").add_auth(unsigned)
        return {"Host": headers["Host"], **unsigned.headers}

    def _answer(self, status, headers, body, fault=None):
        self.send_response_only(status)
        length = len(body)
        for name, value in headers:
            if name.lower() not in _HOP_HEADERS:
                self.send_header(name, self.server.edit(name.lower(), value))
            elif name.lower() == "content-length" and self.command == "HEAD":
                length = value
        self.send_header("Content-Length", str(length))
        self.end_headers()
        if self.command == "HEAD":
            return
        if fault in (Fault.CUT, Fault.STALL_BODY):
            self._send(body[: len(body) // 2])
            self._hang_up(fault)
        elif fault == Fault.TRICKLE:
            step = len(body) // _TRICKLE_PIECES + 1
            for start in range(0, len(body), step):
                self.server.closed.wait(self.server.delay)
                self._send(body[start : start + step])
        else:
            self._send(body)

    def _send(self, data):
        self.server.count(len(data))  # first, so that a client that has its answer finds it counted
        self.wfile.write(data)

    def _hang_up(self, fault=None):
        self.close_connection = True
        if fault in (Fault.STALL, Fault.STALL_BODY):
            self.connection.recv(1)  # returns when the client gives up
        if fault == Fault.RESET:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
