"""What deltas save, on a language model of 501 MB in bfloat16.

The learner, the broker and two hosts of a relay and two actors each are joined by links of 1 Gbit/s. The time runs from
the call of `publish` until the last actor has loaded the version. One more host then fetches it straight from the
broker. Bytes are read from the interfaces' counters, and every actor's model is checked against the learner's. The
first two deltas are timed apart from the rest, since each process then allocates the memory that it goes on to reuse.

The model changes in two ways. Either 1% of its elements, chosen at random, move to a neighbouring float. Or its float32
weights take a step of AdamW on 64 random tokens, at a learning rate of 1e-6, after ten such steps.
"""

import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

import tensorbroker as tb
from benchmarks.harness import language_model as lm
from benchmarks.harness.figures import Effort, Row, spread
from benchmarks.harness.hosts import Host, Network
from benchmarks.harness.resident import Resident
from benchmarks.harness.timing import results

_RATE, _PORT = "1gbit", 5555
_TARGET_SHARE, _TARGET_SOONER = 0.015, 5
_HOSTS = _ACTORS = 2
_WARM_STEPS, _PATIENCE = 10, 300


class Delivery(NamedTuple):
    seconds: float
    changed: float
    shares: list[float]  # These are the model's shares that crossed each kind of link.


class Learner:
    def __init__(self, size: lm.Size, broker: str) -> None:
        self._size, self._weights, self._state = size, tb.connect(broker).weights("policy"), lm.drawn(size)

    def nudge(self) -> float:
        lm.nudge(self._state, 0.01)
        return 0.01

    def begin_training(self, steps: int) -> None:
        self._model = lm.LanguageModel(self._size)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-6, fused=True)
        for _ in range(steps):
            self.train()

    def train(self) -> float:
        """Returns the share of the bfloat16 elements that the step changed."""
        self._model.loss(torch.randint(self._size.words, (33, 2))).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        changed = 0
        for name, tensor in self._model.state_dict().items():
            changed += int((self._state[name] != (narrow := tensor.bfloat16())).sum())
            self._state[name] = narrow
        return 2 * changed / self.size()

    def publish(self, delta: bool) -> float:
        started = time.monotonic()
        self._weights.publish(self._state, delta=delta)
        return started

    def size(self) -> int:
        return lm.bytes_of(self._state)

    def checksum(self) -> int:
        return lm.checksum(self._state)


class Actor:
    def __init__(self, size: lm.Size, address: str) -> None:
        self._state, self._subscriber = lm.zeros(size), tb.connect(address).weights("policy").subscribe(push=False)

    def load(self) -> float:
        self._subscriber.load_into(self._state, wait=True, timeout=_PATIENCE)
        return time.monotonic()

    def checksum(self) -> int:
        return lm.checksum(self._state)


class Cluster:
    def __init__(self, network: Network, size: lm.Size) -> None:
        hub, self._trainer, self._lone = (network.host(rate=_RATE) for _ in range(3))
        hub.make(tb.serve, bind=f"0.0.0.0:{_PORT}", insecure=True, max_memory="4GB").ready()
        broker, relay = f"{hub.ip}:{_PORT}", f"127.0.0.1:{_PORT}"
        self.learner, self._direct = self._trainer.make(Learner, size, broker), self._lone.make(Actor, size, broker)
        self._hosts: list[Host] = [network.host(rate=_RATE) for _ in range(_HOSTS)]
        self._actors: list[Resident] = []
        for host in self._hosts:
            host.make(tb.serve, bind=relay, upstream=broker).ready()
            self._actors += [host.make(Actor, size, relay).ready() for _ in range(_ACTORS)]

    def deliver(self, changed: float = 1.0, *, delta: bool = True) -> Delivery:
        before, loads = self._carried(), [actor.start("load") for actor in self._actors]
        started = self.learner.publish(delta)
        seconds = max(results(loads)) - started
        self._direct.load()
        sent, direct, *relayed = (now - earlier for now, earlier in zip(self._carried(), before, strict=True))
        sums = {each.checksum() for each in (self.learner, self._direct, *self._actors)}
        assert len(sums) == 1, "the model arrived changed"
        return Delivery(seconds, changed, [size / self.learner.size() for size in (sent, max(relayed), direct)])

    def _carried(self) -> list[int]:
        return [sum(host.traffic()) for host in (self._trainer, self._lone, *self._hosts)]


def run(effort: Effort) -> Iterator[Row]:
    with Network() as network:
        cluster = Cluster(network, effort.pick(lm.FULL, quick=lm.QUICK))
        learner = cluster.learner
        plain = [cluster.deliver(learner.nudge(), delta=False) for _ in range(effort.runs)]
        cluster.deliver(learner.nudge())  # A learner's first such version goes whole, and is the base of the next.
        first, second, *nudged = (cluster.deliver(learner.nudge()) for _ in range(2 + effort.runs))
        yield Row("the first two deltas, which fill fresh memory", f"{first.seconds:.2f} and {second.seconds:.2f} s")
        yield from _rows(f"1% of {learner.size() / 1e6:.0f} MB changed", nudged, plain)
        learner.begin_training(effort.pick(_WARM_STEPS, quick=3))
        cluster.deliver()
        trained = [cluster.deliver(learner.train()) for _ in range(effort.runs)]
        yield from _rows(f"AdamW, {max(each.changed for each in trained):.2%} changed", trained, plain)


def _rows(title: str, deliveries: list[Delivery], plain: list[Delivery]) -> Iterator[Row]:
    shares = [max(link) for link in zip(*(each.shares for each in deliveries), strict=True)]
    yield Row(
        f"{title}: the most that crossed a link",
        "{:.2%} from the learner, {:.2%} to a relay, {:.2%} to a subscriber".format(*shares),
        f"at most {_TARGET_SHARE:.1%}",
        max(shares) <= _TARGET_SHARE,
    )
    sooner = [whole.seconds / each.seconds for whole, each in zip(plain, deliveries, strict=True)]
    short, long = (statistics.median(each.seconds for each in side) for side in (deliveries, plain))
    yield Row(
        f"{title}: how much sooner the last actor has it",
        f"{spread(sooner)}: {short:.2f} s with deltas, {long:.2f} s without",
        f"at least {_TARGET_SOONER}x",
        statistics.median(sooner) >= _TARGET_SOONER,
    )
