"""`load_into`: a target that is not plain memory is filled rightly, or refused with nothing written."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import tensorbroker as tb
from tests.client.tensors import OnGpu, Wrapper, freed, lazy_device

GRID = torch.arange(1.0, 5).reshape(2, 2)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def load(client):
    def load(source, target):
        weights = client.weights("w")
        weights.publish(source)
        assert weights.subscribe().load_into(target, wait=True)

    return load


def zeros():
    return torch.zeros(2, 2)


def in_inference_mode(make):
    with torch.inference_mode():
        return make()


class Forgetful(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.copy_.default:
            return args[0]
        return super().__torch_dispatch__(function, types, args, kwargs)


UNFILLABLE = {
    "meta": lambda: zeros().to("meta"),
    "sparse": lambda: zeros().to_sparse(),
    "compressed sparse": lambda: zeros().to_sparse_csr(),
    "quantized": lambda: torch.quantize_per_tensor(zeros(), 0.1, 0, torch.qint8),
    "nested": lambda: torch.nested.nested_tensor(list(zeros())),
    "fake": lambda: FakeTensorMode(allow_non_fake_inputs=True).from_tensor(zeros()),
    "uninitialized": nn.UninitializedParameter,
    "freed": lambda: freed(zeros()),
    "zero tensor": lambda: torch._efficientzerotensor((2, 2)),
    "functional": lambda: torch._to_functional_tensor(zeros()),
    "forgetful wrapper": lambda: Forgetful(zeros()),
    "expanded": lambda: torch.zeros(2).expand(2, 2),
    "expanded on a device": lambda: torch.zeros(2).expand(2, 2).as_subclass(OnGpu),
    "windows": lambda: torch.zeros(3).unfold(0, 2, 1),
    "windows on a device": lambda: torch.zeros(3).unfold(0, 2, 1).as_subclass(OnGpu),
    "windows of an array": lambda: as_strided(np.zeros(3, np.float32), (2, 2), (4, 4)),
    "masked array": lambda: np.ma.zeros((2, 2), np.float32),
}


@pytest.mark.parametrize("make", UNFILLABLE.values(), ids=UNFILLABLE)
def test_what_cannot_be_filled_is_refused_by_its_path_before_any_write(load, make):
    target = {"a": torch.zeros(2), "step": 0, "b": make()}
    with pytest.raises(tb.Invalid, match=r"unchanged: (elements of )?'b'"):
        load({"a": torch.ones(2), "step": 1, "b": GRID}, target)
    assert (target["a"].tolist(), target["a"]._version, target["step"]) == ([0, 0], 0, 0)


FILLABLE = {
    "lazy": lambda: zeros().to(lazy_device()),
    "wrapper": lambda: Wrapper(zeros()),
    "subclass": lambda: zeros().as_subclass(type("Tagged", (torch.Tensor,), {})),
    "negated": lambda: torch._neg_view(zeros()),
    "inference": lambda: in_inference_mode(zeros),
    "inference on a device": lambda: in_inference_mode(lambda: zeros().as_subclass(OnGpu)),
    "reversed": lambda: np.zeros((2, 2), np.float32)[::-1, ::-1],
}


@pytest.mark.parametrize("make", FILLABLE.values(), ids=FILLABLE)
def test_what_can_be_filled_is(load, make):
    target = [make(), make()]
    load([GRID, -GRID], target)
    found = [(leaf.inner if isinstance(leaf, Wrapper) else leaf).tolist() for leaf in target]
    assert found == [GRID.tolist(), (-GRID).tolist()]


SHARING = {
    "tied": lambda whole: [whole, whole],
    "transposed": lambda whole: [whole, whole.T],
    "a row": lambda whole: [whole, whole[1]],
    "reversed": lambda whole: [np.asarray(whole)[::-1], whole[0]],
    "an array and its view": lambda whole: [(array := whole.numpy().copy()), array[1]],
    "on a device": lambda whole: [whole.as_subclass(OnGpu), whole.as_subclass(OnGpu)[1]],
}


@pytest.mark.parametrize("share", SHARING.values(), ids=SHARING)
def test_leaves_that_share_memory_take_only_weights_that_agree(load, share):
    target, agreeing = share(zeros()), [np.array(leaf.tolist(), np.float32) for leaf in share(GRID)]
    with pytest.raises(tb.Invalid, match="'0', '1' share memory in the target, but differ in the weights"):
        load([agreeing[0], -agreeing[1]], target)
    assert not target[0].any()
    load(agreeing, target)
    assert [leaf.tolist() for leaf in target] == [leaf.tolist() for leaf in agreeing]


def test_interleaved_leaves_and_an_expanded_one_that_can_hold_its_weights_are_filled(load):
    whole, expanded = zeros(), torch.zeros(2).expand(3, 2)
    load([GRID[:, 0], GRID[:, 1], GRID[0].expand(3, 2)], [whole[:, 0], whole[:, 1], expanded])
    assert (whole.tolist(), expanded.tolist()) == (GRID.tolist(), [[1, 2]] * 3)


class Counted(nn.Linear):
    """Has extra state, of which it refuses a negative count."""

    def __init__(self, count=0):
        super().__init__(2, 2)
        self.count, self.scale = count, torch.tensor(float(count))

    def get_extra_state(self):
        return {"count": self.count, "scale": self.scale.clone()}

    def set_extra_state(self, state):
        self.scale = state["scale"]
        if state["count"] < 0:
            raise KeyError("no such count")
        self.count = state["count"]


def values(*modules):
    tensors = [tensor.tolist() for module in modules for tensor in module.parameters()]
    return tensors + [(module.count, module.scale.item()) for module in modules if isinstance(module, Counted)]


def test_a_module_that_refuses_its_extra_state_leaves_the_whole_target_as_it_was(load):
    target = [nn.Linear(2, 2), Counted(1), Counted(2)]
    before = values(*target)
    with pytest.raises(tb.Invalid, match=r"unchanged: a Counted refused them .*no such count"):
        load([nn.Linear(2, 2), Counted(5), Counted(-1)], target)
    assert values(*target) == before


def test_a_wrapper_is_restored_with_the_module_that_holds_it(load):
    source, target = Counted(-1), Counted()
    source.register_buffer("grid", GRID)
    target.register_buffer("grid", Wrapper(zeros()))
    with pytest.raises(tb.Invalid, match="no such count"):
        load(source, target)
    assert not target.grid.inner.any()


def test_a_module_with_extra_state_that_was_made_in_inference_mode_is_filled_outside_it(load):
    source, target = [nn.Linear(2, 2), Counted(5)], in_inference_mode(lambda: [nn.Linear(2, 2), Counted()])
    load(source, target)
    assert values(*target) == values(*source)


def with_state_hook(change, **options):
    module = nn.Linear(2, 2, **options)
    module._register_state_dict_hook(lambda module, state, prefix, metadata: change(state))
    return module


def halved(state):
    state.update({key: torch.zeros(each.shape).half() if each.is_meta else each.half() for key, each in state.items()})


def test_a_module_whose_hook_makes_copies_is_filled(load):
    source, target = with_state_hook(halved), with_state_hook(halved)
    load(source, target)
    assert values(target) == values(source.half())


def test_a_hook_that_hides_meta_parameters_is_refused(load):
    with pytest.raises(tb.Invalid, match="'weight' is a tensor on meta"):
        load(with_state_hook(halved), with_state_hook(halved, device="meta"))


def test_a_module_that_cannot_load_its_own_state_is_left_as_it_was_to_the_last_bit(load):
    def add_a_key(state):
        halved(state)
        state["added"] = torch.ones(1)

    target = with_state_hook(add_a_key)
    before = values(target)
    with pytest.raises(tb.Invalid, match="added"):
        load(with_state_hook(add_a_key), target)
    assert values(target) == before


def test_a_hook_that_follows_a_load_sees_the_new_weights(load):
    source, target, seen = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2)), []
    target[0].register_load_state_dict_post_hook(lambda module, keys: seen.append(values(module)))
    load(source, target)
    assert seen == [values(source)]


def test_a_hook_that_follows_a_load_does_not_ask_for_the_keys_that_another_drops(load):
    source, target = (with_state_hook(lambda state: state.__delitem__("bias")) for _ in range(2))
    target.register_load_state_dict_post_hook(lambda module, keys: None)
    load(source, target)
    assert torch.equal(target.weight, source.weight)
