"""Text, and arrays whose first dimension varies."""

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.client.replay.helpers import one_broker, total
from tests.helpers import stats_of

WORDS = ["go left", "", "öffne 🚪\0", "\ud800"]


def scanned(replay, field):
    pairs = [pair for part in replay.scan(1000) for pair in zip(part.data["n"], part.data[field], strict=True)]
    return [value for _, value in sorted(pairs, key=lambda pair: pair[0])]


@pytest.mark.parametrize(
    "column",
    [
        WORDS,
        tuple(WORDS),
        np.array(WORDS, object),
        np.array(["a", "bc", "", "é"]),
        np.array(["a", "bc", "", "é"], np.dtypes.StringDType()),
        [b"\xff\0", b"", bytearray(b"x"), b"y" * 100_000],
        np.array([b"a", b"bc", b"", b"d"]),
    ],
    ids=lambda column: f"{type(column).__name__} of {getattr(column, 'dtype', type(column[0]).__name__)}",
)
def test_text_is_sampled_as_a_list(client, column):
    replay = client.replay("t", capacity=10)
    replay.insert({"n": np.arange(4), "obs": ({"mission": column},)})
    data = replay.sample(50).data
    missions = data["obs"][0]["mission"]
    assert (type(missions), missions) == (list, [column[n] for n in data["n"]])
    assert {type(each) for each in missions} <= {str, bytes}


def test_a_table_may_hold_nothing_but_text(client):
    replay = client.replay("t", capacity=10)
    replay.insert(["", ""])
    replay.insert([])
    assert (len(replay), replay.sample(3).data) == (2, [""] * 3)


def test_an_empty_first_batch_does_not_fix_the_fields_without_its_lists(client):
    replay = client.replay("t", capacity=10, ragged=["tokens"])
    replay.insert({"n": np.arange(0), "text": [], "tokens": []})
    replay.insert({"n": np.arange(0), "text": np.empty(0, object), "tokens": np.empty(0, object)})
    with pytest.raises(tb.Invalid, match="an empty list has no dtype"):
        replay.stream().add({"n": 0, "text": "a", "tokens": []})
    replay.insert({"n": np.arange(1), "text": ["a"], "tokens": [np.arange(2)]})
    replay.stream(2).extend({"n": np.zeros((0, 2), int), "text": [], "tokens": []})
    assert (len(replay), replay.sample(1).data["text"]) == (1, ["a"])


@pytest.mark.parametrize("kind", [list, np.array])
def test_several_strings_for_each_item_are_not_read_the_other_way_round(client, kind):
    with pytest.raises(tb.Invalid, match="'turns' has several strings for each item"):
        client.replay("t", capacity=10).insert({"turns": kind([["a0", "b0"], ["a1", "b1"]])})


def test_ragged_arrays_are_copies_that_keep_their_dtype_and_kind(connect, shm):
    replay = connect(shm=shm).replay("t", capacity=10, ragged=("graph.nodes", "tokens"))
    nodes = [np.zeros(0), np.arange(6, dtype="f").reshape(2, 3).T, np.ones((200_000, 2), "f")]
    tokens = [torch.arange(n).bfloat16() for n in (2, 0, 1)]
    replay.insert({"n": np.arange(3), "graph": {"nodes": nodes}, "tokens": tokens})
    expected, nodes[2][:] = [np.zeros((0, 2), "f"), nodes[1], nodes[2].copy()], 0
    data = replay.sample(12).data
    for n, got, own in zip(data["n"], data["graph"]["nodes"], data["tokens"], strict=True):
        np.testing.assert_array_equal(got, expected[n], strict=True)
        assert (own.dtype, own.tolist()) == (torch.bfloat16, tokens[n].tolist())
        got[:] = -1  # No other draw of this item may see this.
    assert {each.device.type for each in replay.sample(4, device="meta").data["tokens"]} == {"meta"}


def test_lists_of_numbers_and_regular_arrays_fit_a_ragged_field(client):
    replay = client.replay(
        "t", capacity=10, ragged="tokens", like={"n": 0, "tokens": np.zeros(5, np.int16), "text": ""}
    )
    replay.insert({"n": np.arange(2), "tokens": [[1, 2], []], "text": ["a", "b"]})
    replay.insert({"n": np.arange(2, 4), "tokens": np.int16([[3], [4]]), "text": ["c", "d"]})
    replay.stream().add({"n": 4, "tokens": [5, 6, 7], "text": "e"})
    assert [each.tolist() for each in scanned(replay, "tokens")] == [[1, 2], [], [3], [4], [5, 6, 7]]
    assert stats_of(replay)["fields"] == {"n": "int64 ()", "text": "str", "tokens": "int16 (n,)"}
    for tokens in [1 << 20], [0.5]:
        with pytest.raises(tb.Invalid, match="but the table holds int16"):
            replay.stream().add({"n": 5, "tokens": tokens, "text": ""})


