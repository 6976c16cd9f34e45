"""Streams, and the windows that come of them."""

import pickle

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.client.replay.helpers import one_broker, total
from tests.episodes import Model, all_windows, sliding, steps, windows_in
from tests.helpers import PATIENCE, in_child, in_thread, posix_only, run_script, start_script, stats_of, until
from tests.proxy import REPLIES


@pytest.mark.parametrize("seed", range(6))
def test_interleaved_writers_and_environments_give_the_models_windows(connect, backend, seed):
    rng = np.random.default_rng(seed)
    settings = {"length": 3, "stride": 1 + seed % 3, "pad": bool(seed & 1), "alpha": seed // 3}
    model = Model(capacity := 70 if backend == "one broker" else 2000, **settings)  # Shards evict only nearly in order.
    replay = connect(shm=seed < 3).replay("t", capacity=capacity, **settings)
    streams = [(replay.stream(envs), () if envs is None else (envs,)) for envs in (None, 1, 3)]
    for turn in rng.integers(3, size=60):
        stream, envs = streams[turn]
        shape = (rng.integers(5), *envs) if (extends := rng.random() < 0.3) else envs
        last, where = rng.random(shape) < 0.15, rng.random(shape) < (1 if extends else 0.8)
        numbers = np.zeros(shape, int)
        for at in np.ndindex(shape):
            if where[at]:
                numbers[at] = model.add((turn, *at[extends:]), last[at])
        stream.extend(steps(numbers), last) if extends else stream.add(steps(numbers), last, where=where)
    assert all_windows(replay) == model.windows()
    assert len(replay) == min(model.count, capacity)


def test_last_may_be_one_flag_or_of_any_dtype(client):
    replay = client.replay("t", capacity=100, length=2)
    with replay.stream(2) as stream:
        stream.extend(steps([[0, 10], [1, 11]]), last=True)
        stream.add(steps([2, 12]), last=torch.tensor([[1.0], [0.0]]))
        stream.add(steps([3, 13]), last=True)
        stream.extend(steps([[4, 14]]), last=False)
        stream.add(steps([5, 15]), [0, 0])
    assert all_windows(replay) == {(0, 1), (10, 11), (12, 13), (4, 5), (14, 15)}


def test_without_a_length_each_step_is_an_item(client):
    replay = client.replay(
        "t", capacity=100, alpha=1, like={"obs": np.zeros(2), "reward": np.float32(0), "done": False}
    )
    with replay.stream() as stream:
        stream.add({"obs": np.ones(2), "reward": 1, "done": True}, last=True, priorities=3)
        stream.add({"obs": np.ones(2), "reward": 0.5, "done": np.False_}, priorities=np.float32(1))
    rollout = {"obs": np.ones((3, 2, 2)), "reward": np.zeros((3, 2), "f"), "done": np.zeros((3, 2), bool)}
    replay.stream(2).extend(rollout, priorities=np.zeros((3, 2)))
    sample = replay.sample(200)
    assert (len(replay), sample.step_ids, sample.mask, sample.data["reward"].dtype) == (8, None, None, np.float32)
    assert dict(zip(sample.data["reward"], sample.probabilities, strict=True)) == {1: 0.75, 0.5: 0.25}


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ({"n": 0.5}, "'n' has dtype float64, but the table holds uint8"),
        ({"n": 256}, "'n' .* 256 does not fit uint8"),
        ({"n": np.zeros(2, np.uint8)}, r"'n' has items of shape \(2,\)"),
        ({"m": 1}, "'n' .* is missing"),
    ],
)
def test_a_step_that_does_not_fit_is_named_and_breaks_nothing(client, step, words):
    replay = client.replay("t", capacity=100, length=2, like={"n": np.uint8(0)})
    (stream := replay.stream()).add({"n": 1})
    with pytest.raises(tb.Invalid, match=words):
        stream.add(step, last=True)
    stream.add({"n": 2})
    assert replay.sample(1).data["n"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda replay: replay.insert(steps([0])), r"length=2.*stream\(\)"),
        (lambda replay: replay.stream().extend([steps([0]), steps([1])]), "stack these steps"),
        (lambda replay: replay.stream().extend(np.zeros(0), last=True), "an episode ends with a step"),
        (lambda replay: replay.stream(0), "num_envs must be"),
        (lambda replay: replay.stream(2).add(steps([0, 1, 2])), "num_envs=2, but the first axis of these has 3"),
        (lambda replay: replay.stream(2).extend(steps([[0], [1]])), "num_envs=2, but the second axis of these has 1"),
        (lambda replay: replay.stream(2).extend({"a": np.zeros(2)}), "'a' must be .* first 2 axes"),
        (lambda replay: replay.stream(2).add({"a": np.zeros(2)}, last=[True]), r"last has shape \(1,\)"),
        (lambda replay: replay.stream(2).add({"a": np.zeros(2)}, where=[0, 2]), "where must hold flags"),
        (lambda replay: replay.stream().add({"a": 1}, last="no"), "last must be .* flags"),
        (lambda replay: replay.stream().add({"a": 1}, priorities=1), "samples uniformly"),
    ],
)
def test_a_bad_first_call_fixes_no_fields(client, call, words):
    replay = client.replay("t", capacity=100, length=2)
    with pytest.raises(tb.Invalid, match=words):
        call(replay)
    replay.stream().extend(steps([0, 1]))
    assert all_windows(replay) == {(0, 1)}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"stride": 2}, "need length"),
        ({"pad": True}, "need length"),
        ({"length": 11}, "holds no window of length 11"),
        ({"length": 0}, "length must be"),
        ({"length": 2, "pad": 1}, "pad must be True or False"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_settings_that_cannot_work_are_refused(client, settings, words):
    with pytest.raises(tb.Invalid, match=words):
        client.replay("t", capacity=10, **settings)


def test_settings_are_compared_and_shown(client):
    assert (
        client.replay("t", capacity=10, length=4).settings.items() >= {"length": 4, "stride": 1, "pad": False}.items()
    )
    assert "stride" not in client.replay("plain", capacity=10, stride=1, pad=False).settings
    for name, passed, words in ("t", {"stride": 2}, "stride=1"), ("plain", {"length": 2}, "length=None"):
        with pytest.raises(tb.Invalid, match=words):
            _ = client.replay(name, **passed).settings


def test_closing_ends_no_episode_and_a_new_stream_starts_afresh(client):
    replay = client.replay("t", capacity=100, length=2, pad=True)
    with replay.stream() as stream:
        stream.extend(steps([0, 1, 2]))
    with pytest.raises(tb.Error, match="closed"):
        stream.add(steps(3))
    replay.stream().extend(steps([3, 4]))
    assert all_windows(replay) == {(0, 1), (1, 2), (3, 4)}


def test_a_stream_starts_afresh_after_a_reset(client):
    replay = client.replay("t", capacity=100, length=2, stride=2)
    (stream := replay.stream()).extend(steps([0, 1, 2]))
    client.reset()
    stream.extend(steps([3, 4, 5, 6]))
    assert all_windows(replay) == {(3, 4), (5, 6)}


@posix_only
def test_a_copy_in_another_process_starts_afresh(client):
    replay = client.replay("t", capacity=100, length=2)
    (stream := replay.stream()).add(steps(0))
    in_child(lambda: stream.extend(steps([10, 11])))
    pickle.loads(pickle.dumps(stream)).extend(steps([20, 21]))
    stream.add(steps(1))
    replay.flush()
    assert len(replay) == 6
    assert all_windows(replay) == {(0, 1), (10, 11), (20, 21)}


def test_threads_that_share_a_stream_leave_no_break(client):
    replay = client.replay("t", capacity=2000, length=2)
    stream = replay.stream()
    for thread in [in_thread(lambda: [stream.add(steps(0)) for _ in range(100)]) for _ in range(4)]:
        thread.result(PATIENCE)
    assert replay.sample(1).probabilities == pytest.approx([1 / 399])


def test_priorities_are_those_of_the_first_steps(client):
    replay = client.replay("t", capacity=100, length=2, stride=2, alpha=1)
    replay.stream(2).extend(steps([[0, 10], [1, 11], [2, 12]]), priorities=[[1, 3], [9, 9], [9, 9]])
    sample = replay.sample(100, beta=1)
    assert dict(zip(windows_in(sample), sample.weights, strict=True)) == pytest.approx({(0, 1): 1, (10, 11): 1 / 3})
    replay.update_priorities(sample.ids, 1.0 * (sample.data["n"][:, 0] == 0))
    assert all_windows(replay) == {(0, 1)}
    replay.update_priorities(sample.ids, np.zeros(100))
    assert all_windows(replay) == {(0, 1), (10, 11)}


@pytest.mark.parametrize("compress", [True, False])
def test_frames_are_stored_once_and_padded_with_zeros(connect, compress):
    film = np.random.default_rng(0).integers(1, 256, (43, 48, 48), np.uint8)
    replay = connect().replay("t", capacity=400, length=8, pad=True, frames={"obs": 2}, compress=compress)
    with replay.stream() as stream:
        for n in range(40):
            stream.add({"n": n, "obs": film[n : n + 4]}, last=n % 20 == 19)
    with replay.batches(32) as batches:
        sample = next(batches)
    expected = film[sample.data["n"][..., None] + np.arange(4)] * sample.mask[..., None, None, None]
    np.testing.assert_array_equal(sample.data["obs"], expected)
    assert total(replay, "stored_bytes") < 1.2 * film.nbytes


def test_a_device_gets_the_mask_and_the_ids_stay_on_the_cpu(client):
    replay = client.replay("t", capacity=100, length=3, pad=True)
    replay.stream().extend(steps([0, 1]), last=True)
    sample = replay.sample(4, device="meta")
    assert isinstance(sample, tb.Sample)
    assert (sample.data["obs"].shape, sample.mask.shape, sample.mask.dtype) == ((4, 3, 3), (4, 3), torch.bool)
    assert [each.device.type for each in (sample.mask, sample.step_ids, sample.ids)] == ["meta", "cpu", "cpu"]


def test_a_batch_too_large_for_one_turn_is_of_whole_windows(client):
    replay = client.replay("t", capacity=1000, length=100, pad=True, ragged=["tokens"], alpha=1)
    replay.stream().extend({**steps(range(150)), "tokens": [np.arange(n % 3) for n in range(150)]}, last=True)
    sample = replay.sample(700)
    assert set(windows_in(sample)) <= {(*range(n, min(n + 100, 150)), *[-1] * (n - 50)) for n in range(150)}
    assert [list(map(len, window)) for window in sample.data["tokens"]] == (sample.data["n"] % 3).tolist()


def test_a_timeout_says_that_all_episodes_are_too_short(client):
    replay = client.replay("t", capacity=100, length=5)
    for size in 2, 4, 3:
        replay.stream().extend(steps(range(size)), last=True)
    with pytest.raises(
        tb.Timeout, match=r"all 3 of its episodes are shorter than length 5, and the longest has 4; .* pad=True"
    ):
        replay.sample(1, timeout=0.01)


def test_a_limited_run_keeps_its_ratio_in_steps(connect):
    replay = connect().replay("t", capacity=1000, length=4, min_size=8, samples_per_insert=2, slack=16)
    stream = connect().replay("t").stream(2)

    def act():
        for n in range(100):
            stream.add(steps([n, n + 1000]), last=n % 10 == 9)

    actor, windows = in_thread(act), 0
    while len(replay) < 200 or windows < 92:
        try:
            windows += len(replay.sample(2, timeout=0.02).ids)
        except tb.Timeout:
            assert not (actor.done() and actor.exception())
    assert total(replay, "samples") == 4 * windows <= (200 - 8) * 2 + 16 + 8


@one_broker
def test_a_step_that_timed_out_may_be_added_again(client):
    replay = client.replay("t", capacity=100, length=2, samples_per_insert=1, slack=0)
    stream, n = replay.stream(), 0
    while n < 30:
        try:
            stream.add(steps(n), timeout=0)
            n += 1
        except tb.Timeout:
            replay.sample(1)
    while len(replay) < 30:
        replay.sample(1)
    assert stats_of(replay)["windows"]["count"] == 29


@one_broker
def test_a_resent_add_links_once_and_the_stream_goes_on(connect, proxy):
    replay, watcher = connect(proxy.address).replay("t", capacity=100, length=3), connect().replay("t")
    (stream := replay.stream()).extend(steps([0, 1]))
    replay.flush()
    proxy.stall(REPLIES)
    stream.extend(steps([2, 3]))
    until(lambda: len(watcher) == 4)
    proxy.cut()
    proxy.resume()
    stream.extend(steps([4, 5]))
    assert (all_windows(replay), len(replay)) == (sliding(0, 6, 3), 6)


WRITER = """
    import sys, numpy as np, tensorbroker as tb
    replay = tb.connect(sys.argv[1], namespace=sys.argv[2], timeout=float(sys.argv[3])).replay("t")
    for n in range(5):
        (stream := stream if n else replay.stream()).add({"n": n, "obs": np.full(3, n + 1, "f")})
"""


@one_broker
def test_an_exit_covers_an_open_stream_and_leaves_no_state(client, shared_broker, namespace):
    replay = client.replay("t", capacity=100, length=3)
    run_script(WRITER, shared_broker.address, namespace, 60)
    assert all_windows(replay) == sliding(0, 5, 3)
    until(lambda: stats_of(replay)["windows"]["open_episodes"] == 0)


@pytest.mark.system
@one_broker
def test_a_writer_that_is_killed_leaves_its_windows_and_no_state(connect, brisk_broker, namespace):
    replay = connect(brisk_broker.address).replay("t", capacity=100, length=3, pad=True)
    with start_script(WRITER + "    sys.stdin.read()", brisk_broker.address, namespace, 2):
        until(lambda: len(replay) == 5)
        assert stats_of(replay)["windows"]["open_episodes"] == 1
    until(lambda: stats_of(replay)["windows"]["open_episodes"] == 0)
    assert all_windows(replay) == sliding(0, 5, 3)
    replay.delete()


@one_broker
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_both_autoreset_modes_of_a_real_vector_environment(client, mode):
    import gymnasium as gym

    envs = gym.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": mode}, max_episode_steps=15)
    replay = client.replay("t", capacity=1000, length=20, stride=20, pad=True)
    stream, rng = replay.stream(3), np.random.default_rng(0)
    obs, _ = envs.reset(seed=0)
    stream.add(first := {"obs": obs, "action": np.zeros(3, int), "reward": np.zeros(3)})
    for actions in rng.integers(2, size=(100, 3)):
        obs, reward, terminated, truncated, info = envs.step(actions)
        done, arrived = terminated | truncated, obs.copy()
        if mode == "SameStep" and done.any():
            arrived[done] = np.stack(info["final_obs"][done])
        stream.add({"obs": arrived, "action": actions, "reward": reward}, last=done)
        if mode == "SameStep":
            stream.add({**first, "obs": obs}, where=done)
    sample = replay.sample(100)
    obs, actions, rewards = (sample.data[name] for name in ("obs", "action", "reward"))
    # Each window is a whole episode: it starts at a reset, and each velocity follows from the action that led to it.
    assert (abs(obs[:, 0]) <= 0.05).all()
    assert (rewards[:, 0] == 0).all()
    assert (rewards[:, 1:] == sample.mask[:, 1:]).all()
    assert ((np.diff(obs[..., 1]) > 0) == actions[:, 1:])[sample.mask[:, 1:]].all()
    ends = obs[np.arange(100), sample.mask.sum(axis=1) - 1]
    assert ((sample.mask.sum(axis=1) == 16) | (abs(ends[:, 2]) > 0.2)).all()


@one_broker
@pytest.mark.parametrize("settings", [{}, {"length": 1}, {"length": 1, "frames": {"obs": 1}}], ids=str)
def test_later_steps_are_copied_and_checked_as_the_first_is(client, settings):
    """They take a shorter way."""
    replay = client.replay("t", capacity=100, **settings)
    stream, step = replay.stream(), {"deep": ({"n": np.int16(0)},), "obs": np.zeros(8, "f")[::2]}
    for n in range(5):
        step["deep"][0]["n"], step["obs"][:] = n if n else np.int16(0), n
        stream.add(step)
    for bad in {"obs": np.full(4, 1e300)}, {"obs": np.zeros(3, "f")}, {"deep": ({"n": 1 << 20},)}, {"more": 1}:
        with pytest.raises(tb.Invalid):
            stream.add(step | bad)
    (part,) = replay.scan(10)
    assert part.data["deep"][0]["n"].tolist() == part.data["obs"][:, 3].tolist() == list(range(5))
    client.finish()
    with pytest.raises(tb.Finished):
        until(lambda: stream.add(step))
