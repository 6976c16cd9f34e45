"""A loopback TCP proxy that breaks the link between clients and a broker on demand."""

import contextlib
import math
import select
import socket
import threading
import time

REQUESTS, REPLIES = "requests", "replies"


class Proxy:
    """Forwards `address` to the broker's ROUTER. The PUB port does not pass through it."""

    def __init__(self, target):
        host, port = target.removeprefix("tcp://").split(":")
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.connections = 0
        self.forwarded = {REQUESTS: 0, REPLIES: 0}  # bytes
        self.held = {REQUESTS: 0, REPLIES: 0}  # bytes that were read, and wait for `resume`
        self.rate = None  # If it is set, requests pass at so many bytes a second.
        self._stalled = set()
        self._allowance = {REQUESTS: None, REPLIES: None}
        self._stall_at = {}
        self._sockets = set()
        self._closed = False
        self._changed = threading.Condition()
        self._threads = []
        self._start(self._accept)

    def cut(self):
        """Drops every connection, with whatever was stalled in it. Clients may connect again."""
        with self._changed:
            for end in self._sockets:
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
            self._sockets.clear()
            self._changed.notify_all()

    def cut_after(self, size, direction=REQUESTS):
        """Cuts once, when `size` more bytes have passed in that direction."""
        with self._changed:
            self._allowance[direction] = size

    def stall(self, *directions):
        """Stops forwarding REQUESTS, REPLIES or by default both, on old and new connections, and closes none."""
        with self._changed:
            self._stalled.update(directions or (REQUESTS, REPLIES))

    def stall_after(self, size, direction=REQUESTS):
        """Stalls that direction once at least `size` more bytes have passed."""
        with self._changed:
            self._stall_at[direction] = self.forwarded[direction] + size

    def resume(self, *directions):
        with self._changed:
            self._stalled.difference_update(directions or (REQUESTS, REPLIES))
            self._changed.notify_all()

    def close(self):
        with self._changed:
            self._closed = True
            self.cut()
        self._threads[0].join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _start(self, function, *args):
        self._threads.append(threading.Thread(target=function, args=args, name="proxy", daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with self._listener, contextlib.ExitStack() as opened:
            while not self._closed:
                if select.select([self._listener], [], [], 0.02)[0]:
                    near = opened.enter_context(self._listener.accept()[0])
                    try:
                        self._join(near, opened.enter_context(socket.create_connection(self._target)))
                    except OSError:
                        near.close()
            self.cut()
            for thread in self._threads[1:]:
                thread.join()

    def _join(self, near, far):
        for end in near, far:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._changed:
            self._sockets |= {near, far}
            self.connections += 1
        self._start(self._pump, near, far, REQUESTS)
        self._start(self._pump, far, near, REPLIES)

    def _pump(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 14 if self.rate else 1 << 18):
                with self._changed:
                    self.held[direction] += len(data)
                    self._changed.wait_for(lambda: direction not in self._stalled or source not in self._sockets)
                    self.held[direction] -= len(data)
                    if source not in self._sockets:
                        return
                    allowance = self._allowance[direction]
                    last = allowance is not None and len(data) >= allowance
                    if allowance is not None:
                        data, self._allowance[direction] = data[:allowance], None if last else allowance - len(data)
                    self.forwarded[direction] += len(data)
                    if self.forwarded[direction] >= self._stall_at.get(direction, math.inf):
                        del self._stall_at[direction]
                        self._stalled.add(direction)
                sink.sendall(data)
                if self.rate and direction == REQUESTS:
                    time.sleep(len(data) / self.rate)
                if last:
                    break
        for end in source, sink:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
