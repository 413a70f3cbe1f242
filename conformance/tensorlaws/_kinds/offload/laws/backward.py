"""Backward passes of every kind."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tensorlaws._core.case import Case
from tensorlaws._core.compare import Within
from tensorlaws._kinds.offload.cases import scenario, scenario_of, scenarios_in, under_budgets
from tensorlaws._kinds.offload.helpers import gradients, layers, loss, weights
from tensorlaws._kinds.offload.laws.layers import later_pass_takes_another_way
from tensorlaws._kinds.offload.models import BUDGET, Layer, Net, linear, shaped, stack, tied, weight
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law


@law("offload.backward", kind="offload", promise="training")
def backward(trial: EngineTrial) -> Iterator[Case]:
    """Accumulated, repeated, partial and recomputed backward passes give the plain gradients."""
    return under_budgets(trial, scenarios_in(__name__, "training"))


def two_backward_passes(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer = subject.optimizer_for(model, lr=0.1)
    loss(model(subject.batch())).backward()
    loss(model(subject.batch())).backward()
    yield gradients(model)
    optimizer.step()
    yield weights(model)


def two_forward_passes(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    first, second = loss(model(subject.batch())), loss(model(subject.batch()))
    first.backward()
    second.backward()
    yield gradients(model)


def output_fed_back(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    loss(model(model(subject.batch()))).backward()
    yield gradients(model)


def retain_graph(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    value = loss(model(subject.batch()))
    value.backward(retain_graph=True)
    value.backward()
    yield gradients(model)


def inference_before_backward(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    value = loss(model(subject.batch()))
    yield subject.infer(model)
    value.backward()
    yield gradients(model)


def after_inference_mode(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    with torch.inference_mode():
        yield model(subject.batch())
    subject.train(model, subject.optimizer_for(model, lr=0.1))
    yield weights(model)


def gradient_of_input(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    x = subject.batch().requires_grad_()
    yield torch.autograd.grad(loss(model(x)), x)
    yield gradients(model)


def gradient_penalty(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    x = subject.batch().requires_grad_()
    [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.square().mean().backward()
    yield gradients(model)


def output_changed_in_place(subject: Engine) -> Steps:
    model = subject.manage(
        Net(linear(), nn.ReLU(inplace=True), shaped(nn.Linear(8, 8), 4, 8), nn.SiLU(True))
    )
    loss(model(subject.batch())).backward()
    yield gradients(model)


@scenario(builds_on=[scenario_of(later_pass_takes_another_way)])
def branch_not_taken(subject: Engine) -> Steps:
    model = subject.manage(
        Net(
            Layer(
                lambda self, x: self.ways[len(x) % 2](x), ways=nn.ModuleList([linear(), linear()])
            )
        )
    )
    optimizer = subject.adam_for(model)
    for rows in (2, 2, 3, 2):
        subject.train(model, optimizer, rows=rows)
        yield gradients(model)
    yield weights(model)


def output_not_used(subject: Engine) -> Steps:
    model = subject.manage(Net(Layer(lambda self, x: (self.dropped(x), x)[1], dropped=linear())))
    loss(model(subject.batch())).backward()
    yield gradients(model)


def freeze_later(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer = subject.optimizer_for(model, lr=0.1)
    subject.train(model, optimizer)
    layers(model)[0].weight.requires_grad_(False)
    subject.train(model, optimizer)
    yield gradients(model)
    yield weights(model)


def thaw_later(subject: Engine) -> Steps:
    model = subject.manage(Net(linear().requires_grad_(False)))
    optimizer = subject.optimizer_for(model, lr=0.1)
    subject.train(model, optimizer)
    layers(model).requires_grad_(True)
    subject.train(model, optimizer)
    yield gradients(model)
    yield weights(model)


def frozen_under_checkpoint(subject: Engine) -> Steps:
    inner = nn.Sequential(stack(6).requires_grad_(False), linear())
    model = subject.manage(
        Net(Layer(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=inner))
    )
    subject.train(model, subject.optimizer_for(model, lr=0.1), steps=2)
    yield gradients(model)


def frozen_under_reentrant_checkpoint(subject: Engine) -> Steps:
    inner = nn.Sequential(stack(6).requires_grad_(False), linear())
    model = subject.manage(
        Net(Layer(lambda self, x: checkpoint(self.inner, x, use_reentrant=True), inner=inner))
    )
    subject.train(model, subject.optimizer_for(model, lr=0.1), steps=2)
    yield gradients(model)


def checkpoint_of_model(subject: Engine) -> Steps:
    model = subject.manage(Net(linear(), nn.Dropout(0.25)))
    loss(checkpoint(model, subject.batch(), use_reentrant=False)).backward()
    yield gradients(model)


def saved_tensor_hooks(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.cpu(), lambda t: t.to(subject.device)
    ):
        value = loss(model(subject.batch()))
    value.backward()
    yield gradients(model)


def module_hooks(subject: Engine) -> Steps:
    layer = linear()
    layer.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
    layer.register_forward_hook(lambda module, inputs, output: output + 1)
    layer.register_full_backward_hook(lambda module, into, out: (into[0] * 3,))
    model = subject.manage(Net(layer))
    loss(model(subject.batch())).backward()
    yield gradients(model)


def autocast(subject: Engine) -> Steps:
    model = subject.manage(Net(linear(), nn.LayerNorm(32)))
    optimizer = subject.optimizer_for(model, lr=0.1)
    for _ in range(2):
        with torch.autocast(subject.device.type, torch.bfloat16):
            output = model(subject.batch())
        loss(output.float()).backward()
        yield Within([output, gradients(model)], 0.1)
        optimizer.step()


@scenario(budget=BUDGET // 2)
def bfloat16_weights(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()).bfloat16())
    loss(model(subject.batch().bfloat16())).backward()
    yield gradients(model)


def tied_far_apart(subject: Engine) -> Steps:
    first, last = tied(linear(), linear())
    model = subject.manage(Net(first, stack(6), last))
    yield layers(model)[0].weight is layers(model)[2].weight
    subject.train(model, subject.optimizer_for(model, lr=0.1), steps=2)
    yield weights(model)


def optimizer_made_after_inference(subject: Engine) -> Steps:
    first, last = tied(linear(), linear())  # so that only the root can own the weight
    model = subject.manage(Net(first, stack(6), last))
    subject.infer(model)
    subject.train(model, subject.optimizer_for(model, lr=0.1))
    yield weights(model)


def func_transforms(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    yield torch.func.vmap(model)(subject.batch())
    yield torch.func.grad(lambda x: loss(model(x)))(subject.batch())


def forward_mode(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    with forward_ad.dual_level():
        yield forward_ad.unpack_dual(
            model(forward_ad.make_dual(subject.batch(), subject.batch()))
        ).tangent


def wider_gradients(subject: Engine) -> Steps:
    before, after = (
        Layer(lambda self, x: x + self.p, p=weight(32, dtype=torch.bfloat16)) for _ in "ab"
    )
    before.p.grad_dtype = torch.float32
    model = subject.manage(Net(before, after))
    layers(model)[1].p.grad_dtype = torch.float32
    for factor in (2**12, 1, -(2**12)):  # in bfloat16, the second is lost beside the first
        subject.generator.manual_seed(0)
        (loss(model(subject.batch())) * factor).backward()
    yield Within([layer.p.grad for layer in layers(model)], 0.02)


@scenario(budget=3 * BUDGET)  # room for the weights, but not for their gradients too
def gradients_from_before(subject: Engine) -> Steps:
    module = Net(linear())
    loss(module(torch.randn(4, 32))).backward()
    model = subject.manage(module)
    loss(model(subject.batch())).backward()
    yield gradients(model)
