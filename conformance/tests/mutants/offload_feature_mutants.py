"""Engines with one fault each, where offloading meets another feature."""

import copy
import functools
import types

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from mutants.offload_mutants import engine, of_class, owners
from mutation import Mutant, listed
from offload_control import from_files
from tensorlaws import OffloadSubject
from tensorlaws._kinds.offload.optimizers import WithMasters


def sound(module):
    """The fault is in one of the adapter's options."""


class ForeachKeepsVersion(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__.startswith("_foreach_") and func.__name__.endswith("_"):
            with torch._C.DisableTorchFunctionSubclass():
                args = [[p.data for p in args[0]], *args[1:]]
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})


class KeepsOldParts(nn.Parameter):
    def __getitem__(self, index):
        if (self.requires_grad and torch.is_grad_enabled()) or not isinstance(index, int):
            return super().__getitem__(index)
        return vars(self).setdefault(f"part {index}", super().__getitem__(index).clone())


def adds_hooks_again(module):
    """Swaps each layer's hooks out for its own, and puts them back once too often."""

    def restore(*_):
        for layer in owners(module):
            for hook in set(layer._forward_hooks.values()):
                layer.register_forward_hook(hook)

    module.register_forward_hook(restore)


def skips_hooks_when_compiled(module):
    """Keeps the first weight negated, and makes up for that in a hook."""
    first = owners(module)[0]
    first.weight.data.neg_()
    first.register_forward_hook(lambda _, x, y: y if torch.compiler.is_compiling() else -y)


def compiles_for_each_pass(module):
    module.passes = 0

    def count(module, inputs):
        module.passes += 1  # which the compiler guards on

    module.register_forward_pre_hook(count)


def breaks_the_graph(module):
    owners(module)[1].register_forward_pre_hook(torch.compiler.disable(lambda *_: None))


class CopiesGivenData(nn.Parameter):
    def __setattr__(self, name, value):
        super().__setattr__(name, value.clone() if name in ("data", "grad") else value)


class LendsOneBuffer(nn.Parameter):
    """Each op gets the weight in the one buffer of its shape, which the next op takes over."""

    buffers = {}  # noqa: RUF012

    @property
    def data(self):
        own = self.detach()
        return self.buffers.setdefault(own.shape, own.clone()).copy_(own)

    def untyped_storage(self):
        return self.detach().clone().untyped_storage()


def rebuilds_parameters(module):
    for p in module.parameters():
        vars(p).pop("factor", None)


def dequantizes(module):
    for layer in owners(module):
        if hasattr(getattr(layer, "weight", None), "codes"):
            layer.weight = nn.Parameter(layer.weight.dequantize(), requires_grad=False)


def forgets_root(module):
    for p in module.parameters(recurse=False):
        p.data = torch.zeros_like(p)


def fetches_layers_of_first_pass(module):
    passes, called = [], set()

    def check(layer, inputs, output):
        called.update([layer] * (not passes))
        return output if layer in called else output * 0

    for layer in owners(module):
        layer.register_forward_hook(check)
    module.register_forward_hook(lambda *_: passes.append("ended"))


def replaces_buffers(module):
    for layer in module.modules():
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, buffer.clone())


def narrows_gradients(module):
    for p in module.parameters():
        p.grad_dtype = p.dtype


def drops_earlier_gradients(module):
    module.zero_grad()


def widens_on_host(module):
    module.homes = [p.detach().float() for p in module.parameters()]


class StepsCopies:
    """Steps copies of the weights, and copies back only those that had a gradient."""

    def __init__(self, model, kind, **options):
        self.pairs = [
            (p, nn.Parameter(p.detach().clone(), p.requires_grad)) for p in model.parameters()
        ]
        self.inner = kind([copy for _, copy in self.pairs], **options)
        self.zero_grad = model.zero_grad

    def step(self):
        for p, stepped in self.pairs:
            stepped.grad = p.grad
        self.inner.step()
        for p, stepped in self.pairs:
            if p.grad is not None:
                p.detach().copy_(stepped.detach())


def unlocks_only_at_the_end(model, kind, **options):
    """An optimizer that takes a step in progress for a reason to skip the next."""
    optimizer, in_progress = kind(model.parameters(), **options), []
    step = optimizer.step

    def locked_step():
        if not in_progress:
            in_progress.append(True)
            step()
            in_progress.pop()

    optimizer.step = locked_step
    return optimizer


def steps_after_overflow(model, kind, **options):
    optimizer = kind(model.parameters(), **options)
    # So GradScaler leaves it to this object to skip a step.
    names = {name: getattr(optimizer, name) for name in ("param_groups", "step", "zero_grad")}
    return types.SimpleNamespace(**names, _step_supports_amp_scaling=True)


class ForgetsMasters(WithMasters):
    def load_state_dict(self, saved):
        super().load_state_dict({**saved, "masters": [p.detach() for p in self.model.parameters()]})


def copies_files_to_memory(module, device, budget, path):
    for p in from_files(module, device, budget, path).parameters():
        p.data = p.data.clone()
    return module


def zeros_for_missing_weights(module, device, budget, path):
    try:
        return from_files(module, device, budget, path)
    except ValueError:
        return module.to_empty(device=device)


def maps_whole_file(file, writable):
    with safe_open(file, "pt") as opened:
        return {key: opened.get_tensor(key) for key in opened.offset_keys()}


