"""An algorithm's actor on a thread of the test's own process."""

import contextlib
import threading

import torch

import tensorbroker as tb
from tensorbroker_workers.actor_run import ActorRun


@contextlib.contextmanager
def acting(act, client, env, settings):
    """The actor plays until the block ends, which finishes the namespace."""

    def play():
        with contextlib.suppress(tb.Finished), torch.no_grad():
            act(ActorRun(client, env, seed=0), settings)

    thread = threading.Thread(target=play, name="actor", daemon=True)
    thread.start()
    try:
        yield
    finally:
        client.finish()
        thread.join()
