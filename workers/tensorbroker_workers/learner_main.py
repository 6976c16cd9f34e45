"""A learner process, and what the leading one does for the run: it evaluates, saves, and decides when to stop."""

import contextlib
import json
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import click
import torch

import tensorbroker as tb
from tensorbroker_workers import algorithms, envs, progress, task
from tensorbroker_workers.board import Board
from tensorbroker_workers.checkpoint import Checkpoint
from tensorbroker_workers.coordination import Coordinator, Plan, Tally, connect
from tensorbroker_workers.ddp import LearnerGroup, RankFailed, join
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.evaluation import EPISODES, Evaluator
from tensorbroker_workers.files import STATE
from tensorbroker_workers.learner_run import LearnerRun
from tensorbroker_workers.networks import Policy
from tensorbroker_workers.options import LearnerOptions, changed, parse_changes
from tensorbroker_workers.progress import Point
from tensorbroker_workers.results import Results

EVALUATE_SECONDS = 1.0  # Evaluations are at least this far apart.
ATARI_EVALUATE_SECONDS = 300.0  # On Atari, one evaluation takes tens of seconds.
EVALUATE_SHARE = 0.15  # Evaluations take at most this share of the learner's time.
RESUME_SECONDS = 60.0  # All that --resume needs is saved this often.
HURRIED_SECONDS = 3.0  # The final evaluation of an interrupted run gets this long.
WATCH_SECONDS = 0.5
_FIRST_LAYER = r"\.layers\.[01]\.weight$"  # The layer before it, if there is one, only moves the channels.


def main(options: LearnerOptions) -> None:
    with join(options.device, ranked=options.ranked) as group:
        env = task.find_env(options)
        algorithm = algorithms.load(options.algorithm)
        earlier = Checkpoint.load(options.out / STATE) if options.resume and group.rank == 0 else None
        asked = _settings(algorithm.preset(options.preset, env), options, earlier)
        own = replace(Plan.of(options), settings=asdict(asked), raw_frames=_saw_raw_frames(earlier, env))
        plan = Plan(**json.loads(group.broadcast(json.dumps(asdict(own)).encode())))
        if mismatch := plan.mismatch(own):
            raise Mistake(f"learner-{group.rank} can't join learner-0, which has {mismatch}")
        if plan.raw_frames:
            env = task.find_env(options, raw_frames=True)
        settings = algorithm.settings_of(plan)
        torch.manual_seed(options.seed)
        with connect(options, "learner" if group.size == 1 else f"learner-{group.rank}") as client:
            if group.rank == 0:
                run: LearnerRun = LeadingRun(client, env, plan, group, options, earlier)
            else:
                run = LearnerRun(client, env, plan, group)
            run.run_loop(lambda: algorithm.learn(run, settings))


def _settings(preset: Any, options: LearnerOptions, earlier: Checkpoint | None) -> Any:
    if earlier and (mismatch := earlier.plan.mismatch(Plan.of(options))):
        raise Mistake(f"can't resume: {options.out} holds {mismatch}; repeat that run's flags")
    base = changed(preset, earlier.plan.settings) if earlier else preset
    return changed(base, parse_changes(options.changes))


def _saw_raw_frames(earlier: Checkpoint | None, env: envs.Env) -> bool:
    """Whether a saved network takes an Atari game's whole screens. Its first layer then takes no stack of frames."""
    if earlier is None or not env.atari or env.network:
        return False
    first = next((tensor for name, tensor in earlier.tensors.items() if re.search(_FIRST_LAYER, name)), None)
    return first is not None and first.shape[1] != env.observations.shape[0]


