"""Learners and consumers that hang are reported for as long as that lasts, and those that pause by habit only once."""

import pytest

from tests.monitor.run import LEASE, Run


@pytest.fixture
def run():
    return Run()


class Training:
    """An actor and a learner, which each take a step a second unless they are held or told to rest."""

    def __init__(self, run, kind, holds=False, **settings):
        self.run, self.kind, self.holds, self.in_hand = run, kind, holds, []
        self.actor, self.learner = run.join("actor"), run.join("learner")
        run.create(self.actor, kind, **settings)

    def go(self, seconds, learn=True, act=True, step=1):
        """Returns the codes after each step."""
        run, codes = self.run, []
        for _ in range(0, seconds, step):
            if act and not self.actor.open:
                (run.insert if self.kind == "replay" else run.put)(self.actor)
            if learn and self.kind == "replay":
                run.sample(self.learner), run.publish(self.learner), run.load(self.actor)
            elif learn:
                run.ask(self.learner, "queue.settle", ack=self.in_hand)
                self.in_hand = run.take(self.learner)
                if not self.holds:
                    run.ask(self.learner, "queue.settle", ack=self.in_hand)
            run.wait(step)
            codes.append(run.codes())
        return codes


SETUPS = {
    "no limiter": ("replay", {"capacity": 100}, "learner_silent"),
    "limiter": ("replay", {"capacity": 100, "samples_per_insert": 1, "slack": 2}, "limiter_holds_actors"),
    "drop_oldest": ("queue", {"capacity": 4, "on_full": "drop_oldest"}, "learner_silent"),
    "block": ("queue", {"capacity": 4}, "queue_full"),
    "drop_oldest, in hand": ("queue", {"capacity": 4, "on_full": "drop_oldest", "holds": True}, "consumer_stuck"),
    "block, in hand": ("queue", {"capacity": 4, "holds": True}, "consumer_stuck"),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_learner_that_hangs_is_reported_within_a_lease_and_until_it_is_back(run, setup):
    kind, settings, code = SETUPS[setup]
    training = Training(run, kind, **settings)
    assert not any(training.go(15))
    assert code in training.go(21, learn=False)[-1]
    assert all(code in codes for codes in training.go(340, learn=False, step=20))
    (message,) = (found["message"] for found in run.stats()["diagnosis"] if found["code"] == code)
    assert f"the last {'sample' if kind == 'replay' else 'delivery'} was 6 min ago" in message
    assert training.go(5)[-1] == []


@pytest.mark.parametrize("setup", SETUPS)
def test_a_learner_that_evaluates_regularly_is_reported_once_and_again_when_it_hangs(run, setup):
    kind, settings, code = SETUPS[setup]
    training = Training(run, kind, **settings)
    training.go(15)
    assert code in training.go(90, learn=False, step=5)[-1]
    for pause in 90, 70, 120:
        assert not any(training.go(20)[5:] + training.go(pause, learn=False, step=5))
    training.go(5)
    assert code in training.go(250, learn=False, step=5)[-1]


def test_rollouts_that_always_take_long_are_reported_once_and_again_when_they_stop(run):
    def rollout(seconds):
        get = run.ask(learner, "queue.get", count=1)
        run.wait(seconds)
        codes = run.codes()
        run.put(actor), run.ask(learner, "queue.settle", ack=learner.replies[get.id].result["items"])
        return codes

    actor, learner = run.join(), run.join()
    run.create(actor, "queue", capacity=9)
    starved = ["learner_starved"]
    assert [rollout(seconds) for seconds in (1, 13, 13, 20, 12, 41)] == [[], starved, [], [], [], starved]


def test_one_long_hang_does_not_blind_the_diagnosis_for_as_long(run):
    training = Training(run, "replay", capacity=100)
    training.go(15), run.wait(10 * 3600), training.go(15)
    assert "learner_silent" in training.go(21 * LEASE, learn=False, step=LEASE)[-1]


def test_the_wait_for_a_new_learner_is_no_habit(run):
    training = Training(run, "replay", capacity=100)
    training.go(15)
    run.sessions.dismiss(training.learner, run.now)
    training.go(50, learn=False, step=5)
    assert "No learner is connected" in run.stats()["diagnosis"][0]["message"]
    training.learner = run.join("the next")
    training.go(15), training.go(21, learn=False)
    assert "Still connected: 'the next'" in run.stats()["diagnosis"][0]["message"]


def test_a_hung_learner_stays_reported_when_its_actors_give_up(run):
    training = Training(run, "replay", capacity=100)
    training.go(15), training.go(LEASE, learn=False)
    run.sessions.dismiss(training.actor, run.now)
    run.wait(100 * LEASE)
    assert run.codes() == ["learner_silent"]


def test_a_run_whose_sides_stop_together_is_idle(run):
    training = Training(run, "replay", capacity=100)
    assert not any(training.go(15) + training.go(3, learn=False) + training.go(3 * LEASE, False, False, step=5))


def test_a_look_at_collected_data_and_a_side_table_are_no_hang(run):
    actor, visitor, learner = run.join(), run.join(), run.join()
    for name in "t", "collected", "validation":
        run.create(actor, "replay", name, capacity=100), run.insert(actor, name=name)
    run.sample(visitor, name="collected"), run.sessions.dismiss(visitor, run.now)
    run.sample(learner, name="validation")
    for _ in run.seconds(2 * LEASE):
        run.sample(learner), run.insert(actor, name="collected"), run.insert(actor, name="validation")


def test_a_consumer_that_hangs_is_named_while_another_starves(run):
    hung, other = run.join("hung"), run.join("other")
    run.create(hung, "queue", capacity=4)
    run.put(other), run.put(other), run.take(hung), run.take(hung)
    run.ask(other, "queue.get", count=1)
    run.wait(11)
    (starved,) = run.stats()["diagnosis"]
    assert "'hung'" in starved["message"] and "add actors" not in starved["message"]
    run.wait(10)
    assert run.codes() == ["consumer_stuck", "learner_starved"]
    assert "1 consumer stopped while holding 2 items of queue 't': 'hung'" in run.stats()["diagnosis"][0]["message"]
    run.sessions.dismiss(hung, run.now)
    assert run.codes() == []


def test_a_consumer_that_hangs_is_named_while_another_keeps_the_queue_moving(run):
    training = Training(run, "queue", capacity=4)
    run.put(training.actor), run.take(run.join("hung"))
    assert training.go(21)[-2:] == [[], ["consumer_stuck"]]


def test_an_iterator_that_hangs_on_the_only_item_is_reported_later(run):
    run.create(learner := run.join(), "queue", capacity=4)
    run.put(learner), run.take(learner, consumer=1), run.ask(learner, "queue.get", count=1, consumer=1)
    run.wait(3 * LEASE + 1)
    assert run.codes() == ["consumer_stuck"]


def test_a_consumer_that_holds_one_item_and_waits_for_the_next_has_not_hung(run):
    run.create(learner := run.join(), "queue", capacity=4)
    run.put(learner), run.take(learner), run.ask(learner, "queue.get", count=1)
    run.wait(4 * LEASE)
    assert "consumer_stuck" not in run.codes()


def test_a_warm_up_that_stops_is_reported_within_half_a_lease(run):
    training = Training(run, "replay", capacity=100, min_size=50)
    run.sample(training.learner)
    assert not any(training.go(3, learn=False))
    assert training.go(12, False, False)[-2:] == [[], ["below_min_size"]]


def test_a_warm_up_by_whole_episodes_is_reported_once_and_keeps_its_estimate(run):
    training = Training(run, "replay", capacity=100, min_size=50)
    run.sample(training.learner)
    assert training.go(25, learn=False, step=25) == [["below_min_size"]]
    assert not any(training.go(250, learn=False, step=25))
    assert run.stats()["namespaces"]["n"]["replay"]["t"]["ready_in"] == pytest.approx(39 * 25)


@pytest.mark.parametrize(("offset", "cause"), [(0, "evicted before"), (-(10**6), "not this table's")])
def test_updates_that_are_all_skipped(run, offset, cause):
    run.create(learner := run.join("learner"), "replay", capacity=4, alpha=0.5)
    run.insert(learner, 8)
    first = run.engine.namespaces["n"].resources["replay", "t"].first_id
    for _ in run.seconds(LEASE):
        run.update(learner, [first, first + 7]), run.update(learner, [first])
    run.update(learner, [first + 7])
    for _ in range(11):
        run.update(learner, [first + offset] * 2), run.wait(1)
    (finding,) = run.stats()["diagnosis"]
    assert finding["code"] == "updates_skipped" and cause in finding["message"]
    assert "22 items, the latest from 'learner'" in finding["message"]
    run.update(learner, [first + 7])
    assert run.codes() == []
