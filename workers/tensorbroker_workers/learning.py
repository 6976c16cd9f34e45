"""A learner process, around the algorithm's own loop: it counts, evaluates, saves, and decides when to stop."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace

import click
import torch

import tensorbroker as tb
from tensorbroker_workers import algorithms, envs, progress
from tensorbroker_workers.board import Board, Plan, Tally
from tensorbroker_workers.checkpoint import Checkpoint
from tensorbroker_workers.errors import Failure, Mistake
from tensorbroker_workers.evaluation import EPISODES, Evaluator
from tensorbroker_workers.networks import Policy, find_device
from tensorbroker_workers.options import LearnerOptions, changed, parse_changes
from tensorbroker_workers.progress import Point
from tensorbroker_workers.results import STATE, Results
from tensorbroker_workers.state import LearnerState
from tensorbroker_workers.watcher import watching

EVALUATE_SECONDS = 1.0  # the least time between evaluations,
ATARI_EVALUATE_SECONDS = 300.0  # or on Atari, where one takes tens of seconds,
EVALUATE_SHARE = 0.15  # and the most of the learner's time that they take
RESUME_SECONDS = 60.0  # between saves of everything that --resume needs
HURRIED_SECONDS = 3.0  # for the final evaluation of a run that was interrupted


def main(options: LearnerOptions) -> None:
    env = envs.find(options.env)
    algorithm = algorithms.load(options.algorithm)
    settings = algorithm.preset(options.preset, env)
    earlier = Checkpoint.load(options.out / STATE) if options.resume else None
    if earlier:
        if (earlier.plan.algorithm, earlier.plan.env) != (options.algorithm, options.env):
            raise Mistake(f"can't resume: {options.out} holds a run of {earlier.plan.title}")
        settings = changed(settings, earlier.plan.settings)
    settings = changed(settings, parse_changes(options.changes))
    torch.manual_seed(options.seed)
    with tb.connect(options.connect, namespace=options.namespace, key=options.key) as client:
        run = LearnerRun(client, env, Plan(options.algorithm, options.env, asdict(settings)), options, earlier)
        run.conduct(lambda: algorithm.learn(run, settings))


class LearnerRun:
    """What an algorithm's learner is given. Its loop runs until the batches stop or a call raises `tb.Finished`:

    run.start(network, optimizer)
    for sample in run.client.replay(...).batches(..., device=run.device):
        ...  # one update
        run.step(loss=loss.item())
    """

    _policy: Policy
    _state: LearnerState

    def __init__(
        self, client: tb.Client, env: envs.Env, plan: Plan, options: LearnerOptions, earlier: Checkpoint | None
    ) -> None:
        self._results = Results(options.out, plan, earlier)
        self.client = client
        self.env = env
        self.device = find_device(options.device)
        self.updates = self._results.origin.updates

        self._plan = plan
        self._options = options
        self._earlier = earlier
        self._target = env.threshold if options.target is None else options.target
        self._evaluator = Evaluator(env, options.seed + self.updates, self._target)
        self._pause = ATARI_EVALUATE_SECONDS if env.atari else EVALUATE_SECONDS
        self._board = Board(client)
        self._tally = Tally({})
        self._metrics: dict[str, float] = {}
        self._solved = False
        self._background = contextlib.ExitStack()
        self._started = self._deadline = self._evaluate_at = self._save_at = math.inf

    def start(self, policy: Policy, optimizer: torch.optim.Optimizer, **others: torch.nn.Module) -> None:
        """Lets the actors begin; call it before using `client`.

        `policy` is the network to evaluate. It, the optimizer and the other networks are saved now and then, and are
        restored here when the run is a resumed one.
        """
        self._policy = policy
        self._state = LearnerState(torch.nn.ModuleDict({"policy": policy, **others}), optimizer)
        if self._earlier:
            self._state.restore(self._earlier.tensors)
        self._board.open(self._plan)
        self._results.prepare()
        self._tally = Tally(self._board.totals())
        self._started = time.monotonic()
        self._deadline = self._started + (self._options.seconds or math.inf)
        self._evaluate_at = self._started + self._pause
        self._save_at = self._started + RESUME_SECONDS
        show = self._background.enter_context(progress.display(self._plan.title, self._now()))

        def refresh() -> None:
            show(self._now(), self._results.scores)

        self._background.enter_context(watching(self._board, self._plan, self._tally, refresh, self._deadline))

    def step(self, **metrics: float) -> None:
        """Counts one update, and evaluates the policy when that is due. Raises `tb.Finished` when the run is over."""
        self.updates += 1
        means = dict(self._metrics)  # a copy, since the watcher's thread reads them
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise Failure(f"{name} is {value} at update {self.updates:,}: the training diverged")
            mean = means.get(name, value)
            means[name] = mean + (value - mean) / min(self.updates, 100)
        self._metrics = means
        if time.monotonic() >= self._evaluate_at:
            self._evaluate()
        if time.monotonic() >= self._save_at:
            self._results.save_state(self._now(), self._state.tensors())
            self._save_at = time.monotonic() + RESUME_SECONDS
        if self._solved or time.monotonic() >= self._deadline:
            raise tb.Finished("the run is over")

    def conduct(self, learn: Callable[[], None]) -> None:
        """Runs the algorithm's loop, and leaves the results however it ends."""
        try:
            with self._background, contextlib.suppress(tb.Finished):
                learn()
            self._board.close()
            self._tally.update(self._board.totals())
        except (KeyboardInterrupt, tb.Unavailable):
            # The namespace stays open: its actors and its experience wait for another learner.
            if self._started < math.inf:
                self._conclude("interrupted", HURRIED_SECONDS)
            raise
        expired = time.monotonic() >= self._deadline
        self._conclude("target" if self._solved else "seconds" if expired else "finished", math.inf)

    def _now(self) -> Point:
        origin, scores = self._results.origin, self._results.scores
        return Point(
            seconds=origin.seconds + time.monotonic() - self._started,
            env_steps=origin.env_steps + self._tally.steps,
            updates=self.updates,
            actor_return=self._tally.mean_return,
            eval_return=scores[-1] if scores else None,
            metrics=self._metrics,
        )

    def _evaluate(self) -> None:
        began = time.monotonic()
        with contextlib.suppress(TimeoutError):
            verdict = self._evaluator.judge(self._policy, until=self._deadline)
            point = replace(self._now(), eval_return=verdict.mean_return)
            self._results.add_evaluation(point, self._policy, solved=verdict.solved)
            self._solved = verdict.solved
        now = time.monotonic()
        self._evaluate_at = max(now + self._pause, began + (now - began) / EVALUATE_SHARE)

    def _conclude(self, stopped: str, patience: float) -> None:
        """Evaluates the saved checkpoint afresh, for at most `patience` seconds, and writes the results."""
        end, score = self._now(), None
        self._results.save_state(end, self._state.tensors())
        saved = self._results.chosen(end, self._policy).policy(self.env).to(self.device)
        try:
            with contextlib.suppress(TimeoutError):
                score = float(self._evaluator.play(saved, until=time.monotonic() + patience).mean())
        finally:
            end = replace(end, eval_return=score)
            self._results.write(end, stopped=stopped, target=self._target, seed=self._options.seed)
        click.echo(f"{_ENDINGS[stopped]} after {end.seconds:,.0f} s, {end.env_steps:,} steps, {end.updates:,} updates.")
        if score is not None:
            click.echo(f"The saved policy scores {score:,.1f} over {EPISODES} fresh episodes.")
        click.echo(f"Results are in {self._options.out}")


_ENDINGS = {
    "target": "Reached the target",
    "seconds": "Out of time",
    "finished": "Finished by another client",
    "interrupted": "Interrupted",
}
