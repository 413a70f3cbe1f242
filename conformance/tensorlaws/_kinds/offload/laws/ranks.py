"""Training on several ranks, each of which has its own rows of every batch."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from tensorlaws._core.case import Case
from tensorlaws._kinds.offload.cases import Scenario, on_each_size, scenarios_in
from tensorlaws._kinds.offload.catalog import ROW_BY_ROW
from tensorlaws._kinds.offload.helpers import state, weights
from tensorlaws._kinds.offload.laws import (
    access,
    backward,
    isolation,
    recovery,
    state_dict,
    updates,
)
from tensorlaws._kinds.offload.laws.layers import of_layer
from tensorlaws._kinds.offload.models import Layer, Net, linear, tied
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law

# Programs of other laws that yield nothing that depends on which rows a rank has.
_BORROWED = (
    (
        scenarios_in(backward.__name__, "training"),
        "two_backward_passes two_forward_passes output_fed_back retain_graph "
        "inference_before_backward output_changed_in_place output_not_used freeze_later "
        "thaw_later frozen_under_checkpoint frozen_under_reentrant_checkpoint module_hooks "
        "bfloat16_weights tied_far_apart",
    ),
    (
        scenarios_in(updates.__name__, "training"),
        "clip_norm clip_value zero_grad gradient_kept assign_gradient update_by_hand "
        "step_in_backward scheduler parameter_groups group_added_later foreach fused grad_scaler",
    ),
    (
        scenarios_in(state_dict.__name__, "state_dict"),
        "load_changed load_from_another load_part load_wrong_shape tied_weights "
        "held_while_running after_step keep_best resume averaged_in_place "
        "distributed_checkpoint",
    ),
    (
        scenarios_in(access.__name__, "access"),
        "view_outlives_eviction view_sees_write write_through_view init write_setitem write_data "
        "copy_between_parameters view_sees_step penalty_in_loss tensor_hook",
    ),
    (
        scenarios_in(recovery.__name__),
        "bad_input op_raises error_in_forward error_while_accumulating error_in_backward",
    ),
    (scenarios_in(isolation.__name__), "two_models one_model_dropped two_models_in_one_graph"),
)

# Collectives are slow, so the quick profile keeps to what is hard to split or to reduce.
_QUICK = """
own_inputs Linear Embedding tied frozen unused odd_sizes scalar transposed float64 buffer
reentrant_checkpoint AdamW stock_AdamW two_backward_passes two_forward_passes thaw_later
frozen_under_checkpoint clip_norm assign_gradient load_part resume write_through_view init
penalty_in_loss error_in_backward two_models_in_one_graph step_in_backward averaged_in_place
distributed_checkpoint
"""


@law("ranks.single_process", kind="offload", on_ranks=True)
def single_process(trial: EngineTrial) -> Iterator[Case]:
    """Every rank gets the outputs, gradients and weights of one process on the whole batch."""
    scenarios = [Scenario("own_inputs", own_inputs)]
    scenarios += [of_layer(trial, op, source) for op, source in ROW_BY_ROW.items()]
    scenarios += updates.of_optimizers(trial, implementations=not trial.is_quick)
    for written, names in _BORROWED:
        by_op = {each.op: each for each in written}
        scenarios += [by_op[name] for name in names.split()]
    quick = _QUICK.split()
    return on_each_size(trial, [s for s in scenarios if s.op in quick or not trial.is_quick])


def own_inputs(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    with torch.no_grad():
        yield model(subject.randn(subject.ranks, 4, 32)[subject.rank])


@law("ranks.checkpoint", kind="offload", on_ranks=True, promise="state_dict")
def resumes(trial: EngineTrial) -> Iterator[Case]:
    """Training resumes from a checkpoint at any world size, 1 included, with the same results."""
    for saved_on, loaded_on in itertools.product([1, *trial.adapter._several], repeat=2):
        if (saved_on, loaded_on) != (1, 1):
            case = Scenario("checkpoints", loads, needs=("training",)).case(loaded_on)
            earlier = Case(program=saves, ranks=saved_on)
            yield replace(case, op=f"{saved_on}_to_{loaded_on}", earlier=earlier)


def _awkward_net() -> Net:
    """Tied, frozen and odd-sized parameters, and a buffer that changes."""
    counter = Layer(lambda self, x: x + self.b.add_(0.1), b=nn.Buffer(torch.zeros(32)))
    twins = Layer(lambda self, x: self.both[1](self.both[0](x)), both=tied(linear(), linear()))
    frozen = linear().requires_grad_(False)
    return Net(counter, twins, frozen, nn.Linear(32, 1), nn.Linear(1, 32), depth=3)


def saves(subject: Engine) -> Steps:
    model = subject.manage(_awkward_net())
    optimizer = subject.adam_for(model)
    subject.train(model, optimizer, steps=2)
    subject.save(model, optimizer, subject.folder)
    subject.train(model, optimizer)  # saving changes nothing
    yield weights(model)


def loads(subject: Engine) -> Steps:
    model = subject.manage(_awkward_net())
    optimizer = subject.adam_for(model)
    subject.load(model, optimizer, subject.folder)
    yield state(model)
    subject.train(model, optimizer, steps=2)  # with the optimizer's state
    yield weights(model)
