"""An actor's process: it waits for a learner's plan, and then runs the algorithm's loop."""

import contextlib

import click
import numpy as np
import torch

import tensorbroker as tb
from tensorbroker_workers import algorithms, task
from tensorbroker_workers.actor_run import ActorRun
from tensorbroker_workers.coordination import Coordinator, Plan, connect
from tensorbroker_workers.options import ActorOptions


def main(options: ActorOptions) -> None:
    env = task.find_env(options)
    algorithm = algorithms.load(options.algorithm)
    # Neighbouring seeds would share episodes, since Gymnasium numbers a vector's environments on from the seed.
    seed = int(np.random.default_rng(options.seed).integers(2**30))
    torch.manual_seed(seed)
    say = (lambda _: None) if options.quiet else click.echo
    with contextlib.suppress(tb.Finished), connect(options, options.name) as client:
        say("Waiting for a learner.")
        plan = Coordinator(client).wait_for_plan()
        plan.expect(Plan.of(options))
        if plan.raw_frames:
            env = task.find_env(options, raw_frames=True)
        say(f"Playing {env.id}.")
        with torch.no_grad():
            algorithm.act(ActorRun(client, env, seed), algorithm.settings_of(plan))
    say("The run is over.")
