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
from offload_control import from_files, map_file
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


def restore_hooks(module, *_):
    for layer in owners(module):
        for hook in set(layer._forward_hooks.values()) - {restore_hooks}:
            layer.register_forward_hook(hook)


def adds_hooks_again(module):
    """Swaps each layer's hooks out for its own, and puts them back once too often."""
    module.register_forward_hook(restore_hooks)


def negate_if_compiled(module, inputs, output):
    return -output if torch.compiler.is_compiling() else output


def skips_hooks_when_compiled(module):
    """As if a hook that fetches a weight did not run."""
    module.register_forward_hook(negate_if_compiled)


def count_a_pass(module, inputs):
    module.passes += 1  # which the compiler guards on


def compiles_for_each_pass(module):
    module.passes = 0
    module.register_forward_pre_hook(count_a_pass)


@torch.compiler.disable
def run_eagerly(*_):
    return None


def breaks_the_graph(module):
    for layer in owners(module)[1:2]:
        layer.register_forward_pre_hook(run_eagerly)


class CopiesGivenData(nn.Parameter):
    def __setattr__(self, name, value):
        is_given = name in ("data", "grad") and value is not None
        super().__setattr__(name, value.clone() if is_given else value)


class LendsOneBuffer(nn.Parameter):
    """Each op gets the weight in the one buffer of its shape, which the next op takes over."""

    buffers = {}  # noqa: RUF012

    def lend(self):
        own = self.detach()
        return self.buffers.setdefault((own.shape, own.dtype), own.clone()).copy_(own)

    data = property(lend, torch.Tensor.data.__set__)


class CopiesItsStorage(nn.Parameter):
    def untyped_storage(self):
        return self.detach().clone().untyped_storage()


def rebuilds_parameters(module):
    for p in module.parameters():
        vars(p).pop("factor", None)


def dequantizes(module):
    for layer in owners(module):
        if hasattr(layer._parameters.get("weight"), "codes"):
            layer.weight = nn.Parameter(layer.weight.dequantize(), requires_grad=False)


def forgets_root(module):
    for p in module.parameters(recurse=False):
        p.data = torch.zeros_like(p)


def zero_if_new(passes, layer, inputs, output):
    layer.is_known |= not passes
    return output if layer.is_known else output * 0


def end_a_pass(passes, *_):
    passes.append("ended")


def fetches_layers_of_first_pass(module):
    passes = []
    for layer in owners(module):
        layer.is_known = False
        layer.register_forward_hook(functools.partial(zero_if_new, passes))
    module.register_forward_hook(functools.partial(end_a_pass, passes))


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


def steps_copies(model, kind, **options):
    """As if it stepped copies of the weights, and copied back only those that had a gradient."""
    optimizer, before = kind(model.parameters(), **options), {}

    def remember(*_):
        before.update({p: p.detach().clone() for p in model.parameters() if p.grad is None})

    def undo(*_):
        while before:
            p, old = before.popitem()
            if p.grad is None:
                p.data.copy_(old)

    optimizer.register_step_pre_hook(remember)
    optimizer.register_step_post_hook(undo)
    return optimizer


def unlocks_only_at_the_end(model, kind, **options):
    """An optimizer that takes a step in progress for a reason to skip the next."""
    optimizer, in_progress = kind(model.parameters(), **options), []

    def locked_step(self, closure=None):
        if in_progress:
            return None
        in_progress.append(True)
        value = kind.step(self, closure)
        in_progress.pop()
        return value

    optimizer.step = types.MethodType(locked_step, optimizer)
    return optimizer


def steps_after_overflow(model, kind, **options):
    optimizer = kind(model.parameters(), **options)
    optimizer._step_supports_amp_scaling = True  # so GradScaler leaves it to skip a step
    optimizer.register_step_pre_hook(
        lambda *_: vars(optimizer).update(grad_scale=None, found_inf=None)
    )
    return optimizer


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
    map_file(file, lambda key: False)  # which names a bad file
    with safe_open(file, "pt") as opened:
        return {key: opened.get_tensor(key) for key in opened.offset_keys()}


def last_name_wins(module, device, budget, path):
    named = list(module.named_parameters(remove_duplicate=False))
    last_names = {p: name for name, p in named}
    twins = {name: last_names[p] for name, p in named}

    def map_with_ties(file, writable):
        found = map_file(file, writable)
        return {key: found.get(twins.get(key), value) for key, value in found.items()}

    return from_files(module, device, budget, path, map_file=map_with_ties)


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
    Mutant("offload.held_memory", of_class(CopiesItsStorage), "write_to_storage"),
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
        "offload.updates",
        engine(sound, "steps_copies", optimizer=steps_copies),
        "DecaysEveryWeight",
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
