"""Each kind of hook, added before and after the engine takes the model."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from tensorlaws._core.case import Case
from tensorlaws._core.findings import NotExercised
from tensorlaws._kinds.offload.cases import Scenario, scenario, scenarios_in, under_budgets
from tensorlaws._kinds.offload.catalog import Expression, Statement
from tensorlaws._kinds.offload.helpers import layers, net_in
from tensorlaws._kinds.offload.models import Net, linear
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law

# Each adds ``note`` as a hook of the module ``m``, and names the promises that calling it needs.
_HOOKS = {
    "forward_pre": ("m.register_forward_pre_hook(note)", ()),
    "forward_pre_first": ("m.register_forward_pre_hook(note, prepend=True, with_kwargs=True)", ()),
    "forward": ("m.register_forward_hook(note)", ()),
    "forward_always": ("m.register_forward_hook(note, always_call=True)", ()),
    "backward_pre": ("m.register_full_backward_pre_hook(note)", ("training",)),
    "backward": ("m.register_full_backward_hook(note)", ("training",)),
    "state_dict": ("m.register_state_dict_post_hook(note)", ("state_dict",)),
    "load_state_dict": ("m.register_load_state_dict_post_hook(note)", ("state_dict",)),
}
# These are added to a parameter, which plain torch too may replace as it moves a module.
_OF_PARAMETERS = {
    "gradient": "m.weight.register_hook(note)",
    "accumulated": "m.weight.register_post_accumulate_grad_hook(note)",
}
_PASSES = {
    (): "with torch.no_grad():\n    model(x)",
    ("training",): "model(x.requires_grad_()).sum().backward()",
    (
        "state_dict",
    ): "model.load_state_dict(model.state_dict())\nwith torch.no_grad():\n    model(x)",
}


@law("offload.hooks", kind="offload")
def hooks(trial: EngineTrial) -> Iterator[Case]:
    """A user's hook runs once a pass, and never after it is removed."""
    scenarios = [
        Scenario(op, on_modules, _inputs(source, needs), needs, cause="a hook on a module")
        for op, (source, needs) in _HOOKS.items()
    ]
    scenarios += [
        Scenario(op, on_a_parameter, _inputs(source, ("training",)), ("training", "access"))
        for op, source in _OF_PARAMETERS.items()
    ]
    return under_budgets(trial, [*scenarios, *scenarios_in(__name__)])


def _inputs(hook: str, needs: tuple[str, ...]) -> dict[str, Expression]:
    return {
        "add": Expression(hook, ("m", "note")),
        "one_pass": Statement(_PASSES[needs], ("model", "x")),
    }


def on_modules(subject: Engine, add: Any, one_pass: Any) -> Steps:
    calls: Counter[str] = Counter()

    def hook(m: nn.Module, name: str) -> Any:
        def note(*_: Any) -> None:
            calls[name] += 1

        return add(m, note)

    module = Net(linear())
    added = [
        hook(module.layers[0], "early hook of a layer"),
        hook(module, "early hook of the root"),
    ]
    model = subject.manage(module)
    if net_in(model) is not module:
        raise NotExercised("the engine works on a copy of the module")
    added += [hook(layers(model)[0], "hook of a layer"), hook(net_in(model), "hook of the root")]
    calls.clear()
    for number in range(4):
        x = subject.batch()
        one_pass(model, x)
        while added and number == 2:
            added.pop().remove()
    yield dict(calls)


def on_a_parameter(subject: Engine, add: Any, one_pass: Any) -> Steps:
    module = Net(linear())
    add(module.layers[0], lambda _: None).remove()  # this leaves an empty table of hooks behind
    model, calls = subject.manage(module), []
    m, note = layers(model)[0], lambda _: calls.append("call")
    added = add(m, note)
    for number in range(4):
        x = subject.batch()
        one_pass(model, x)
        if number == 2:
            added.remove()
    yield len(calls)


@scenario("training")
def optimizer_step(subject: Engine) -> Steps:
    model, calls = subject.manage(Net(linear())), []
    optimizer = subject.optimizer_for(model, lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    subject.train(model, optimizer, steps=2)
    yield calls
