"""Tables with `frames`: what is sampled is what was inserted, bit for bit, and each frame travels once."""

import logging

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.images import dedup
from tests.helpers import PATIENCE, in_thread, stats_of
from tests.proxy import REPLIES, REQUESTS

STACKS = {"obs": 2, "next_obs": 2}

both_codings = pytest.mark.parametrize("compress", [True, False], ids=["lz4", "raw"])


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def transitions(count, side=16, seed=0, start=0, episode=None):
    """Stacks of four screens of noise, which only sharing can shrink. An episode opens with one screen repeated."""
    screens, steps = noise(count + 4, side, side, seed=seed), np.arange(count)[:, None]
    opening = 0 if episode is None else steps // episode * episode + 3
    window = np.maximum(steps + np.arange(5), opening)
    return {"n": np.arange(start, start + count), "obs": screens[window[:, :4]], "next_obs": screens[window[:, 1:]]}


def numbered(obs):
    return {"n": np.arange(len(obs)), "obs": obs}


def rows(data, where):
    return {name: column[where] for name, column in data.items()}


def joined(*parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def insert(replay, data, step, flush=False):
    for start in range(0, len(data["n"]), step):
        replay.insert(rows(data, slice(start, start + step)))
        if flush:
            replay.flush()
    replay.flush()


def assert_same(sampled, data):
    for name, column in rows(data, sampled["n"]).items():
        assert (sampled[name].dtype, sampled[name].shape) == (column.dtype, column.shape)
        assert sampled[name].tobytes() == column.tobytes(), name


def held(replay, data):
    """The numbers of all the table's items, each of which was sampled and found equal to its row of `data`."""
    size, seen = len(replay), set()
    while len(seen) < size:
        sampled = replay.sample(2 * size).data
        assert_same(sampled, data)
        seen.update(sampled["n"].tolist())
    return sorted(seen)


@both_codings
@pytest.mark.parametrize("step", [1, 7, 50, 600])
def test_stacks_are_exact_at_episode_edges_and_after_many_wrap_arounds(client, compress, step):
    replay, data = client.replay("t", capacity=37, frames=STACKS, compress=compress), transitions(600, episode=11)
    insert(replay, data, step, flush=step > 1)
    assert held(replay, data) == list(range(563, 600))


@both_codings
def test_constant_repeated_and_nearly_equal_frames_are_exact(client, compress):
    screens = np.zeros((5, 16, 16), np.uint8)
    screens[1], screens[2, 0, 0], screens[3, -1, -1], screens[4] = 255, 1, 1, noise(16, 16)
    data = numbered(screens[noise(200, 4) % 5])
    insert(replay := client.replay("t", capacity=200, frames={"obs": 2}, compress=compress), data, 9)
    assert len(held(replay, data)) == 200
    assert stats_of(replay)["stored_bytes"] <= 200 * 40 + 5 * 256


def test_frames_whose_hashes_all_collide_stay_apart(client, monkeypatch):
    hashed = []
    monkeypatch.setattr(dedup, "fingerprint", lambda frame: hashed.append(len(frame)) or 0)
    data = transitions(100, episode=7)
    data["corner"] = data["obs"][:, 0, 0].copy()  # a smaller frame, which is the start of a larger one
    insert(replay := client.replay("t", capacity=100, frames={**STACKS, "corner": 1}), data, 3)
    assert len(held(replay, data)) == 100
    assert set(hashed) == {16, 256}


@both_codings
@pytest.mark.parametrize(
    ("dtype", "shape", "dimensions"),
    [
        ("u1", (1,), 1),
        ("u1", (3, 5, 7, 3), 3),
        ("u1", (2, 3, 33), 1),
        ("u1", (0, 4, 4), 2),
        ("u1", (4, 0, 4), 2),
        ("?", (10, 10, 4), 3),
        ("i2", (4, 9, 9), 2),
        ("f2", (2, 31), 1),
        ("f4", (2, 8, 8), 2),
        ("c16", (2, 3), 1),
    ],
    ids=str,
)
def test_any_shape_and_dtype_travels_bit_for_bit(client, compress, dtype, shape, dimensions):
    raw = noise(20, *shape[:-1], shape[-1] * np.dtype(dtype).itemsize)  # among them NaNs with payloads
    raw[::3] = 0
    data = numbered(raw > 127 if dtype == "?" else raw.view(dtype))
    insert(replay := client.replay("t", capacity=20, frames={"obs": dimensions}, compress=compress), data, 6)
    assert len(held(replay, data)) == 20


def test_frames_that_are_equal_as_numbers_but_not_as_bits_stay_apart(client):
    data = numbered(np.stack([np.zeros(8), -np.zeros(8)]))
    insert(replay := client.replay("t", capacity=2, frames={"obs": 1}), data, 1)
    assert held(replay, data) == [0, 1]


def test_a_view_with_any_strides_is_stored_as_it_reads(client):
    data = numbered(noise(10, 8, 9, 4).transpose(0, 3, 2, 1)[::-1, :, ::2])
    insert(replay := client.replay("t", capacity=10, frames={"obs": 2}), data, 4)
    assert len(held(replay, data)) == 10


@both_codings
def test_a_frame_larger_than_a_message_travels(connect, shm, compress):
    data = numbered(noise(2, 2100, 2100))
    insert(replay := connect(shm=shm).replay("t", capacity=2, frames={"obs": 2}, compress=compress), data, 2)
    assert held(replay, data) == [0, 1]


@both_codings
def test_a_buffer_that_the_caller_reuses_is_not_mistaken_for_its_last_frame(client, compress):
    replay, data = client.replay("t", capacity=20, frames={"obs": 2}, compress=compress), numbered(noise(20, 8, 8))
    screen = np.empty((1, 8, 8), np.uint8)
    for n in range(20):
        screen[0] = data["obs"][n]
        replay.insert({"n": np.array([n]), "obs": screen})
    assert len(held(replay, data)) == 20


@pytest.mark.parametrize("shared", [False, True], ids=["own clients", "one client"])
def test_several_writers_number_their_frames_apart(connect, client, shared):
    parts = [transitions(60, seed=writer, start=60 * writer) for writer in range(4)]
    tables = [(client if shared else connect()).replay("t", capacity=240, frames=STACKS) for _ in parts]
    for writing in [in_thread(insert, table, part, 2) for table, part in zip(tables, parts, strict=True)]:
        writing.result(PATIENCE)
    assert len(held(tables[0], joined(*parts))) == 240
    assert stats_of(tables[0])["stored_bytes"] < 240 * (72 + 256) * 1.25


@pytest.mark.parametrize(("envs", "steps", "side"), [(1, 700, 32), (16, 60, 32), (400, 12, 84)])
def test_one_step_of_a_vector_environment_sends_each_frame_once(connect, proxy, envs, steps, side):
    replay = connect(proxy.address, shm=False).replay("t", capacity=envs * steps, frames=STACKS)
    screens = noise(envs, steps + 4, side, side)
    for step in range(steps):
        window = screens[:, step : step + 5]
        replay.insert({"n": np.arange(envs) * steps + step, "obs": window[:, :4], "next_obs": window[:, 1:]})
    sampled = replay.sample(100).data
    for n, obs, next_obs in zip(sampled["n"], sampled["obs"], sampled["next_obs"], strict=True):
        window = screens[n // steps, n % steps :][:5]
        assert (obs == window[:4]).all() and (next_obs == window[1:]).all()
    replay.flush()
    assert stats_of(replay)["stored_bytes"] < 1.1 * screens.nbytes
    assert proxy.forwarded[REQUESTS] < 1.5 * screens.nbytes


def test_overlapping_sequences_share_their_frames_and_keep_their_state(client):
    steps = transitions(420, side=32)["obs"]
    data = numbered(np.stack([steps[start : start + 40] for start in range(0, 400, 20)]))
    data["state"] = np.random.default_rng(0).normal(size=(20, 2, 16)).astype(np.float32)
    insert(replay := client.replay("t", capacity=20, frames={"obs": 2}), data, 1, flush=True)
    assert len(held(replay, data)) == 20
    assert stats_of(replay)["stored_bytes"] < 1.1 * 423 * 1024


@both_codings
def test_one_table_holds_frames_of_several_sizes_in_nested_fields(client, compress):
    rgb, depth = noise(30, 2, 9, 9, 3), noise(30, 2, 5, 10).view(np.uint16)
    replay = client.replay("t", capacity=8, frames={"obs.rgb": 3, "obs.depth.0": 2}, compress=compress)
    for n in np.arange(30).reshape(10, 3):
        replay.insert({"n": n, "obs": {"rgb": rgb[n], "depth": [depth[n]]}})
    replay.flush()
    data = replay.sample(50).data
    assert (data["obs"]["rgb"] == rgb[data["n"]]).all() and (data["obs"]["depth"][0] == depth[data["n"]]).all()


@both_codings
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16"])
def test_tensors_come_back_as_tensors(client, compress, dtype):
    torch = pytest.importorskip("torch")
    obs = torch.from_numpy(noise(10, 4, 8, 8)).view(getattr(torch, dtype))
    replay = client.replay("t", capacity=10, frames={"obs": 2}, compress=compress)
    replay.insert({"n": torch.arange(10), "obs": obs})
    data = replay.sample(20).data
    assert data["obs"].dtype == obs.dtype
    assert torch.equal(data["obs"].view(torch.uint8), obs[data["n"]].view(torch.uint8))


@both_codings
def test_prefetched_batches_are_exact_and_stay_valid_while_they_are_held(connect, shm, compress):
    replay = connect(shm=shm).replay("t", capacity=50, alpha=0.6, frames=STACKS, compress=compress)
    replay.insert(data := transitions(50, side=32), np.arange(50) % 2)
    kept = [sample.data for n, sample in zip(range(30), replay.batches(64), strict=False) if n % 3 == 0]
    for sampled in kept:
        assert_same(sampled, data)
        assert (sampled["n"] % 2).all()


def test_a_learner_is_sent_each_frame_of_a_batch_once_and_compressed(connect, proxy):
    replay, data = connect(proxy.address, shm=False).replay("t", capacity=50, frames=STACKS), transitions(50, side=84)
    for name in STACKS:
        data[name][:, :, 4:] = 0
    replay.insert(data)
    assert_same(replay.sample(200).data, data)
    assert proxy.forwarded[REPLIES] < 54 * 84 * 84 / 4


def test_raw_frames_reach_a_learner_on_the_brokers_host_through_shared_memory(connect, proxy):
    replay = connect(proxy.address).replay("t", capacity=50, frames=STACKS, compress=False)
    replay.insert(data := transitions(50, side=84))
    if connect().stats()["clients"][-1]["transport"] != "shm":
        pytest.skip("needs shared memory")
    assert_same(replay.sample(64).data, data)
    assert proxy.forwarded[REPLIES] < 84 * 84


@both_codings
@pytest.mark.parametrize("capacity", [None, 10_000])
def test_max_bytes_bounds_the_bytes_that_frames_really_take(client, compress, capacity):
    replay = client.replay("t", capacity=capacity, max_bytes=400_000, frames=STACKS, compress=compress)
    insert(replay, data := transitions(1500, side=32), 100)
    numbers, figures = held(replay, data), stats_of(replay)
    assert numbers == list(range(1500 - len(numbers), 1500))
    assert len(numbers) > 3 * 400_000 // (8 * 1024), "it must hold far more than it would without frames"
    assert figures["stored_bytes"] <= figures["bytes"] <= 400_000
    assert figures["evictions"] == 1500 - len(numbers)


def test_a_table_that_reaches_max_memory_evicts_says_so_once_and_leaves_room_for_weights(connect, capfd):
    with tb.serve(max_memory="8MB") as broker:
        client, data = connect(broker.address), transitions(2500, side=64)
        insert(replay := client.replay("t", capacity=10_000, frames=STACKS), data, 50)
        assert 1000 < len(replay) < 2000
        assert_same(sampled := replay.sample(200).data, data)
        assert sampled["n"].min() >= 2500 - len(replay)
        assert client.weights("w").publish(np.zeros(500_000, np.uint8)) == 1
        insert(late := client.replay("late", capacity=100, frames=STACKS), first := rows(data, slice(30)), 1, True)
        assert held(late, first)[-1] == 29
        assert client.stats()["broker"]["bytes"] <= 8_000_000
        client.reset()
        assert client.stats()["broker"]["bytes"] == 0
    assert capfd.readouterr().err.count("replay 't' has reached max_memory") == 1


@pytest.mark.parametrize("side", [16, 1000], ids=["small", "above a chunk"])
@pytest.mark.parametrize("loss", ["eviction", "reset", "delete"])
def test_frames_that_the_broker_no_longer_holds_are_sent_again(connect, client, loss, side):
    replay, other = (each.replay("t", capacity=2, frames=STACKS) for each in (client, connect()))
    insert(replay, rows(data := transitions(4, side), slice(2)), 2)
    if loss == "eviction":
        insert(other, transitions(4, side, seed=1), 2)
    else:
        other.delete() if loss == "delete" else connect().reset()
    insert(replay, rows(data, slice(2, 4)), 1)
    assert held(replay, data) == [2, 3]


def test_a_restarted_broker_is_sent_the_frames_again(connect, vacant_address):
    data = transitions(20)
    with tb.serve(bind=vacant_address):
        replay = connect(vacant_address).replay("t", capacity=20, frames=STACKS)
        insert(replay, rows(data, slice(10)), 1)
    with tb.serve(bind=vacant_address):
        insert(replay, rows(data, slice(10, 20)), 1)
        assert held(replay, data) == list(range(10, 20))


def test_inserts_that_are_cut_off_again_and_again_arrive_once_each(connect, proxy):
    replay, data = connect(proxy.address, shm=False).replay("t", capacity=200, frames=STACKS), transitions(100)
    for part in range(5):
        proxy.cut_after(3000 if part % 2 else 1, REQUESTS if part % 2 else REPLIES)
        insert(replay, rows(data, slice(20 * part, 20 * part + 20)), 1)
    assert held(replay, data) == list(range(100))
    assert proxy.connections > 2


@pytest.mark.parametrize("anew", [{}, {"frames": {"obs": 2}}], ids=["without frames", "with others"])
def test_an_attached_writer_follows_a_table_that_was_made_anew_with_other_frames(connect, client, anew):
    data, writer = transitions(3), connect().replay("t")
    assert len(client.replay("t", capacity=3, frames=STACKS)) == 0
    insert(writer, rows(data, slice(1)), 1)
    client.reset()
    assert len(replay := client.replay("t", capacity=3, **anew)) == 0
    assert len(writer) == 0
    insert(writer, rows(data, slice(2, 3)), 1)
    assert held(replay, data) == [2]


@pytest.mark.parametrize("like", [False, True], ids=["first insert", "like"])
@pytest.mark.parametrize(
    ("frames", "words"), [({"screen": 2}, "'screen'"), ({"obs": 4}, "'obs' 4 dimensions"), ({"n": 1}, "'n'")]
)
def test_a_frames_entry_that_does_not_fit_the_fields_is_refused_by_name(client, frames, words, like):
    data = transitions(1)
    with pytest.raises(tb.Invalid, match=words):
        client.replay("t", capacity=1, frames=frames, like=rows(data, 0) if like else None).insert(data)


@pytest.mark.parametrize(
    ("shape", "frames", "hint"),
    [
        ((4, 84, 84), None, "frames={'obs': 2}"),
        ((64, 64, 3), None, "frames={'obs': 3}"),
        ((4, 84, 84), {"obs": 2}, None),
        ((10, 10, 4), None, None),
        ((50_000,), None, None),
    ],
)
def test_large_images_without_frames_get_one_hint(client, caplog, shape, frames, hint):
    with caplog.at_level(logging.WARNING, "tensorbroker"):
        for replay in client.replay("t", capacity=4, frames=frames), client.replay("t"):
            insert(replay, numbered(np.zeros((2, *shape), np.uint8)), 1)
    assert [hint in message for message in caplog.messages if "frames=" in message] == [True] * bool(hint)


def test_the_stats_show_raw_and_stored_bytes_and_noise_costs_next_to_nothing_extra(client):
    insert(replay := client.replay("t", capacity=100, frames={"obs": 2}), numbered(noise(100, 84, 84)), 10)
    figures = stats_of(replay)
    assert figures["raw_bytes"] == 100 * (8 + 84 * 84)
    assert figures["raw_bytes"] < figures["stored_bytes"] < 1.01 * figures["raw_bytes"]
    assert figures["compression_ratio"] == figures["raw_bytes"] / figures["stored_bytes"]


@pytest.mark.parametrize(
    ("shape", "overlap", "hint"),
    [
        ((64, 1024), True, "length="),
        ((64, 1024), False, None),
        ((128, 128), True, "length="),
        ((128, 128), False, "frames={'obs': 2}"),
        ((4096, 3), False, None),
        ((8, 84, 84), True, "frames={'obs': 2}"),
    ],
)
def test_a_sequence_is_not_taken_for_an_image(client, caplog, shape, overlap, hint):
    film = np.random.default_rng(0).random((2 * shape[0], *shape[1:]), np.float32)
    with caplog.at_level(logging.WARNING, "tensorbroker"):
        client.replay("t", capacity=4).insert(
            {"obs": np.stack([film[: shape[0]], film[1 if overlap else shape[0] :][: shape[0]]])}
        )
    assert [hint in message for message in caplog.messages] == [True] * bool(hint)


@pytest.mark.parametrize("size", [1, 40, 64 << 10, (64 << 10) + 1])
def test_frames_that_do_not_compress_are_expanded_among_those_that_do(client, size):
    frames = np.arange(8, dtype=np.uint8).repeat(size).reshape(8, size)
    frames[3] = np.random.default_rng(0).integers(256, size=size)
    replay = client.replay("t", capacity=8, frames={"obs": 1})
    replay.insert({"obs": frames, "n": np.arange(8)})
    data = replay.sample(200).data
    assert np.array_equal(data["obs"], frames[data["n"]])
