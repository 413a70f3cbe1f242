"""Parameters read and written between the model's calls."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from tensorlaws._core.case import Case
from tensorlaws._core.findings import NotExercised
from tensorlaws._kinds.offload.cases import Scenario, scenario, scenarios_in, under_budgets
from tensorlaws._kinds.offload.catalog import EXPRESSIONS, Expression
from tensorlaws._kinds.offload.helpers import gradients, layers, loss
from tensorlaws._kinds.offload.laws.layers import of_expression
from tensorlaws._kinds.offload.models import BUDGET, Layer, Net, linear, stack, tokens
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law


@law("offload.access", kind="offload", promise="access")
def access(trial: EngineTrial) -> Iterator[Case]:
    """Parameters and their views can be read and written outside the model's forward."""
    program = used_outside if "training" in trial.adapter.waives else trained_outside
    expressions = [
        Scenario(
            op,
            program,
            {"expression": Expression(text, ("p", "x"))},
            builds_on=[of_expression(trial, op)],
        )
        for op, text in EXPRESSIONS.items()
    ]
    return under_budgets(trial, [*scenarios_in(__name__, "access"), *expressions])


def used_outside(subject: Engine, expression: Any) -> Steps:
    model = subject.manage(Net(nn.Linear(32, 32, bias=False)))
    p, x = layers(model)[0].weight, subject.batch()
    subject.infer(model)
    y = expression(p, x)
    yield subject.infer(model)
    yield y


def trained_outside(subject: Engine, expression: Any) -> Steps:
    model = subject.manage(Net(nn.Linear(32, 32, bias=False)))
    p, x = layers(model)[0].weight, subject.batch()
    subject.infer(model)
    y = expression(p, x)
    yield subject.infer(model)
    yield y
    loss(model(y)).backward()
    yield p.grad


def description(subject: Engine) -> Steps:
    wide = Layer(lambda self, x: self.norm(x.double()).float(), norm=nn.LayerNorm(32).double())
    model = subject.manage(Net(linear().requires_grad_(False), wide))
    subject.infer(model)
    for p in layers(model).parameters():
        yield isinstance(p, nn.Parameter), p.is_leaf, p.requires_grad
        yield p.shape, p.stride(), p.dtype, p.numel()


def view_outlives_eviction(subject: Engine) -> Steps:
    model = subject.manage(
        Net(Layer(lambda self, x: x + self.emb(tokens(x)).sum(1), emb=nn.Embedding(8, 32)))
    )
    row = layers(model)[0].emb.weight[2]
    subject.infer(model)
    yield row


