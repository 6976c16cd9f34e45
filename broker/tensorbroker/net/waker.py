"""Wakes a thread that is polling sockets. Waking takes no lock, so signal handlers and finalizers may do it."""

import socket


class Waker:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def wake(self) -> None:
        try:  # noqa: SIM105 - This is on the path of every call.
            self._writer.send(b"!")
        except OSError:  # The socket is closed, or is full of earlier wakes.
            pass

    def clear(self) -> None:
        try:  # noqa: SIM105
            self._reader.recv(4096)
        except BlockingIOError:
            pass

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
