"""Writes one client's messages from a tape. It remembers enough to make them plausible, and so to reach deep."""

import itertools

import numpy as np

from tensorbroker.protocol.operations import OPERATIONS
from tensorbroker.protocol.revisions import REVISION
from tests.fuzz import deltas, shapes
from tests.fuzz.tape import Packed, pack

_PLAUSIBLE = {
    "count": (1, 2, 3, 100),
    "beta": (0.4, 0, 1),
    "version": (None, None, 1, 5),
    "min_version": (1, 0, 3),
    "consumer": (None, 1),
    "key": ("k", "j"),
    "keys": (["k"], ["j"], ["k", "j"], []),
    "amount": (1, 0.5, 1e308),
    "revision": (None, None, 0),
    "floor": (None, 2, 100),
    "heaviest": (None, [0, 1], [0, 1], [1, 2]),
    "size": (1 << 20,),
    "start": (0, 1),
    "stop": (None, 3),
    "fields": ([0], [1], [0, 1]),
    "max_wait": (None, None, 0, 1.5),
    "batches": (None, 1, 3),
    "namespace": ("shared",),
    "part": (0, 1, 2, 2, 3, 3),
}
_HELLO = {
    "since": (None, 0, 1 << 60),
    "revision": (REVISION, REVISION, None, 1, REVISION + 1),
    "shard": (None, None, [1, 2], [0, 2]),
    "keys": (None, None, [["all", ["*"], False]], [["some", ["sh*"], False], ["reader", ["*"], True]]),
}
_BY_TYPE = {bool: (False, True), int: (1,), str: ("k",), list: (None,), bytes: (None,)}
_FIELDS = {
    op: [(name, _PLAUSIBLE.get(name) or _BY_TYPE[types[0]]) for name, types in operation.fields.items()]
    for op, operation in OPERATIONS.items()
}
_NAMES = {kind: [*named, *named, "odd"] for kind, named in shapes.SETTINGS.items()}
_KINDS = list(_NAMES)


class Actor:
    def __init__(self, name, namespace, world):
        self.route, self._world = name.encode(), world
        self._hello = {"op": "hello", "client": name, "namespace": namespace, "name": name, "host": "h", "pid": 1}
        self._ids = itertools.count(1)
        self._sent = [({"op": "ping", "id": 0}, b"")]
        self._odd = {}  # the settings and the schema that it last made up, by kind

    def hello(self, **fields):
        fields = {"revision": REVISION, **fields, **self._hello}
        return {**fields, "attempt": next(self._ids), "patience": 5, "open": [self._sent[-1][0]["id"]]}

    def message(self, op, tape):
        """A header and its payload."""
        if op in OPERATIONS:
            self._sent.append(self._request(op, tape))
            header, data = self._sent[-1]
            return ({**header, "deferred": True}, b"") if data and tape.rarely(8) else (header, data)
        header, data = self._sent[-1 - tape.byte() % min(len(self._sent), 3)]
        if op == "resend":
            return header, data
        if op == "hello":
            fields = {name: tape.pick(choices) for name, choices in _HELLO.items()}
            return self.hello(**fields, **({"relay": "relay"} if tape.rarely(2) else {})), b""
        if op == "waiting":
            return {"op": op, "id": self._some_get(tape, header["id"]), "waiting": not tape.rarely(3)}, b""
        extra = {"confirm": list(range(header["id"])), "release": ["1"], "nonce": b"guess", "error": "KeyError"}
        extra |= {"retire": ["2"], "loaded": {"policy": [1, 1]}}
        return {"op": op, "id": header["id"], **extra}, data if op == "chunk" else b""

    def _request(self, op, tape):
        kind, verb = op.split(".")
        header = {"op": op, "id": next(self._ids), "timeout": tape.pick((None, None, 0, 1.5))}
        for name, choices in _FIELDS[op]:
            header[name] = tape.pick(choices)
        settings, schema, data = {}, shapes.SCHEMA, b""
        if kind in _NAMES:
            header["name"] = name = tape.pick(_NAMES[kind])
            if name == "odd" and (kind not in self._odd or tape.rarely(8)):
                self._odd[kind] = shapes.settings(tape, kind), shapes.schema(tape)
            settings, schema = self._odd[kind] if name == "odd" else (shapes.SETTINGS[kind][name], schema)
            schema = shapes.RAGGED if name == "text" else schema
            header["settings"] = None if tape.rarely(8) else Packed(settings)
        resource = self._find(kind, header.get("name"))
        origin = resource.origin if resource else 0
        if verb == "put" and tape.byte() % 3:
            choices = (1, 2, 5, 0), (0, 0, 8), _PLAUSIBLE["version"]
            chosen = [(shapes.layout(tape), *map(tape.pick, choices)) for _ in range(1 + tape.byte() % 3)]
            header["runs"], header["values"], data = shapes.runs(chosen, inline=tape.rarely(3))
        elif verb == "publish" and tape.byte() % 4:
            data = deltas.publish(tape, header, resource)
        elif verb in ("put", "set", "share", "publish"):
            count = len(header["keys"]) if verb == "set" else 1 + (verb == "publish")
            layouts = [shapes.layout(tape) for _ in range(count)]
            header["values"], data = shapes.manifest_and_data(layouts, inline=tape.rarely(3))
        elif op == "replay.insert":
            count, prioritized, whole = header["count"], header["prioritized"], header["whole"]
            made = pack(schema), pack(settings), count, prioritized, tape.byte() % 4, 0 if whole else tape.byte() % 2
            (data, header["sections"]), header["schema"] = shapes.insert(*made), Packed(schema)
            header["steps"] = ("length" in repr(settings)) != tape.rarely(16)
        elif op == "replay.assign":
            ids, header["schema"] = np.arange(header["count"]) + (origin + tape.byte() % 8), Packed(schema)
            data = shapes.joined([ids.tobytes(), *(bytes(len(ids) * (8, 128)[field]) for field in header["fields"])])
        elif op == "replay.update":
            ids = np.arange(header["count"]) + (origin + tape.byte() % 8)
            data = shapes.joined([ids.tobytes(), np.full(len(ids), tape.pick((1.0, 0.0, 1e308, 5e-324))).tobytes()])
        elif op == "replay.open":
            header["schema"] = tape.pick((None, Packed(schema)))
            header["tuple_names"] = tape.pick((None, shapes.TUPLE_NAMES))
        elif op == "queue.settle" or (op == "queue.get" and tape.rarely(2)):
            verdict = "ack" if verb == "get" else tape.pick(("ack", "fail", "unused"))
            header[verdict] = list(resource.items.runs)[tape.byte() % 2 :] if resource else []
        elif op == "weights.fetch":
            header[tape.pick(("have", "held", "base"))] = [origin, tape.byte() % 3]
            header["only"] = tape.pick((None, ["w", "bias"], ["step"], ["a", "x"]))
        elif op == "broker.explain":
            header["request"] = header["id"] - 1 - tape.byte() % 4
        elif op == "broker.peek":
            header["kind"] = tape.pick(_KINDS)
            header["resource"] = tape.pick(_NAMES[header["kind"]])
        if verb in ("insert", "update", "assign"):
            header["values"] = [[b"", len(data), None]]
        return header, data

    def _some_get(self, tape, otherwise):
        session = self._world.sessions.connected.get(self.route)
        gets = [request.id for request in session.open.values() if request.verb == "get"] if session else []
        return tape.pick([*gets, otherwise])

    def _find(self, kind, name):
        namespace = self._world.engine.namespaces.get(self._hello["namespace"])
        return namespace and namespace.resources.get((kind, name))
