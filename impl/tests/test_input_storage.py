"""InputStorage: the values that the original got wrong, and what no recorder law covers."""

import copy
import gc
import logging
import pickle
import queue
import weakref
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from functools import reduce

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tensorlaws_impl import (
    InferenceParameter,
    InputStorage,
    MetaTensor,
    MetaTensorMode,
    TensorMetadata,
    offload,
)

Pair = namedtuple("Pair", "first second")


@dataclass
class Batch:
    ids: torch.Tensor


@dataclass
class Output(OrderedDict):
    """Both a dataclass and a mapping, as the outputs of Hugging Face models are."""

    logits: torch.Tensor = None

    def __post_init__(self):
        if self.logits is not None:
            self["logits"] = self.logits


def recorded(inputs, **keep):
    storage = InputStorage(**(keep or {"keep_all_input_tensors": True}))
    storage.put(inputs)
    return storage


def rt(inputs, **keep):
    return recorded(inputs, **keep).get()


def test_expanded():
    got = rt(torch.arange(3)[:, None].expand(3, 2))
    assert (got.tolist(), got.stride()) == ([[0, 0], [1, 1], [2, 2]], (1, 0))


@pytest.mark.parametrize("keep, values", [(True, [[5, 7], [9, 11]]), (False, [[1, 1], [1, 1]])])
def test_sliced(keep, values):
    got = rt(torch.arange(12.0).view(3, 4)[1:, 1::2], keep_all_input_tensors=keep)
    assert (got.tolist(), got.stride(), got.storage_offset()) == (values, (4, 2), 5)


def test_a_recording_is_a_snapshot():
    x = torch.arange(3)
    storage = recorded(x)
    x.zero_()
    assert storage.get().tolist() == [0, 1, 2]


def test_sharing():
    x = torch.arange(3)
    a, b, tail = rt((x, x, x[1:]))
    tail.fill_(9)
    assert a is b
    assert (a.tolist(), x.tolist()) == ([0, 9, 9], [0, 1, 2])


def test_a_small_slice_does_not_keep_its_base():
    base = torch.zeros(2_000_000)
    alive = weakref.ref(base.untyped_storage())
    storage = recorded(base[10:12])
    del base
    gc.collect()
    assert alive() is None
    assert storage.metadata()[0].real_data.untyped_storage().nbytes() == 8


class NoMemory(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            raise torch.OutOfMemoryError("no memory")
        return op(*args, **(kwargs or {}))


def test_a_failed_copy_raises_and_loses_nothing():
    storage, other = recorded(torch.arange(3)), torch.zeros(2)
    for call in (storage.get, lambda: storage.put(other)):
        with NoMemory(), pytest.raises(torch.OutOfMemoryError):
            call()
    assert storage.get().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "pack, unpack",
    [
        (lambda x: Pair(x, 1), lambda got: got.first),
        (lambda x: OrderedDict(a=x), lambda got: got["a"]),
        (Output, lambda got: got.logits if got.logits is got["logits"] else None),
        (Batch, lambda got: got.ids),
        (lambda x: deque([x]), lambda got: got[0]),
    ],
    ids=["namedtuple", "OrderedDict", "model output", "dataclass", "deque"],
)
def test_containers(pack, unpack):
    x = torch.arange(3)
    storage = recorded(pack(x))
    x.zero_()
    got = storage.get()
    assert type(got) is type(pack(x))
    assert unpack(got).tolist() == [0, 1, 2]


def test_metadata():
    x = torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last)
    fields = ((2, 3, 4, 5), torch.float32, x.device, (60, 1, 15, 3), 0, False, torch.strided)
    storage = recorded(x, keep_all_input_tensors=False)
    assert storage.metadata() == [TensorMetadata(*fields, torch.channels_last, None)]


def test_real_data_has_each_views_values():
    x = torch.arange(8.0) * (1 + 2j)
    views = [x[1:], x[:-1].conj(), x[::2].expand(2, 4), x.imag[2:], x.clone()[::3], x[3:3]]
    for metadata, view in zip(recorded(views).metadata(), views, strict=True):
        assert torch.equal(metadata.real_data, view)


def test_kept_integers_fit_an_embedding():
    ids = rt(torch.zeros(3, dtype=torch.long), keep_int_input_tensors=True)
    assert ids.tolist() == [0, 0, 0]
    assert torch.nn.Embedding(1, 2)(ids).shape == (3, 2)


def test_sparse():
    got = rt((3 * torch.eye(2)).to_sparse(), keep_all_input_tensors=False)
    assert (got.layout, got.to_dense().tolist()) == (torch.sparse_coo, [[1, 0], [0, 1]])


def test_nested_is_refused():
    rows = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    with pytest.raises(NotImplementedError, match="nested"):
        recorded(rows)


def test_a_list_that_holds_itself():
    inputs = [torch.arange(3)]
    inputs.append(inputs)
    got = rt(inputs)
    assert got[1] is got and got is not inputs


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), torch.arange(3))


def test_nesting_within_the_limit():
    assert reduce(lambda outer, _: outer[0], range(200), rt(nested(200))).tolist() == [0, 1, 2]


def test_nesting_beyond_the_limit():
    with pytest.raises(ValueError, match=r"nested too deeply.*recursion limit"):
        recorded(nested(50_000))


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


