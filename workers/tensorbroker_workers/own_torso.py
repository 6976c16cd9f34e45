"""`--network MODULE:NAME`: the user's own module, in the place of the agents' torso.

NAME is called with the environment's observation space. Its module is given a batch of observations as float32, in
that space's structure and with their values unchanged, and returns one row of features for each.
"""

import copy
import inspect
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from gymnasium import spaces
from torch import Tensor, nn

from tensorbroker_workers import user_code
from tensorbroker_workers.envs import Env
from tensorbroker_workers.errors import Mistake

_TRIAL_BATCHES = 2, 1  # An evaluation ends on a batch of one, which a careless squeeze() breaks.

_built = weakref.WeakSet[nn.Module]()


class OwnTorso(nn.Module):
    """Holds one new module of the user's, which has passed a trial. The trial also gives lazy layers their shapes.

    The module is in training mode exactly while gradients are recorded, which is only in the pass that a learner
    learns from. So actors, targets and evaluations use no dropout, and move no running statistics.
    """

    width: int

    def __init__(self, env: Env) -> None:
        super().__init__()
        assert env.network
        self._space = env.observations if env.unflattened is None else env.unflattened
        title = f"--network {env.network}"
        self.own = _build(_find(env.network, title), self._space, title)
        self._frozen = [part for part in self.own.modules() if not part.training]
        self.eval()
        for count in _TRIAL_BATCHES:
            self.width = self._try(torch.zeros(count, *env.observations.shape), title)
        _check_state(self.own, title)
        with user_code.reporting(f"{title} failed in a backward pass"), torch.enable_grad():
            output = copy.deepcopy(self)(torch.zeros(_TRIAL_BATCHES[0], *env.observations.shape))
            if output.requires_grad:
                torch.autograd.backward(output.sum())

    def forward(self, obs: Tensor) -> Tensor:
        if self.training != torch.is_grad_enabled():
            self.train(torch.is_grad_enabled())
        # The module gets a copy, since one that scales its input in place would change what an actor stores.
        features: Tensor = self.own(_unflatten(self._space, obs.to(torch.float32, copy=True)))
        return features.float()

    def train(self, mode: bool = True) -> Self:
        """The parts that were built in evaluation mode stay in it, as a pretrained encoder should."""
        super().train(mode)
        for part in self._frozen:
            part.training = False
        return self

    def _try(self, obs: Tensor, title: str) -> int:
        """The number of features that the module gives each observation."""
        with user_code.reporting(f"{title} failed on a batch of {len(obs)} from {self._space}"), torch.no_grad():
            output = self.own(_unflatten(self._space, obs))
        if isinstance(output, Tensor) and output.ndim == 2 and len(output) == len(obs) and output.shape[1]:
            return output.shape[1]
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise Mistake(
            f"{title} must return one tensor of shape (batch, features), but gave {found} for a batch of {len(obs)}"
        )


def own_torsos(network: nn.Module) -> list[OwnTorso]:
    return [part for part in network.modules() if isinstance(part, OwnTorso)]


def _find(network: str, title: str) -> Callable[..., object]:
    module_name, _, name = network.rpartition(":")
    if not (module_name and name):
        raise Mistake(f"--network takes MODULE:NAME, such as nets:Torso for a class in nets.py, not {network!r}")
    found: Any = user_code.import_module(module_name, f"can't import {title}")
    for part in name.split("."):
        if not hasattr(found, part):
            raise Mistake(f"{title}: {module_name} has no {name}{user_code.hidden_note(module_name)}")
        found = getattr(found, part)
    if isinstance(found, nn.Module) or not callable(found):
        raise Mistake(
            f"{title} must be a class or a function that makes a new torch.nn.Module, "
            f"and is an instance of {type(found).__name__}"
        )
    maker: Callable[..., object] = found
    return maker


def _build(maker: Callable[..., object], space: spaces.Space[Any], title: str) -> nn.Module:
    failure = f"{title} failed when called with the observation space, {space}, whose `shape` has the sizes"
    with user_code.reporting(failure):
        taker = next(filter(_takes_space, inspect.signature(maker).parameters.values()), None)
        if taker is None:
            module = maker()
        elif taker.kind is taker.POSITIONAL_ONLY:
            module = maker(copy.deepcopy(space))
        else:
            module = maker(**{taker.name: copy.deepcopy(space)})
    if not isinstance(module, nn.Module):
        raise Mistake(f"{title} must return a torch.nn.Module, and returned {type(module).__name__}")
    if module in _built:
        raise Mistake(f"{title} must make a new module at each call, and returned the same one again")
    _built.add(module)
    return module


def _takes_space(parameter: inspect.Parameter) -> bool:
    """An optional parameter, such as `hidden=64`, keeps its default unless its name asks for the space."""
    is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return is_named and (parameter.default is parameter.empty or "space" in parameter.name)


def _check_state(module: nn.Module, title: str) -> None:
    """Refuses now what would break a target network, or the first checkpoint."""
    for name, value in module.state_dict(keep_vars=True).items():
        if nn.parameter.is_lazy(value):
            raise Mistake(f"{title}: {name} belongs to a lazy layer that forward() does not use, so it has no shape")
        try:
            value.numpy(force=True)
        except (AttributeError, TypeError, RuntimeError):
            kind = f"{value.dtype}, {value.layout}" if isinstance(value, Tensor) else type(value).__name__
            raise Mistake(f"{title}: a checkpoint holds only tensors that NumPy can, and {name} is {kind}") from None
    with user_code.reporting(f"{title} can't be copied for a target network"):
        copy.deepcopy(module)


def _unflatten(space: spaces.Space[Any], obs: Tensor) -> Any:
    """Undoes Gymnasium's flattening for a batch, except that discrete parts stay one-hot."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return obs.reshape(len(obs), *space.shape).contiguous()
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return obs.contiguous()
    parts = list(space.values() if isinstance(space, spaces.Dict) else space)
    pieces, start = [], 0
    for part in parts:
        end = start + spaces.flatdim(part)
        pieces.append(_unflatten(part, obs[:, start:end].clone()))  # Each may be changed in place by itself.
        start = end
    return dict(zip(space.keys(), pieces, strict=True)) if isinstance(space, spaces.Dict) else tuple(pieces)
