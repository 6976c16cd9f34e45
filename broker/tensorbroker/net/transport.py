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
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_backend: Any = zmq.backend.Socket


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
    last = len(frames) - 1
    for index, frame in enumerate(frames):
        copy = type(frame) is not zmq.Frame and not (borrow and len(frame) >= 4 * SMALL)
        _backend.send(socket, frame, _NOW if index == last else _MORE, copy)


def receive(socket: Socket) -> list[zmq.Frame] | None:
    """The next message, if there is one. Asking first keeps the GIL, which a busy thread takes 5 ms to give back."""
    if not _backend.get(socket, _EVENTS) & _READABLE:
        return None
    frames = [_backend.recv(socket, _NOW, False)]
    while frames[-1].more:
        frames.append(_backend.recv(socket, _NOW, False))
    return frames
