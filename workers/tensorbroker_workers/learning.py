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
from tensorbroker_workers.errors import Failure
from tensorbroker_workers.evaluation import EPISODES, Evaluator
from tensorbroker_workers.networks import Policy, find_device
from tensorbroker_workers.options import LearnerOptions, changed, parse_changes
from tensorbroker_workers.progress import Point
from tensorbroker_workers.results import Results
from tensorbroker_workers.watcher import watching

EVALUATE_SECONDS = 1.0  # the least time between evaluations,
ATARI_EVALUATE_SECONDS = 300.0  # or on Atari, where one takes tens of seconds,
EVALUATE_SHARE = 0.15  # and the most of the learner's time that they take
HURRIED_SECONDS = 3.0  # for the final evaluation of a run that was interrupted


def main(options: LearnerOptions) -> None:
    env = envs.find(options.env)
    algorithm = algorithms.load(options.algorithm)
    settings = changed(algorithm.preset(options.preset, env), parse_changes(options.changes))
    torch.manual_seed(options.seed)
    with tb.connect(options.connect, namespace=options.namespace) as client:
        run = LearnerRun(client, env, Plan(options.algorithm, options.env, asdict(settings)), options)
        run.conduct(lambda: algorithm.learn(run, settings))


class LearnerRun:
    """What an algorithm's learner is given. Its loop runs until the batches stop or a call raises `tb.Finished`:

    run.start(network, optimizer)
    for sample in run.client.replay(...).batches(..., device=run.device):
        ...  # one update
        run.step(loss=loss.item())
    """

    _policy: Policy

    def __init__(self, client: tb.Client, env: envs.Env, plan: Plan, options: LearnerOptions) -> None:
        self.client = client
        self.env = env
        self.device = find_device(options.device)
        self.updates = 0

        self._plan = plan
        self._options = options
        self._title = f"{plan.algorithm} on {plan.env}"
        self._target = env.threshold if options.target is None else options.target
        self._results = Results(options.out)
        self._evaluator = Evaluator(env, options.seed, self._target)
        self._pause = ATARI_EVALUATE_SECONDS if env.atari else EVALUATE_SECONDS
        self._board = Board(client)
        self._tally = Tally({})
        self._metrics: dict[str, float] = {}
        self._curve: list[Point] = []  # one point for each evaluation
        self._scores: list[float] = []
        self._solved = False
        self._background = contextlib.ExitStack()
        self._started = self._deadline = self._evaluate_at = math.inf

    def start(self, policy: Policy, optimizer: torch.optim.Optimizer, **others: torch.nn.Module) -> None:
        """Lets the actors begin; call it before using `client`. `policy` is the network to evaluate and save."""
        self._policy = policy
        self._board.open(self._plan)
        self._results.prepare()
        self._tally = Tally(self._board.totals())
        self._started = time.monotonic()
        self._deadline = self._started + (self._options.seconds or math.inf)
        self._evaluate_at = self._started + self._pause
        show = self._background.enter_context(progress.display(self._title, self._now()))
        self._background.enter_context(
            watching(self._board, self._plan, self._tally, lambda: show(self._now(), self._scores), self._deadline)
        )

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
        if self._solved or time.monotonic() >= self._deadline:
            raise tb.Finished("the run is over")

    def conduct(self, learn: Callable[[], None]) -> None:
        """Runs the algorithm's loop, and leaves the results however it ends."""
        try:
            with self._background, contextlib.suppress(tb.Finished):
                learn()
            self._board.close()
        except (KeyboardInterrupt, tb.Unavailable):
            # The namespace stays open: its actors and its experience wait for another learner.
            if self._started < math.inf:
                self._conclude("interrupted", HURRIED_SECONDS)
            raise
        expired = time.monotonic() >= self._deadline
        self._conclude("target" if self._solved else "seconds" if expired else "finished", math.inf)

    def _now(self) -> Point:
        seconds = time.monotonic() - self._started
        score = self._scores[-1] if self._scores else None
        return Point(seconds, self._tally.steps, self.updates, self._tally.mean_return, score, self._metrics)

    def _evaluate(self) -> None:
        began = time.monotonic()
        try:
            verdict = self._evaluator.judge(self._policy, until=self._deadline)
        except TimeoutError:
            return
        best = verdict.solved or verdict.mean_return >= max(self._scores, default=-math.inf)
        point = replace(self._now(), eval_return=verdict.mean_return)
        if best:
            self._save(point)
        self._curve.append(point)
        self._scores.append(verdict.mean_return)
        self._solved = verdict.solved
        now = time.monotonic()
        self._evaluate_at = max(now + self._pause, began + (now - began) / EVALUATE_SHARE)

    def _save(self, point: Point) -> None:
        Checkpoint(self._plan, asdict(point), self._policy.state_dict()).save(self._results.checkpoint)

    def _conclude(self, stopped: str, patience: float) -> None:
        """Evaluates the saved checkpoint afresh, for at most `patience` seconds, and writes the results."""
        end, score = self._now(), None
        if not self._results.checkpoint.exists():
            self._save(end)
        try:
            with contextlib.suppress(TimeoutError):
                saved = Checkpoint.load(self._results.checkpoint).policy(self.env).to(self.device)
                score = float(self._evaluator.play(saved, until=time.monotonic() + patience).mean())
        finally:
            outcome = {"stopped": stopped, "target": self._target, "seed": self._options.seed}
            curve = [asdict(point) for point in self._curve]
            self._results.write_summary(
                asdict(replace(end, eval_return=score)) | outcome | asdict(self._plan) | {"curve": curve}
            )
        self._results.draw(self._title, self._curve, self._target)
        click.echo(f"{_ENDINGS[stopped]} after {end.seconds:,.0f} s, {end.env_steps:,} steps, {end.updates:,} updates.")
        if score is not None:
            click.echo(f"The saved policy scores {score:,.1f} over {EPISODES} fresh episodes.")
        click.echo(f"Results are in {self._results.directory}")


_ENDINGS = {
    "target": "Reached the target",
    "seconds": "Out of time",
    "finished": "Finished by another client",
    "interrupted": "Interrupted",
}
