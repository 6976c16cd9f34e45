"""The learning curve, as a picture."""

from pathlib import Path
from typing import Any

from tensorbroker_workers.files import replacing
from tensorbroker_workers.progress import Point


def draw_curve(path: Path, title: str, curve: list[Point], target: float | None) -> None:
    from matplotlib.figure import Figure  # slow to import, and needed only at the end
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
