"""The learner's device. Only the CPU and CUDA are taken to have float64, fused optimizers and use from any thread."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tensorbroker_workers.errors import Mistake

_COMPLETE = ("cpu", "cuda")
# MPS lacks these types. Only a network's inputs come in them, and it turns those into float32 anyway.
_NARROWED = (torch.float64, torch.uint16, torch.uint32, torch.uint64)


def find_device(name: str) -> torch.device:
    """The device with its index, which would otherwise depend on the thread."""
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # Torch raises any of these for a missing device.
        raise Mistake(f"can't use device {name}: {str(error).splitlines()[0].split('. ')[0]}") from None
    return probe.device


def delivery_device(device: torch.device) -> torch.device:
    """The `device=` for the broker's batches. `move` takes them the rest of the way."""
    return device if device.type in _COMPLETE else torch.device("cpu")


def move(tensor: Tensor, device: torch.device) -> Tensor:
    return (tensor.float() if tensor.dtype in _NARROWED else tensor).to(device)


def move_fields(batch: Mapping[str, Tensor], device: torch.device) -> Any:
    return {name: move(tensor, device) for name, tensor in batch.items()}


def fused(device: torch.device) -> bool | None:
    """An optimizer's `fused` argument. None leaves the choice to torch."""
    return True if device.type in _COMPLETE else None
