"""Engines with one fault each, of the kinds that real ones have had.

A hook that is a closure would be a second fault, as its model could not be copied or pickled.
"""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from mutation import Mutant, listed
from tensorlaws import OffloadSubject

INFERENCE_ONLY = dict.fromkeys(["training", "access", "state_dict"], "it swaps parameters")


def engine(change, name=None, **options):
    """Plain torch, but for what ``change`` does to the module."""

    def manage(module, device, budget):
        change(module.to(device))
        return module

    return OffloadSubject(name=name or change.__name__, manage=manage, **options)


def of_class(kind):
    """Plain torch, with parameters of another class."""

    def change(module):
        for p in module.parameters():
            if type(p) is nn.Parameter:
                p.__class__ = kind

    return engine(change, kind.__name__)


def owners(module):
    return [layer for layer in module.modules() if list(layer.parameters(recurse=False))]


class NoFetchForTranspose(nn.Parameter):
    T = property(lambda self: self.t() * 0)


class NoFetchForReflected(nn.Parameter):
    def __rsub__(self, other):
        return other - self * 0


class OnceInEachOp(nn.Parameter):
    def __matmul__(self, other):
        distinct = list({id(p): p for p in (self, other)}.values())
        return torch.matmul(distinct[0], distinct[1])


class BareSplit(nn.Parameter):
    def split(self, *args):
        parts = super().split(*args)
        return parts[0] if len(parts) == 1 else parts


class IgnoresHooks(nn.Parameter):
    def register_hook(self, hook):
        return super().register_hook(lambda grad: None)


class IgnoresFreezing(nn.Parameter):
    def requires_grad_(self, requires_grad=True):
        return self


