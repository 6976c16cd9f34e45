"""A small HTTP server, on threads of its own: one for all connections, and two that wait for figures and format them.

A connection carries one request. A slow one holds a descriptor until its deadline, or until newer ones need its place.
The server also asks for the snapshots of the history, so that the loop needs no timer for them.
"""

import asyncio
import contextlib
import email.parser
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

from tensorbroker._errors import Error, log
from tensorbroker.monitor import history
from tensorbroker.monitor.query import Query
from tensorbroker.monitor.routes import Access, Response, Routes, Sources, error, inline_script_hashes
from tensorbroker.net.address import Address

_CONNECTIONS = 256
_REQUEST_BYTES = 32 << 10
_DEADLINE = 10.0  # A client has so many seconds to send its request, and as many to read the response.
_REST, _LONGEST_REST = 100, 30.0  # The history rests so many times as long as a snapshot took, up to so many seconds.
_HEADERS = {
    "Connection": "close",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_POLICY = (
    "default-src 'none'; script-src 'self' {}; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class HttpServer:
    """Binds when it is made, and answers from `start` until `close`. HTTP's own thread owns the open connections."""

    def __init__(self, address: Address, sources: Sources, token: str | None = None) -> None:
        family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        both = address.host == "::" and socket.has_dualstack_ipv6()
        self._socket = socket.create_server(address, family=family, dualstack_ipv6=both)
        self.address = address._replace(port=self._socket.getsockname()[1])
        self._routes = Routes(sources, Access(address, token))
        self._workers = ThreadPoolExecutor(2, "tensorbroker-stats")
        # Each says whether its request has arrived. The oldest is first.
        self._open: dict[asyncio.Task[None], bool] = {}
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="tensorbroker-http", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()
        self._loop.close()
        self._socket.close()
        self._workers.shutdown(wait=False, cancel_futures=True)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._converse, sock=self._socket, limit=_REQUEST_BYTES)
        recorder = asyncio.create_task(self._record())
        await self._closing.wait()
        recorder.cancel()
        server.close()

    async def _record(self) -> None:
        """Keeps the history going while nobody asks. A large broker is asked less often, so that it costs little."""
        await asyncio.sleep(1)  # A relay has not yet reached its broker, and that is nothing to remember.
        took = 0.0
        while True:
            began = time.monotonic()
            try:
                await self._loop.run_in_executor(self._workers, self._routes.snapshot, Query(limit=0))
            except Error:
                pass  # The loop is stuck or stopping, and the history will have a gap.
            except Exception:
                log.exception("a snapshot could not be added to the history")
            took_before, took = took, time.monotonic() - began
            rest = _REST * min(took_before, took)  # One slow snapshot may be a hiccup, and says nothing of size.
            await asyncio.sleep(min(max(history.STEP, rest), _LONGEST_REST))

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._open) >= _CONNECTIONS:
            oldest = min(self._open, key=self._open.__getitem__)  # Connections with no whole request go first.
            del self._open[oldest]
            oldest.cancel()
        task = asyncio.current_task()
        assert task is not None
        self._open[task] = False
        try:
            # The client left, was too slow, or made way for a newer one.
            with contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
                writer.transport.set_write_buffer_limits(0)  # So `drain` waits until the system has every byte.
                writer.write(await self._answer(reader, task))
                async with asyncio.timeout(_DEADLINE):
                    await writer.drain()
        finally:
            self._open.pop(task, None)
            writer.transport.abort()

    async def _answer(self, reader: asyncio.StreamReader, task: asyncio.Task[None]) -> bytes:
        try:
            async with asyncio.timeout(_DEADLINE):
                head = await reader.readuntil(b"\r\n\r\n")
            line, _, rest = head.decode("latin-1").partition("\r\n")
            method, target, _ = line.split(" ")
        except (ValueError, asyncio.LimitOverrunError):
            why = f"expected an HTTP request of at most {_REQUEST_BYTES:,} bytes"
            return _encode(error(HTTPStatus.BAD_REQUEST, why))
        self._open[task] = True
        try:
            found = self._routes.route(method, target, email.parser.HeaderParser().parsestr(rest))
            response = await self._loop.run_in_executor(self._workers, found) if callable(found) else found
        except Exception:
            log.exception("an HTTP request could not be answered")
            response = error(HTTPStatus.INTERNAL_SERVER_ERROR, "the broker failed; its log says why")
        return _encode(response, body=method != "HEAD")


def _encode(response: Response, *, body: bool = True) -> bytes:
    content = {"Content-Type": response.content_type, "Content-Length": len(response.body)}
    policy = {"Content-Security-Policy": _POLICY.format(inline_script_hashes())}
    headers = {**content, **_HEADERS, **policy, **response.headers}
    lines = [f"HTTP/1.1 {response.status.value} {response.status.phrase}", *(f"{k}: {v}" for k, v in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + (response.body if body else b"")
