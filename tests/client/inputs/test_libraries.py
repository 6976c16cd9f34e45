"""The real JAX, TensorDict and gevent."""

from pathlib import Path

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.helpers import run_script

pytestmark = pytest.mark.system


@pytest.fixture
def tensordict():
    return pytest.importorskip("tensordict")


def test_jax_arrays_come_back_as_numpy_on_every_path(shared_broker, namespace, client):
    """JAX's threads make a later fork unsafe, so it gets a process of its own."""
    pytest.importorskip("ml_dtypes")
    script = """
        import sys, jax, jax.numpy as jnp, numpy as np, pytest, tensorbroker as tb
        from tests.client.inputs.routes import VALUE_ROUTES

        client = tb.connect(sys.argv[1], namespace=sys.argv[2])
        tree = {"half": jnp.full((2, 3), 1.5, jnp.bfloat16), "whole": jnp.arange(2), "flag": jnp.ones(2, bool)}

        def check(got):
            assert all(type(got[key]) is np.ndarray and got[key].dtype == tree[key].dtype for key in tree), got
            assert jax.tree.all(jax.tree.map(np.array_equal, got, tree))

        for route in VALUE_ROUTES:
            check(route(client, tree))
        replay = client.replay("t", capacity=8, alpha=1)
        replay.insert(tree, jnp.ones(2, jnp.bfloat16))
        check(next(replay.scan(8)).data)
        for index in range(2):
            client.replay("steps", capacity=8).stream().add(jax.tree.map(lambda each: each[index], tree))
        check(next(client.replay("steps").scan(8)).data)
        nstep, flags = tb.NStep(n=1, num_envs=2), jnp.zeros(2, bool)
        for obs in tree, {**tree, "half": jnp.full((2, 3), 1.5)}:
            check(nstep.add(obs, jnp.arange(2), jnp.ones(2, jnp.bfloat16), obs, flags, flags)["obs"])

        client.weights("params").publish(tree)
        subscriber, host = client.weights("params").subscribe(), jax.tree.map(np.zeros_like, tree)
        with pytest.raises(tb.Invalid, match="NumPy copies"):
            subscriber.load_into(tree, wait=True)
        subscriber.load_into(host, wait=True)
        check(host)
        with pytest.raises(tb.Invalid, match=r"'rng'.*key_data"):
            client.store()["k"] = {"rng": jax.random.key(0)}
        print("checked")
    """
    assert run_script(script, shared_broker.address, namespace).stdout == "checked\n"


def test_the_guide_for_jax_runs(shared_broker, namespace, client):
    pytest.importorskip("ml_dtypes")
    guide = (Path(__file__).parents[3] / "docs" / "migrating.md").read_text("utf-8")
    block = guide.split("## From JAX")[1].split("```py\n")[1].split("```")[0]
    start = "import sys, tensorbroker as tb\nclient = tb.connect(sys.argv[1], namespace=sys.argv[2])\n"
    done = run_script(f"{start}{block}print(params['dense']['kernel'].dtype)", shared_broker.address, namespace)
    assert done.stdout == "bfloat16\n"


def batch_of(tensordict, count=2):
    fields = {"obs": torch.ones(count, 3), "next": {"reward": torch.arange(count)}, "mission": "go"}
    return tensordict.TensorDict(fields, [count])


def test_a_tensordict_is_a_value(as_value, tensordict):
    whole, single, empty = as_value([batch_of(tensordict), batch_of(tensordict)[1], tensordict.TensorDict()])
    assert (type(whole), whole["next"]["reward"].tolist(), whole["mission"], empty) == (dict, [0, 1], "go", {})
    assert (single["next"]["reward"].item(), single["mission"]) == (1, "go")


def test_a_tensordict_is_a_batch_and_so_are_a_lazy_stack_and_a_tensorclass(as_batches, tensordict):
    @tensordict.tensorclass
    class Steps:
        obs: torch.Tensor
        next: tensordict.TensorDict
        mission: str

    other = batch_of(tensordict)[0].set("mission", "stop")
    lazy = tensordict.lazy_stack([batch_of(tensordict)[1], other])
    data = as_batches(batch_of(tensordict), lazy, Steps.from_tensordict(batch_of(tensordict)))
    assert data["next"]["reward"].tolist() == [0, 1, 1, 0, 0, 1]
    assert data["mission"] == ["go", "go", "go", "stop", "go", "go"]