class LosesWritesToResults(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = nn.Parameter.__torch_function__(func, types, args, kwargs or {})
        if func is F.linear:
            result.add_ = lambda other: result
        return result


def views_outlive_chunks(module):
    class Lender(nn.Parameter):
        def __getitem__(self, index):
            view = self.detach()[index].clone()
            module.register_forward_hook(lambda *_: (view.zero_(), None)[1])  # the next tenant
            return view

    for p in module.parameters():
        if type(p) is nn.Parameter:
            p.__class__ = Lender


def fetch_own(layer, inputs):
    for p, home in layer.homes:
        p.data = home


def release_own(layer, *_):
    for p, _ in layer.homes:
        p.data = p.new_zeros(()).expand_as(p)


def fetches_on_module_calls(module):
    for layer in owners(module):
        layer.homes = [(p, p.data) for p in layer.parameters(False) if type(p) is nn.Parameter]
        layer.register_forward_pre_hook(fetch_own, prepend=True)
        layer.register_forward_hook(release_own)
    for layer in owners(module):
        release_own(layer)


def cuts_ties(module):
    seen = set()
    for layer in owners(module):
        for name, p in list(layer.named_parameters(recurse=False)):
            if id(p) in seen:
                setattr(layer, name, nn.Parameter(p.detach().clone()))
            seen.add(id(p))


def is_small(tensor):
    """A copy of these alone is too little memory to be a second fault."""
    return tensor.numel() <= 2048


def evict_and_fetch(module, inputs):
    for p, home in module.homes:
        p.data.copy_(home)


def never_writes_back(module):
    module.homes = [(p, p.detach().clone()) for p in filter(is_small, module.parameters())]
    module.register_forward_pre_hook(evict_and_fetch)


def take_a_chunk(in_use, layer, inputs):
    if len(in_use) > 5:
        raise RuntimeError("every chunk is in use")
    in_use.append(layer)


def give_a_chunk_back(in_use, layer, *_):
    in_use.remove(layer)


def stays_in_compute(module):
    in_use = []
    for layer in owners(module):
        layer.register_forward_pre_hook(functools.partial(take_a_chunk, in_use))
        layer.register_forward_hook(functools.partial(give_a_chunk_back, in_use))


def release_frozen_in_backward(module, inputs, output):
    def release(grad):
        for p in module.parameters():
            if not p.requires_grad:
                p.data.zero_()

    if output.requires_grad:
        output.register_hook(release)


def releases_frozen_early(module):
    module.register_forward_hook(release_frozen_in_backward)


def trained(module):
    return [p for p in module.parameters() if p.requires_grad]


def overwrites_gradients(module):
    for p in trained(module):
        p.register_hook(lambda grad, p=p: setattr(p, "grad", None))


def zeros_for_unused(module):
    def fill(_):
        for p in module.parameters():
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad

    for first in trained(module)[:1]:
        first.register_post_accumulate_grad_hook(fill)


def one_global_buffer(module, buffers={}):  # noqa: B006 (the fault)
    for name, p in module.named_parameters():
        buffer = buffers.setdefault((name, p.shape, p.dtype), torch.empty_like(p))
        p.data = buffer.copy_(p.detach())


def put_first_weights(module, state, *_):
    state.update(module.first)


def saves_stale_weights(module):
    module.first = {k: v.clone() for k, v in module.state_dict().items() if is_small(v)}
    module.register_state_dict_post_hook(put_first_weights)


def zero_grad_in_inference(module, inputs):
    if not torch.is_grad_enabled():
        module.zero_grad()


def drops_gradients_on_inference(module):
    module.register_forward_pre_hook(zero_grad_in_inference)


def keeps_a_second_copy(module):
    module.spare = [p.detach().clone() for p in module.parameters()]


def streaming(name, waits=True, holds=True, always_releases=True, pins_each=False):
    """Copies each Linear's weights on a side stream, for the time of its forward."""

    def manage(module, device, budget):
        streams = torch.get_device_module(device)
        side = streams.Stream()
        for layer in owners(module):
            for key, buffer in layer.named_buffers(recurse=False):
                setattr(layer, key, buffer.to(device))
            homes = dict(layer.named_parameters(recurse=False))
            for key, p in homes.items():
                homes[key] = p.detach().pin_memory() if pins_each else p.detach()
                delattr(layer, key)

            def fetch(layer, inputs, homes=homes):
                for key, home in homes.items():
                    with streams.stream(side):
                        weight = torch.empty_like(home, device=device)
                        weight.copy_(home if pins_each else home.pin_memory(), non_blocking=True)
                    if waits:
                        streams.current_stream().wait_stream(side)
                    setattr(layer, key, weight)

            def release(layer, *_, homes=homes):
                if holds:  # the memory must not be reused while the layer's kernels read it
                    side.wait_stream(streams.current_stream())
                for key in homes:
                    delattr(layer, key)

            layer.register_forward_pre_hook(fetch)
            layer.register_forward_hook(release, always_call=always_releases)
        return module

    return OffloadSubject(name=name, manage=manage, waives=INFERENCE_ONLY)


def resident(module):
    """Offloads nothing."""


def frees_on_out_of_memory(module, device, budget):
    """Makes room by dropping a weight that it never fetches again."""
    forward = module.to(device).forward

    def retrying(x):
        try:
            return forward(x)
        except torch.OutOfMemoryError:
            next(module.parameters()).data.zero_()
            raise

    module.forward = retrying
    return module


MUTANTS, SUBJECTS = listed(
    Mutant("offload.expressions", of_class(NoFetchForTranspose), "transpose"),
    Mutant("offload.expressions", of_class(NoFetchForReflected), "rsub"),
    Mutant("offload.expressions", of_class(OnceInEachOp), "twice", verdict="crash"),
    Mutant("offload.expressions", of_class(LosesWritesToResults), "result_in_place"),
    Mutant(
        "offload.layers",
        engine(fetches_on_module_calls, waives=INFERENCE_ONLY),
        "MultiheadAttention",
    ),
    Mutant("offload.layers", engine(cuts_ties), "tied"),
    Mutant("offload.layers", engine(zeros_for_unused), "unused"),
    Mutant("offload.access", engine(views_outlive_chunks), "view_outlives_eviction"),
    Mutant("offload.access", of_class(BareSplit), "structured_results"),
    Mutant("offload.access", of_class(IgnoresHooks), "tensor_hook"),
    Mutant("offload.access", engine(never_writes_back, name="loses_init"), "init"),
    Mutant("offload.updates", engine(never_writes_back, name="loses_steps"), "stock_SGD"),
    Mutant("offload.state_dict", engine(never_writes_back, name="loses_loads"), "load_changed"),
    Mutant("offload.state_dict", engine(saves_stale_weights), "after_step"),
    Mutant("offload.backward", of_class(IgnoresFreezing), "freeze_later"),
    Mutant("offload.backward", engine(releases_frozen_early), "frozen_under_checkpoint"),
    Mutant("offload.backward", engine(overwrites_gradients), "two_backward_passes"),
    Mutant("offload.isolation", engine(one_global_buffer), "two_models"),
    Mutant("offload.recovery", engine(stays_in_compute), "op_raises", verdict="crash"),
    Mutant(
        "offload.recovery",
        OffloadSubject(name="frees_a_weight", manage=frees_on_out_of_memory),
        "out_of_memory_in_inference",
        "sim",
    ),
    Mutant("offload.schedules", engine(drops_gradients_on_inference), "without_failures"),
    Mutant("offload.host_memory", engine(keeps_a_second_copy), "weights"),
    Mutant("offload.host_memory", streaming("pins_each", pins_each=True), "weights", "sim"),
    Mutant("offload.budget", engine(resident), "inference", "sim"),
    Mutant("offload.budget", streaming("leaks", always_releases=False), "after_errors", "sim"),
    Mutant("offload.races", streaming("does_not_wait", waits=False), "steady_inference", "sim"),
    Mutant("offload.races", streaming("reuses_early", holds=False), "steady_inference", "sim"),
)
