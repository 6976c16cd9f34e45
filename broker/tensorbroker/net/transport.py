"""Multipart messages on a ZeroMQ socket, without the enums that pyzmq builds for every frame."""

import contextlib
import errno
import os
from collections.abc import Sequence
from typing import Any

import zmq
import zmq.backend

from tensorbroker.wire import SMALL, Frame

Socket = zmq.Socket[bytes]

VIA = b"TV\x01"
"""How the frame starts by which a relay knows one of its clients. It goes before the header, in both directions."""

_NOW, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_EVENTS, _READABLE, _HAS_MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)
_backend: Any = zmq.backend.Socket
_send, _recv, _get = _backend.send, _backend.recv, _backend.get


def open_socket(context: zmq.Context[Any], kind: int, *, ipv6: bool, **options: Any) -> Socket:
    """ZeroMQ's own heartbeats stay off: they would cut a link in the middle of one slow frame."""
    socket: Socket = context.socket(kind)
    for option, value in {"linger": 0, "tcp_keepalive": 1, "ipv6": ipv6, **options}.items():
        setattr(socket, option, value)
    return socket


def open_monitor(socket: Socket, events: int, name: str) -> Socket:
    """It holds any number of events. ZeroMQ blocks on a full one, under a lock that closing it needs."""
    socket.monitor(f"inproc://{name}", events)
    monitor = open_socket(socket.context, zmq.PAIR, ipv6=False, rcvhwm=0)
    monitor.connect(f"inproc://{name}")
    return monitor


def lacks_descriptors(count: int) -> bool:
    """Whether this process cannot open so many more files."""
    try:
        with contextlib.ExitStack() as opened:
            for _ in range(count):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno in (errno.EMFILE, errno.ENFILE)
    return False


def send(socket: Socket, frames: Sequence[Frame], *, borrow: bool = False) -> None:
    """Never blocks, and never copies a zmq.Frame. With `borrow` it does not copy large arrays either: they must not
    change afterwards, and pyzmq starts a thread, for the life of the process, that lets go of them."""
    left = len(frames)
    for frame in frames:
        left -= 1
        copy = type(frame) is not zmq.Frame and not (borrow and len(frame) >= 4 * SMALL)
        _send(socket, frame, _MORE if left else _NOW, copy)


def receive(socket: Socket) -> list[zmq.Frame] | None:
    """The next message, if there is one. Asking first keeps the GIL, which a busy thread takes 5 ms to give back."""
    if not _get(socket, _EVENTS) & _READABLE:
        return None
    frames = [_recv(socket, _NOW, False)]
    while frames[-1].more:
        frames.append(_recv(socket, _NOW, False))
    return frames


def receive_frame(socket: Socket) -> zmq.Frame | None:
    """The next frame, for an XPUB socket, which may withhold the rest of a message."""
    frame: zmq.Frame | None = _recv(socket, _NOW, False) if _get(socket, _EVENTS) & _READABLE else None
    return frame


def receive_routed(socket: Socket, wait: bool) -> tuple[bytes, zmq.Frame, list[zmq.Frame]] | None:
    """A ROUTER's next message: its routing id, its first frame and the others. It may `wait` as the next one does."""
    if not (wait or _get(socket, _EVENTS) & _READABLE):
        return None
    try:
        route = _recv(socket, 0, True)
    except zmq.Again:
        return None
    head = frame = _recv(socket, _NOW, False)
    frames = []
    while frame.more:
        frames.append(frame := _recv(socket, _NOW, False))
    return route, head, frames


def wait_for_message(socket: Socket) -> list[Frame] | None:
    """The next message, if one comes within the socket's `rcvtimeo`. Its first frame is bytes.

    Waiting here takes a third of the system calls of polling first.
    """
    try:
        frames = [_recv(socket, 0, True)]
    except zmq.Again:
        return None
    more = _get(socket, _HAS_MORE)
    while more:
        frames.append(frame := _recv(socket, _NOW, False))
        more = frame.more
    return frames
