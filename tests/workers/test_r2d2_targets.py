from dataclasses import replace

import pytest
import torch

from tensorbroker_workers.networks import NO_ACTION
from tensorbroker_workers.r2d2.settings import PRESETS, Settings
from tensorbroker_workers.r2d2.targets import after_burn_in, priorities, rescale, td_errors, unscale
from tests.workers.r2d2_model import errors_of, priority_of, squash, unpadded

SMALL = Settings(burn_in=2, unroll=5, stride=3, n_step=3, gamma=0.9, max_share=0.7)


def test_rescaling_is_the_papers_and_float32_undoes_it():
    values = torch.tensor([-1e6, -30.0, -0.01, 0.0, 0.01, 1.0, 99.0, 1e6])
    assert rescale(values).tolist() == pytest.approx([squash(value) for value in values.tolist()], rel=1e-4)
    torch.testing.assert_close(unscale(rescale(values)), values, rtol=1e-5, atol=1e-6)


def every_kind_of_window(settings):
    """Windows of each length, terminated or not, that start an episode or do not. Their padding is noise."""
    torch.manual_seed(0)
    kinds = torch.cartesian_prod(torch.arange(settings.length), torch.arange(2), torch.arange(2))
    (final, terminated, first), at = kinds.T[..., None], torch.arange(settings.length)
    shape = len(kinds), settings.length
    return {
        "action": torch.randint(3, shape).masked_fill((at == 0) & (first == 1), NO_ACTION),
        "reward": 10 * torch.randn(shape),
        "terminated": (at == final) & (terminated == 1),
        "mask": at <= final,
        "q": 3 * torch.randn(*shape, 3),
        "target_q": 3 * torch.randn(*shape, 3),
    }


@pytest.mark.parametrize("changes", [{}, {"burn_in": 0}, {"n_step": 1}, {"n_step": 7}], ids=str)
def test_errors_and_priorities_are_those_of_a_plain_loop(changes):
    settings = replace(SMALL, **changes)
    windows = every_kind_of_window(settings)
    steps = after_burn_in(windows, settings)
    errors, acted = td_errors(steps, steps["q"], steps["target_q"], settings)
    mixed = priorities(errors, acted, settings)
    for row, window in enumerate(unpadded(windows, windows["mask"])):
        expected = errors_of(window, windows["q"][row], windows["target_q"][row], settings)
        assert errors[row].tolist() == pytest.approx(expected + [0] * (settings.unroll - len(expected)), abs=1e-4)
        assert acted[row].sum() == len(expected)
        assert mixed[row].item() == pytest.approx(priority_of(expected, settings), rel=1e-4, abs=0)


def test_only_the_values_of_the_actions_taken_get_a_gradient():
    steps = after_burn_in(every_kind_of_window(SMALL), SMALL)
    q = steps["q"].requires_grad_()
    errors, acted = td_errors(steps, q, steps["target_q"], SMALL)
    errors.sum().backward()
    expected = torch.zeros_like(q)
    for row, at in acted.nonzero().tolist():
        expected[row, at, steps["action"][row, at + 1]] = -1
    assert torch.equal(q.grad, expected)


@pytest.mark.parametrize("settings", [SMALL, *PRESETS.values()], ids=["small", *PRESETS])
def test_an_episodes_windows_leave_none_of_its_steps_out(settings):
    numbers = torch.arange(5 * settings.length).unfold(0, settings.length, settings.stride)
    windows = {"number": numbers, "action": torch.where(numbers == 0, NO_ACTION, 0)}
    learned = after_burn_in(windows, settings)["number"][:, : settings.unroll].unique().tolist()
    assert learned == list(range(numbers.max() + 1 - settings.n_step))
