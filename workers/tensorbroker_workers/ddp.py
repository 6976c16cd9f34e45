"""The learners of one run, which torchrun starts and DDP keeps equal. A learner on its own is a group of one.

No rank may be left in a collective, so every run of collectives opens with a vote. A rank that has to stop, whatever
the reason, casts one last vote, which the others meet at their next. From a vote to `release`, signals are held back.
"""

import contextlib
import enum
import os
import re
import signal
from collections.abc import Iterator
from datetime import timedelta
from typing import TypeVar

import click
import torch
import torch.distributed as dist
from torch import Tensor, nn

import tensorbroker as tb
from tensorbroker_workers.errors import Failure, Mistake
from tensorbroker_workers.networks import find_device

T = TypeVar("T")

VOTE_SECONDS = 0.5  # A rank waits at most this long for a batch before it votes.
RANK_TIMEOUT = timedelta(hours=1)  # A rank that is silent for this long is lost. Rank 0 is silent while it evaluates.


class RankFailed(Failure):
    """Another rank failed or died. This rank's networks are still whole."""


class LearnerGroup:
    """A learner on its own, with nobody to wait for. `_DistributedGroup` does the same across ranks."""

    rank = 0
    size = 1
    batch_timeout: float | None = None
    """The `timeout` for the batches that `lockstep` is given."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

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
        wrapped = nn.parallel.DistributedDataParallel(network)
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
        self._holding = False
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

    def wait_for_results(self) -> None:
        """Waits for rank 0 to write the results, since torchrun ends every rank as soon as one exits with an error."""
        self._holding = True
        if self._stopped and not self._broken:
            with contextlib.suppress(RuntimeError):
                dist.all_reduce(torch.zeros(1))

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
            raise RankFailed(f"learner-{self.rank} stops because another learner died") from None


@contextlib.contextmanager
def join(device: str, *, ranked: bool) -> Iterator[LearnerGroup]:
    """The group that torchrun's variables describe, if `ranked`. The device "cuda" is then the local rank's."""
    if not ranked:
        yield LearnerGroup(find_device(device))
        return
    own = find_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device)
    if own.type == "cuda":
        torch.cuda.set_device(own)
    try:
        dist.init_process_group("cpu:gloo,cuda:nccl" if own.type == "cuda" else "gloo", timeout=RANK_TIMEOUT)
    except (ValueError, RuntimeError) as error:
        raise Mistake(f"can't join the other learners: {str(error).splitlines()[0]}") from None
    group = _DistributedGroup(own)
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, group.interrupt)
    try:
        with group.stopping_together():
            yield group
    finally:
        group.wait_for_results()
        dist.destroy_process_group()
