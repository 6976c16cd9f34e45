"""What sampling a table returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Sample:
    """A batch from a table. The last three are tensors if the data holds any, else NumPy arrays."""

    data: Any
    ids: Any
    """int64, always on the CPU, for `update_priorities`."""
    weights: Any
    """float32 importance weights, of which the largest is 1."""
    probabilities: Any
    """float32: the chance that one draw had of picking each item."""
