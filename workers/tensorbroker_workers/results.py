"""The record of a run, and the files in which it is kept."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from tensorbroker_workers.checkpoint import Checkpoint
from tensorbroker_workers.coordination import Plan
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.files import OUTPUTS, PLOT, POLICY, STATE, SUMMARY, replacing
from tensorbroker_workers.networks import Policy
from tensorbroker_workers.progress import Point


class Results:
    """The curve of a run's evaluations, and its folder. Only the learner's main thread changes them."""

    def __init__(self, directory: Path, plan: Plan, earlier: Checkpoint | None) -> None:
        self._directory = directory
        self._plan = plan
        self._resuming = earlier is not None
        self.origin = Point(**earlier.progress["now"]) if earlier else Point()  # This learner took the run up here.
        self._curve = [Point(**point) for point in earlier.progress["curve"]] if earlier else []

    @property
    def scores(self) -> list[float]:
        return [point.eval_return for point in self._curve if point.eval_return is not None]

    def prepare(self) -> None:
        """Makes the directory, and removes what an earlier run left there, lest it be taken for this one's."""
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            for name in (SUMMARY, PLOT) if self._resuming else OUTPUTS:
                with replacing(self._directory / name):  # An unwritable directory must fail now, not at the end.
                    pass
                (self._directory / name).unlink()
        except OSError as error:
            raise Mistake(f"can't write to {self._directory}: {error.strerror}") from None

    def add_evaluation(self, now: Point, policy: Policy, *, solved: bool) -> None:
        """Extends the curve, and saves a policy that ends the run or is the best so far."""
        assert now.eval_return is not None
        if solved or now.eval_return >= max(self.scores, default=-math.inf):
            self._save_policy(now, policy)
        self._curve.append(now)

    def chosen(self, now: Point, latest: Policy) -> Checkpoint:
        """The saved policy, read back from its file. If no evaluation has saved one, `latest` is saved first."""
        if not (self._curve and (self._directory / POLICY).exists()):
            self._save_policy(now, latest)
        return Checkpoint.load(self._directory / POLICY)

    def save_state(self, now: Point, tensors: Mapping[str, Tensor]) -> None:
        progress = {"now": asdict(now), "curve": [asdict(point) for point in self._curve]}
        Checkpoint(self._plan, progress, tensors).save(self._directory / STATE)

    def write(self, end: Point, *, stopped: str, target: float | None, seed: int) -> None:
        summary = asdict(end) | {"stopped": stopped, "target": target, "seed": seed} | self._plan.record()
        summary["curve"] = [asdict(point) for point in self._curve]
        with replacing(self._directory / SUMMARY) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")
        _draw_curve(self._directory / PLOT, self._plan.title, self._curve or [end], target)

    def _save_policy(self, now: Point, policy: Policy) -> None:
        Checkpoint(self._plan, asdict(now), policy.state_dict()).save(self._directory / POLICY)


def _draw_curve(path: Path, title: str, curve: list[Point], target: float | None) -> None:
    from matplotlib.figure import Figure  # Matplotlib is slow to import, and is needed only at the end.
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    steps = [point.env_steps for point in curve]
    greedy: list[Any] = [point.eval_return for point in curve]
    exploring: list[Any] = [point.actor_return for point in curve]
    axes.plot(steps, greedy, marker=".", label="greedy evaluation")
    axes.plot(steps, exploring, marker=".", alpha=0.6, label="actors, exploring")
    if target is not None:
        axes.axhline(target, color="gray", linestyle="--", linewidth=1, label="target")
    axes.set(title=title, xlabel="environment steps", ylabel="mean return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with replacing(path) as file:
        figure.savefig(file, format="png")
