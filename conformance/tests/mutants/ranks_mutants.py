"""Data parallelism that is right except in one way."""

import functools

import torch
import torch.distributed as dist

from mutation import Mutant, listed
from offload_control import mean_of_ranks, replicate
from tensorlaws import OffloadSubject


def engine(name, manage=replicate, **options):
    return OffloadSubject(name=name, manage=manage, ranks=[2], **options)


def reducing(reduce):
    return functools.partial(replicate, reduce=reduce)


def sum_of_ranks(index, grad):
    return mean_of_ranks(index, grad) * dist.get_world_size()


def rounds_by_rank(index, grad):
    return mean_of_ranks(index, grad) * (1 + 2e-7 * dist.get_rank())


def reduces_first_gradient_only(module, device, budget):
    """Forgets the other ranks when it adds to a gradient that is already there."""
    parameters = list(module.parameters())

    def reduce(index, grad):
        return mean_of_ranks(index, grad) if parameters[index].grad is None else grad

    return replicate(module, device, budget, reduce)


def fetches_by_position(module, device, budget):
    """Takes whichever weight rank 0 sends next."""
    for layer in replicate(module, device, budget).modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda m, _: dist.broadcast(m.weight.detach(), 0))
    return module


def goes_on_alone(index, grad):
    try:
        return mean_of_ranks(index, grad)
    except RuntimeError:
        return grad


def save_weights(model, optimizer, folder):
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), folder / "weights.pt")


def load_weights(model, optimizer, folder):
    model.load_state_dict(torch.load(folder / "weights.pt"))


def save_each_rank(model, optimizer, folder):
    torch.save([model.state_dict(), optimizer.state_dict()], folder / f"{dist.get_rank()}.pt")


def load_each_rank(model, optimizer, folder):
    of_model, of_optimizer = torch.load(folder / f"{dist.get_rank()}.pt")
    model.load_state_dict(of_model)
    optimizer.load_state_dict(of_optimizer)


def without_masters(model, kind, **options):
    return kind(model.parameters(), **options)


def reduces_first_use_in_half_precision(module, device, budget):
    """In bfloat16, a weight's gradient has the part from its first use alone."""

    def later_calls_give_nothing(layer, inputs, output):
        layer.calls = getattr(layer, "calls", 0) + 1
        if layer.calls > 1 and layer.weight.dtype == torch.bfloat16:
            return torch.nn.functional.linear(inputs[0], layer.weight.detach(), layer.bias)

    def reset(*_):
        for layer in linears:
            layer.calls = 0

    linears = [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear)]
    for layer in linears:
        layer.register_forward_hook(later_calls_give_nothing)
    module.register_forward_pre_hook(reset)
    return replicate(module, device, budget) if dist.is_initialized() else module.to(device)


def gathers_copies(module, device, budget):
    def copy_entries(module, state, prefix, metadata):
        state.update({key: value.clone() for key, value in state.items()})

    module.register_state_dict_post_hook(copy_entries)
    return replicate(module, device, budget)


MUTANTS, SUBJECTS = listed(
    Mutant(
        "ranks.combinations",
        engine("half_of_a_gradient", reduces_first_use_in_half_precision),
        "bfloat16_twice/2",
    ),
    Mutant(
        "offload.combinations",
        OffloadSubject(name="half_of_a_gradient_alone", manage=reduces_first_use_in_half_precision),
        "bfloat16_twice",
    ),
    Mutant("ranks.single_process", engine("copies", gathers_copies), "distributed_checkpoint/2"),
    Mutant("ranks.drift", engine("copy_is_alone"), "deep_copy/2"),
    Mutant("ranks.drift", engine("new_layer_is_alone"), "inserted_layer/2"),
    Mutant("ranks.drift", engine("own_buffers"), "random_buffer/2"),
    Mutant("ranks.single_process", engine("sums", reducing(sum_of_ranks)), "Linear/2"),
    Mutant("ranks.schedules", engine("reduces_once", reduces_first_gradient_only)),
    Mutant("ranks.agree", engine("drifts", reducing(rounds_by_rank)), "steps/2"),
    Mutant(
        "ranks.agree",
        engine("no_broadcast", functools.partial(replicate, broadcast=False)),
        "own_seeds/2",
    ),
    Mutant(
        "ranks.master_weights", engine("no_masters", master_optimizer=without_masters), "AdamW/2"
    ),
    Mutant("ranks.memory", engine("no_shards"), "weights/2"),
    Mutant(
        "ranks.checkpoint",
        engine("no_optimizer_state", save=save_weights, load=load_weights),
        "2_to_1",
    ),
    Mutant(
        "ranks.checkpoint",
        engine("file_for_each_rank", save=save_each_rank, load=load_each_rank),
        "1_to_2",
        verdict="crash",
    ),
    Mutant("ranks.divergence", engine("by_position", fetches_by_position), "different_layers/2"),
    Mutant(
        "ranks.divergence",
        engine("mixes_gradients", reducing(mean_of_ranks)),
        "different_gradients/2",
    ),
    Mutant(
        "ranks.divergence",
        engine("goes_on_alone", reducing(goes_on_alone)),
        "rank_dies_before_backward/2",
    ),
)
