"""A learner's networks and optimizer as one flat mapping of tensors, for --resume."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tensorbroker_workers.errors import Mistake

_OPTIMIZER = "optimizer."


@dataclass(frozen=True)
class LearnerState:
    networks: nn.ModuleDict
    optimizer: torch.optim.Optimizer

    def tensors(self) -> dict[str, Tensor]:
        moments = self.optimizer.state_dict()["state"]
        return self.networks.state_dict() | {
            f"{_OPTIMIZER}{index}.{name}": tensor for index, each in moments.items() for name, tensor in each.items()
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """The optimizer keeps its own options, so that a resumed run can change its learning rate."""
        weights = {}
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            if key.startswith(_OPTIMIZER):
                _, index, name = key.split(".")
                moments[int(index)][name] = tensor
            else:
                weights[key] = tensor
        try:
            self.networks.load_state_dict(weights)
        except RuntimeError:
            raise Mistake("can't resume: these settings make a network of another shape than the saved one") from None
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
