import collections
import random
import types

import msgpack
import numpy as np
import pytest
import torch

import tensorbroker as tb
from tensorbroker._limits import DEEPEST, Limits
from tensorbroker.wire import tree
from tensorbroker.wire.tagged import check_tagged, from_tagged, renumber

Point = collections.namedtuple("Point", "x y")
SCALARS = [None, True, 3, -(1 << 70), 0.5, "text", b"bytes"]


def grow(rng, depth=0):
    """A random tree, in which a leaf is a scalar or an array of one distinct number."""
    if depth > 3 or rng.random() < 0.15 * depth:
        return rng.choice(SCALARS) if rng.random() < 0.5 else np.array([rng.random()])
    children = [grow(rng, depth + 1) for _ in range(rng.randrange(4))]
    by_key = dict(zip(rng.sample(["a", "b", "0", 0, 1], len(children)), children, strict=True))
    return rng.choice([children, tuple(children), by_key])


@pytest.fixture(scope="module")
def forest():
    return [grow(random.Random(seed)) for seed in range(300)]


def test_a_path_leads_to_its_leaf_and_its_holder(forest):
    for root in forest:
        for path, leaf, holder in tree.walk(root):
            node = root
            for key in path[:-1]:
                node = node[key]
            assert node is holder and holder[path[-1]] is leaf and tree.as_branch(leaf) is None
    assert tree.walk(3) == [((), 3, None)]


def test_all_walks_meet_the_same_leaves_in_the_same_order(forest):
    for root in forest:
        leaves, paths = tree.flatten(root), tree.map_leaves(lambda path, _: repr(path), root)
        assert list(tree.flatten(paths).items()) == [(path, repr(path)) for path in leaves]
        assert list(tree.zip_leaves([root, paths])) == [(path, [leaves[path], repr(path)]) for path in leaves]
        assert tree.find_arrays(root, lambda _: False) == [x for x in leaves.values() if isinstance(x, np.ndarray)]
        assert tree.map_leaves(lambda _, leaf: leaf, root) == root


def test_the_tagged_form_comes_back_as_the_tree_however_it_is_numbered(forest):
    for root in forest:
        leaves = [None]

        def number(path, leaf, leaves=leaves):
            leaves.append(leaf)
            return len(leaves) - 1

        tagged = msgpack.unpackb(msgpack.packb(tree.to_tagged(root, number, Limits(), set(), [])), strict_map_key=False)
        check_tagged(tagged, len(leaves), Limits())
        assert from_tagged(tagged, leaves) == root
        renumbered = msgpack.unpackb(msgpack.packb(renumber(tagged, {})), strict_map_key=False)
        assert from_tagged(renumbered, leaves[1:]) == root


@pytest.mark.parametrize("other", [[1], {0: 1, 1: 2}, 5])
def test_zipping_stops_where_outlines_differ(other):
    assert list(tree.zip_leaves([{"a": [1, 2]}, {"a": other}])) == [(("a",), [[1, 2], other])]


def test_types_are_made_plain_unless_they_are_kept():
    proxy = types.MappingProxyType({"a": 1})
    root = collections.defaultdict(list, point=Point(1, 2), proxy=proxy)
    plain = tree.map_leaves(lambda _, leaf: leaf, root)
    assert list(map(type, [plain, *plain.values()])) == [dict, Point, dict]
    kept = tree.map_leaves(lambda _, leaf: leaf, root, keep_types=True)
    assert kept is not root and kept.default_factory is list and kept["point"].y == 2 and kept["proxy"] is proxy


def nested(depth):
    root = np.zeros(1)
    for _ in range(depth):
        root = {"a": root}
    return root


def holding_itself():
    root = {}
    root["left"] = root["right"] = (root,)
    return root


def test_the_deepest_tree_that_a_broker_can_allow_is_walked():
    root = nested(DEEPEST)
    assert len(tree.walk(root)) == len(tree.find_arrays(root, callable)) == len(list(tree.zip_leaves([root]))) == 1
    assert tree.map_leaves(lambda _, leaf: leaf, root) == root


class WithExtraState(torch.nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return self.extra


def insert_later(client, bad):
    replay = client.replay("t", capacity=4)
    replay.insert({"b": np.zeros(1)})
    replay.insert(bad)


def collate(client, bad):
    queue = client.queue("q", capacity=4)
    queue.put(1)
    with queue.batches(1, collate=lambda items: bad, device="cpu") as batches:
        next(batches)


def load_into(client, bad):
    weights = client.weights("w")
    weights.publish({"a": np.zeros(1)})
    weights.subscribe().load_into(bad, wait=True, timeout=10)


PATHS = {
    "put": lambda client, bad: client.queue("q", capacity=4).put(bad),
    "collate": collate,
    "store": lambda client, bad: client.store().set_many({"k": bad}),
    "compare_set": lambda client, bad: client.store().compare_set("k", bad, 1),
    "like": lambda client, bad: client.replay("t", capacity=4, like=bad),
    "first insert": lambda client, bad: client.replay("t", capacity=4).insert(bad),
    "later insert": insert_later,
    "publish": lambda client, bad: client.weights("w").publish(bad),
    "publish extra state": lambda client, bad: client.weights("w").publish(WithExtraState(bad)),
    "load_into": load_into,
    "load extra state": lambda client, bad: load_into(client, WithExtraState(bad)),
    "step": lambda _, bad: tb.NStep().add(bad, 0, 0.0, 0, False, False),
    "final_obs": lambda _, bad: tb.NStep(autoreset="same_step").add(0, 0, 0.0, 0, True, False, final_obs=bad),
}


@pytest.mark.parametrize("make", [holding_itself, lambda: nested(3000)], ids=["holds itself", "deep"])
@pytest.mark.parametrize("path", PATHS)
def test_an_endless_tree_is_refused(connect, path, make):
    with pytest.raises(tb.LimitExceeded, match="tree_depth"):
        PATHS[path](connect(), make())
