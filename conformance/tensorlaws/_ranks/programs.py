"""The programs of the rank laws: mostly those of one process that also suit a shared batch."""

from tensorlaws._offload import catalog, templates
from tensorlaws._offload.program import Program, programs_in
from tensorlaws._offload.scenarios import access, backward, isolation, recovery, saving, updates
from tensorlaws._settings import Profile
from tensorlaws._subjects.offload import OffloadSubject

# The layers of the quick profile: those whose parameters are hard to split or to reduce.
_QUICK_LAYERS = (
    *("Linear", "LayerNorm", "Embedding", "MultiheadAttention", "called_twice", "tied", "frozen"),
    *("unused", "odd_sizes", "scalar", "empty", "transposed", "float64", "integer", "buffer"),
    *("checkpoint", "reentrant_checkpoint"),
)

# Scenarios that see nothing that depends on which rows a rank has, with their laws' promises.
_SCENARIOS = (
    (
        backward,
        ("training",),
        "two_backward_passes two_forward_passes retain_graph inference_before_backward "
        "output_not_used freeze_later thaw_later frozen_under_checkpoint",
    ),
    (updates, ("training",), "clip_norm clip_value zero_grad assign_gradient update_by_hand"),
    (saving, ("state_dict",), "load_changed load_part tied_weights keep_best resume"),
    (access, ("access",), "view_outlives_eviction write_through_view init penalty_in_loss"),
    (recovery, (), "bad_input error_in_forward error_in_backward"),
    (isolation, (), "two_models two_models_in_one_graph"),
)

_OWN_INPUTS = """
model = manage(Net(linear()))
with torch.no_grad():
    see(model(randn(ranks(), 4, 32)[rank()]))
"""


def data_parallel(subject: OffloadSubject, profile: Profile) -> list[Program]:
    layers = _QUICK_LAYERS if profile.name == "quick" else catalog.ROW_BY_ROW
    programs = [Program(_OWN_INPUTS, op="own_inputs")]
    programs += [templates.of_layer(subject, name, catalog.LAYERS[name]) for name in layers]
    programs += templates.of_optimizers(subject, ["AdamW", "Adafactor"])
    for module, promises, names in _SCENARIOS:
        written = {program.op: program for program in programs_in(module)}
        programs += [
            Program(written[name].source, promises + written[name].needs, name)
            for name in names.split()
        ]
    return programs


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
