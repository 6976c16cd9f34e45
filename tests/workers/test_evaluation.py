import numpy as np
import pytest
import torch

from tensorbroker_workers import envs, evaluation
from tensorbroker_workers.apex.network import QNetwork
from tensorbroker_workers.apex.settings import Settings
from tensorbroker_workers.evaluation import NARROW_PASSES, Evaluator, worst_likely_mean


def setting(name, target=None):
    env = envs.find(f"tests.workers.toys:{name}-v0")
    return Evaluator(env, seed=0, target=target), QNetwork(env, Settings(width=4))


def test_each_environment_plays_exactly_one_episode_however_short():
    evaluator, policy = setting("Lottery")
    returns = evaluator.play(policy)
    assert len(returns) == 20
    assert set(returns) == {1, 10}


def test_episodes_are_fresh_each_time():
    evaluator, policy = setting("Lottery")
    assert len({tuple(evaluator.play(policy)) for _ in range(3)}) == 3


def test_playing_stops_at_its_deadline():
    evaluator, policy = setting("Certain")
    with pytest.raises(TimeoutError):
        evaluator.play(policy, until=0)


def test_an_atari_policy_that_never_serves_is_cut_short(monkeypatch):
    class Idle(QNetwork):
        steps = 0

        def greedy(self, obs):
            self.steps += 1
            return torch.zeros(len(obs), dtype=torch.int64)

    monkeypatch.setattr(evaluation, "ATARI_IDLE_STEPS", 50)
    env = envs.find("ALE/Breakout-v5")
    policy = Idle(env, Settings(width=4))
    Evaluator(env, seed=0, target=None).play(policy, 1)
    assert policy.steps < 200


@pytest.mark.parametrize(("target", "solved"), [(None, False), (10.5, False), (10, True)])
def test_a_steady_policy_is_solved_exactly_at_the_target(target, solved):
    evaluator, policy = setting("Certain", target)
    outcome = evaluator.evaluate(policy)
    assert (outcome.mean_return, outcome.solved) == (10, solved)


def test_a_lucky_score_does_not_end_the_run():
    evaluator, policy = setting("Lottery", target=9)  # the true mean is 8.2
    assert any(evaluator.play(policy).mean() >= 9 for _ in range(30))
    assert not any(evaluator.evaluate(policy).solved for _ in range(15))


def test_a_noisy_policy_is_solved_once_it_has_passed_many_times():
    evaluator, policy = setting("Lottery", target=7)
    solved = [evaluator.evaluate(policy).solved for _ in range(2 * NARROW_PASSES)]
    assert not any(solved[: NARROW_PASSES - 1])
    assert any(solved)


def test_rare_failures_count_against_a_good_mean():
    returns = np.array([500.0] * 98 + [100.0] * 2)
    assert worst_likely_mean(returns, np.random.default_rng(0)) < 475 < returns.mean()
