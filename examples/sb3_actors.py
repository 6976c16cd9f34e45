"""SB3's SAC on Pendulum, with two more actor processes. Usage: python examples/sb3_actors.py [STEPS] [SEED]"""

import contextlib
import multiprocessing
import os
import sys

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import (
    ConvertCallback,
    EvalCallback,
    EveryNTimesteps,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.env_util import make_vec_env

import tensorbroker as tb
from tensorbroker.sb3 import ReplayBuffer

EPISODES, GOAL = 30, -200


def make_model(seed):
    buffer = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"name": "pendulum"}}
    return SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, seed=seed, **buffer)


def act(steps, seed):
    torch.set_num_threads(1)
    model, sub = make_model(seed), tb.connect().weights("policy").subscribe()
    model.gradient_steps = 0
    with contextlib.suppress(tb.Finished):
        model.learn(steps, EveryNTimesteps(50, ConvertCallback(lambda *_: sub.load_into(model.policy, wait=True))))


def learn(steps, seed):
    model, weights = make_model(seed), tb.connect().weights("policy")
    publish = EveryNTimesteps(50, ConvertCallback(lambda *_: weights.publish(model.policy)))
    envs, stop = make_vec_env("Pendulum-v1", EPISODES, seed=1000), StopTrainingOnRewardThreshold(GOAL)
    evaluate = EvalCallback(envs, stop, n_eval_episodes=EPISODES, eval_freq=min(500, steps), verbose=0)
    model.learn(steps, [publish, evaluate])
    steps, size = model.num_timesteps, model.replay_buffer.size()
    print(f"a return of {evaluate.last_mean_reward:.1f} after {steps} steps, with {size} transitions in the table")


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 15_000
    seed = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    torch.set_num_threads(1)
    with tb.serve() as broker:
        os.environ["TENSORBROKER_ADDRESS"] = broker.address
        spawn = multiprocessing.get_context("spawn")
        actors = [spawn.Process(target=act, args=(steps, seed + 100 * number), daemon=True) for number in (1, 2)]
        for actor in actors:
            actor.start()
        learn(steps, seed)
        with tb.connect() as client:
            client.finish()  # The actors' next step, or their wait for weights, raises tb.Finished.
        for actor in actors:
            actor.join()
            assert actor.exitcode == 0
