"""Checkpoints: a NumPy .npz archive of tensors, with one JSON entry that describes them. Nothing is pickled."""

import json
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from tensorbroker_workers.coordination import Plan
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.files import replacing

FORMAT = 1
_HEADER = "header.json"
_OPTIMIZER = "optimizer."


@dataclass(frozen=True)
class Checkpoint:
    plan: Plan
    progress: dict[str, Any]
    tensors: Mapping[str, Tensor]

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            self.write(file)

    def write(self, file: BinaryIO) -> None:
        header = json.dumps({"format": FORMAT, **self.plan.record(), "progress": self.progress})
        arrays: dict[str, Any] = {name: tensor.detach().cpu().numpy() for name, tensor in self.tensors.items()}
        arrays[_HEADER] = np.array(header)
        np.savez(file, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            with path.open("rb") as file:
                return cls.read(file, str(path))
        except OSError as error:
            raise Mistake(f"can't read {path}: {error.strerror}") from None

    @classmethod
    def read(cls, file: BinaryIO, title: str) -> "Checkpoint":
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = json.loads(archive[_HEADER].item())
                if header["format"] != FORMAT:
                    raise Mistake(f"{title} has checkpoint format {header['format']}, and this version reads {FORMAT}")
                tensors = {name: torch.from_numpy(archive[name]) for name in archive.files if name != _HEADER}
            newer = {name: header[name] for name in ("env_args", "network") if name in header}
            plan = Plan(header["algorithm"], header["env"], header["settings"], **newer)
            return cls(plan, header["progress"], tensors)
        except (zipfile.BadZipFile, ValueError, KeyError, TypeError):
            raise Mistake(f"{title} is not a checkpoint, or is damaged") from None


@dataclass(frozen=True)
class LearnerState:
    """A learner's networks and optimizer, as the flat mapping of tensors that a checkpoint for --resume holds."""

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
            raise Mistake(
                "can't resume: the network has another shape than the saved one; a setting or your code has changed"
            ) from None
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