class LeadingRun(LearnerRun):
    """The only learner, or rank 0 of several.

    The main thread owns the results and the times at which things are due. The watcher's thread updates the tally.
    """

    _policy: Policy

    def __init__(
        self,
        client: tb.Client,
        env: envs.Env,
        plan: Plan,
        group: LearnerGroup,
        options: LearnerOptions,
        earlier: Checkpoint | None,
    ) -> None:
        super().__init__(client, env, plan, group)
        self._results = Results(options.out, plan, earlier)
        self.updates = self._results.origin.updates

        self._options = options
        self._earlier = earlier
        self._board = Board(options.tensorboard)
        self._target = env.threshold if options.target is None else options.target
        self._evaluator = Evaluator(env, options.seed + self.updates, self._target)
        self._pause = ATARI_EVALUATE_SECONDS if env.atari else EVALUATE_SECONDS
        self._coordinator = Coordinator(client)
        self._tally = Tally({})
        self._solved = False
        self._concluding = threading.Lock()
        self._background = contextlib.ExitStack()
        self._recording = contextlib.ExitStack()  # It outlasts the background, for the final score.
        self._started = self._deadline = self._evaluate_at = self._save_at = math.inf

    def _open(self) -> None:
        if self._earlier:
            self._state.restore(self._earlier.tensors)
        self._coordinator.open(self._plan)
        self._results.prepare()
        self._recording.enter_context(self._board.writing(self._results.origin))
        self._tally = Tally(self._coordinator.totals())
        self._started = time.monotonic()
        self._deadline = self._started + (self._options.seconds or math.inf)
        self._evaluate_at = self._started + self._pause
        self._save_at = self._started + RESUME_SECONDS
        self._background.enter_context(self._watching())
        self.group.on_stranded = self._conclude_without_device

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Runs `_watch` on a second thread, since the first may wait long for experience, or evaluate."""
        stop = threading.Event()
        with progress.display(self._plan.title, self._now()) as show:
            thread = threading.Thread(target=self._watch, args=(stop, show), name="watcher", daemon=True)
            thread.start()
            try:
                yield
            finally:
                stop.set()
                thread.join(timeout=1)  # The thread may be waiting for a broker that is gone.
                show(self._now(), self._results.scores)

    def _watch(self, stop: threading.Event, show: progress.Show) -> None:
        """Keeps the plan posted, the tally fresh and the progress shown, and ends the run at its deadline."""
        while not stop.wait(WATCH_SECONDS):
            with contextlib.suppress(tb.Error):  # The main thread meets the same error, and reports it.
                self._tally.update(self._coordinator.totals())
                if time.monotonic() >= self._deadline:
                    self._coordinator.close()
                elif not stop.is_set():
                    self._coordinator.post_plan(self._plan)
            if not stop.is_set():
                show(self._now(), self._results.scores)
                self._board.add_progress(self._now())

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

    def run_loop(self, learn: Callable[[], None]) -> None:
        """Runs the algorithm's loop, and leaves the results however it ends."""
        with self._recording:
            self._run_and_conclude(learn)

    def _run_and_conclude(self, learn: Callable[[], None]) -> None:
        try:
            with self._background:
                super().run_loop(learn)
            self._coordinator.close()
            self._tally.update(self._coordinator.totals())
        except (KeyboardInterrupt, tb.Unavailable, RankFailed):
            # The namespace stays open: its actors and its experience wait for another learner.
            if self._started < math.inf and self.group.device_in_doubt:
                self._conclude_without_device()
            elif self._started < math.inf:
                self._conclude("interrupted", HURRIED_SECONDS)
            raise
        stopped = "seconds" if time.monotonic() >= self._deadline else "finished"
        self._conclude("target" if self._solved else stopped, math.inf)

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
            evaluation = self._evaluator.evaluate(self._policy, until=self._deadline)
            point = replace(self._now(), eval_return=evaluation.mean_return)
            self._results.add_evaluation(point, self._policy, solved=evaluation.solved)
            self._board.add(point.env_steps, {"return/evaluation": point.eval_return})
            self._solved = evaluation.solved
        now = time.monotonic()
        self._evaluate_at = max(now + self._pause, began + (now - began) / EVALUATE_SHARE)

    def _conclude(self, stopped: str, timeout: float) -> None:
        """Evaluates the saved checkpoint afresh, for at most `timeout` seconds, and writes the results."""
        end, score = self._now(), None
        self._results.save_state(end, self._state.tensors())
        saved = algorithms.load_policy(self._results.chosen(end, self._policy), self.env).to(self.device)
        try:
            with contextlib.suppress(TimeoutError):
                score = float(self._evaluator.play(saved, until=time.monotonic() + timeout).mean())
        finally:
            end = replace(end, eval_return=score)
            self._results.write(end, stopped=stopped, target=self._target, seed=self._options.seed)
            self._board.add_progress(end, final=True)
            self._board.add(end.env_steps, {"return/saved_policy": score})
        click.echo(f"{_ENDINGS[stopped]} after {end.seconds:,.0f} s, {end.env_steps:,} steps, {end.updates:,} updates.")
        if score is not None:
            click.echo(f"The saved policy scores {score:,.1f} over {EPISODES} fresh episodes.")
        click.echo(f"Results are in {self._options.out}")

    def _conclude_without_device(self) -> None:
        """Writes the summary and the curve, and leaves the checkpoints as they were last saved."""
        with self._concluding:  # The lifeline's thread may get here while the main thread is writing.
            self._background.close()
            end = replace(self._now(), eval_return=None)
            self._results.write(end, stopped="interrupted", target=self._target, seed=self._options.seed)
        click.echo(f"Interrupted in an update. Results are in {self._options.out}, with the checkpoints saved earlier.")


_ENDINGS = {
    "target": "Reached the target",
    "seconds": "Out of time",
    "finished": "Finished by another client",
    "interrupted": "Interrupted",
}