def last_name_wins(module, device, budget, path):
    state = load_file(path)
    for name, p in module.named_parameters(remove_duplicate=False):
        torch.utils.swap_tensors(p, nn.Parameter(state[name].to(device)))
    return module


def casts_on_the_device(module, device, budget, path):
    """Each layer is read from the file for its call."""

    def run(layer, name, x):
        weight = load_file(path)[f"{name}.weight"].to(device).to(layer.weight.dtype)
        return nn.functional.linear(x, weight)

    for name, layer in module.named_modules():
        if isinstance(layer, nn.Linear):
            layer.forward = functools.partial(run, layer, name)
    return module


def with_files(name, manage_files):
    return engine(sound, name, manage_files=manage_files)


def fetched_for_each_call(name, keeps_casts=False, **options):
    """Runs a copy of each layer on the device, and holds a graph's tensors on the host."""

    def manage(module, device, budget):
        def run(layer, x):
            fetched = copy.copy(layer)
            fetched._parameters = {
                key: p if p is None else p.to(device) for key, p in layer._parameters.items()
            }
            saved = torch.autograd.graph.saved_tensors_hooks(to_host, lambda t: t.to(device))
            with saved:
                return type(layer).forward(fetched, x)

        def to_host(tensor):
            return tensor if keeps_casts and tensor.dtype == torch.bfloat16 else tensor.cpu()

        for layer in owners(module):
            layer.forward = lambda x, layer=layer: run(layer, x)
        return module

    return OffloadSubject(name=name, manage=manage, **options)


UNWATCHED = functools.partial(from_files, watch=False)
MAPPED_WHOLE = functools.partial(from_files, map_file=maps_whole_file)

MUTANTS, SUBJECTS = listed(
    Mutant("offload.files", with_files("reads_new_bytes", UNWATCHED), "overwritten_in_use"),
    Mutant(
        "offload.files", with_files("maps_all", MAPPED_WHOLE), "larger_than_memory", "cpu", "crash"
    ),
    Mutant("offload.files", with_files("last_wins", last_name_wins), "tied_pair_*"),
    Mutant(
        "offload.files", with_files("casts_late", casts_on_the_device), "cast_within_budget", "sim"
    ),
    Mutant(
        "offload.placement",
        fetched_for_each_call("names_the_host"),
        "inputs_follow_a_parameter",
        "sim",
        "crash",
    ),
    Mutant("offload.writes", of_class(ForeachKeepsVersion), "foreach_SGD"),
    Mutant("offload.parts", of_class(KeepsOldParts), "select"),
    Mutant("offload.hooks", engine(adds_hooks_again), "forward"),
    Mutant("offload.compile", engine(skips_hooks_when_compiled), "inference"),
    Mutant("offload.compile_whole", engine(compiles_for_each_pass), "inference"),
    Mutant(
        "offload.compile_whole",
        engine(breaks_the_graph, requires=["inference"]),
        "inference",
        verdict="unsupported",
    ),
    Mutant("offload.compile_whole", engine(sound, "keeps_all_for_the_compiler"), "budget", "sim"),
    Mutant("offload.held_memory", of_class(CopiesGivenData), "given_*"),
    Mutant("offload.held_memory", of_class(LendsOneBuffer), "kept_by_an_op"),
    Mutant(
        "offload.subclasses",
        engine(rebuilds_parameters),
        "parameter_with_attributes",
        verdict="crash",
    ),
    Mutant("offload.subclasses", engine(dequantizes), "quantized_size"),
    Mutant("offload.layers", engine(forgets_root), "root_with_own_weight"),
    Mutant("offload.layers", engine(fetches_layers_of_first_pass), "later_pass_takes_another_way"),
    Mutant("offload.access", engine(replaces_buffers), "buffer_kept_from_before"),
    Mutant("offload.backward", engine(narrows_gradients), "wider_gradients"),
    Mutant("offload.backward", engine(drops_earlier_gradients), "gradients_from_before"),
    Mutant("offload.host_memory", engine(widens_on_host), "weights"),
    Mutant(
        "offload.updates", engine(sound, "steps_copies", optimizer=StepsCopies), "DecaysEveryWeight"
    ),
    Mutant(
        "offload.updates",
        engine(sound, "ignores_scaler", optimizer=steps_after_overflow),
        "grad_scaler_with_clipping",
    ),
    Mutant(
        "offload.interrupts",
        engine(sound, "stays_locked", optimizer=unlocks_only_at_the_end),
        "step",
    ),
    Mutant(
        "offload.master_weights",
        engine(sound, "forgets_masters", master_optimizer=ForgetsMasters),
        "resume",
    ),
    Mutant(
        "offload.files",
        engine(sound, "copies_files", manage_files=copies_files_to_memory),
        "stays_in_files",
    ),
    Mutant(
        "offload.files",
        engine(sound, "fills_gaps", manage_files=zeros_for_missing_weights),
        "missing_shard",
    ),
    Mutant(
        "offload.budget", fetched_for_each_call("keeps_casts", keeps_casts=True), "autocast", "sim"
    ),
    Mutant(
        "offload.budget", fetched_for_each_call("misses_new_weights"), "load_by_assignment", "sim"
    ),
    Mutant(
        "offload.traffic",
        fetched_for_each_call("fetches_whole", requires=["select"]),
        "select",
        "sim",
        "unsupported",
    ),
)
