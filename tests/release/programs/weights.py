"""These programs publish and follow weights. A version's number is the seed of its contents."""

import itertools

import torch
from torch import nn

from tests.release.programs.helpers import WAIT, assert_same, noise


def networks(seed, large=False, only=None):
    """The actor has tied weights and an integer buffer. A large critic is above 4 MiB, and so travels in chunks."""
    torch.manual_seed(seed)
    actor = nn.Sequential(nn.Embedding(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 6))
    actor[2].weight = actor[0].weight
    actor[1].num_batches_tracked += seed
    modules = {"actor": actor, "critic": nn.Linear(1100, 1000) if large else nn.Linear(4, 1)}
    return {name: modules[name] for name in only or modules}


def meta(version):
    return {"step": 1000 * version, "scale": noise(version, 3), "note": ("text", None)}


def states(modules, convert=lambda tensor: tensor):
    """The result has each module's state as a plain dict, with its floats converted."""
    return {
        name: {
            key: convert(value) if value.is_floating_point() else value for key, value in module.state_dict().items()
        }
        for name, module in modules.items()
    }


def publish(client, version, large=False, cast=None):
    weights = client.weights("policy")
    assert weights.publish(networks(version, large), meta=meta(version), cast=cast) == version
    weights.flush()


def check(client, version, large=False, cast=None, only=None):
    """A late subscriber fetches this version. It asks by number first, since a new target would take an older one."""
    subscriber = client.weights("policy").subscribe(only=only, push=False)
    source, dtype = networks(version, large, only), getattr(torch, cast or "float32")
    _check_latest(subscriber, version, states(source, lambda tensor: tensor.to(dtype)))
    _check_load(subscriber, networks(0, large, only), version, states(source, lambda tensor: tensor.to(dtype).float()))


def follow(client, push, large=False, only=None):
    """This generator subscribes, and loads the next version each time that it is resumed."""
    subscriber, target = client.weights("policy").subscribe(only=only, push=push), networks(0, large, only)
    for version in itertools.count(1):
        yield
        expected = states(networks(version, large, only))
        _check_load(subscriber, target, version, expected)
        _check_latest(subscriber, version, expected)


def _check_latest(subscriber, version, expected):
    latest = subscriber.latest(min_version=version, timeout=WAIT)
    assert_same((latest.version, latest.meta, latest.data), (version, meta(version), expected))


def _check_load(subscriber, target, version, expected):
    loaded = subscriber.load_into(target, wait=True, timeout=WAIT)
    assert loaded == version, f"version {loaded} was loaded, not {version}"
    assert_same(states(target), expected)
