"""A user's folder, with an environment, the network of the docs, and files named as modules that a run needs."""

import re

from tests.workers.commands import ROOT

FLAGS = "--env", "world:Paid-v0", "--env-arg", "pay=7", "--network", "nets:Torso", "--target", 7

_WORLD = """
import gymnasium as gym
from sibling import LEVERS
gym.register("Paid-v0", "tests.workers.toys:Made", max_episode_steps=1, kwargs={"actions": LEVERS})
"""


def fill(folder):
    page = (ROOT / "docs/workers.md").read_text("utf-8")
    (folder / "nets.py").write_text(re.search(r"`nets.py`:\n\n```python\n(.*?)```", page, re.DOTALL)[1])
    (folder / "world.py").write_text(_WORLD)
    (folder / "sibling.py").write_text("from gymnasium.spaces import Box\nLEVERS = Box(0, 1, (2,))\n")
    for name in "random", "queue", "signal", "socket", "pickle", "click", "zmq", "torch", "gymnasium":
        (folder / f"{name}.py").write_text("raise SystemExit(f'the folder hid {__name__}')\n")
