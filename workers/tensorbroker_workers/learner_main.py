"""A learner process, and what the leading one does for the run: it evaluates, saves, and decides when to stop."""

import contextlib
import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import click
import torch

import tensorbroker as tb
from tensorbroker_workers import algorithms, envs, progress
from tensorbroker_workers.checkpoint import Checkpoint
from tensorbroker_workers.coordination import Coordinator, Plan, Tally
from tensorbroker_workers.ddp import Deserted, Team, join
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.evaluation import EPISODES, Evaluator
from tensorbroker_workers.files import STATE
from tensorbroker_workers.learner_run import LearnerRun
from tensorbroker_workers.networks import Policy
from tensorbroker_workers.options import LearnerOptions, changed, parse_changes
from tensorbroker_workers.process import connect
from tensorbroker_workers.progress import Point
from tensorbroker_workers.results import Results
from tensorbroker_workers.watcher import watching

EVALUATE_SECONDS = 1.0  # the least time between evaluations,
ATARI_EVALUATE_SECONDS = 300.0  # or on Atari, where one takes tens of seconds,
EVALUATE_SHARE = 0.15  # and the most of the learner's time that they take
RESUME_SECONDS = 60.0  # between saves of everything that --resume needs
HURRIED_SECONDS = 3.0  # for the final evaluation of a run that was interrupted


def main(options: LearnerOptions, *, ranked: bool) -> None:
    with join(options.device, ranked=ranked) as team:
        env = envs.find(options.env)
        algorithm = algorithms.load(options.algorithm)
        earlier = Checkpoint.load(options.out / STATE) if options.resume and team.rank == 0 else None
        asked = _settings(algorithm.preset(options.preset, env), options, earlier)
        own = Plan(options.algorithm, options.env, asdict(asked))
        plan = Plan(**json.loads(team.share(json.dumps(asdict(own)).encode())))
        if plan.title != own.title:
            raise Mistake(f"learner-{team.rank} was asked for {own.title}, and learner-0 for {plan.title}")
        settings = changed(algorithm.presets["control"], plan.settings)
        torch.manual_seed(options.seed)
        with connect(options, "learner" if team.size == 1 else f"learner-{team.rank}") as client:
            if team.rank == 0:
                run: LearnerRun = LeadingRun(client, env, plan, team, options, earlier)
            else:
                run = LearnerRun(client, env, plan, team)
            run.conduct(lambda: algorithm.learn(run, settings))


def _settings(preset: Any, options: LearnerOptions, earlier: Checkpoint | None) -> Any:
    if earlier and (earlier.plan.algorithm, earlier.plan.env) != (options.algorithm, options.env):
        raise Mistake(f"can't resume: {options.out} holds a run of {earlier.plan.title}")
    return changed(changed(preset, earlier.plan.settings) if earlier else preset, parse_changes(options.changes))


class LeadingRun(LearnerRun):
    """The only learner, or rank 0 of several."""

    _policy: Policy

    def __init__(
        self,
        client: tb.Client,
        env: envs.Env,
        plan: Plan,
        team: Team,
        options: LearnerOptions,
        earlier: Checkpoint | None,
    ) -> None:
        super().__init__(client, env, plan, team)
        self._results = Results(options.out, plan, earlier)
        self.updates = self._results.origin.updates

        self._options = options
        self._earlier = earlier
        self._target = env.threshold if options.target is None else options.target
        self._evaluator = Evaluator(env, options.seed + self.updates, self._target)
        self._pause = ATARI_EVALUATE_SECONDS if env.atari else EVALUATE_SECONDS
        self._coordinator = Coordinator(client)
        self._tally = Tally({})
        self._solved = False
        self._background = contextlib.ExitStack()
        self._started = self._deadline = self._evaluate_at = self._save_at = math.inf

    def _open(self) -> None:
        if self._earlier:
            self._state.restore(self._earlier.tensors)
        self._coordinator.open(self._plan)
        self._results.prepare()
        self._tally = Tally(self._coordinator.totals())
        self._started = time.monotonic()
        self._deadline = self._started + (self._options.seconds or math.inf)
        self._evaluate_at = self._started + self._pause
        self._save_at = self._started + RESUME_SECONDS
        show = self._background.enter_context(progress.display(self._plan.title, self._now()))

        def refresh() -> None:
            show(self._now(), self._results.scores)

        self._background.enter_context(watching(self._coordinator, self._plan, self._tally, refresh, self._deadline))

    def step(self, **metrics: float) -> None:
        """Also evaluates the policy and saves the state, when those are due."""
        super().step(**metrics)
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
            with self._background:
                super().conduct(learn)
            self._coordinator.close()
            self._tally.update(self._coordinator.totals())
        except (KeyboardInterrupt, tb.Unavailable, Deserted):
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