@pytest.mark.parametrize("compress", [True, False])
def test_windows_of_text_beside_frames_are_lists_of_lists(client, compress):
    replay = client.replay("t", capacity=100, length=3, stride=3, pad=True, frames={"image": 2}, compress=compress)
    with replay.stream(2) as stream:
        stream.add({"image": np.ones((2, 4, 4), "B"), "mission": ("a", "b")})
        stream.extend({"image": np.ones((1, 2, 4, 4), "B"), "mission": [["c", "d"]]}, last=True)
    data = replay.sample(60).data
    assert set(map(tuple, data["mission"])) == {("a", "c", ""), ("b", "d", "")}
    assert (data["image"] == np.array([1, 1, 0])[:, None, None]).all()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"text": ["a", b"b"]}, "'text' holds a bytes, but the table holds str"),
        ({"text": ["a", None]}, "'text' holds a NoneType"),
        ({"text": "ab"}, "'text' must be a list with an entry for each item"),
        ({"text": ["a"]}, "'text' has 1 items, but 'n' has 2"),
        ({"x": [np.zeros((1, 2)), np.zeros((1, 3))]}, r"'x' holds an array of float64 \(1, 3\), .* float64 \(n, 2\)"),
        ({"x": [np.zeros((1, 2), complex)] * 2}, "'x' has dtype complex128"),
        ({"x": np.zeros(2)}, "'x' is ragged, so each item needs an array with a first axis"),
        ({"x": [[[1], [1, 2]], []]}, "'x' holds a list that is no array"),
    ],
)
def test_a_value_that_does_not_fit_is_named(client, fields, words):
    replay = client.replay("t", capacity=10, ragged=["x"])
    replay.insert(good := {"n": np.arange(2), "text": ["a", "b"], "x": [np.zeros((1, 2))] * 2})
    with pytest.raises(tb.Invalid, match=words):
        replay.insert(good | fields)
    assert len(replay) == 2


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"ragged": ["tokns"]}, "ragged names 'tokns', which is not among the fields"),
        ({"ragged": ["tokens"], "frames": {"tokens": 1}}, "frames names 'tokens', but .* ragged"),
        ({"ragged": 3}, "ragged must list the names of fields"),
    ],
)
def test_a_setting_that_names_the_wrong_field_is_refused(client, settings, words):
    with pytest.raises(tb.Invalid, match=words):
        client.replay("t", capacity=10, **settings).insert({"tokens": [np.arange(2)]})


def test_text_counts_toward_max_bytes(client):
    replay, rng = client.replay("t", max_bytes=400_000), np.random.default_rng(0)
    texts = [str(n % 10) * size for n, size in enumerate(rng.choice([0, 50, 3000, 30_000], 300))]
    for start in range(0, 300, 30):
        replay.insert({"n": np.arange(start, start + 30), "text": texts[start : start + 30]})
    kept = {n: text for part in replay.scan(50) for n, text in zip(part.data["n"], part.data["text"], strict=True)}
    assert all(text == texts[n] for n, text in kept.items())
    assert 200_000 < sum(map(len, kept.values())) <= total(replay, "raw_bytes")
    assert total(replay, "bytes") <= 400_000


@one_broker
def test_a_value_that_can_never_fit_is_refused_and_evicts_nothing(client):
    replay = client.replay("t", max_bytes=100_000)
    replay.insert(["kept"])
    replay.insert(["x" * 100_000])
    with pytest.raises(tb.LimitExceeded, match="max_bytes 100,000"):
        replay.flush()
    with pytest.raises(tb.LimitExceeded, match="the most is 67,108,864"):
        replay.insert(["x" * (1 + (64 << 20))])
    assert replay.sample(2).data == ["kept"] * 2


@one_broker
def test_text_counts_toward_the_limit_on_a_sample(client):
    replay = client.replay("t", capacity=10)
    replay.insert([b"x" * (1 << 20)])
    with pytest.raises(tb.LimitExceeded, match="sample_bytes"):
        replay.sample(2000)
    assert stats_of(replay)["samples"] == 0
