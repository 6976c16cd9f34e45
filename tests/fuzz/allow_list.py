"""Entries of an allow list. One gives full rights only if it asks for them in one of the two documented ways."""

import json
import re

from tensorbroker._errors import Invalid
from tensorbroker.protocol.rights import Rights
from tensorbroker.server.auth import Keyring

_FULL = {"format": 1, "public": "0" * 40}
_SCOPED = [
    {**_FULL, "format": 2, "namespaces": namespaces, "read_only": read_only}
    for namespaces, read_only in ((["alice-*", "shared"], False), (["*"], True), (["[a-c]?", "é"], True))
]
_ENTRIES = *_SCOPED, _FULL, {**_SCOPED[0], "format": 1}, {**_FULL, "format": 2}, {**_FULL, "format": 3}
_LONG_COMMENT = "#" * (1 << 17)


class Entries:
    def __init__(self, folder):
        self._keyring, self._path = Keyring(folder), folder / "allowed" / "alice.pub"
        self._path.parent.mkdir()

    def read(self, tape):
        data, may_be_full = _damaged(tape) if tape.rarely(2) else _forged(tape)
        self._path.unlink(missing_ok=True)  # Some file systems write a file out at once if it is overwritten.
        self._path.write_bytes(data)
        complaints = []
        allowed = self._keyring.allowed(complaints.append)
        assert len(allowed) + len(complaints) == 1, "an entry was passed over in silence"
        if complaints:
            raise Invalid(complaints[0])
        rights = Rights(tuple(allowed.values()))
        relayed = Rights.of(None, {"keys": rights.as_listed()})
        assert all(relayed.may_write(name) == rights.may_write(name) for name in ("alice-1", "shared", "bob"))
        assert rights.is_scoped or may_be_full, f"{data[:300]} gave full rights"
        return "scoped" if rights.is_scoped else "full"


def _forged(tape):
    fields = tape.pick(_ENTRIES)
    for _ in range(tape.byte() % 3):
        fields = changed if type(changed := tape.mutate(fields)) is dict else fields
    lines = _lines(fields)
    if tape.rarely(16):
        lines.insert(tape.byte() % 4, _LONG_COMMENT)
    data = "\n".join(lines).encode(tape.pick(("utf-8", "utf-8-sig", "utf-16")))
    match fields:
        case {"format": 2, "namespaces": list(patterns), "read_only": False}:
            return data, "*" in patterns
    return data, repr(fields.get("format")) == "1" and not fields.keys() & {"namespaces", "read_only"}


def _damaged(tape):
    """An entry has no checksum, so damage that happens to spell out a full scope cannot be told from an edit."""
    data = tape.damage("\n".join(_lines(tape.pick(_SCOPED))).encode())
    return data, b"false" in data and bool(re.search(rb"""["']\*["']""", data))


def _lines(fields):
    return [f"{name} = {json.dumps(value, default=repr)}" for name, value in fields.items()]
