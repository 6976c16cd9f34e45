"""`GET /stats`, on threads of its own. It only ever asks the loop for a snapshot."""

import json
import socket
import socketserver
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from tensorbroker.protocol.address import Address


class HttpServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = not hasattr(socket, "SO_EXCLUSIVEADDRUSE")  # on Windows it would share a port in use

    def __init__(self, address: Address, snapshot: Callable[[], dict[str, Any]]) -> None:
        self.address_family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        super().__init__(address, _Handler)
        self.address = address._replace(port=self.server_address[1])
        self.snapshot = snapshot

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(3600,), name="tensorbroker-http", daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up early is no news."""


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer
    timeout = 10

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/stats":
            self._respond(HTTPStatus.NOT_FOUND, {"error": "the only route is /stats"})
            return
        try:
            self._respond(HTTPStatus.OK, self.server.snapshot())
        except TimeoutError:
            self._respond(HTTPStatus.SERVICE_UNAVAILABLE, {"error": "the broker's loop did not answer"})

    def _respond(self, status: HTTPStatus, body: dict[str, Any]) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, format: str, *args: Any) -> None:
        pass