def view_layout(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    p = layers(model)[0].weight
    for view in (p.T, p[1:, 2], p[3:9:2, 4:], p.view(4, 256)[1], p[0].expand(3, 32)):
        yield view.shape, view.stride(), view.storage_offset() - p.storage_offset()
        subject.infer(model)
        yield view


def view_sees_write(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    p = layers(model)[0].weight.detach()
    column = p[:, 3]
    subject.infer(model)
    p.mul_(2)
    subject.infer(model)
    yield column


def write_through_view(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    rows = layers(model)[0].weight.detach()[1::2]
    subject.infer(model)
    rows.fill_(0.25)
    yield subject.infer(model), subject.infer(model)


def copy_is_independent(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    p = layers(model)[0].weight.detach()
    clone = p.clone()
    p.zero_()
    subject.infer(model)
    yield clone
    clone.add_(1)
    yield subject.infer(model)


def structured_results(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    p = layers(model)[0].weight
    subject.infer(model)
    yield p.split(32)
    yield p.max(0).values, p.max(0).indices, p.sort(1).values


def python_values(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    bias = layers(model)[0].bias
    subject.infer(model)
    yield bias.tolist()
    yield bias.detach().cpu().numpy().tolist()
    yield float(bias[3].detach()), bool(bias[3] > 0), torch.equal(bias, bias)


def printing(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    bias = layers(model)[0].bias
    nn.init.constant_(bias, 0.375)
    subject.infer(model)
    yield "0.375" in repr(bias), f"{bias[0]:.2f}"


def init(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.infer(model)
    nn.init.zeros_(layers(model)[0].weight)
    nn.init.constant_(layers(model)[0].bias, 0.5)
    yield subject.infer(model), subject.infer(model)


def reset_parameters(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    layers(model)[0].reset_parameters()
    yield subject.infer(model), subject.infer(model)


def write_setitem(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    p = layers(model)[0].weight
    with torch.no_grad():
        p[0] = 1
        p[p < 0] = 0
    yield subject.infer(model), subject.infer(model)


def write_out(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    with torch.no_grad():
        torch.mul(subject.randn(32, 32), 0.1, out=layers(model)[0].weight)
    yield subject.infer(model), subject.infer(model)


def write_data(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.infer(model)
    layers(model)[0].weight.data.mul_(2)  # no version counter sees this
    yield subject.infer(model), subject.infer(model)


def assign_data(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.infer(model)
    layers(model)[0].weight.data = subject.randn(32, 32) / 4
    yield subject.infer(model), subject.infer(model)


def copy_between_parameters(subject: Engine) -> Steps:
    model = subject.manage(Net(linear(), stack(6), linear()))
    with torch.no_grad():
        layers(model)[2].weight.copy_(layers(model)[0].weight.T)
    yield subject.infer(model), subject.infer(model)


def replace_parameter(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.infer(model)
    layers(model)[0].weight = nn.Parameter(subject.randn(32, 32) / 4)
    yield subject.infer(model), subject.infer(model)


def adapter_added_later(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.infer(model)
    base = layers(model)[0]
    extra = linear().to(base.weight.device)  # as libraries for LoRA choose a device
    layers(model)[0] = Layer(lambda self, x: self.base(x) + self.extra(x), base=base, extra=extra)
    yield subject.infer(model), subject.infer(model)


def vector_of_parameters(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    vector = nn.utils.parameters_to_vector(layers(model).parameters())
    nn.utils.vector_to_parameters(vector * 2, layers(model).parameters())
    yield vector, subject.infer(model), subject.infer(model)


def prune_later(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    prune.l1_unstructured(layers(model)[0], "weight", 0.5)
    yield subject.infer(model)
    prune.remove(layers(model)[0], "weight")
    yield subject.infer(model)


def functional_call(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    others = {name: p.detach() / 2 for name, p in model.named_parameters()}
    yield torch.func.functional_call(model, others, (subject.batch(),))
    yield subject.infer(model)


def move_to_same_device(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    model.to(subject.device).float()
    yield subject.infer(model), subject.infer(model)


@scenario(budget=2 * BUDGET)
def cast_model(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    model.double()
    yield model(subject.batch().double())


def layers_out_of_order(subject: Engine) -> Steps:
    model = subject.manage(Net(*[linear() for _ in range(8)]))
    subject.infer(model), subject.infer(model)
    for index in (7, 0, 3, 3, 6, 1, 5, 2, 4):
        yield layers(model)[index](subject.batch())
    yield subject.infer(model)


@scenario("training")
def view_sees_step(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    row = layers(model)[0].weight.detach()[2]
    subject.train(model, subject.optimizer_for(model, lr=0.5))
    yield row


@scenario("training")
def penalty_in_loss(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    penalty = sum(p.square().sum() for p in model.parameters())
    (loss(model(subject.batch())) + penalty / 100).backward()
    yield gradients(model)


@scenario("training")
def grad_of_parameter(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    yield torch.autograd.grad(loss(model(subject.batch())), layers(model)[0].weight)
    yield gradients(model)


@scenario("training")
def backward_to_parameter(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    loss(model(subject.batch())).backward(inputs=[layers(model)[0].weight])
    yield gradients(model)


@scenario("training")
def tensor_hook(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    hook = layers(model)[0].weight.register_hook(lambda grad: grad * 3)
    loss(model(subject.batch())).backward()
    yield gradients(model)
    hook.remove()
    loss(model(subject.batch())).backward()
    yield gradients(model)


@scenario("training")
def write_before_backward(subject: Engine) -> None:
    model = subject.manage(Net(linear()))
    value = loss(model(subject.batch()))
    layers(model)[0].weight.detach().mul_(2)
    with subject.raises(RuntimeError, model):  # the weight that backward needs is gone
        value.backward()


# A move to another device gives plain torch new buffers too.
@scenario(lanes=["cpu"])
def buffer_kept_from_before(subject: Engine) -> Steps:
    norm = nn.BatchNorm1d(32)
    kept = norm.running_mean
    model = subject.manage(Net(norm))
    if layers(model)[0] is not norm:
        raise NotExercised("the engine works on a copy of the module")
    subject.infer(model), subject.infer(model)
    yield kept
