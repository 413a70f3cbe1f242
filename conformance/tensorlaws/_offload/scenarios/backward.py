"""Backward passes of every kind."""

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tensorlaws._offload.models import (
    BUDGET,
    Layer,
    Net,
    linear,
    shaped,
    stack,
    tied,
)
from tensorlaws._offload.vocabulary import (
    adam_for,
    batch,
    device,
    gradients,
    infer,
    layers,
    loss,
    manage,
    optimizer_for,
    see,
    train,
    weights,
)


def two_backward_passes() -> None:
    model = manage(Net(linear()))
    optimizer = optimizer_for(model, lr=0.1)
    loss(model(batch())).backward()
    loss(model(batch())).backward()
    see(gradients(model))
    optimizer.step()
    see(weights(model))


def two_forward_passes() -> None:
    model = manage(Net(linear()))
    first, second = loss(model(batch())), loss(model(batch()))
    first.backward()
    second.backward()
    see(gradients(model))


def output_fed_back() -> None:
    model = manage(Net(linear()))
    loss(model(model(batch()))).backward()
    see(gradients(model))


def retain_graph() -> None:
    model = manage(Net(linear()))
    value = loss(model(batch()))
    value.backward(retain_graph=True)
    value.backward()
    see(gradients(model))


def inference_before_backward() -> None:
    model = manage(Net(linear()))
    value = loss(model(batch()))
    see(infer(model))
    value.backward()
    see(gradients(model))


def after_inference_mode() -> None:
    model = manage(Net(linear()))
    with torch.inference_mode():
        see(model(batch()))
    train(model, optimizer_for(model, lr=0.1))
    see(weights(model))


def gradient_of_input() -> None:
    model = manage(Net(linear()))
    x = batch().requires_grad_()
    see(torch.autograd.grad(loss(model(x)), x))
    see(gradients(model))


def gradient_penalty() -> None:
    model = manage(Net(linear()))
    x = batch().requires_grad_()
    [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.square().mean().backward()
    see(gradients(model))


def output_changed_in_place() -> None:
    model = manage(
        Net(linear(), nn.ReLU(inplace=True), shaped(nn.Linear(8, 8), 4, 8), nn.SiLU(True))
    )
    loss(model(batch())).backward()
    see(gradients(model))


def branch_not_taken() -> None:
    model = manage(
        Net(
            Layer(
                lambda self, x: self.ways[len(x) % 2](x), ways=nn.ModuleList([linear(), linear()])
            )
        )
    )
    optimizer = adam_for(model)
    for rows in (2, 2, 3, 2):
        train(model, optimizer, rows=rows)
        see(gradients(model))
    see(weights(model))


def output_not_used() -> None:
    model = manage(Net(Layer(lambda self, x: (self.dropped(x), x)[1], dropped=linear())))
    loss(model(batch())).backward()
    see(gradients(model))


def freeze_later() -> None:
    model = manage(Net(linear()))
    optimizer = optimizer_for(model, lr=0.1)
    train(model, optimizer)
    layers(model)[0].weight.requires_grad_(False)
    train(model, optimizer)
    see(gradients(model))
    see(weights(model))


def thaw_later() -> None:
    model = manage(Net(linear().requires_grad_(False)))
    optimizer = optimizer_for(model, lr=0.1)
    train(model, optimizer)
    layers(model).requires_grad_(True)
    train(model, optimizer)
    see(gradients(model))
    see(weights(model))


def frozen_under_checkpoint() -> None:
    inner = nn.Sequential(stack(6).requires_grad_(False), linear())
    model = manage(
        Net(Layer(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=inner))
    )
    train(model, optimizer_for(model, lr=0.1), steps=2)
    see(gradients(model))


def frozen_under_reentrant_checkpoint() -> None:
    inner = nn.Sequential(stack(6).requires_grad_(False), linear())
    model = manage(
        Net(Layer(lambda self, x: checkpoint(self.inner, x, use_reentrant=True), inner=inner))
    )
    train(model, optimizer_for(model, lr=0.1), steps=2)
    see(gradients(model))


def checkpoint_of_model() -> None:
    model = manage(Net(linear(), nn.Dropout(0.25)))
    loss(checkpoint(model, batch(), use_reentrant=False)).backward()
    see(gradients(model))


def saved_tensor_hooks() -> None:
    model = manage(Net(linear()))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.cpu(), lambda t: t.to(device())):
        value = loss(model(batch()))
    value.backward()
    see(gradients(model))


def module_hooks() -> None:
    layer = linear()
    layer.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
    layer.register_forward_hook(lambda module, inputs, output: output + 1)
    layer.register_full_backward_hook(lambda module, into, out: (into[0] * 3,))
    model = manage(Net(layer))
    loss(model(batch())).backward()
    see(gradients(model))


def autocast() -> None:
    model = manage(Net(linear(), nn.LayerNorm(32)))
    optimizer = optimizer_for(model, lr=0.1)
    for _ in range(2):
        with torch.autocast(device().type, torch.bfloat16):
            output = model(batch())
        loss(output.float()).backward()
        see([output, gradients(model)], tolerance=0.1)
        optimizer.step()


def bfloat16_weights() -> None:
    model = manage(Net(linear()).bfloat16(), budget=BUDGET // 2)
    loss(model(batch().bfloat16())).backward()
    see(gradients(model))


def tied_far_apart() -> None:
    first, last = tied(linear(), linear())
    model = manage(Net(first, stack(6), last))
    see(layers(model)[0].weight is layers(model)[2].weight)
    train(model, optimizer_for(model, lr=0.1), steps=2)
    see(weights(model))


def func_transforms() -> None:
    model = manage(Net(linear()))
    see(torch.func.vmap(model)(batch()))
    see(torch.func.grad(lambda x: loss(model(x)))(batch()))


def forward_mode() -> None:
    model = manage(Net(linear()))
    with forward_ad.dual_level():
        see(forward_ad.unpack_dual(model(forward_ad.make_dual(batch(), batch()))).tangent)
