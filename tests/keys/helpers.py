"""The kinds of key, and the ways in to a broker."""

import contextlib
import secrets
from typing import NamedTuple

import zmq

import tensorbroker as tb
from tensorbroker.net import keys
from tensorbroker.net.keys import ClientKey
from tensorbroker.server.auth import Keyring
from tests.helpers import PATIENCE
from tests.peer import Peer

SCOPES = {
    "full": ([], False),
    "ours": (["ours-*", "bench-*"], False),
    "theirs": (["theirs-*", "OURS-*", "ours"], False),
    "reader": ([], True),
}
"""Each key's patterns, and whether it is read-only."""


class Entrance(NamedTuple):
    """A broker or a relay, with its keys."""

    address: str
    keyring: Keyring
    prefix: str = ""  # These are the names of the relays' keys.

    def key(self, name):
        return name and self.keyring.path / f"{name}.key"

    def named(self, name):
        """What the broker calls a key of this server's."""
        return self.prefix + name

    def add(self, *namespaces, read_only=False):
        return self.keyring.add(f"key-{secrets.token_hex(4)}", namespaces, read_only=read_only).stem

    def rescope(self, name, **changes):
        """Replaces a key's entry in one step, as an editor does."""
        entry = self.keyring.path / "allowed" / f"{name}.pub"
        keys.write_allowed(entry.with_suffix(".new"), keys.read_allowed(entry)._replace(**changes))
        entry.with_suffix(".new").replace(entry)

    def security(self, name):
        return ClientKey.read(self.key(name)).socket_options() if name else {}

    @contextlib.contextmanager
    def peer(self, name, namespace, **hello):
        with Peer(self.address, namespace, **self.security(name)) as peer:
            peer.hello |= {"revision": 4, **hello}
            peer.welcome = peer.greet()
            yield peer

    @contextlib.contextmanager
    def subscriber(self, name, welcome, *prefixes, kind=zmq.SUB):
        with zmq.Context() as context, context.socket(kind) as socket:
            for option, value in {"linger": 0, "rcvtimeo": 1000 * PATIENCE, **self.security(name)}.items():
                setattr(socket, option, value)
            for prefix in prefixes:
                socket.subscribe(prefix)
            socket.connect(f"tcp://127.0.0.1:{welcome['pub']}")
            yield socket


def is_refused(call, *arguments):
    try:
        call(*arguments)
    except tb.Unauthorized:
        return True
    return False
