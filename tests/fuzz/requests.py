"""The request handlers. Each input is one message from one of three clients, to a broker that lives for many."""

from collections import Counter

from tensorbroker.protocol.operations import OPERATIONS
from tensorbroker.wire.header import TAG
from tests.fuzz.actor import Actor
from tests.fuzz.tape import Tape, pack
from tests.fuzz.world import World

_LIFETIME = 200  # inputs

_DESTRUCTIVE = {op for op in OPERATIONS if op.endswith((".delete", ".finish", ".reset"))}
_COMMON = [op for op, operation in OPERATIONS.items() if operation.ordered or operation.bulky]
_COMMON += "replay.update", "queue.settle"
_MOVES = [
    *_COMMON * 5,
    *["replay.insert", "queue.put", "chunk", "resend", "note"] * 6,
    *["queue.get", "queue.get", "queue.put", "waiting"] * 4,
    *OPERATIONS,
    *["hello", "replay.open"] * 4,
    *("gone", "more", "ping", "prove", "bye", "cancel", "cancel", "wait", "wait", "deafen"),
]
_FIELDS = "runs", "batches", "ack", "max_wait", "waiting", "base", "stream", "only"
_FIELDS += "heaviest", "steps", "unpaced", "apart", "continues", "tuple_names", "cache", "entries", "part"
_FIELDS += "since", "shard", "keys", "relay"


def _acts_in_part(header, refusal):
    """A get's acknowledgements stand, as do the items of a sound put that fitted, and a cancel lets the next put in."""
    is_sound_put = header["op"] in ("queue.put", "chunk") and refusal.get("error") in ("Timeout", "LimitExceeded")
    return is_sound_put or header["op"] == "cancel" or bool(header.get("ack"))


class Target:
    def __init__(self, folder):
        self.outcomes, self.served = Counter(), Counter()
        self._begin()

    def feed(self, data):
        if len(self.inputs) >= _LIFETIME:
            self._world.end()
            self._begin()
        self.inputs.append(data)
        tape, world = Tape(data), self._world
        move, actor = tape.pick(_MOVES), tape.pick(self._actors)
        if move in _DESTRUCTIVE and not tape.rarely(4):  # or little would ever build up
            move = "replay.insert"
        if move == "wait":
            world.wait(tape.pick((1, 2, 40, 1000)))
        elif move == "deafen":
            world.deaf.add(actor.route)
            world.tell(actor.route, {"op": "ping"})
            world.deaf.clear()
        elif actor.route not in world.sessions.connected and not tape.rarely(4):
            world.tell(actor.route, actor.hello())
        else:
            self._send(actor, move, tape)
            return
        self._before = world.fingerprints()

    def close(self):
        self._world.end()

    def _begin(self):
        self._world, self.inputs, self._before = World(), [], {}
        self._actors = [Actor(name, "shared", self._world) for name in "ab"]
        self._actors += *self._actors, Actor("c", "other", self._world)

    def _send(self, actor, move, tape):
        flaw = tape.byte() % 16
        header, data = sound = actor.message(move, tape)
        if flaw >= 12:
            header = tape.mutate(header)
        elif flaw == 11:
            header = tape.damage(TAG + pack(header))
        elif flaw >= 9:
            data = tape.damage(data)
        frames = [data[:64], data[64:]] if flaw == 8 else [data] if data else []
        if move == "waiting" and (session := self._world.sessions.connected.get(actor.route)):
            self.served[move] += sound[0]["id"] in session.open  # It has no reply of its own.
        replies = self._world.tell(actor.route, header, frames)
        before, self._before = self._before, self._world.fingerprints()
        errors = ["error" in reply for reply in replies if reply.get("op") != "removed"]
        self.outcomes["refused" if any(errors) else "answered" if errors else "unanswered"] += 1
        self.served[move] += errors == [False]
        self.served.update(f"{move} {field}" for field in _FIELDS if sound[0].get(field) and errors == [False])
        if errors == [True] and move != "hello":  # a hello ends a connection, refused or not
            watched = [each for each in before if each.kind != "queue" or not _acts_in_part(sound[0], replies[0])]
            changed = [str(resource) for resource in watched if self._before.get(resource, ()) != before[resource]]
            assert not changed, f"{changed} changed, by a message that was refused: {replies[0]['message']}"
