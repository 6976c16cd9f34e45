"""The learners of one run, which torchrun starts and DDP keeps equal. A learner on its own is a group of one.

No rank may be left in a collective, so every run of collectives opens with a vote. A rank that has to stop, whatever
the reason, casts one last vote, which the others meet at their next. From a vote to `release`, signals are held back.

Votes pass through gloo, which fails when a rank dies. An update on a GPU does not, so a `Lifeline` watches it.
"""

import contextlib
import enum
import os
import re
import signal
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TypeVar

import click
import torch
import torch.distributed as dist
from torch import Tensor, nn

import tensorbroker as tb
from tensorbroker_workers.devices import find_device
from tensorbroker_workers.errors import Failure, Mistake
from tensorbroker_workers.lifeline import Lifeline
from tensorbroker_workers.own_torso import own_torsos

T = TypeVar("T")

VOTE_SECONDS = 0.5  # A rank waits at most this long for a batch before it votes.
RANK_TIMEOUT = timedelta(hours=1)  # A rank that is silent for this long is lost. Rank 0 is silent while it evaluates.
_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "xpu": "cpu:gloo,xpu:xccl"}


class RankFailed(Failure):
    """Another rank failed or died."""


class LearnerGroup:
    """A learner on its own, with nobody to wait for. `_DistributedGroup` does the same across ranks."""

    rank = 0
    size = 1
    batch_timeout: float | None = None
    """The `timeout` for the batches that `lockstep` is given."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_stranded: Callable[[], None] = lambda: None
        """Called on another thread before the process is ended, if an update can never complete."""

    @property
    def device_in_doubt(self) -> bool:
        """Whether a GPU's collective may be unfinished. The GPU may then block, or hold gradients that are wrong."""
        return False

    def broadcast(self, message: bytes) -> bytes:
        """Rank 0's message."""
        return message

    def wrap(self, network: nn.Module) -> nn.Module:
        """The network, such that a backward pass leaves every rank with the mean of their gradients."""
        return network

    def lockstep(self, batches: Iterator[T]) -> Iterator[T]:
        """Yields this rank's next batch once every rank has one. Call `release` after the update's last collective."""
        return batches

    def mean(self, values: Tensor) -> Tensor:
        """The mean over the ranks, during an update."""
        return values

    def release(self) -> None:
        """Lets signals through again."""

    def stopping_together(self) -> contextlib.AbstractContextManager[None]:
        """When one rank leaves this block, all do, and for the gravest of their reasons."""
        return contextlib.nullcontext()


class _Vote(enum.IntEnum):
    """The highest vote of all ranks is the outcome."""

    GO = 0
    WAIT = 1
    FINISHED = 2
    INTERRUPTED = 3
    FAILED = 4


