"""Which clients may connect: a broker's key folder, and the thread that answers ZeroMQ's question for each connection.

That thread reads the allow list from disk, so a key that is added works at once, and one that is revoked, or given
other rights, is reported within a second.
"""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

from tensorbroker._errors import Error, Invalid, log, quote
from tensorbroker.net import keys
from tensorbroker.net.keys import KeyPair
from tensorbroker.protocol.rights import EVERY_NAMESPACE, Key

FIRST_CLIENT = "client"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")

_REFRESH = 0.5


class Keyring:
    """A folder with `broker.key`, and in `allowed/` each client's public key and scope."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._broker, self._allowed = path / "broker.key", path / "allowed"

    def create(self) -> Path:
        """Writes the broker's keys and a first client's, and returns the client's file."""
        self._require_absent(self._broker, *self._files(FIRST_CLIENT))
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        keys.write(self._broker, "A broker's own keys. Keep this file on its host.", **KeyPair.generate()._asdict())
        return self.add(FIRST_CLIENT)

    def add(self, name: str, namespaces: Sequence[str] = (), *, read_only: bool = False) -> Path:
        broker, (secret_file, public_file), pair = self.broker(), self._files(name), KeyPair.generate()
        key = Key.checked(name, namespaces or EVERY_NAMESPACE, read_only, pair.public)
        self._require_absent(secret_file, public_file)
        self._allowed.mkdir(mode=0o700, exist_ok=True)
        keys.write(
            secret_file, "All that a tensorbroker client needs. Keep it secret.", **pair._asdict(), broker=broker.public
        )
        keys.write_allowed(public_file, key)
        return secret_file

    def revoke(self, name: str) -> None:
        public_file = self._files(name)[1]
        if not public_file.exists():
            names = ", ".join(sorted(quote(path.stem) for path in self._allowed.glob("*.pub"))) or "none"
            raise Invalid(f"{self.path} allows no client {quote(name)}; its clients are {names}")
        public_file.unlink()

    def broker(self) -> KeyPair:
        if not self._broker.exists():
            raise Invalid(f"{self.path} holds no broker.key; `tensorbroker keygen {self.path}` writes one")
        return KeyPair(*keys.read(self._broker, "public", "secret"))

    def allowed(self, complain: Callable[[str], None] = lambda _: None) -> dict[str, Key]:
        """The entries by public key. A file that cannot be read allows nobody, and a scoped copy beats a full one."""
        found = []
        with contextlib.suppress(OSError):
            for path in self._allowed.glob("*.pub"):
                try:
                    found.append(keys.read_allowed(path))
                except Invalid as error:
                    complain(str(error))
        return {key.public: key for key in sorted(found, key=lambda key: (key.is_scoped, key.name))}

    def _files(self, name: str) -> tuple[Path, Path]:
        if not _NAME.fullmatch(name):
            raise Invalid(
                f"a client's name is up to 64 letters, digits, dots, dashes and underscores, not {quote(name)}"
            )
        return self.path / f"{name}.key", self._allowed / f"{name}.pub"

    def _require_absent(self, *paths: Path) -> None:
        for path in paths:
            if path.exists():
                raise Error(f"{path} exists, and keys are never overwritten")


class Authenticator:
    """The allowed keys. Its own thread owns the socket and replaces `allowed` whole, so any thread may read that."""

    def __init__(self, context: zmq.Context[Any], keyring: Keyring, changed: Callable[[], None]) -> None:
        """`changed` is called when a key that was allowed is gone, or has other rights."""
        self._keyring, self._changed = keyring, changed
        # With no handler, CURVE admits anyone who knows the broker's public key, so the handler is bound first.
        self.socket_options = {
            "curve_server": 1,
            "curve_secretkey": keyring.broker().secret.encode(),
            "zap_domain": b"tensorbroker",
        }
        self.allowed: dict[str, Key] = {}
        self.has_scopes = False  # Some of the allowed keys are scoped.
        self._complaints: set[str] = set()  # The log has told of these unreadable files.
        self._refreshed = self._warned = 0.0
        self._refresh()
        self._socket = context.socket(zmq.REP)
        self._socket.bind("inproc://zeromq.zap.01")
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="tensorbroker-auth", daemon=True)
        self._thread.start()

    def key_of(self, frame: zmq.Frame) -> Key | None:
        """The key of the connection that a frame came over, if it is still allowed."""
        try:
            return self.allowed.get(str(frame.get("User-Id")))
        except zmq.ZMQError:  # ZeroMQ made the frame itself, for a connection that has closed.
            return None

    def close(self) -> None:
        self._stopping = True
        self._thread.join()

    def _run(self) -> None:
        with self._socket:
            while not self._stopping:
                if self._socket.poll(100):
                    self._socket.send_multipart(self._judge(self._socket.recv_multipart()))
                if time.monotonic() - self._refreshed > _REFRESH:
                    self._refresh()

    def _judge(self, request: list[bytes]) -> list[bytes]:
        version, sequence, _, address, _, mechanism, *credentials = request
        key = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
        if key.decode() not in self.allowed:
            self._refresh()
        if key.decode() in self.allowed:
            return [version, sequence, b"200", b"OK", key, b""]
        if time.monotonic() - self._warned > 10:
            self._warned = time.monotonic()
            log.warning("refused a client at %s, whose key is not allowed", address.decode(errors="replace"))
        return [version, sequence, b"400", b"not allowed", b"", b""]

    def _refresh(self) -> None:
        complaints: set[str] = set()
        before, allowed = self.allowed, self._keyring.allowed(complaints.add)
        self.has_scopes = any(key.is_scoped for key in allowed.values())
        self.allowed, self._refreshed = allowed, time.monotonic()
        for complaint in complaints - self._complaints:
            log.warning("%s; that key is refused", complaint)
        self._complaints = complaints
        if not before.items() <= allowed.items():
            self._changed()
