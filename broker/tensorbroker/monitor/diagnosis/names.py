"""Names that nobody has created, written to or read, and the name that was probably meant."""

import bisect
import difflib
import functools
import itertools
import operator
import re
from collections.abc import Iterable, Iterator

from tensorbroker._errors import quote
from tensorbroker.core.resource import Resource
from tensorbroker.core.store import Store
from tensorbroker.monitor.diagnosis.context import Finding, RuleContext, duration, name_clients, several
from tensorbroker.monitor.resource_stats import Figures

_SEARCHES, _CANDIDATES, _CHARACTERS = 20, 100, 40  # These bound the loop's time in difflib.
_GLANCES = 200
_INDEX = re.compile(r"\d+|(?<![a-zA-Z])[a-zA-Z](?![a-zA-Z])")
_SIBLINGS = {"replay": "queue", "queue": "replay"}
_SIDES = {"read": "readers", "write": "writers"}
_ABSENT = dict.fromkeys(("below_min_size", "learner_starved"), "write") | dict.fromkeys(
    ("no_windows", "limiter_holds_actors", "queue_full", "learner_silent"), "read"
)


class NameSearch:
    """Looks for near names in one pass's stats, and counts its searches against a budget, on the loop's thread."""

    def __init__(self, namespaces: dict[str, Figures]) -> None:
        self._namespaces = namespaces
        self._searches = 0
        self._glances = self._comparisons = 0  # `unread` looks at healthy resources too, so it has budgets of its own.
        self._family = functools.cache(_family)  # Each glance goes through the same names.

    def uncreated(self, context: RuleContext, missing: Figures) -> Iterator[Finding]:
        kind, name, stalled = missing["kind"], missing["name"], missing["stalled"]
        if stalled <= context.lease / 3:
            return
        hint = self._hint(context, kind, name)
        if hint or stalled > context.lease:  # With no near name, the creator may still be starting.
            advice = "Start the process that creates it, by passing capacity= or max_bytes="
            yield Finding(
                "missing_name",
                f"Clients have waited {duration(stalled)} for {kind} {quote(name)}, which nobody has created in "
                f"namespace {quote(context.namespace.name)}. {hint or advice + self._or_elsewhere(kind, name)}",
            )

    def unwritten(self, context: RuleContext, kind: str, name: str, figures: Figures) -> Iterator[Finding]:
        """Stores and weights exist as soon as they are named, so a wrong name shows as one that stays empty."""
        if _is_real(kind, figures):
            return
        waited = figures["blocked"]["read"]["stalled"]
        wanted = max(waited, figures["age"] if figures.get("subscribers") else 0)
        if wanted <= context.lease / 3:
            return
        hint = self._hint(context, kind, name)
        if hint or (kind == "weights" and waited > context.lease):
            advice = "Have the learner publish a first version before it waits for data"
            yield Finding(
                "missing_name",
                f"Clients have waited {duration(wanted)} on {kind} {quote(name)}, which nobody has "
                f"{'published' if kind == 'weights' else 'written to'} in namespace {quote(context.namespace.name)}. "
                f"{hint or advice + self._or_elsewhere(kind, name)}",
            )

    def unset(self, context: RuleContext, name: str, figures: Figures) -> Iterator[Finding]:
        """A wait for a key such as "done" may be meant to last, so it is a finding only if a near key is set."""
        store, waited = context.namespace.resources.get(("store", name)), figures["blocked"]["read"]["stalled"]
        if waited <= context.lease / 3 or not (isinstance(store, Store) and store.entries):
            return
        for key in map(str, store.wait_queues.keys()):
            if not self._may_search():
                return
            if near := _nearest(key, store.entries, cutoff=0.8):
                yield Finding(
                    "missing_name",
                    f"Clients have waited {duration(waited)} for key {quote(key)} of store {quote(name)}, which nobody "
                    f"has set in namespace {quote(context.namespace.name)}. Did you mean {quote(near)}?",
                )

    def unpublished(self, context: RuleContext, queue: Resource) -> Iterator[Finding]:
        """A queue whose `weights` have no version takes no item for stale."""
        name, age = queue.settings["weights"], context.now - queue.writers.first
        if name is None or context.namespace.versions.get(name) or age <= context.lease / 3 or not queue.users:
            return
        published = [other for other, version in context.namespace.versions.items() if version]
        near = _nearest(name, published) if self._may_search() else None
        if near or age > context.lease:
            advice = f"It has weights {quote(published[0])}." if published else "Have the learner publish them."
            yield Finding(
                "missing_name",
                f"Queue {quote(queue.name)} has weights={quote(name)}, which nobody has published in namespace "
                f"{quote(context.namespace.name)}, so no item is ever dropped as stale. "
                + (f"Did you mean {quote(near)}?" if near else advice),
            )

    def unread(self, context: RuleContext, resource: Resource, figures: Figures) -> Iterator[Finding]:
        """Data may be collected for later, so a resource that nobody reads is a finding only beside a near name."""
        writers = resource.writers
        age = context.now - writers.first
        if not (writers.clients and age > context.lease / 3 and _lacks(figures, "read")):
            return
        self._glances += 1
        if self._glances <= _GLANCES and (hint := self._meant(context, resource, figures, age)):
            clients = sorted(writers.clients, key=lambda session: session.joined)
            yield Finding(
                "never_read",
                f"Nobody reads {resource}, which {several(len(clients), 'client')} began to fill {duration(age)} ago: "
                f"{name_clients(clients)}. {hint}",
            )

    def _meant(self, context: RuleContext, resource: Resource, figures: Figures, age: float) -> str | None:
        """One that has readers and no writers is left to `_twin`, since it stalls."""
        kind, name = resource.kind, resource.name

        def is_run(other: Figures | None) -> bool:
            return other is not None and not (_lacks(other, "read") or _lacks(other, "write"))

        def is_original(other: Figures) -> bool:
            """Before any learner has come, the slip is taken to be the one with fewer writers, or else the later."""
            return age > context.lease and (other["writers"], other["age"]) > (figures["writers"], figures["age"])

        some = itertools.islice(context.figures[kind].items(), _CANDIDATES)
        if near := self._slip(name, (other for other, held in some if is_run(held) or is_original(held))):
            return f"Did you mean {quote(near)}?"
        if is_run(context.figures[_SIBLINGS[kind]].get(name)):
            return f"A {_SIBLINGS[kind]} of that name is read: did you mean client.{_SIBLINGS[kind]}()?"
        some = itertools.islice(self._namespaces.items(), _CANDIDATES)
        if near := self._slip(context.namespace.name, (home for home, held in some if is_run(held[kind].get(name)))):
            return f"The one in namespace {quote(near)} is read: did you mean to connect to that namespace?"
        return None

    def _slip(self, name: str, others: Iterable[str]) -> str | None:
        """A name that is a key or two away. One with a word added, as "experience_eval", is meant to be another."""
        family = self._family(name)
        close = [other for other in others if abs(len(other) - len(name)) <= 1 and self._family(other) != family]
        self._comparisons += bool(close)
        if self._comparisons > _SEARCHES:
            return None
        return _nearest(name, (other for other in close if _is_slip(name.lower(), other.lower())), cutoff=0.7)

    def explained(self, context: RuleContext, finding: Finding, kind: str, name: str, figures: Figures) -> Finding:
        """Adds to a stalled table's or queue's finding where its other side may be."""
        if (absent := _ABSENT.get(finding.code)) is None:
            return finding
        clue = self._may_search() and (self._twin(context, kind, name, figures, absent) or _other_wait(context))
        return finding._replace(message=f"{finding.message} {clue}") if clue else finding

    def _twin(self, context: RuleContext, kind: str, name: str, figures: Figures, absent: str) -> str | None:
        """If both sides pass capacity=, a misspelt name makes two resources with one side each."""
        if not _lacks(figures, absent):
            return None

        def is_twin(other: Figures | None) -> bool:
            return bool(other and other[_SIDES[absent]] and _lacks(other, "read" if absent == "write" else "write"))

        has = f"has {_SIDES[absent]} and nothing else"
        if near := _nearest(name, (other for other, held in context.figures[kind].items() if is_twin(held))):
            return f"{kind.capitalize()} {quote(near)} {has}: is one of the two names misspelt?"
        if is_twin(context.figures[_SIBLINGS[kind]].get(name)):
            return f"A {_SIBLINGS[kind]} of that name {has}: should both sides call client.{kind}()?"
        for namespace, held in self._namespaces.items():
            if not held["finished"] and is_twin(held[kind].get(name)):
                return f"The one in namespace {quote(namespace)} {has}: should both sides connect to one namespace?"
        return None

    def _hint(self, context: RuleContext, kind: str, name: str) -> str | None:
        if not self._may_search():
            return None
        others = (other for other, figures in context.figures[kind].items() if _is_real(kind, figures))
        if near := _nearest(name, others):
            return f"Did you mean {quote(near)}?"
        if (sibling := _SIBLINGS.get(kind)) and name in context.figures[sibling]:
            return f"There is a {sibling} of that name: did you mean client.{sibling}()?"
        homes = self._homes(kind, name)
        short = (home for home in homes if _is_short_of_clients(kind, self._namespaces[home][kind][name]))
        if home := next(short, None) or _nearest(context.namespace.name, homes, cutoff=0.85):
            return f"Namespace {quote(home)} has one: did you mean to connect to that namespace?"
        return None

    def _or_elsewhere(self, kind: str, name: str) -> str:
        """The end of a sentence of advice."""
        homes = self._homes(kind, name) if self._searches <= _SEARCHES else []
        return f", or connect to a namespace that has one, such as {quote(homes[0])}." if homes else "."

    def _homes(self, kind: str, name: str) -> list[str]:
        found = ((namespace, held[kind].get(name)) for namespace, held in self._namespaces.items())
        return [namespace for namespace, figures in found if figures and _is_real(kind, figures)]

    def _may_search(self) -> bool:
        self._searches += 1
        return self._searches <= _SEARCHES


