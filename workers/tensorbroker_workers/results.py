"""The record of a run, and the files in which it is kept."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from tensorbroker_workers.checkpoint import Checkpoint
from tensorbroker_workers.coordination import Plan
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.files import OUTPUTS, PICTURE, POLICY, STATE, SUMMARY, replacing
from tensorbroker_workers.networks import Policy
from tensorbroker_workers.plot import draw_curve
from tensorbroker_workers.progress import Point


class Results:
    def __init__(self, directory: Path, plan: Plan, earlier: Checkpoint | None) -> None:
        self._directory = directory
        self._plan = plan
        self._resuming = earlier is not None
        self.origin = Point(**earlier.progress["now"]) if earlier else Point()
        """Where the run stood when this learner took it up."""
        self._curve = [Point(**point) for point in earlier.progress["curve"]] if earlier else []

    @property
    def scores(self) -> list[float]:
        return [point.eval_return for point in self._curve if point.eval_return is not None]

    def prepare(self) -> None:
        """Makes the directory, and removes what an earlier run left there, lest it be taken for this one's."""
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            for name in (SUMMARY, PICTURE) if self._resuming else OUTPUTS:
                with replacing(self._directory / name):  # a directory that can't be written fails now, not at the end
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
        """The saved policy, read back from its file. If no evaluation has chosen one, that is the latest."""
        if not (self._curve and (self._directory / POLICY).exists()):
            self._save_policy(now, latest)
        return Checkpoint.load(self._directory / POLICY)

    def save_state(self, now: Point, tensors: Mapping[str, Tensor]) -> None:
        progress = {"now": asdict(now), "curve": [asdict(point) for point in self._curve]}
        Checkpoint(self._plan, progress, tensors).save(self._directory / STATE)

    def write(self, end: Point, *, stopped: str, target: float | None, seed: int) -> None:
        summary = asdict(end) | {"stopped": stopped, "target": target, "seed": seed} | asdict(self._plan)
        summary["curve"] = [asdict(point) for point in self._curve]
        with replacing(self._directory / SUMMARY) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")
        draw_curve(self._directory / PICTURE, self._plan.title, self._curve or [end], target)

    def _save_policy(self, now: Point, policy: Policy) -> None:
        Checkpoint(self._plan, asdict(now), policy.state_dict()).save(self._directory / POLICY)
