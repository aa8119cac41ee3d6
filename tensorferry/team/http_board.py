"""A team of hosts that need no JAX. The first keeps the board in memory, and serves it to those who have the token."""

import hashlib
import http.client
import socket
import threading
import xmlrpc.client
from socketserver import ThreadingMixIn
from typing import Any
from xmlrpc.server import SimpleXMLRPCRequestHandler, SimpleXMLRPCServer

from tensorferry.errors import StageError
from tensorferry.hosts import Hosts
from tensorferry.team.protocol import Board, Team, UnreachableError

_SOCKET_TIMEOUT_S = 30.0


def team_of(hosts: Hosts, timeout_s: float) -> Team:
    path = "/" + hashlib.sha256(hosts.token.encode()).hexdigest()
    board = _RemoteBoard(f"http://{hosts.coordinator}{path}") if hosts.index else _ServedBoard(hosts.coordinator, path)
    return Team(board, hosts.index, hosts.count, timeout_s)


class _Server(ThreadingMixIn, SimpleXMLRPCServer):
    daemon_threads = False  # closing waits until the last replies are sent
    request_queue_size = 1024


class _Server6(_Server):
    address_family = socket.AF_INET6


class _ServedBoard(Board):
    def __init__(self, address: str, path: str) -> None:
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()
        host, _, port = address.rpartition(":")
        bind = host.strip("[]") if host.startswith(("127.", "localhost", "[::1]")) else ""
        server = _Server6 if host.startswith("[") else _Server
        settings = {"rpc_paths": (path,), "timeout": _SOCKET_TIMEOUT_S, "protocol_version": "HTTP/1.0"}
        handler = type("Handler", (SimpleXMLRPCRequestHandler,), settings)
        try:
            self._server = server((bind, int(port)), handler, False, allow_none=True, use_builtin_types=True)
        except OSError as error:
            raise StageError(f"Cannot listen for the other hosts on port {port}: {error.strerror}.") from None
        for method in (self.put, self.get, self.folder):
            self._server.register_function(method)  # type: ignore[arg-type]
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def put(self, key: str, value: bytes) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def get(self, key: str, wait_s: float) -> bytes | None:
        with self._changed:
            return self._changed.wait_for(lambda: self._values.get(key), wait_s)

    def folder(self, name: str) -> dict[str, bytes]:
        with self._changed:
            return {key[len(name) + 1 :]: value for key, value in self._values.items() if key.startswith(name + "/")}

    def close(self, *, erase: bool) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Transport(xmlrpc.client.Transport):
    def make_connection(self, host: Any) -> http.client.HTTPConnection:
        connection = super().make_connection(host)
        connection.timeout = _SOCKET_TIMEOUT_S
        return connection


class _RemoteBoard(Board):
    def __init__(self, url: str) -> None:
        self._url = url

    def put(self, key: str, value: bytes) -> None:
        self._call("put", key, value)

    def get(self, key: str, wait_s: float) -> bytes | None:
        return self._call("get", key, wait_s)

    def folder(self, name: str) -> dict[str, bytes]:
        return self._call("folder", name)

    def close(self, *, erase: bool) -> None:
        """It holds no connection."""

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            with xmlrpc.client.ServerProxy(self._url, _Transport(use_builtin_types=True)) as server:
                return getattr(server, method)(*arguments)
        except (OSError, http.client.HTTPException, xmlrpc.client.Error):
            raise UnreachableError from None  # the error's text would quote the path