def unknown(wanted: str, namespaces: Iterable[str], *, is_hidden: bool) -> Finding:
    """Someone has asked for the stats of a namespace that is not there. Here a numbered sibling is worth naming."""
    known = sorted(namespaces)
    start = max(min(bisect.bisect(known, wanted) - _CANDIDATES // 2, len(known) - _CANDIDATES), 0)
    candidates = {other[-_CHARACTERS:].lower(): other for other in known[start : start + _CANDIDATES]}
    found = difflib.get_close_matches(wanted[-_CHARACTERS:].lower(), candidates, n=1)
    if is_hidden:
        fact, advice = f"This client's key is not for namespace {quote(wanted)}, if there is one", "use another key"
    else:
        fact = f"There is no namespace {quote(wanted)}: it holds nothing, and no client is connected to it"
        advice = "start its run"
    hint = f"Did you mean {quote(candidates[found[0]])}?" if found else f"Check the name, or {advice}."
    return Finding("unknown_namespace", f"{fact}. {hint}", wanted)


def _is_slip(name: str, other: str) -> bool:
    """Whether all that differs lies within two characters."""
    same = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, name, other)))
    ends = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, name[same:][::-1], other[same:][::-1])))
    return max(len(name), len(other)) - same - ends <= 2


def _other_wait(context: RuleContext) -> str | None:
    """Two sides that each wait for the other's first move are a deadlock, of which the stall shows only half."""
    for kind in "weights", "store":
        for name, figures in context.figures[kind].items():
            resource, read = context.namespace.resources.get((kind, name)), figures["blocked"]["read"]
            if resource is not None and resource.wait_queues and read["stalled"] > context.lease / 3:
                why = resource.explain(resource.wait_queues.heads()[0], context.now)
                return f"Meanwhile a client has waited {duration(read['stalled'])} because {why}."
    return None


def _lacks(figures: Figures, side: str) -> bool:
    """Whether nobody has ever come to that side."""
    return not figures[_SIDES[side]] and figures["blocked"][side]["idle"] is None


def _is_real(kind: str, figures: Figures) -> bool:
    if kind == "store":
        return bool(figures["size"] or figures["writes"])
    return kind != "weights" or bool(figures["version"])


def _is_short_of_clients(kind: str, figures: Figures) -> bool:
    """A resource that has both its sides belongs to another experiment, which merely uses the same names."""
    readers = figures["readers"] or figures.get("subscribers")
    return not (readers and figures["writers"]) and bool(kind != "store" or figures["writers"])


def _family(name: str) -> str:
    """Names that differ only in an index are siblings, as "shard-1" and "shard-2" are, and not misspellings."""
    return _INDEX.sub("0", name)


def _nearest(name: str, others: Iterable[str], cutoff: float = 0.75) -> str | None:
    family, some = _family(name), itertools.islice(others, _CANDIDATES)
    candidates = {other[:_CHARACTERS].lower(): other for other in some if _family(other) != family}
    found = difflib.get_close_matches(name[:_CHARACTERS].lower(), candidates, n=1, cutoff=cutoff)
    return candidates[found[0]] if found else None