class _DistributedGroup(LearnerGroup):
    """One rank of several. The main thread owns its state, and `interrupt` is that thread's signal handler."""

    batch_timeout = VOTE_SECONDS

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._holding = False  # While this is set, a signal is only noted in `_signalled`.
        self._signalled = False
        self._stopped = False  # The last vote has been cast.
        self._broken = False  # A rank has died, so no collective can complete.
        self._updating = False  # The ranks have voted to go on, and `release` has not been called since.
        on_gpu = device.type != "cpu"
        self._lifeline = Lifeline(lambda: self._updating, self._give_up, RANK_TIMEOUT) if on_gpu else None

    @property
    def device_in_doubt(self) -> bool:
        return self._updating and self._lifeline is not None

    def broadcast(self, message: bytes) -> bytes:
        self._vote(_Vote.GO)
        length = torch.tensor(len(message))
        dist.broadcast(length, 0)
        buffer = bytearray(message if self.rank == 0 else int(length))
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
        self.release()
        return bytes(buffer)

    def wrap(self, network: nn.Module) -> nn.Module:
        self._vote(_Vote.GO)
        # A user's torso may leave parameters out of a pass, and DDP would wait for their gradients.
        wrapped = nn.parallel.DistributedDataParallel(network, find_unused_parameters=bool(own_torsos(network)))
        self.release()
        return wrapped

    def lockstep(self, batches: Iterator[T]) -> Iterator[T]:
        while True:
            try:
                batch = next(batches)
            except StopIteration:
                raise tb.Finished("the run is over") from None
            except tb.Timeout:
                self._vote(_Vote.WAIT)
                self.release()
                continue
            while self._vote(_Vote.GO) is _Vote.WAIT:
                self.release()
            yield batch

    def mean(self, values: Tensor) -> Tensor:
        shares = values / self.size
        dist.all_reduce(shares)
        return shares

    def release(self) -> None:
        self._holding = self._updating = False
        if self._signalled:
            self.interrupt()

    def interrupt(self, *_: object) -> None:
        self._signalled = True
        if not self._holding:
            self._holding = True
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def stopping_together(self) -> Iterator[None]:
        with self._noticing_deaths():
            try:
                yield
            except (tb.Finished, KeyboardInterrupt, tb.Error, click.ClickException) as reason:
                self._leave(reason)
                raise
            self._leave(tb.Finished())

    def close(self) -> None:
        """Waits for rank 0 to write the results, since torchrun ends every rank as soon as one exits with an error."""
        self._holding, self._updating = True, False
        together = False
        if self._stopped and not self._broken:
            with contextlib.suppress(RuntimeError):
                dist.all_reduce(torch.zeros(1))
                together = True
        if self._lifeline:
            self._lifeline.close()
        if together or not self._lifeline:  # A GPU's backend may wait for ever for a rank that has gone.
            dist.destroy_process_group()

    def _give_up(self) -> None:
        """Runs on the lifeline's thread. The main thread is stuck, so it can't unwind."""
        try:
            self._death().show()
            self.on_stranded()
        finally:
            os._exit(RankFailed.exit_code)

    def _death(self) -> RankFailed:
        return RankFailed(f"learner-{self.rank} stops because another learner died")

    def _leave(self, reason: BaseException) -> None:
        if isinstance(reason, tb.Finished):
            vote = _Vote.FINISHED
        else:
            vote = _Vote.INTERRUPTED if isinstance(reason, KeyboardInterrupt) else _Vote.FAILED
        if not self._stopped:
            self._vote(vote)
        if vote is _Vote.FINISHED:  # The final evaluation may be long, and Ctrl-C should still cut it short.
            self._holding = False

    def _vote(self, own: _Vote) -> _Vote:
        """Returns the outcome, or raises if another rank has a graver reason to stop than this one's."""
        self._holding = True
        ballot = torch.tensor(own * self.size + self.rank)
        dist.all_reduce(ballot, dist.ReduceOp.MAX)
        highest, rank = divmod(int(ballot), self.size)
        outcome = _Vote(highest)
        self._updating = outcome is _Vote.GO
        self._stopped = outcome >= _Vote.FINISHED
        if outcome is own or not self._stopped:
            return outcome
        if outcome is _Vote.FAILED:
            raise RankFailed(f"learner-{self.rank} stops because learner-{rank} failed")
        raise KeyboardInterrupt if outcome is _Vote.INTERRUPTED else tb.Finished("the run is over")

    @contextlib.contextmanager
    def _noticing_deaths(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # Gloo's errors have no class of their own.
            if not (isinstance(error, dist.DistError) or re.search(r"gloo[/\\]", str(error))):
                raise
            self._holding = self._stopped = self._broken = True
            raise self._death() from None


@contextlib.contextmanager
def join(device: str, *, ranked: bool) -> Iterator[LearnerGroup]:
    """The group that torchrun's variables describe, if `ranked`. A GPU with no index is then the local rank's."""
    if not ranked:
        yield LearnerGroup(find_device(device))
        return
    own = find_device(f"{device}:{os.environ.get('LOCAL_RANK', 0)}" if device in ("cuda", "xpu") else device)
    if own.type not in _BACKENDS:
        raise Mistake(f"several learners can't use device {device}; they need one of {', '.join(_BACKENDS)}")
    if own.type != "cpu":
        getattr(torch, own.type).set_device(own)
    try:
        dist.init_process_group(_BACKENDS[own.type], timeout=RANK_TIMEOUT)
        group = _DistributedGroup(own)
    except (ValueError, RuntimeError, AssertionError) as error:
        raise Mistake(f"can't join the other learners: {str(error).splitlines()[0]}") from None
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, group.interrupt)
    try:
        with group.stopping_together():
            yield group
    finally:
        group.close()
