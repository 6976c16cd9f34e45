"""CURVE keys as text files: `name = "value"` lines, which is TOML, with the keys in Z85."""

import os
import re
import tomllib
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from tensorbroker._errors import Invalid

FORMAT = 1

_Z85 = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")
_SECRET = re.compile(r"secret\s*=")
_LARGEST = 1 << 16  # No more bytes than this are read of a key file.


class KeyPair(NamedTuple):
    public: str
    secret: str

    @classmethod
    def generate(cls) -> "KeyPair":
        public, secret = zmq.curve_keypair()
        return cls(public.decode(), secret.decode())

    def __repr__(self) -> str:
        return f"KeyPair({self.public!r}, secret hidden)"


class ClientKey(NamedTuple):
    pair: KeyPair
    broker: str  # This is the broker's public key.

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "ClientKey":
        if not isinstance(path, str | os.PathLike) or _SECRET.search(str(path)):
            raise Invalid("key= and $TENSORBROKER_KEY take the path of a client.key, not the key itself")
        public, secret, broker = read(Path(path), "public", "secret", "broker")
        return cls(KeyPair(public, secret), broker)

    def socket_options(self) -> dict[str, bytes]:
        keys = {"public": self.pair.public, "secret": self.pair.secret, "server": self.broker}
        return {f"curve_{role}key": key.encode() for role, key in keys.items()}


def read(path: Path, *names: str) -> list[str]:
    """The keys of these names. An error never quotes the file, which may hold a secret."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_LARGEST)
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        # Pasting may have changed the white space.
        fields = tomllib.loads("\n".join(" ".join(line.split()) for line in text.splitlines()))
    except OSError as error:
        raise Invalid(f"cannot read the key file {path}: {error.strerror}") from None
    except (ValueError, RuntimeError):
        raise Invalid(f"{path} is not a key file; `tensorbroker keygen` writes them") from None
    if type(fields.get("format")) is not int:
        raise Invalid(f"{path} is not a key file, since it has no line `format = {FORMAT}`")
    if fields["format"] != FORMAT:
        raise Invalid(f"{path} is of format {fields['format']}, and this release reads key files of format {FORMAT}")
    for name in names:
        if not _is_key(fields.get(name)):
            hint = "; a client needs client.key" if name == "broker" else ""
            raise Invalid(f"{path} has no {name!r} key of 40 Z85 characters{hint}")
    if "secret" in names and zmq.curve_public(fields["secret"].encode()).decode() != fields["public"]:
        raise Invalid(f"{path} is damaged: its 'public' key does not belong to its 'secret' key")
    return [fields[name] for name in names]


def write(path: Path, comment: str, **keys: str) -> None:
    """Creates a file that only its owner can read. It never overwrites."""
    lines = [f"# {comment}", f"format = {FORMAT}", *(f'{name} = "{key}"' for name, key in keys.items())]
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write("\n".join(lines) + "\n")


def _is_key(text: object) -> bool:
    try:
        return isinstance(text, str) and bool(_Z85.fullmatch(text)) and len(z85.decode(text)) == 32
    except Exception:  # Five characters of Z85 can stand for more than 32 bits.
        return False
