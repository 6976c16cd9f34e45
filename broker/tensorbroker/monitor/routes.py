"""What each HTTP request is answered with. No I/O but reading the page's files, once."""

import base64
import functools
import hashlib
import hmac
import ipaddress
import json
import re
import socket
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from email.message import Message
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from tensorbroker._errors import Error, Invalid, quote
from tensorbroker.monitor import metrics
from tensorbroker.monitor.history import History
from tensorbroker.monitor.metrics import with_rests
from tensorbroker.monitor.query import HistoryQuery, Query
from tensorbroker.net.address import Address

_PAGE = Path(__file__).parent / "page"
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


class Access:
    """Who may read the stats."""

    def __init__(self, address: Address, token: str | None) -> None:
        self._token, self._loopback = token, address.is_loopback
        self._names = {"localhost", address.host.lower(), socket.gethostname().lower()}

    def accepts_token(self, authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        if self._token is None:
            return True
        return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._token.encode())

    def accepts_host(self, header: str) -> bool:
        """Guards against DNS rebinding: such a page's browser names the page's own domain, and has no token."""
        if self._token is not None:
            return True
        try:
            host = urllib.parse.urlsplit(f"//{header}").hostname or ""
            if host and (host in self._names or not (self._loopback or "." in host)):
                return True
            ipaddress.ip_address(host)
        except ValueError:
            return False
        return True


class Sources(NamedTuple):
    """What HTTP's threads call for figures. `stats` and `metrics` may wait or raise `Error`; `problems` must not."""

    stats: Callable[[Query], dict[str, Any]]
    metrics: Callable[[], bytes]
    problems: Callable[[], list[str]]


class Response(NamedTuple):
    status: HTTPStatus
    content_type: str
    body: bytes
    headers: Mapping[str, str] = {}


def error(status: HTTPStatus, message: str, headers: Mapping[str, str] = {}) -> Response:
    return _json(status, {"error": message})._replace(headers=headers)


class Routes:
    def __init__(self, sources: Sources, access: Access) -> None:
        self._sources, self._access, self._history = sources, access, History(time.time())

    def route(self, method: str, target: str, headers: Message) -> Response | Callable[[], Response]:
        """A response, or a function that may take a while to make it."""
        path, _, query = target.partition("?")
        path = path[1:] if path.startswith("//") else path  # A proxy may strip "/prefix", and add a slash of its own.
        host = str(headers.get("Host", ""))
        known, trusted = self._access.accepts_host(host), self._access.accepts_token(str(headers["Authorization"]))
        if method not in ("GET", "HEAD"):
            return error(HTTPStatus.METHOD_NOT_ALLOWED, "every route is read-only", {"Allow": "GET, HEAD"})
        if path == "/healthz":  # A probe has no token, and names whatever host it likes.
            return self._health(explain=known and trusted)
        if not known:
            why = f"the Host {quote(host)} is not this broker's: use its IP address, or give it a token"
            return error(HTTPStatus.FORBIDDEN, why)
        if path not in ("/stats", "/history", "/metrics"):
            why = "the routes are /, /stats, /history, /metrics and /healthz"
            return _files().get(path) or error(HTTPStatus.NOT_FOUND, why)
        if not trusted:
            why = "this needs the broker's token, as Authorization: Bearer TOKEN"
            return error(HTTPStatus.UNAUTHORIZED, why, {"WWW-Authenticate": "Bearer"})
        return functools.partial(self._figures, path, query)

    def snapshot(self, query: Query) -> dict[str, Any]:
        """The stats. Those of the whole broker also go into the history, which is then as fresh as its reader's."""
        stats = self._sources.stats(query)
        if query.namespace is None:
            self._history.record(stats, time.time())
        return stats

    def _health(self, *, explain: bool) -> Response:
        if not (problems := self._sources.problems()):
            return _json(HTTPStatus.OK, {"status": "ok"})
        details = {"problems": problems} if explain else {}
        return _json(HTTPStatus.SERVICE_UNAVAILABLE, {"status": "failing", **details})

    def _figures(self, path: str, query: str) -> Response:
        try:
            if path == "/metrics":
                return Response(HTTPStatus.OK, metrics.CONTENT_TYPE, self._sources.metrics())
            if path == "/history":
                return _json(HTTPStatus.OK, self._history.read(*HistoryQuery.parse(query), time.time()))
            return _json(HTTPStatus.OK, self.snapshot(Query.parse(query)))
        except Invalid as invalid:
            return error(HTTPStatus.BAD_REQUEST, str(invalid))
        except Error as failure:
            return error(HTTPStatus.SERVICE_UNAVAILABLE, str(failure))


def _json(status: HTTPStatus, body: dict[str, Any]) -> Response:
    return Response(status, "application/json", "".join(with_rests(_pieces(body, depth=4))).encode())


def _pieces(thing: object, depth: int) -> Iterator[str]:
    """JSON, a resource at a time: one call of `dumps` holds the GIL until it ends."""
    if not (depth and isinstance(thing, dict) and thing):
        yield json.dumps(thing)
        return
    for index, (key, value) in enumerate(thing.items()):
        yield f"{', ' if index else '{'}{json.dumps(str(key))}: "
        yield from _pieces(value, depth - 1)
    yield "}"


@functools.cache
def inline_script_hashes() -> str:
    """Lets a Content-Security-Policy admit the scripts that are written out in the page itself, and no others."""
    scripts = re.findall(rb"<script>(.*?)</script>", _files()["/"].body.replace(b"\r\n", b"\n"), re.DOTALL)
    return " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'" for script in scripts)


@functools.cache
def _files() -> dict[str, Response]:
    """The page's files by their routes. Requests are looked up here, so no requested path reaches the disk."""
    return {
        "/" if file == _PAGE / "index.html" else f"/{file.relative_to(_PAGE).as_posix()}": Response(
            HTTPStatus.OK, f"{_TYPES[file.suffix]}; charset=utf-8", file.read_bytes()
        )
        for file in _PAGE.rglob("*")
        if file.suffix in _TYPES
    }
