"""Wherever paths are compared, the message names what really differs."""

import re

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.wire.tree import dotted, flatten

X = np.zeros(1)

# Two trees, and the words for each of them.
CASES = {
    "tuple and dict": ({"a": (X,)}, {"a": {"0": X}}, "a tuple of 1", "a dict with the keys ['0']"),
    "tuple and named dict": ({"a": (X, X)}, {"a": {"x": X, "y": X}}, "a tuple of 2", "a dict with the keys ['x', 'y']"),
    "0 and '0'": ({"a": {0: X}}, {"a": {"0": X}}, "the integer key 0", "the string key '0'"),
    "dotted and nested": ({"a.b": X}, {"a": {"b": X}}, "the one dotted key 'a.b'", "the nested keys ['a']['b']"),
    "dotted and tuple": ({"a.0": X}, {"a": (X,)}, "the one dotted key 'a.0'", "the nested keys ['a'][0]"),
    "deep": ({"a": {0: {"b": X}}}, {"a": {"0": {"b": X}}}, "the integer key 0", "the string key '0'"),
}


@pytest.fixture(params=[*CASES, *(f"{name}, swapped" for name in CASES)])
def case(request):
    name, _, swapped = request.param.partition(", ")
    first, second, first_words, second_words = CASES[name]
    return (second, first, second_words, first_words) if swapped else (first, second, first_words, second_words)


def refused(words):
    return pytest.raises(tb.Invalid, match=re.escape(words))


def test_a_table(client, case):
    given, known, given_words, known_words = case
    replay = client.replay("t", capacity=2)
    replay.insert(known)
    with refused(f"{given_words} in the batch, but {known_words} in the table") as caught:
        replay.insert(given)
    missing, extra = (set(re.findall(rf"('\S+') {end}", str(caught.value))) for end in (r"\(.*?\) is m", "is not a"))
    assert not missing & extra


def test_a_table_that_is_opened_like_another_item(connect):
    len(connect().replay("t", capacity=2, like={"a": {"0": X}}))
    with refused("'a' is a tuple of 1 in the item, but a dict with the keys ['0'] in the table"):
        len(connect().replay("t", capacity=2, like={"a": (X,)}))


def test_load_into_needs_only_the_dotted_names_to_agree(client, case):
    source, target, source_words, target_words = case
    client.weights("w").publish(source)
    subscriber = client.weights("w").subscribe()
    if set(map(dotted, flatten(source))) == set(map(dotted, flatten(target))):
        assert subscriber.load_into(target) == 1
    else:
        with refused(f"{source_words} in the weights, but {target_words} in the target"):
            subscriber.load_into(target)


def test_only_on_weights_that_are_a_tuple(client):
    client.weights("w").publish((X,))
    with refused("only= names ['0'], but the weights are a tuple, not a dict"):
        client.weights("w").subscribe(only="0").latest()


def test_nstep(case):
    given, known, given_words, known_words = case
    nstep = tb.NStep(autoreset="same_step")
    nstep.add(known, 0, 0, known, False, False)
    with refused(f"{given_words} now, but {known_words} at the first step"):
        nstep.add(given, 0, 0, known, False, False)
    with refused(f"{given_words} in final_obs for environment 0, but {known_words} as it was passed"):
        nstep.add(known, 0, 0, known, True, False, final_obs=given)


def test_stacking(client, case):
    first, second, first_words, second_words = case
    queue = client.queue("q", capacity=2)
    queue.put(first)
    queue.put(second)
    words = f"{re.escape(first_words)} .*{re.escape(second_words)}"
    with pytest.raises(tb.Invalid, match=words), queue.batches(2) as batches:
        next(batches)


def test_a_tuple_still_stands_for_a_list_and_for_the_same_integer_keys(client):
    replay = client.replay("t", capacity=4)
    for batch in [X], (X,), {0: X}:
        replay.insert(batch)
    replay.flush()
    assert len(replay) == 3