def test_a_tensordict_is_a_step_an_update_and_an_observation(client, tensordict):
    batch = batch_of(tensordict)
    replay = client.replay("t", capacity=8, like=batch[0])
    replay.stream().add(batch[1])
    replay.stream(num_envs=2).add(batch)
    replay.update(next(replay.scan(2)).ids, batch.select("next").apply(lambda each: each + 5))
    assert next(replay.scan(8)).data["next"]["reward"].tolist() == [5, 6, 1]
    flags = torch.zeros(2, 1, dtype=torch.bool)
    steps = tb.NStep(n=1, num_envs=2).add(batch, [0, 1], torch.ones(2, 1), batch, flags, flags, batch.exclude("obs"))
    assert list(steps["obs"]["mission"]) == list(steps["mission"]) == ["go", "go"]


def test_tensordicts_are_stacked_and_a_collate_function_may_make_one(client, tensordict):
    queue = client.queue("q", capacity=8)
    for step in batch_of(tensordict, 4):
        queue.put(step, wait=False)
    with queue.batches(2) as batches:
        assert next(batches)["next"]["reward"].tolist() == [0, 1]
    collate = lambda items: torch.stack([tensordict.TensorDict(item) for item in items])  # noqa: E731
    with queue.batches(2, collate=collate, device="meta") as batches:
        batch = next(batches)
    assert (batch.batch_size, batch["next", "reward"].device.type) == ((2,), "meta")


@pytest.mark.parametrize(("other", "cause"), [({"a": [1, 2]}, "differ in 'a'"), ({"a": [1], "b": 1}, "differ in 'b'")])
def test_a_lazy_stack_whose_parts_differ_is_refused(client, tensordict, other, cause):
    lazy = tensordict.lazy_stack([tensordict.TensorDict({"a": [1]}), tensordict.TensorDict(other)])
    with pytest.raises(tb.Invalid, match=f"{cause}; send each part by itself"):
        client.store()["k"] = lazy
    client.store()["k"] = lazy[1]


@pytest.mark.parametrize("published", ["module", "tensordict", "params"])
@pytest.mark.parametrize("loaded", ["module", "tensordict", "params"])
def test_a_modules_tensordict_stands_for_it_as_weights(client, tensordict, published, loaded):
    def seen_as(kind, module):
        return module if kind == "module" else tensordict.from_module(module, as_module=kind == "params", lock=True)

    source, target = (torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()) for _ in range(2))
    client.weights("w").publish(seen_as(published, source))
    subscriber, view = client.weights("w").subscribe(), seen_as(loaded, target)
    assert (subscriber.load_into(view, wait=True), subscriber.load_into(view)) == (1, None)
    assert all(map(torch.equal, source.parameters(), target.parameters()))


def test_a_module_that_holds_its_parameters_as_a_tensordict_loads(client, tensordict):
    source, target = (torch.nn.Module() for _ in range(2))
    for each in source, target:
        each.params = tensordict.from_module(torch.nn.Linear(2, 2), as_module=True)
    client.weights("w").publish(source)
    client.weights("w").subscribe().load_into(target, wait=True)
    assert all(map(torch.equal, source.parameters(), target.parameters()))


def test_a_lazy_stack_is_no_target(client, tensordict):
    client.weights("w").publish({"a": np.ones((2, 1), np.float32)})
    lazy = tensordict.lazy_stack([tensordict.TensorDict({"a": torch.zeros(1)}) for _ in range(2)])
    with pytest.raises(tb.Invalid, match=r"contiguous\(\)"):
        client.weights("w").subscribe().load_into(lazy, wait=True)
    assert client.weights("w").subscribe().load_into(lazy.contiguous(), wait=True) == 1


@pytest.mark.parametrize("options", ["", "thread=False", remedy := "thread=False, queue=False"])
def test_gevents_threads_are_refused_and_the_remedy_works(options):
    pytest.importorskip("gevent")
    script = f"""
        from gevent import monkey
        monkey.patch_all({options})
        import gevent, numpy as np, tensorbroker as tb

        def work(number):
            client.replay("t", capacity=8, frames={{"x": 2}}).insert({{"x": np.ones((1, 100, 100))}})
            with client.replay("t").batches(32) as batches:
                for _ in range(20):
                    next(batches)
            client.queue(str(number), capacity=1).put(number, wait=False)
            return client.queue(str(number)).pop()

        try:
            with tb.serve() as broker, tb.connect(broker.address) as client:
                print([each.get() for each in [gevent.spawn(work, number) for number in (1, 2, 3)]])
        except tb.Invalid as error:
            print(error)
    """
    done = run_script(script)
    assert ("[1, 2, 3]" if options == remedy else f"patch_all({remedy})") in done.stdout and not done.stderr
