"""The reference components as subjects, adapted through their public names alone."""

import os
import weakref
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

import tensorlaws_impl
from tensorlaws import OffloadSubject, RecorderSubject, StateSubject, TensorSubject
from tensorlaws_impl import (
    BufferStore,
    ChunkFetcher,
    HookParam,
    InferenceParameter,
    InputStorage,
    MetaTensor,
    MetaTensorMode,
    StatefulTensor,
)

input_storage = RecorderSubject(name="input_storage", make=InputStorage)

meta_tensor = TensorSubject(name="meta_tensor", wrap=MetaTensor, unwrap=None)


def _on_fake_cuda(plain: torch.Tensor) -> MetaTensor:
    return MetaTensor(plain, fake_device="cuda")


meta_tensor_cuda = TensorSubject(
    name="meta_tensor_cuda",
    wrap=_on_fake_cuda,
    unwrap=None,
    lift=_on_fake_cuda,
    context=lambda: MetaTensorMode("cuda"),  # for `torch.ones(3, device=x.device)`
)


def _with_aux(plain: torch.Tensor) -> InferenceParameter:
    scale, idx = torch.rand(2).to(plain.device), torch.randperm(3).to(plain.device)
    return InferenceParameter.initialize(plain, scale=scale, idx=idx)


inference_parameter = TensorSubject(
    name="inference_parameter",
    wrap=_with_aux,
    unwrap=lambda parameter: parameter.as_subclass(torch.Tensor),
    state=lambda parameter: parameter.aux_attrs,
)

stateful_tensor = StateSubject(name="stateful_tensor", make=StatefulTensor)


def _budget_for(plain: torch.Tensor) -> int:
    """It must hold the tensor, its gradient, and what an op such as addbmm_ makes of a tiny one."""
    return max(1024, 64 * (max(plain.untyped_storage().nbytes(), plain.nbytes) // 16 + 1))


def _evicted(plain: torch.Tensor) -> HookParam:
    """A HookParam that takes turns on the device with a ballast as large as the budget."""
    if plain.is_meta:  # there are no bytes to move
        return HookParam(plain, plain.requires_grad)
    store = BufferStore(plain.device, budget=_budget_for(plain))
    param = HookParam(plain, plain.requires_grad)
    ballast = HookParam(plain.new_zeros(store.budget, dtype=torch.uint8), requires_grad=False)
    HookParam.attach_fetcher(ChunkFetcher(store), store)
    try:
        param.clone(), ballast[0].item()  # each stays with the fetcher that it is first used under
    finally:
        HookParam.release_fetcher()
    _ballasts[param] = ballast
    return param


def _after_eviction(tensor: torch.Tensor) -> torch.Tensor:
    if tensor in _ballasts:
        _ballasts[tensor].max()
    return tensor.detach().clone()


_ballasts = WeakIdKeyDictionary()

hook_param = TensorSubject(
    name="hook_param",
    wrap=_evicted,
    unwrap=_after_eviction,
    accepts=lambda plain: plain.layout == torch.strided,
)


def _in_own_storage(plain: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, offset and lazy bits, of which `deepcopy` resolves the last."""
    made = torch.empty(0, dtype=plain.dtype, device=plain.device)
    made.set_(plain.untyped_storage().clone(), plain.storage_offset(), plain.shape, plain.stride())
    made = made.conj() if plain.is_conj() else made
    return torch.ops.aten._neg_view(made) if plain.is_neg() else made


def _offloaded(plain: torch.Tensor) -> torch.Tensor:
    """A parameter of a model that `offload` manages, beside a ballast that evicts it."""
    if plain.is_meta:  # there are no bytes to move
        return HookParam(plain, plain.requires_grad)
    budget = _budget_for(plain)
    model = nn.Module()
    # Memory that the caller still holds would stay shared, and never be evicted.
    model.param = nn.Parameter(_in_own_storage(plain), plain.requires_grad)
    if (length := plain.untyped_storage().nbytes() // plain.itemsize) > plain.numel():
        # Alone in its storage, the parameter would lose its gaps, as in a move to a device.
        model.whole = nn.Buffer(model.param.detach().as_strided([length], [1], 0))
    model.ballast = nn.Buffer(plain.new_zeros(budget, dtype=torch.uint8))
    tensorlaws_impl.offload(model, plain.device, budget)
    _ballasts[model.param] = model.ballast
    return model.param


offloaded_param = TensorSubject(
    name="offloaded_param",
    wrap=_offloaded,
    unwrap=_after_eviction,
    accepts=lambda plain: plain.layout == torch.strided,
)

_handles = weakref.WeakKeyDictionary[nn.Module, Any]()


def _manage(
    module: nn.Module, device: torch.device, budget: int, path: Any = None, group: Any = None
) -> nn.Module:
    _handles[module] = tensorlaws_impl.offload(module, device, budget, group=group, weights=path)
    return module


def _optimizer(model: nn.Module, kind: Any, **options: Any) -> Any:
    return _handles[model].optimizer(kind, **options)


def _master_optimizer(model: nn.Module, kind: Any, **options: Any) -> Any:
    return _handles[model].optimizer(kind, master_dtype=torch.float32, **options)


offload = OffloadSubject(
    name="offload",
    manage=_manage,
    manage_files=_manage,
    optimizer=_optimizer,
    master_optimizer=_master_optimizer,
)


def _manage_without_fast_paths(*arguments: Any) -> nn.Module:
    with mock.patch.dict(os.environ, TENSORLAWS_FAST_PATHS="0"):
        return _manage(*arguments)


offload_general = OffloadSubject(
    name="offload_general",
    manage=_manage_without_fast_paths,
    manage_files=_manage_without_fast_paths,
    optimizer=_optimizer,
    master_optimizer=_master_optimizer,
)

sharded = OffloadSubject(
    name="sharded",
    manage=lambda module, device, budget: _manage(module, device, budget, group=dist.group.WORLD),
    optimizer=_optimizer,
    master_optimizer=_master_optimizer,
    ranks=[2, 3],
)
