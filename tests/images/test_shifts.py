"""The guess that spares most frames of a batch their hash."""

import numpy as np
import pytest

from tensorbroker.images.shifts import ShiftFinder


def stacks(steps, envs, depth, ahead):
    """The numbers of the frames of `obs` and `next_obs`, time-major."""
    at = (np.arange(steps)[:, None, None] + np.arange(depth)) * envs + np.arange(envs)[:, None]
    return [at.reshape(-1), at.reshape(-1) + ahead * envs]


def pixels(fields, size=16):
    return [np.repeat(numbers.astype("<u2")[:, None], size // 2, axis=1).view(np.uint8) for numbers in fields]


@pytest.mark.parametrize(("envs", "depth", "ahead"), [(1, 4, 3), (16, 4, 1), (1, 1, 5), (3, 8, 0)])
def test_a_learned_shift_finds_nearly_every_copy(envs, depth, ahead):
    fields, overlap = stacks(50, envs, depth, ahead), ShiftFinder()
    overlap.learn(fields)
    originals, numbers = overlap.originals(pixels(fields)), np.concatenate(fields)
    assert (numbers[originals] == numbers).all()
    assert len(set(originals)) <= 1.25 * len(set(numbers))


@pytest.mark.parametrize("seed", range(20))
def test_a_wrong_guess_never_joins_frames_that_differ(seed):
    rng, overlap = np.random.default_rng(seed), ShiftFinder()
    for _ in range(20):
        overlap.learn([rng.integers(3, size=rng.integers(1, 60)) for _ in range(3)])
        fields = [rng.integers(3, size=rng.integers(1, 60)) for _ in range(3)]
        originals, numbers = overlap.originals(pixels(fields, size=6)), np.concatenate(fields)
        assert (numbers[originals] == numbers).all()
        assert (originals[originals] == originals).all()
