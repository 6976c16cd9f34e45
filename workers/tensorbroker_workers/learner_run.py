"""What every learner does around an algorithm's own loop, whatever its rank."""

import contextlib
import hashlib
import io
import math
from collections.abc import Callable

import click
import torch

import tensorbroker as tb
from tensorbroker_workers.checkpoint import Checkpoint, LearnerState
from tensorbroker_workers.coordination import Plan
from tensorbroker_workers.ddp import LearnerGroup
from tensorbroker_workers.envs import Env
from tensorbroker_workers.errors import Failure
from tensorbroker_workers.networks import Policy
from tensorbroker_workers.own_torso import own_torsos


class LearnerRun:
    """What an algorithm's learner is given. Its loop runs until the batches stop or a call raises `tb.Finished`:

    run.start(network, optimizer)
    trained = run.group.wrap(network)
    with replay.batches(..., device=delivery_device(run.device), timeout=run.group.batch_timeout) as batches:
        for sample in run.group.lockstep(batches):
            batch = move_fields(sample.data, run.device)
            ...  # Make one update of `trained`, with no call to the broker.
            run.step(loss=loss.item())
            run.publish("policy", network)
    """

    _policy: Policy | None = None
    _state: LearnerState

    def __init__(self, client: tb.Client, env: Env, plan: Plan, group: LearnerGroup) -> None:
        self.client = client
        self.env = env
        self.group = group
        self.device = group.device
        self.updates = 0
        self._plan = plan
        self._metrics: dict[str, float] = {}

    def start(self, policy: Policy, optimizer: torch.optim.Optimizer, **others: torch.nn.Module) -> None:
        """Lets the actors begin; call it before using `client`.

        `policy` is the network to evaluate. It, the optimizer and the other networks are saved now and then, and are
        restored here when the run is a resumed one. Every rank leaves with those of rank 0.
        """
        self._policy = policy
        self._state = LearnerState(torch.nn.ModuleDict({"policy": policy, **others}), optimizer)
        self._open()
        if self.group.size > 1:
            own = io.BytesIO()
            Checkpoint(self._plan, {"updates": self.updates}, self._state.tensors()).write(own)
            first = Checkpoint.read(io.BytesIO(self.group.broadcast(own.getvalue())), "rank 0's state")
            self._state.restore(first.tensors)
            self.updates = first.progress["updates"]

    def step(self, **metrics: float) -> None:
        """Ends one update. Raises `tb.Finished` when the run is over."""
        self.updates += 1
        means = dict(self._metrics)  # The watcher's thread reads the means, so they are replaced whole.
        values = self.group.mean(torch.tensor([*metrics.values()], dtype=torch.float64)).tolist()
        for name, value in zip(metrics, values, strict=True):
            if not math.isfinite(value):
                raise Failure(f"{name} is {value} at update {self.updates:,}: the training diverged")
            mean = means.get(name, value)
            means[name] = mean + (value - mean) / min(self.updates, 100)
        self._metrics = means
        self.group.release()

    def publish(self, name: str, network: torch.nn.Module) -> None:
        """Gives the actors a new version of the weights. Rank 0 does it for all."""
        if self.group.rank == 0:
            self.client.weights(name).publish(network)

    def run_loop(self, learn: Callable[[], None]) -> None:
        """Runs the algorithm's loop, until any rank stops."""
        try:
            with contextlib.suppress(tb.Finished), self.group.stopping_together():
                learn()
        finally:
            if self.group.size > 1 and self._policy is not None and not self.group.device_in_doubt:
                click.echo(f"learner-{self.group.rank} made {self.updates:,} updates; weights {digest(self._policy)}")

    def _open(self) -> None:
        """Lets the leading learner prepare the namespace, before any rank uses it."""


def digest(network: torch.nn.Module) -> str:
    """A short checksum, by which ranks can be seen to agree.

    It leaves out the buffers of a user's torso: each rank's running statistics include its own last batch.
    """
    local = {id(buffer) for torso in own_torsos(network) for buffer in torso.buffers()}
    shared = (tensor for tensor in network.state_dict(keep_vars=True).values() if id(tensor) not in local)
    contents = b"".join(tensor.numpy(force=True).tobytes() for tensor in shared)
    return hashlib.sha256(contents).hexdigest()[:12]
