"""A client that speaks the wire protocol by hand, and so can break its rules."""

import itertools
import secrets

import msgpack
import zmq

from tests.helpers import PATIENCE

TAG = b"TB\x01"


def layout(dtype, *shape):
    """That of one NumPy array."""
    return msgpack.packb([["leaf", 0], [["numpy", dtype, shape]]])


NONE = [msgpack.packb([None, []]), 0, None]
"""The manifest entry of the value None."""


class Peer:
    def __init__(self, address, namespace, **socket_options):
        self.hello = {"op": "hello", "client": secrets.token_hex(8), "attempt": 1, "namespace": namespace}
        self.hello |= {"name": "by hand", "host": "here", "pid": 1, "patience": 60, "open": []}
        self._ids = itertools.count(100)  # lower ones are for headers made by hand
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.DEALER)
        for option, value in {"rcvtimeo": 1000 * PATIENCE, **socket_options}.items():
            setattr(self.socket, option, value)
        self.socket.connect(address)

    def greet(self, **changes):
        self.send({**self.hello, **changes})
        return self.receive()

    def send(self, header, *frames):
        self.socket.send_multipart([header if isinstance(header, bytes) else TAG + msgpack.packb(header), *frames])

    def receive(self):
        """The next header, with the frames after it under "frames". The broker's probes are skipped."""
        while True:
            head, *frames = self.socket.recv_multipart()
            assert head.startswith(TAG)
            if (header := msgpack.unpackb(head[len(TAG) :])).get("op") != "pong":
                return {**header, "frames": frames}

    def post(self, op, *frames, **fields):
        request_id = next(self._ids)
        self.send({"op": op, "id": request_id, **fields}, *frames)
        return request_id

    def ask(self, op, *frames, **fields):
        self.post(op, *frames, **fields)
        return self.receive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.destroy(linger=0)
