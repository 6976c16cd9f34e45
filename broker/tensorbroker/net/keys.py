"""CURVE keys as text files: `name = "value"` lines, which is TOML, with the keys in Z85.

A scoped key's entry in an allow list is of format 2, so that a release that knows no scopes refuses that key. Every
other file is of format 1.
"""

import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import zmq
from zmq.utils import z85

from tensorbroker._errors import Invalid
from tensorbroker.protocol.rights import Key

FORMAT, SCOPED_FORMAT = 1, 2

_Z85 = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")
_SECRET = re.compile(r"secret\s*=")
_ESCAPED = re.compile(r'["\\]|[^ -~]')
_LARGEST = 1 << 17  # A longer file is refused, since its scope might lie in the part that is not read.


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
    """The keys of these names."""
    fields = _fields(path, names, (FORMAT,))
    return [fields[name] for name in names]


def read_allowed(path: Path) -> Key:
    """An entry of an allow list. A scope must be whole, so that a misspelt or half-written one gives no rights."""
    fields, name = _fields(path, ["public"], (FORMAT, SCOPED_FORMAT)), path.stem.encode(errors="replace").decode()
    if fields["format"] == FORMAT:
        if "namespaces" in fields or "read_only" in fields:
            raise Invalid(f"{path} has a scope, and so needs the line `format = {SCOPED_FORMAT}`")
        return Key(name, public=fields["public"])
    try:
        return Key.checked(name, fields.get("namespaces"), fields.get("read_only"), fields["public"])
    except Invalid as error:
        raise Invalid(f"{path} has a wrong scope: {error}") from None


def _fields(path: Path, names: Sequence[str], formats: Sequence[int]) -> dict[str, Any]:
    """A file's fields, among which these names are keys. An error never quotes the file, which may hold a secret."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise ValueError
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        try:
            fields = tomllib.loads(text)
        except ValueError:  # Pasting may have changed the white space.
            fields = tomllib.loads("\n".join(" ".join(line.split()) for line in text.splitlines()))
    except OSError as error:
        raise Invalid(f"cannot read the key file {path}: {error.strerror}") from None
    except (ValueError, RuntimeError):
        raise Invalid(f"{path} is not a key file; `tensorbroker keygen` writes them") from None
    if type(fields.get("format")) is not int:
        raise Invalid(f"{path} is not a key file, since it has no line `format = {FORMAT}`")
    if fields["format"] not in formats:
        known = " or ".join(map(str, formats))
        raise Invalid(f"{path} is of format {fields['format']}, and this release reads such files of format {known}")
    for name in names:
        if not _is_key(fields.get(name)):
            hint = "; a client needs client.key" if name == "broker" else ""
            raise Invalid(f"{path} has no {name!r} key of 40 Z85 characters{hint}")
    if "secret" in names and zmq.curve_public(fields["secret"].encode()).decode() != fields["public"]:
        raise Invalid(f"{path} is damaged: its 'public' key does not belong to its 'secret' key")
    return fields


def write(path: Path, comment: str, **keys: str) -> None:
    _create(path, f"# {comment}", f"format = {FORMAT}", *(f'{name} = "{key}"' for name, key in keys.items()))


def write_allowed(path: Path, key: Key) -> None:
    comment = "A client that may connect. Deleting this file revokes it."
    if not key.is_scoped:
        write(path, comment, public=key.public)
        return
    patterns = ", ".join(f'"{_ESCAPED.sub(_escape, pattern)}"' for pattern in key.namespaces)
    scope = f"namespaces = [{patterns}]", f"read_only = {str(key.read_only).lower()}"
    _create(path, f"# {comment}", f"format = {SCOPED_FORMAT}", f'public = "{key.public}"', *scope)


def _escape(character: re.Match[str]) -> str:
    code = ord(character[0])
    return f"\\u{code:04X}" if code <= 0xFFFF else f"\\U{code:08X}"


def _create(path: Path, *lines: str) -> None:
    """Creates a file that only its owner can read. It never overwrites."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write("\n".join(lines) + "\n")


def _is_key(text: object) -> bool:
    try:
        return isinstance(text, str) and bool(_Z85.fullmatch(text)) and len(z85.decode(text)) == 32
    except Exception:  # Five characters of Z85 can stand for more than 32 bits.
        return False
