"""The arithmetic of Q-values. Actions are on the last axis, and any axes may come before it."""

from torch import Tensor


def dueling(value: Tensor, advantage: Tensor) -> Tensor:
    """Q(s, a) = V(s) + A(s, a) - mean A(s, .)"""
    return value + advantage - advantage.mean(dim=-1, keepdim=True)


def double_q(q: Tensor, target_q: Tensor) -> Tensor:
    """The network picks the action and the target network values it, so that their errors don't add up."""
    return target_q.gather(-1, q.argmax(dim=-1, keepdim=True)).squeeze(-1)
