"""The programs of the rank laws: mostly those of one process that also suit a shared batch."""

from tensorlaws._core.profile import Profile
from tensorlaws._offload import catalog, templates
from tensorlaws._offload.program import Program, programs_in
from tensorlaws._offload.scenarios import access, backward, isolation, recovery, saving, updates
from tensorlaws._subjects.offload import OffloadSubject

# Scenarios that see nothing that depends on which rows a rank has, with their laws' promises.
_SCENARIOS = (
    (
        backward,
        ("training",),
        "two_backward_passes two_forward_passes output_fed_back retain_graph "
        "inference_before_backward output_changed_in_place output_not_used freeze_later "
        "thaw_later frozen_under_checkpoint frozen_under_reentrant_checkpoint module_hooks "
        "bfloat16_weights tied_far_apart",
    ),
    (
        updates,
        ("training",),
        "clip_norm clip_value zero_grad gradient_kept assign_gradient update_by_hand "
        "step_in_backward scheduler parameter_groups group_added_later foreach fused grad_scaler",
    ),
    (
        saving,
        ("state_dict",),
        "load_changed load_from_another load_part load_wrong_shape tied_weights "
        "held_while_running after_step keep_best resume",
    ),
    (
        access,
        ("access",),
        "view_outlives_eviction view_sees_write write_through_view init write_setitem write_data "
        "copy_between_parameters view_sees_step penalty_in_loss tensor_hook",
    ),
    (
        recovery,
        (),
        "bad_input op_raises error_in_forward error_while_accumulating error_in_backward",
    ),
    (isolation, (), "two_models one_model_dropped two_models_in_one_graph"),
)

# Collectives are slow, so the quick profile keeps to what is hard to split or to reduce.
_QUICK = """
own_inputs Linear Embedding tied frozen unused odd_sizes scalar transposed float64 buffer
reentrant_checkpoint AdamW stock_AdamW two_backward_passes two_forward_passes thaw_later
frozen_under_checkpoint clip_norm assign_gradient load_part resume write_through_view init
penalty_in_loss error_in_backward two_models_in_one_graph
"""

_OWN_INPUTS = """
model = manage(Net(linear()))
with torch.no_grad():
    see(model(randn(ranks(), 4, 32)[rank()]))
"""


def data_parallel(subject: OffloadSubject, profile: Profile) -> list[Program]:
    programs = [Program(_OWN_INPUTS, op="own_inputs")]
    programs += [templates.of_layer(subject, *layer) for layer in catalog.ROW_BY_ROW.items()]
    programs += templates.of_optimizers(subject, templates.OPTIMIZERS)
    for module, promises, names in _SCENARIOS:
        written = {program.op: program for program in programs_in(module)}
        programs += [
            Program(written[name].source, promises + written[name].needs, name)
            for name in names.split()
        ]
    return [p for p in programs if profile.name != "quick" or p.op in _QUICK.split()]


# Tied, frozen and odd-sized parameters, and a buffer that changes.
_MODEL = """
counter = Layer(lambda self, x: x + self.b.add_(0.1), b=nn.Buffer(torch.zeros(32)))
twins = Layer(lambda self, x: self.both[1](self.both[0](x)), both=tied(linear(), linear()))
frozen = linear().requires_grad_(False)
model = manage(Net(counter, twins, frozen, nn.Linear(32, 1), nn.Linear(1, 32), depth=3))
optimizer = adam_for(model)
"""
_SAVE = f"""{_MODEL}\
train(model, optimizer, steps=2)
save(model, optimizer)
train(model, optimizer)  # saving changes nothing
see(weights(model))
"""
_LOAD = f"""{_MODEL}\
load(model, optimizer)
see(state(model))
train(model, optimizer, steps=2)  # with the optimizer's state
see(weights(model))
"""


def checkpoint(saved_on: int, loaded_on: int) -> Program:
    return Program(_LOAD, ("training",), ranks=loaded_on, earlier=Program(_SAVE, ranks=saved_on))
