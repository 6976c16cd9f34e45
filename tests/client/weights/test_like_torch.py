"""`load_into` takes what `load_state_dict` takes, under any spelling of the keys."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tensorbroker as tb

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def load(client):
    def load(source, target, **options):
        weights = client.weights("w")
        weights.publish(source)
        assert weights.subscribe().load_into(target, wait=True, **options)
        return target

    return load


def same(first, second):
    states = [each.state_dict() for each in (first, second)]
    return all(
        one.dtype == other.dtype and torch.equal(one, other)
        for one, other in zip(*map(dict.values, states), strict=True)
    )


def test_floats_take_the_width_of_the_target_as_in_torch(load):
    dtypes = torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn
    for sent, held in itertools.permutations(dtypes, 2):
        source = torch.randn(3, 5).to(sent)
        target = load([source], [torch.zeros(5, 3).to(held).T])[0]
        assert torch.equal(target.double(), source.to(held).double())


def test_other_numbers_are_converted_unless_they_would_change(load):
    target = load(
        [np.array([1, 200]), torch.tensor([True]), np.array([2.0])],
        [np.zeros(2, np.uint8), torch.zeros(1), torch.tensor([0])],
    )
    assert [each.tolist() for each in target] == [[1, 200], [1], [2]]
    with pytest.raises(tb.Invalid, match=r"'2' is float64 .* 0.5 does not fit int64"):
        load([np.array([7, 7]), torch.tensor([False]), np.array([0.5])], target)
    assert target[0].tolist() == [1, 200]


def test_scalars_and_0d_arrays_stand_for_each_other(load):
    source = {
        "a": 1.5,
        "b": np.float64(2),
        "c": torch.tensor(3.0),
        "d": np.array(4),
        "e": torch.tensor([5.0]),
        "f": True,
    }
    target = {
        "a": torch.zeros(()),
        "b": np.zeros((), np.float32),
        "c": 0.0,
        "d": np.int64(0),
        "e": torch.zeros(()),
        "f": np.zeros((), bool),
    }
    kinds = list(map(type, target.values()))
    assert [float(each) for each in load(source, target).values()] == [1.5, 2, 3, 4, 5, 1]
    assert list(map(type, target.values())) == kinds


def lazy_model(width=2):
    return nn.Sequential(nn.LazyConv1d(width, 1), nn.LazyBatchNorm1d(), nn.Flatten(), nn.Linear(2 * width, 1))


def has_run(model):
    model(torch.randn(5, 3, 2))
    return model


@pytest.mark.parametrize("spell", [lambda model: model, lambda model: nn.DataParallel(model).state_dict()])
def test_a_lazy_module_takes_its_shapes_from_the_weights(load, spell):
    source, target = has_run(lazy_model()), lazy_model()
    parameters = list(target.parameters())
    assert same(source, load({"net": spell(source)}, {"net": target})["net"])
    assert list(map(id, parameters)) == list(map(id, target.parameters()))
    inputs = torch.randn(5, 3, 2)
    assert torch.equal(source(inputs), target(inputs))
    assert same(source, load(source, target))


def test_a_lazy_module_stays_lazy_when_the_rest_does_not_fit(load):
    target = lazy_model()
    with pytest.raises(tb.Invalid, match=r"'3.weight'"):
        load(has_run(lazy_model(4)), target)
    assert target[0].has_uninitialized_params()


class Remembering(nn.Linear):
    def __init__(self, memory):
        super().__init__(2, 2)
        self.memory = memory

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        if isinstance(state, str):
            raise TypeError("no text")
        self.memory = state


@pytest.mark.parametrize(
    "empty", [None, {}, [], (), torch.empty(0), {"seen": None}, {"seen": torch.ones(9), "old": 1}], ids=str
)
def test_extra_state_is_replaced_whatever_it_was(load, empty):
    source, target = (
        nn.Sequential(Remembering({"seen": torch.arange(3), "n": (1, "é")})),
        nn.Sequential(Remembering(empty)),
    )
    load(source, target)
    assert (target[0].memory["seen"].tolist(), target[0].memory["n"], len(target[0].memory)) == ([0, 1, 2], (1, "é"), 2)
    assert torch.equal(source[0].weight, target[0].weight)
    assert load(nn.Sequential(Remembering({})), target)[0].memory == {}


@pytest.mark.parametrize("empty", [{}, {"seen": torch.zeros(1)}], ids=str)
def test_extra_state_comes_whole_under_any_spelling(load, empty):
    source = nn.Sequential(Remembering({"seen": torch.tensor([(1 << 24) + 1]), "history": []}))
    for tree in {"net": {"0": source[0].state_dict()}}, nn.ModuleDict({"net": source}):
        target = load(tree, {"net": nn.Sequential(Remembering(dict(empty)))})["net"][0]
        assert (target.memory["seen"].item(), target.memory["history"]) == ((1 << 24) + 1, [])


def test_extra_state_that_fits_keeps_its_tensors(load):
    held = torch.zeros(2)
    assert load(Remembering([torch.ones(2)]), Remembering([held])).memory[0] is held and held.all()


def test_a_state_may_lack_the_count_of_batches(load):
    state = {key: each + 1 for key, each in nn.BatchNorm1d(1).state_dict().items() if key != "num_batches_tracked"}
    assert load(state, nn.BatchNorm1d(1)).running_mean == 1


def test_a_module_that_refuses_is_put_back_lazy_parts_and_all(load):
    target = nn.Sequential(nn.LazyLinear(2), Remembering({"a": 1}))
    before = target[1].weight.clone()
    with pytest.raises(tb.Invalid, match="no text"):
        load(nn.Sequential(nn.Linear(3, 2), Remembering("text")), target)
    assert (
        target[0].has_uninitialized_params() and target[1].memory == {"a": 1} and torch.equal(target[1].weight, before)
    )


def test_a_module_may_resize_its_buffers_as_it_loads(load):
    source, target = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in range(2))
    source(torch.randn(4, 3))
    assert same(source, load(source, target))


def test_buffers_can_still_grow_after_they_were_published_or_loaded(load):
    source, target = (torch.ao.quantization.default_per_channel_weight_fake_quant() for _ in range(2))
    load(source, target)
    source(torch.randn(4, 3))
    assert same(source, load(source, target)) and len(target.scale) == 4


@pytest.mark.parametrize("strict", [True, False])
def test_a_module_may_rename_keys_as_it_loads(load, strict):
    source = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2)))
    target = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    load(source, nn.DataParallel(target), strict=strict)
    assert torch.equal(source(torch.ones(2)), target(torch.ones(2)))
    with pytest.raises(tb.Invalid, match="unknown"):
        load({**source.state_dict(), "0.unknown": torch.ones(1)}, target)


def test_nested_and_dotted_keys_match(load):
    flat = {"net.0.weight": np.ones(2), "net.1.weight": np.full(2, 2.0)}
    nested = load(flat, {"net": [{"weight": np.zeros(2)}, {"weight": np.zeros(2)}]})
    assert nested["net"][1]["weight"].tolist() == [2, 2]
    assert load(nested, {key: np.zeros(2) for key in flat})["net.1.weight"].tolist() == [2, 2]


class Compiled(nn.Module):
    """It has the keys of `torch.compile`, whose import takes seconds."""

    def __init__(self, module):
        super().__init__()
        self._orig_mod = module


def wrapped(wrappers, inside):
    layer = nn.Linear(2, 2)
    model = layer if inside else nn.Sequential(layer)
    for wrap in wrappers:
        model = wrap(model)
    return nn.Sequential(model) if inside else model


def load_each_way(load, wrappers):
    for order, inside, as_dict in itertools.product(itertools.permutations(wrappers), *[(False, True)] * 2):
        for models in itertools.permutations([wrapped(order, inside), wrapped((), inside)]):
            next(models[0].parameters()).data.normal_()
            load(*(model.state_dict() if as_dict else model for model in models))
            assert same(*models)


def test_wrappers_prefixes_match_in_any_order(load):
    load_each_way(load, [Compiled, checkpoint_wrapper, nn.DataParallel])


@pytest.mark.system
def test_so_do_those_of_the_real_compiler(load, client):
    load_each_way(load, [torch.compile, checkpoint_wrapper, nn.DataParallel])
    client.weights("w").publish(wrapped([torch.compile, checkpoint_wrapper], inside=True))
    assert list(client.weights("w").subscribe().latest().data) == ["0.weight", "0.bias"]


def test_a_published_dict_keeps_its_keys(client):
    client.weights("w").publish(nn.DataParallel(nn.Linear(1, 1)).state_dict())
    assert list(client.weights("w").subscribe().latest().data) == ["module.weight", "module.bias"]


def numbered(*keys):
    return {key: np.array(number) for number, key in enumerate(keys, 1)}


@pytest.mark.parametrize(
    ("sent", "held", "loaded"),
    [
        (["module.w", "w"], ["w", "module.w"], [2, 1]),
        (["module.w", "w", "_orig_mod.w"], ["w"], [2]),
        (["module.module.w", "module.w"], ["module.w", "w"], [1, 2]),
        (["module.w", "w"], ["_orig_mod.module.w", "_orig_mod.module.module.w"], [2, 1]),
    ],
)
def test_a_layer_called_module_is_no_wrapper(load, sent, held, loaded):
    assert list(load(numbered(*sent), numbered(*held), strict=False).values()) == loaded


def test_two_keys_that_match_equally_well_match_nothing(load):
    with pytest.raises(tb.Invalid, match=r"the weights lack 'a.b.w'"):
        load(numbered("a.module.b.w", "a.b._orig_mod.module.w", "c"), numbered("a.b.w", "c"))


def test_without_strict_the_keys_that_both_have_are_loaded(load):
    source, target = Remembering([1]), Remembering([2])
    bias, part = target.bias.clone(), {"weight": source.weight, "other": np.ones(1)}
    with pytest.raises(tb.Invalid, match="lacks 'other'; strict=False"):
        load(part, target)
    load(part, target, strict=False)
    assert (torch.equal(target.weight, source.weight), torch.equal(target.bias, bias), target.memory) == (
        True,
        True,
        [2],
    )
    for wrong, cause in ({"weight": np.ones(3)}, "'weight' is float64"), ({"other": np.ones(1)}, "no key in common"):
        with pytest.raises(tb.Invalid, match=cause):
            load(wrong, target, strict=False)


@pytest.mark.parametrize("push", [True, False])
def test_force_loads_the_newest_again(connect, shm, push):
    weights, target = connect(shm=shm).weights("w"), np.zeros(100_000)
    subscriber = weights.subscribe(push=push)
    assert subscriber.load_into(target, force=True) is None
    weights.publish(np.ones(100_000))
    subscriber.load_into(target, wait=True)
    for wait in False, True:
        target[:] = 5
        assert subscriber.load_into(target) is None
        assert (subscriber.load_into(target, force=True, wait=wait), target.max()) == (1, 1)
