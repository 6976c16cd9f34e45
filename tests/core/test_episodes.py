"""A table of steps against a plain model, with no sockets."""

import collections
import itertools

import numpy as np
import pytest

from tensorbroker.protocol.steps import INDEX_SHIFT, SERIAL, sample_columns
from tensorbroker.wire import INT64, SAMPLE_INFO, schema
from tests.core.harness import ITEM, Harness, outcome
from tests.episodes import Model


class Steps(Harness):
    """Drives a table of steps, and its model."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.model, self._places, self._episodes = Model(**settings), {}, itertools.count(1)

    @property
    def table(self):
        (table := self.engine.namespaces["n"].resources["replay", "t"]).catch_up()
        return table

    def add(self, envs, last=False, priorities=None, index=0, **fields):
        marks, numbers = [], []
        for env, is_last in zip(envs, np.broadcast_to(last, len(envs)).tolist(), strict=True):
            # Serial numbers begin just before they wrap.
            episode, serial = self._places.pop(env, None) or (next(self._episodes) * 7919 % 10007, SERIAL - 6)
            marks.append((episode, serial | is_last | index << INDEX_SHIFT))
            numbers.append(self.model.add(env, is_last))
            if not is_last:
                self._places[env] = episode, (serial + 2) & SERIAL
        columns = [np.array(numbers), np.array(marks), *([] if priorities is None else [np.array(priorities, float)])]
        fields |= {"count": len(envs), "schema": ITEM, "steps": True, "prioritized": priorities is not None}
        return self.submit("replay.insert", *columns, **fields)

    def lose_a_step(self, env):
        if env in self._places:
            self._places[env] = self._places[env][0], (self._places[env][1] + 2) & SERIAL
            self.model.start_afresh(env)

    def draw(self, count):
        """The windows of a sample, and their probabilities."""
        request = self.request_sample(count)
        (value,) = self.session.replies[request.id].values
        self.session.confirm([request.id])
        form = [*SAMPLE_INFO, *sample_columns([INT64], self.model.length)]
        ids, _, probabilities, numbers, step_ids = schema.split(value, form, count)
        assert ((step_ids == -1) | (step_ids == numbers + self.table.first_id)).all()
        assert (ids == step_ids[:, 0]).all()
        return list(map(tuple, np.where(step_ids == -1, -1, numbers).tolist())), probabilities

    def check(self):
        windows = self.model.windows()
        assert self.table.choices == len(windows)
        if windows:
            assert set(self.draw(30 * len(windows))[0]) == windows
        else:
            assert outcome(self.request_sample(timeout=0)) == "Timeout"

    def prioritize(self, numbers, priorities):
        self.update(np.array(numbers) + self.table.first_id, priorities)

    def figures(self):
        return self.table.stats(self.now)["windows"]


@pytest.mark.parametrize("seed", range(60))
def test_the_windows_are_the_models(seed):
    rng = np.random.default_rng(seed)
    length, envs, ending = int(rng.integers(1, 7)), int(rng.integers(1, 6)), rng.choice([0, 0.05, 0.3])
    settings = {"capacity": int(rng.integers(length, 60)), "stride": int(rng.choice([1, 1, 2, 3, 8]))}
    table = Steps(length=length, pad=bool(seed & 1), alpha=0.5 * (seed & 2), seed=seed, **settings)
    for _ in range(25):
        count = rng.choice([1, 2, 5, 20, 130], p=[0.3, 0.3, 0.2, 0.15, 0.05])
        if rng.random() < 0.1:
            table.lose_a_step(0)
        assert outcome(table.add(rng.integers(envs, size=count).tolist(), rng.random(count) < ending)) == "done"
        if rng.random() < 0.6:  # Otherwise the next insert may be staged with this one.
            table.check()


def test_a_step_lost_within_one_message_breaks_its_episode():
    table = Steps(capacity=20, length=2, pad=True)
    marks = np.array([(5, 0), (5, 2), (5, 6), (5, 8), (5, 10 | 1), (5, 12)])
    table.submit("replay.insert", np.arange(6), marks, count=6, schema=ITEM, steps=True)
    assert set(table.draw(200)[0]) == {(0, 1), (2, 3), (3, 4), (4, -1)}


@pytest.mark.parametrize("alpha", [0, 1])
def test_an_episode_of_exactly_length_steps_gives_one_window(alpha):
    table = Steps(capacity=100, length=4, alpha=alpha)
    table.add([0] * 4, [0, 0, 0, 1])
    table.add([0] * 3, [0, 0, 1])
    windows, probabilities = table.draw(50)
    assert (set(windows), set(probabilities)) == ({(0, 1, 2, 3)}, {1})


@pytest.mark.parametrize("short_episodes", [3, 60], ids=["most steps start a window", "few do"])
@pytest.mark.parametrize("alpha", [0, 1])
def test_every_window_is_equally_likely(alpha, short_episodes):
    table = Steps(capacity=1000, length=4, alpha=alpha, seed=0)
    for size in 40, 5, 4, *[2] * short_episodes:
        table.add([0] * size, np.arange(size) == size - 1)
    counts = collections.Counter(window for _ in range(250) for window in table.draw(80)[0])
    assert counts.keys() == table.model.windows()
    assert all(400 < count < 600 for count in counts.values())


def test_a_start_that_is_not_whole_is_never_drawn_whatever_its_priority():
    table = Steps(capacity=100, length=3, alpha=1)
    table.add([0] * 5, priorities=[1, 1, 2, 1e30, 1e30])
    table.prioritize([3, 4], [8, 1e100])
    windows, probabilities = table.draw(300)
    assert dict(zip(windows, probabilities, strict=True)) == {(0, 1, 2): 0.25, (1, 2, 3): 0.25, (2, 3, 4): 0.5}
    table.prioritize([0, 1, 2], [0, 0, 0])
    table.check()
    assert table.draw(10)[1] == pytest.approx([1 / 3] * 10)
    table.add([0])
    assert set(table.draw(300)[0]) == {(3, 4, 5)}


def test_a_window_without_a_priority_takes_the_default_as_it_completes():
    table = Steps(capacity=100, length=2, stride=2, alpha=1)
    table.add([0, 0], priorities=[1, 1000])  # No window starts at the second step.
    table.add([0])
    table.prioritize([0], [3])
    table.add([0])
    assert set(table.draw(50)[1]) == {0.5}
    assert table.table.stats(table.now)["priorities"] == {"min": 3, "median": 3, "max": 3}


def test_an_index_keeps_the_stride_of_an_episode_whose_start_is_gone():
    table = Steps(capacity=100, length=2, stride=3)
    table.add([0] * 7, index=5)
    assert set(table.draw(50)[0]) == {(1, 2), (4, 5)}


def test_the_limiter_counts_steps_on_both_sides():
    table = Steps(capacity=100, length=4, min_size=4, samples_per_insert=2, slack=0)
    table.add([0] * 10)
    held = table.add([0])
    table.draw(2)
    assert outcome(held) == "waiting"
    table.draw(1)
    assert (outcome(held), table.table.sampled) == ("done", 12)


def test_the_limiter_holds_no_writer_while_no_window_can_be_drawn():
    table = Steps(capacity=100, length=5, samples_per_insert=1, slack=0)
    assert {outcome(table.add([0, 0], [0, 1])) for _ in range(10)} == {"done"}
    assert [outcome(table.add([0])) for _ in range(6)] == ["done"] * 5 + ["waiting"]
    assert table.table.stats(table.now)["balance"] == 1, "those steps must not leave a debt for one window to pay"


def test_a_writer_that_is_gone_leaves_its_windows_and_no_state():
    table, others = Steps(capacity=10_000, length=2), []
    table.add([0])
    for env in range(1, 400):
        others.append(table.join())
        table.add([env] * 2, session=others[-1])
        table.add([0])
        table.engine.forget(others[-1], table.now)
        if env == 1:
            assert table.figures()["open_episodes"] == 2, "it may yet reconnect"
        others[-1].dismissed = True
    assert table.figures()["open_episodes"] == 1
    assert len(table.table.storage.episodes._open) < 100
    assert list(table.table.storage.episodes._writers.values()) == [table.session]
    table.check()


def test_streams_that_never_end_take_no_more_than_the_table_has_steps_for():
    table = Steps(capacity=100, length=2)
    for start in range(0, 10_000, 500):
        table.add(range(start, start + 500))
        assert table.figures()["open_episodes"] <= 1024 + 100
    assert len(table.table.storage.episodes._open) < 3000


def test_open_episodes_count_toward_the_memory_limit():
    table = Steps(capacity=2000, length=1000)
    table.add([0])
    table.context.budget.limit = table.table.account.bytes + 100_000
    assert outcome(table.add(range(1, 100))) == "LimitExceeded"
    assert (table.table.inserted, table.figures()["open_episodes"]) == (1, 1)


@pytest.mark.parametrize("alpha", [0, 1])
def test_a_step_costs_at_most_32_bytes_more(alpha):
    plain, windowed = Harness(capacity=100_000, alpha=alpha), Steps(capacity=100_000, length=64, alpha=alpha)
    plain.insert(1)
    windowed.add([0])
    assert windowed.table.size == 1
    assert 0 < windowed.context.budget.used - plain.context.budget.used <= 32 * 100_000


def test_a_batch_that_is_made_in_steps_outlives_the_last_window():
    table = Steps(capacity=8, length=4, pad=True)
    table.add([0] * 2, [0, 1])
    table.settles = False
    request = table.request_sample(40_000)
    table.add(range(1, 9))
    assert (outcome(request), table.table.choices) == ("waiting", 0)
    while table.engine.busy:
        table.engine.turn(table.now)
    form = [*SAMPLE_INFO, *sample_columns([INT64], 4)]
    _, weights, _, numbers, step_ids = schema.split(table.session.replies[request.id].values[0], form, 40_000)
    assert set(map(tuple, np.where(step_ids == -1, -1, numbers).tolist())) == {(0, 1, -1, -1), (1, -1, -1, -1)}
    assert (weights == 1).all()
