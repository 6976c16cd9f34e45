"""Stable-Baselines3 through `tensorbroker.sb3`: whether it learns, how fast, and in how much memory.

Learning is `examples/sb3_actors.py`, timed as a whole command. It evaluates 30 episodes every 500 steps, and
stops at the first evaluation that reaches the goal.

Speed is that of `learn()` with SB3's default settings and one torch thread, after 1,000 steps without updates. The two
buffers take turns, each time with a new model.

Memory is the growth of the resident sets of a fresh process and its broker, while DQN plays Pong at random under
`VecFrameStack`, over the transitions that it stored.
"""

import functools
import importlib.util
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import psutil

import tensorbroker as tb
from benchmarks.harness.figures import Effort, Row, Skipped, per_second, spread
from benchmarks.harness.timing import processes, results
from benchmarks.harness.workloads import ROOT

_GOAL, _MOST_STEPS, _SEEDS = -200, 15_000, 2
_SPEEDS = {("SAC", "Pendulum-v1"): 600, ("DQN", "CartPole-v1"): 8000}  # So many steps are timed.
_WARM_UP, _KEPT = 1000, 0.85
_OURS, _OWN, _OPTIMIZED = "the adapter", "SB3's own buffer", "SB3's own with optimize_memory_usage"
_PONG_STEPS = {_OURS: 30_000, _OWN: 5000, _OPTIMIZED: 5000}  # SB3's own are arrays, which grow evenly.


def run(effort: Effort) -> Iterator[Row]:
    if importlib.util.find_spec("stable_baselines3") is None:
        raise Skipped("stable-baselines3 is not installed")
    with tempfile.TemporaryDirectory() as logs, mock.patch.dict(os.environ, SB3_LOGDIR=logs):
        yield from _rows(effort)  # Each learn() would otherwise leave a folder behind.


def _rows(effort: Effort) -> Iterator[Row]:
    for seed in range(min(effort.runs, _SEEDS)):
        yield _learning(effort.pick(_MOST_STEPS, quick=100), seed)
    with tb.serve() as broker, processes([functools.partial(Trainer, broker.address)]) as start:
        for (algorithm, env), steps in _SPEEDS.items():
            timed = algorithm, env, effort.pick(steps, quick=20)
            pairs = [[results(start("rate", each, *timed))[0] for each in (_OURS, _OWN)] for _ in range(effort.runs)]
            ratios = [ours / own for ours, own in pairs]
            ours, own = (per_second(statistics.median(rates)) for rates in zip(*pairs, strict=True))
            measured, met = f"{spread(ratios)}: {ours} against {own}", statistics.median(ratios) >= _KEPT
            yield Row(f"steps of {algorithm} on {env}, over SB3's own buffer", measured, f"at least {_KEPT}x", met)
    for buffer, steps in _PONG_STEPS.items():
        with tb.serve() as broker, processes([functools.partial(Trainer, broker.address)]) as start:
            (held,) = results(start("held", buffer, effort.pick(steps, quick=100), broker.pid))
        yield Row(f"a transition of Pong, in {buffer}", f"{held:,.0f} B")


def _learning(steps: int, seed: int) -> Row:
    command, started = [sys.executable, ROOT / "examples" / "sb3_actors.py", str(steps), str(seed)], time.monotonic()
    said = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    reached = float(re.findall(r"a return of (\S+)", said)[0])
    measured = f"{said}, in {time.monotonic() - started:.0f} s"
    return Row(f"SAC on Pendulum-v1 with two actors, seed {seed}", measured, f"at least {_GOAL}", reached >= _GOAL)


class Trainer:
    """It imports the libraries in a process of its own, since the other benchmarks must run without them."""

    def __init__(self, address: str) -> None:
        import stable_baselines3
        import torch

        from tensorbroker.sb3 import ReplayBuffer

        torch.set_num_threads(1)
        self._library = stable_baselines3
        self._options: dict[str, dict[str, Any]] = {
            _OURS: {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"address": address}},
            _OWN: {},
            _OPTIMIZED: {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
        }

    def rate(self, buffer: str, algorithm: str, env: str, steps: int) -> float:
        make = getattr(self._library, algorithm)
        model = make("MlpPolicy", env, learning_starts=_WARM_UP, seed=0, device="cpu", **self._options[buffer])
        model.learn(_WARM_UP + 20)
        started = time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        assert model.replay_buffer.size() == model.num_timesteps, "the buffer has lost steps"
        seconds = time.perf_counter() - started
        model.replay_buffer.reset()
        return steps / seconds

    def held(self, buffer: str, steps: int, broker: int) -> float:
        def resident() -> int:
            return psutil.Process().memory_info().rss + psutil.Process(broker).memory_info().rss

        env, options = _pong(), {"buffer_size": steps, "learning_starts": steps, "seed": 0, "device": "cpu"}
        self._library.DQN("CnnPolicy", env, **options | {"buffer_size": 1}).learn(20)  # This pays for the first use.
        model = self._library.DQN("CnnPolicy", env, **options, **self._options[buffer])
        before = resident()
        model.learn(steps)
        assert model.replay_buffer.full, "the buffer has lost steps"
        return (resident() - before) / steps


def _pong() -> Any:
    """Stacks of four grey screens, as from SB3's `make_atari_env`, which needs OpenCV to shrink them."""
    import gymnasium as gym
    from ale_py.vector_env import AtariVectorEnv
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

    class Pong(gym.Env[Any, Any]):
        def __init__(self) -> None:
            self._game = AtariVectorEnv("pong", num_envs=1, stack_num=1, num_threads=1)
            self.observation_space = gym.spaces.Box(0, 255, (84, 84, 1), np.uint8)
            self.action_space = self._game.single_action_space

        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            return self._game.reset(seed=seed)[0].reshape(84, 84, 1), {}

        def step(self, action: Any) -> Any:
            screens, rewards, terminated, truncated, _ = self._game.step(np.array([action]))
            return screens.reshape(84, 84, 1), float(rewards[0]), bool(terminated[0]), bool(truncated[0]), {}

    return VecFrameStack(DummyVecEnv([Pong]), 4)
