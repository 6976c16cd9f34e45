"""A broker's key folder: `broker.key`, and in `allowed/` one public key for each client that may connect."""

import contextlib
import re
from pathlib import Path

from tensorbroker._errors import Error, Invalid, quote
from tensorbroker.net import keys
from tensorbroker.net.keys import KeyPair

FIRST_CLIENT = "client"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


class Keyring:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._broker, self._allowed = path / "broker.key", path / "allowed"

    def create(self) -> Path:
        """Writes the broker's keys and a first client's, and returns the client's file."""
        self._require_absent(self._broker, *self._files(FIRST_CLIENT))
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        keys.write(self._broker, "A broker's own keys. Keep this file on its host.", **KeyPair.generate()._asdict())
        return self.add(FIRST_CLIENT)

    def add(self, name: str) -> Path:
        broker, (secret_file, public_file), pair = self.broker(), self._files(name), KeyPair.generate()
        self._require_absent(secret_file, public_file)
        self._allowed.mkdir(mode=0o700, exist_ok=True)
        keys.write(
            secret_file, "All that a tensorbroker client needs. Keep it secret.", **pair._asdict(), broker=broker.public
        )
        keys.write(public_file, "A client that may connect. Deleting this file revokes it.", public=pair.public)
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

    def allowed(self) -> frozenset[str]:
        """The public keys that may connect. A file that cannot be read allows nobody."""
        found = set()
        with contextlib.suppress(OSError):
            for path in self._allowed.glob("*.pub"):
                with contextlib.suppress(Invalid):
                    found.update(keys.read(path, "public"))
        return frozenset(found)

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
