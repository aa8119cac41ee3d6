"""The network between a client and the service: latency, bandwidth, faults and bearer tokens."""

import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.gcs.service import Reply, Request, Service

FAULTS = (408, 429, 500, 502, 503, 504, "reset", "stall", "lost reply", "cut short")
_SLICE_BYTES = 1 << 19


class Proxy:
    def __init__(self, emulator):
        self.service = Service(emulator)
        self.requests = []
        self.latency_seconds = 0.0
        self.bytes_per_second = None
        """For each connection."""
        self.intercept = lambda request: None
        """Called before each request is served, and may block. Returns None, a status, "damage" or one of `FAULTS`."""
        self.accounts = None
        """If set, an `Accounts` whose tokens each request must bear."""

    def answer(self, request):
        if self.accounts:
            request.caller = self.accounts.bearer(request)
            if request.caller is None:
                return Reply.error(401, "Invalid Credentials")
        return self.service.answer(request)

    def count(self, *kinds):
        return sum(not kinds or request.kind in kinds for request in self.requests)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients are killed in mid-request on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        proxy, started = self.server.proxy, time.monotonic()
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            return self.reset()
        request = Request(self.command, self.path, dict(self.headers), body)
        proxy.requests.append(request)
        fault = proxy.intercept(request)
        if fault == "stall":
            self.rfile.read(1)  # until the client gives up
        if fault in ("stall", "reset"):
            return self.reset()
        if fault == "damage" and request.content:
            request.content = _flipped(request.content)
        self.pace(started + proxy.latency_seconds, size)
        reply = Reply.error(fault) if isinstance(fault, int) else proxy.answer(request)
        request.status, request.body, request.content = reply.status, None, None
        if fault == "lost reply":
            return self.reset()
        self.send_response(reply.status)
        for name, value in (reply.headers | {"Content-Length": len(reply.body)}).items():
            if name not in ("Server", "Date"):
                self.send_header(name, value)
        self.end_headers()
        body = _flipped(reply.body) if fault == "damage" and request.kind == "read" else reply.body
        body, started = memoryview(body)[: len(body) // 2 if fault == "cut short" else None], time.monotonic()
        for start in range(0, len(body), _SLICE_BYTES):
            self.pace(started, min(start + _SLICE_BYTES, len(body)))
            self.wfile.write(body[start : start + _SLICE_BYTES])
        self.close_connection |= fault == "cut short"

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def pace(self, since, nbytes):
        rate = self.server.proxy.bytes_per_second
        if (early := since + (nbytes / rate if rate else 0) - time.monotonic()) > 0:
            time.sleep(early)

    def reset(self):
        with suppress(OSError):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        self.close_connection = True

    def log_message(self, *_):
        pass


def _flipped(data):
    return bytes([data[0] ^ 1]) + data[1:]


@contextmanager
def serving(proxy, tls=None):
    """Serve `proxy` on a free loopback port, which becomes its `url`."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.proxy, proxy.url = proxy, f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            server.shutdown()
