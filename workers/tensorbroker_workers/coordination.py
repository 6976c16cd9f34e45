"""What a learner and its actors tell each other besides experience and weights, through the broker's store.

The learner posts the run's plan, so that actors need no settings of their own. Each actor posts its running totals.
Both are posted again and again, and so outlive a broker that loses its state.
"""

import contextlib
import shlex
import time
import uuid
from collections import deque
from dataclasses import asdict, dataclass, field
from typing import Any

import tensorbroker as tb
from tensorbroker_workers import env_args
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.options import WorkerOptions


def connect(options: WorkerOptions, name: str) -> tb.Client:
    try:
        return tb.connect(options.connect, namespace=options.namespace, key=options.key, name=name)
    except tb.Invalid as error:
        raise Mistake(str(error)) from None


@dataclass(frozen=True)
class Plan:
    algorithm: str
    env: str
    settings: dict[str, Any]
    raw_frames: bool = False
    """Release 0.1.0 played some Atari ids on whole screens. A run that resumes one of those must do so too."""
    env_args: dict[str, str] = field(default_factory=dict)
    network: str | None = None
    """This, `env` and `env_args` are only compared with a process's own options: a plan never says what to import."""

    @classmethod
    def of(cls, options: WorkerOptions) -> "Plan":
        """What a command line asks for, with no settings yet."""
        return cls(options.algorithm, options.env, {}, env_args=options.env_args, network=options.network)

    def record(self) -> dict[str, Any]:
        """The fields that files hold. Those that release 0.1.0 lacks are left out unless the run uses them."""
        newer = {name: value for name, value in (("env_args", self.env_args), ("network", self.network)) if value}
        return {"algorithm": self.algorithm, "env": self.env, "settings": self.settings} | newer

    @property
    def title(self) -> str:
        return f"{self.algorithm} on {self.env}"

    def mismatch(self, asked: "Plan") -> str | None:
        """Describes this run by how it differs from what was asked for, settings aside. None if it does not."""
        if self.title != asked.title:
            return f"a run of {self.title}, not of {asked.title}"
        if self.network != asked.network or not env_args.same(self.env_args, asked.env_args):
            return f"a run with {self._flags()}, and this command has {asked._flags()}"
        return None

    def expect(self, asked: "Plan") -> None:
        if mismatch := self.mismatch(asked):
            raise Mistake(
                f"this namespace holds {mismatch}; "
                "give a run's commands the same flags, and each run a --namespace of its own"
            )

    def _flags(self) -> str:
        words = [word for name, text in self.env_args.items() for word in ("--env-arg", f"{name}={text}")]
        words += ["--network", self.network] if self.network else []
        return shlex.join(words) or "no --env-arg or --network"


@dataclass
class Totals:
    """One actor's work since it started."""

    steps: int = 0
    episodes: int = 0
    returns: float = 0.0


class Coordinator:
    def __init__(self, client: tb.Client) -> None:
        self._client = client
        self._run = client.store("run")
        self._actors = client.store("actors")
        self._name = uuid.uuid4().hex

    def open(self, plan: Plan) -> None:
        """Starts a run, or takes over the one that an earlier learner left unfinished."""
        try:
            self._run["learner"] = self._name  # Only a write shows whether the namespace is finished.
        except tb.Finished:
            self._client.reset()
        if (earlier := self._run.get("plan")) is not None:
            Plan(**earlier).expect(plan)
        self.post_plan(plan)

    def close(self) -> None:
        """Ends the run: its actors stop, and any that come later wait for the next one."""
        with contextlib.suppress(KeyError, tb.Finished):
            del self._run["plan"]
        self._client.finish()

    def post_plan(self, plan: Plan) -> None:
        self._run["plan"] = plan.record() | ({"raw_frames": True} if plan.raw_frames else {})

    def wait_for_plan(self) -> Plan:
        while True:
            try:
                return Plan(**self._run.wait("plan"))
            except tb.Finished:  # The last run here is over, and the next learner will reset the namespace.
                time.sleep(0.5)

    def post_totals(self, totals: Totals) -> None:
        self._actors[self._name] = asdict(totals)

    def totals(self) -> dict[str, Totals]:
        return {name: Totals(**totals) for name, totals in self._actors.items()}


class Tally:
    """The sum of the actors' totals since the first that it was given. One thread at a time updates it."""

    RECENT_EPISODES = 100

    def __init__(self, totals: dict[str, Totals]) -> None:
        self.steps = 0
        self._seen = dict(totals)
        self._recent: deque[tuple[int, float]] = deque()  # Each is a count of episodes and their summed returns.
        self.mean_return: float | None = None  # It covers about the last hundred episodes.

    def update(self, totals: dict[str, Totals]) -> None:
        episodes, returns = 0, 0.0
        for name, now in totals.items():
            before = self._seen.get(name, Totals())
            self.steps += now.steps - before.steps
            episodes += now.episodes - before.episodes
            returns += now.returns - before.returns
        self._seen.update(totals)
        if episodes:
            self._recent.append((episodes, returns))
            count = sum(count for count, _ in self._recent)
            while count - self._recent[0][0] >= self.RECENT_EPISODES:
                count -= self._recent.popleft()[0]
            self.mean_return = sum(total for _, total in self._recent) / count