@pytest.mark.parametrize("bottom", [torch.ones(1), None], ids=["tensor", "no tensor"])
def test_deeply_nested_objects_are_refused_after_one_look_at_each(bottom, monkeypatch):
    depth, looked_at, referents = 50_000, [], gc.get_referents
    inputs = reduce(lambda inner, _: Box(inner=inner), range(depth), bottom)
    monkeypatch.setattr(gc, "get_referents", lambda obj: looked_at.append(0) or referents(obj))
    with pytest.raises(ValueError, match="nested too deeply"):
        recorded(inputs)
    assert len(looked_at) <= 2 * depth  # each object, and its dict


class DeepCopier(Box):
    """Its copy takes some stack, so that deep nesting runs out of stack there and not in pickle."""

    def __copy__(self, calls=30):
        return next(map(self.__copy__, [calls - 1])) if calls else DeepCopier(**vars(self))


def test_what_lies_past_the_limit_is_never_kept_by_reference():
    inputs = reduce(lambda inner, _: DeepCopier(inner=inner), range(50_000), None)
    with pytest.raises(ValueError, match="nested too deeply"):
        recorded(inputs)


def test_an_object_that_the_call_fills_is_replayed_empty():
    cache = Box(layers=[Box(keys=None)], seen=0)
    storage = recorded({"cache": cache})
    for used in (cache, storage.get()["cache"]):
        used.layers[0].keys, used.seen = torch.ones(2), 2
        used.layers.append(Box(keys=torch.ones(2)))
    got = storage.get()["cache"]
    assert ([vars(layer) for layer in got.layers], got.seen) == ([{"keys": None}], 0)


def test_an_empty_dynamic_cache_is_replayed_empty():
    cache = pytest.importorskip("transformers").DynamicCache()
    storage = recorded({"past_key_values": cache})
    cache.update(torch.ones(1, 1, 3, 2), torch.ones(1, 1, 3, 2), 0)
    assert (cache.get_seq_length(), storage.get()["past_key_values"].get_seq_length()) == (3, 0)


class Closing(Box):
    def __del__(self):
        pass


class Unpicklable(Box):
    def __getstate__(self):
        raise RuntimeError("this object stays in its process")


class Forwarding(Box):
    def __getattr__(self, name):
        return getattr(self.inner, name)  # recurses on a copy that has no fields yet


@pytest.mark.parametrize(
    "obj",
    [
        object(),
        Box(),
        Box(tokens=queue.Queue()),
        logging.getLogger("inputs"),
        torch.ops.aten.add.Tensor,
        Closing(handle=3),
        Unpicklable(size=3),
        Forwarding(inner=Box()),
    ],
    ids=lambda obj: type(obj).__name__,
)
def test_markers_resources_and_what_cannot_be_copied_are_kept_by_reference(obj):
    assert rt([obj, torch.ones(1)])[0] is obj


def test_a_freed_storage_is_refused_and_left_alone():
    x = torch.ones(4)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="shrunk to 0"):
        recorded(x)
    assert rt(x, keep_all_input_tensors=False).tolist() == [1, 1, 1, 1]
    assert x.untyped_storage().nbytes() == 0


def test_a_tensor_with_no_memory_is_refused():
    with pytest.raises(RuntimeError, match="invalid python storage"):
        recorded(torch._efficientzerotensor(2))


def test_subclasses_come_back_whole():
    scaled = InferenceParameter.initialize(torch.arange(2.0), scale=torch.tensor(0.25))
    fake = MetaTensor(torch.ones(4)[1:], "cuda")
    parameter, scaled, fake = rt([torch.nn.Parameter(torch.zeros(1)), scaled, fake])
    assert type(parameter) is torch.nn.Parameter and parameter.requires_grad
    assert (scaled.tolist(), scaled.aux_attrs["scale"].item()) == ([0, 1], 0.25)
    assert (type(fake), str(fake.device), fake.storage_offset()) == (MetaTensor, "cuda:0", 1)


def test_values_survive_inside_meta_tensor_mode():
    x = torch.arange(3.0)
    with MetaTensorMode():
        got = rt(x)
    assert got.tolist() == [0, 1, 2]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_duplicate_replays_alike_and_is_independent(duplicate):
    x = torch.arange(4)
    storage = recorded(Pair(x, x[1::2]), keep_int_input_tensors=True)
    twin = duplicate(storage)
    storage.clear()
    whole, odd = twin.get()
    odd.zero_()
    assert whole.tolist() == [0, 0, 2, 0]
    assert not duplicate(storage).has_data()


def test_attributes_of_a_plain_tensor_come_back():
    x, storage = torch.ones(2), InputStorage()
    x.lengths = [1, 1]
    storage.put(x)
    assert type(storage.get()) is torch.Tensor and storage.get().lengths == [1, 1]


@pytest.mark.lanes("cpu", "sim", "cuda")
def test_offloaded_tensors_come_back_plain(device):
    model, storage = torch.nn.Linear(3, 2), InputStorage(keep_all_input_tensors=True)
    bias = InferenceParameter.initialize(torch.ones(2), scale=torch.tensor(0.5))
    model.bias, want = torch.nn.Parameter(bias), model.weight.tolist()
    handle = offload(model, device, 4096)
    fetched = handle.stats.bytes_fetched
    storage.put([model.weight, model.weight.detach()[1], model.bias])
    assert handle.stats.bytes_fetched == fetched
    with torch.no_grad():
        model.weight.zero_()

    weight, row, bias = pickle.loads(pickle.dumps(storage)).get()
    assert [type(each) for each in (weight, row)] == [torch.nn.Parameter, torch.Tensor]
    assert weight.tolist() == want and weight.requires_grad and weight.device == model.weight.device
    assert type(bias) is InferenceParameter and bias.scale.item() == 0.5
    row.zero_()
    assert weight[1].tolist() == [0, 0, 0]
