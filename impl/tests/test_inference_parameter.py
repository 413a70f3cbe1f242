"""InferenceParameter: the values that the original got wrong, and its own interface."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn

from tensorlaws_impl import CORE_PARAM, STR_TO_DTYPE, InferenceParameter, MetaTensor

CORE = [[1.0, 2.0], [3.0, 4.0]]


def make(scale=0.25):
    aux = {"scale": torch.tensor([scale]), "idx": torch.tensor([1, 0])}
    return InferenceParameter.initialize(torch.tensor(CORE), **aux)


@pytest.fixture
def p():
    return make()


def aux_of(parameter):
    return {name: tensor.tolist() for name, tensor in parameter.aux_attrs.items()}


AUX = {"scale": [0.25], "idx": [1, 0]}


def layer_of(weight):
    layer = nn.Linear(2, 2, bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "move",
    [
        lambda p: p.to("meta"),
        lambda p: p.to(device="meta"),
        lambda p: p.to(torch.device("meta"), torch.half),
        lambda p: p.to(torch.empty(0, device="meta")),
        lambda p: p.type_as(torch.empty(0, device="meta")),
        lambda p: layer_of(p).to("meta").weight,
        lambda p: layer_of(p).to_empty(device="meta").weight,
    ],
)
def test_a_move_takes_everything_and_leaves_the_source(p, move):
    moved = move(p)
    assert moved.is_meta and moved.scale.is_meta and moved.idx.is_meta
    assert (p.tolist(), aux_of(p)) == (CORE, AUX)


def test_a_cast_is_of_the_core_alone(p):
    cast = p.to("cpu", torch.int8)
    assert (cast.dtype, cast.scale.dtype, aux_of(cast)) == (torch.int8, torch.float32, AUX)


def test_computing_gives_plain_tensors(p):
    results = [p + 1, F.linear(torch.ones(1, 2), p), p[0], p.T]
    assert {type(result) for result in results} == {torch.Tensor}
    assert [result.tolist() for result in results[:2]] == [[[2, 3], [4, 5]], [[3, 7]]]


@pytest.mark.parametrize(
    "call", [lambda p: p.half(), torch.clone, torch.detach, nn.Parameter, InferenceParameter]
)
def test_aux_is_kept(p, call):
    assert (type(call(p)), aux_of(call(p))) == (InferenceParameter, AUX)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p)), reloaded, torch.clone]
)
def test_copies_are_whole_and_independent(p, duplicate):
    twin = duplicate(p)
    p.zero_()
    p.scale.zero_()
    assert (type(twin), twin.tolist(), aux_of(twin)) == (InferenceParameter, CORE, AUX)


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_brings_the_scale(p, assign):
    target = layer_of(make(scale=8.0))
    target.load_state_dict(layer_of(p).state_dict(), assign=assign)
    assert aux_of(target.weight) == AUX


def test_a_source_that_lacks_an_aux_changes_nothing(p):
    source = InferenceParameter.initialize(torch.zeros(2, 2), scale=torch.ones(1))
    with pytest.raises(ValueError, match=r"lacks the aux \['idx'\]"):
        p.copy_(source)
    assert (p.tolist(), aux_of(p)) == (CORE, AUX)


def test_a_plain_source_changes_the_core_alone(p):
    p.copy_(torch.zeros(2, 2))
    assert (p.tolist(), aux_of(p)) == ([[0, 0], [0, 0]], AUX)


def test_attributes_and_aux_attrs_are_one(p):
    p.scale = scale = torch.ones(1)
    p.aux_attrs["zero"] = zero = torch.zeros(1)
    del p.idx
    assert p.aux_attrs["scale"] is scale and p.zero is zero
    assert list(p.aux_attrs) == ["scale", "zero"]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda t: InferenceParameter.initialize(3), "must be a tensor, not int"),
        (lambda t: InferenceParameter.initialize(t, scale=0.5), "scale must be a tensor"),
        (lambda t: InferenceParameter.initialize(t, shape=t), "shape already exists"),
        (lambda t: InferenceParameter.initialize_raw(scale=t), CORE_PARAM),
        (lambda t: InferenceParameter(MetaTensor(t)), "must hold its own data"),
        (lambda t: setattr(make(), "scale", None), "scale must be a tensor"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(2))


def test_initialize_raw_shares_the_core():
    core = torch.ones(2)
    made = InferenceParameter.initialize_raw(**{CORE_PARAM: core, "scale": torch.ones(1)})
    assert (made.data_ptr(), list(made.aux_attrs)) == (core.data_ptr(), ["scale"])


def test_subclasses_keep_their_class():
    class Sub(InferenceParameter):
        pass

    made = Sub.initialize(torch.ones(2))
    assert {type(each) for each in (made, made.half(), copy.deepcopy(made))} == {Sub}


def test_no_aux():
    assert InferenceParameter(torch.ones(2)).aux_attrs == {}


def test_every_dtype_has_a_name():
    dtypes = [value for value in vars(torch).values() if isinstance(value, torch.dtype)]
    assert [STR_TO_DTYPE[str(dtype)] for dtype in dtypes] == dtypes


def test_safetensors_never_drops_an_aux_tensor(p, tmp_path):
    model, file = nn.Linear(2, 2), tmp_path / "model.safetensors"
    model.weight = nn.Parameter(p)
    with pytest.raises(NotImplementedError, match="would lose the aux tensor 'scale'"):
        safetensors.torch.save_model(model, file)
    with pytest.raises(NotImplementedError, match="would lose the aux tensor 'idx'"):
        safetensors.torch.save({"weight": p, "weight.scale": p.scale})
    assert not file.exists()
    aux = {f"weight.{name}": tensor for name, tensor in p.aux_attrs.items()}
    safetensors.torch.save_file(model.state_dict() | aux, file)
    assert safetensors.torch.load_file(file)["weight.scale"].tolist() == [0.25]


def test_a_copy_of_lists_carries_the_aux(p):
    torch._foreach_copy_([p], [make(0.5)])
    assert aux_of(p)["scale"] == [0.5]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_carries_the_aux(p, tmp_path):
    dcp.save({"weight": make(0.5)}, checkpoint_id=tmp_path)
    dcp.load({"weight": p.detach()}, checkpoint_id=tmp_path)
    assert aux_of(p)["scale"] == [0.5]


def test_a_compiled_function_takes_two_of_them():
    torch.compiler.reset()
    add = torch.compile(lambda a, b: a + b, backend="aot_eager", fullgraph=True)
    a, b = (InferenceParameter(torch.full((2,), value, requires_grad=True)) for value in (1.0, 2.0))
    assert add(a, b).tolist() == [3, 3]
    add(a, b).sum().backward()
    assert b.grad.tolist() == [1, 1]
