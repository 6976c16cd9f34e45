"""The files that a run leaves in its directory."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.files import replacing
from tensorbroker_workers.progress import Point


@dataclass(frozen=True)
class Results:
    directory: Path

    @property
    def checkpoint(self) -> Path:
        return self.directory / "checkpoint.npz"

    @property
    def summary(self) -> Path:
        return self.directory / "result.json"

    @property
    def picture(self) -> Path:
        return self.directory / "curve.png"

    def prepare(self) -> None:
        """Makes the directory, and removes what an earlier run left there, lest it be taken for this one's."""
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            for path in (self.checkpoint, self.summary, self.picture):
                with replacing(path):  # a directory that can't be written should fail now, not after the training
                    pass
                path.unlink()
        except OSError as error:
            raise Mistake(f"can't write to {self.directory}: {error.strerror}") from None

    def write_summary(self, summary: dict[str, Any]) -> None:
        with replacing(self.summary) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")

    def draw(self, title: str, curve: list[Point], target: float | None) -> None:
        from matplotlib.figure import Figure  # slow to import, and needed only at the end
        from matplotlib.ticker import EngFormatter

        figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
        axes = figure.subplots()
        steps = [point.env_steps for point in curve]
        greedy: list[Any] = [point.eval_return for point in curve]
        exploring: list[Any] = [point.actor_return for point in curve]
        axes.plot(steps, greedy, marker=".", label="greedy evaluation")
        axes.plot(steps, exploring, alpha=0.6, label="actors, exploring")
        if target is not None:
            axes.axhline(target, color="gray", linestyle="--", linewidth=1, label="target")
        axes.set(title=title, xlabel="environment steps", ylabel="mean return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        with replacing(self.picture) as file:
            figure.savefig(file, format="png")
