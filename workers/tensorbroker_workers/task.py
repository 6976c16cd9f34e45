"""From a command line to its environment and its network, with every check that needs no broker."""

from tensorbroker_workers import env_args, envs, user_code
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.options import CONTINUOUS_AGENTS, WorkerOptions


def find_env(options: WorkerOptions, *, raw_frames: bool = False) -> envs.Env:
    """Torch is imported only for a `--network`, since a launcher otherwise has no use for it."""
    if options.folder:
        user_code.search_last(options.folder)
    env = envs.find(options.env, env_args.parse(options.env_args), network=options.network, raw_frames=raw_frames)
    if env.continuous != (options.algorithm in CONTINUOUS_AGENTS):
        kind, fitting = ("continuous", "dpg") if env.continuous else ("discrete", "apex, acer or r2d2")
        raise Mistake(f"{env.id} has {kind} actions, which {options.algorithm} can't play; use {fitting}")
    if options.network:
        from tensorbroker_workers.own_torso import OwnTorso

        OwnTorso(env)
    return env
