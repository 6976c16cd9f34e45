"""These programs pickle the public objects that users keep, and check the files that they wrote."""

import pickle
from pathlib import Path

import numpy as np

import tensorbroker as tb
from tests.release.programs.helpers import WAIT, assert_same, noise

FIELDS = {"Sample": ["data", "ids", "weights", "probabilities"], "Version": ["version", "data", "meta"]}


def _save_with_fields(thing, path):
    """The fields lie beside the object as plain data, which needs no version of the package to be read."""
    fields = {name: getattr(thing, name) for name in FIELDS[type(thing).__name__]}
    Path(path).write_bytes(pickle.dumps((thing, fields)))


def save_sample(client, table, path):
    _save_with_fields(client.replay(table).sample(8, timeout=WAIT), path)


def save_version(client, path):
    _save_with_fields(client.weights("policy").subscribe().latest(timeout=WAIT), path)


def check_fields(kind, path):
    thing, fields = pickle.loads(Path(path).read_bytes())
    assert type(thing) is getattr(tb, kind), type(thing)
    assert_same({name: getattr(thing, name) for name in FIELDS[kind]}, fields)


def _step(nstep, t, num_envs):
    """The first environment terminates at step 1, just before the pickle is made. The last is truncated at step 5."""
    envs = np.arange(num_envs or 1)
    obs, next_obs = noise(t, (len(envs), 3)), noise(t + 1, (len(envs), 3))
    terminated, truncated = (envs == 0) & (t == 1) & bool(num_envs), (envs == envs[-1]) & (t == 5)
    columns = obs, envs + t, obs[:, 0], next_obs, terminated, truncated, obs[:, 1]
    obs, action, reward, next_obs, terminated, truncated, q = columns if num_envs else [each[0] for each in columns]
    return nstep.add({"x": obs}, action, reward, {"x": next_obs}, terminated, truncated, extras={"q": q})


def save_nstep(num_envs, path):
    """The file holds an `NStep` with two of its three steps, and the transitions that it went on to make."""
    nstep = tb.NStep(n=3, gamma=0.5, num_envs=num_envs)
    for t in range(2):
        _step(nstep, t, num_envs)
    half_filled = pickle.dumps(nstep)
    Path(path).write_bytes(pickle.dumps((half_filled, [_step(nstep, t, num_envs) for t in range(2, 9)])))


def check_nstep(num_envs, path):
    half_filled, expected = pickle.loads(Path(path).read_bytes())
    nstep = pickle.loads(half_filled)
    assert type(nstep) is tb.NStep, type(nstep)
    assert len(expected[0]["reward"]) > 0, "no transition began before the pickle was made"
    assert_same([_step(nstep, t, num_envs) for t in range(2, 9)], expected)
