"""Parameters read and written between the model's calls."""

import torch
from torch import nn
from torch.nn.utils import prune

from tensorlaws._offload.models import (
    BUDGET,
    Layer,
    Net,
    linear,
    stack,
    tokens,
)
from tensorlaws._offload.program import needs
from tensorlaws._offload.vocabulary import (
    batch,
    device,
    gradients,
    infer,
    layers,
    loss,
    manage,
    optimizer_for,
    raises,
    randn,
    see,
    train,
)


def description() -> None:
    model = manage(Net(linear().requires_grad_(False), nn.LayerNorm(32).double()))
    for p in layers(model).parameters():
        see([isinstance(p, nn.Parameter), p.is_leaf, p.requires_grad])
        see([p.shape, p.stride(), p.dtype, p.numel()])


def view_outlives_eviction() -> None:
    model = manage(
        Net(Layer(lambda self, x: x + self.emb(tokens(x)).sum(1), emb=nn.Embedding(8, 32)))
    )
    row = layers(model)[0].emb.weight[2]
    infer(model)
    see(row)


def view_layout() -> None:
    model = manage(Net(linear()))
    p = layers(model)[0].weight
    for view in (p.T, p[1:, 2], p[3:9:2, 4:], p.view(4, 256)[1], p[0].expand(3, 32)):
        see([view.shape, view.stride(), view.storage_offset() - p.storage_offset()])
        infer(model)
        see(view)


def view_sees_write() -> None:
    model = manage(Net(linear()))
    p = layers(model)[0].weight.detach()
    column = p[:, 3]
    infer(model)
    p.mul_(2)
    infer(model)
    see(column)


def write_through_view() -> None:
    model = manage(Net(linear()))
    rows = layers(model)[0].weight.detach()[1::2]
    infer(model)
    rows.fill_(0.25)
    see([infer(model), infer(model)])


def copy_is_independent() -> None:
    model = manage(Net(linear()))
    p = layers(model)[0].weight.detach()
    clone = p.clone()
    p.zero_()
    infer(model)
    see(clone)
    clone.add_(1)
    see(infer(model))


def structured_results() -> None:
    model = manage(Net(linear()))
    p = layers(model)[0].weight
    see(p.split(32))
    see([p.max(0).values, p.max(0).indices, p.sort(1).values])


def python_values() -> None:
    model = manage(Net(linear()))
    bias = layers(model)[0].bias
    infer(model)
    see(bias.tolist())
    see(bias.detach().cpu().numpy().tolist())
    see([float(bias[3].detach()), bool(bias[3] > 0), torch.equal(bias, bias)])


def printing() -> None:
    model = manage(Net(linear()))
    bias = layers(model)[0].bias
    nn.init.constant_(bias, 0.375)
    infer(model)
    see(["0.375" in repr(bias), f"{bias[0]:.2f}"])


def init() -> None:
    model = manage(Net(linear()))
    infer(model)
    nn.init.zeros_(layers(model)[0].weight)
    nn.init.constant_(layers(model)[0].bias, 0.5)
    see([infer(model), infer(model)])


def reset_parameters() -> None:
    model = manage(Net(linear()))
    layers(model)[0].reset_parameters()
    see([infer(model), infer(model)])


def write_setitem() -> None:
    model = manage(Net(linear()))
    p = layers(model)[0].weight
    with torch.no_grad():
        p[0] = 1
        p[p < 0] = 0
    see([infer(model), infer(model)])


def write_out() -> None:
    model = manage(Net(linear()))
    with torch.no_grad():
        torch.mul(randn(32, 32), 0.1, out=layers(model)[0].weight)
    see([infer(model), infer(model)])


def write_data() -> None:
    model = manage(Net(linear()))
    infer(model)
    layers(model)[0].weight.data.mul_(2)  # no version counter sees this
    see([infer(model), infer(model)])


def assign_data() -> None:
    model = manage(Net(linear()))
    infer(model)
    layers(model)[0].weight.data = randn(32, 32) / 4
    see([infer(model), infer(model)])


def copy_between_parameters() -> None:
    model = manage(Net(linear(), stack(6), linear()))
    with torch.no_grad():
        layers(model)[2].weight.copy_(layers(model)[0].weight.T)
    see([infer(model), infer(model)])


def replace_parameter() -> None:
    model = manage(Net(linear()))
    infer(model)
    layers(model)[0].weight = nn.Parameter(randn(32, 32) / 4)
    see([infer(model), infer(model)])


def vector_of_parameters() -> None:
    model = manage(Net(linear()))
    vector = nn.utils.parameters_to_vector(layers(model).parameters())
    nn.utils.vector_to_parameters(vector * 2, layers(model).parameters())
    see([vector, infer(model), infer(model)])


def prune_later() -> None:
    model = manage(Net(linear()))
    prune.l1_unstructured(layers(model)[0], "weight", 0.5)
    see(infer(model))
    prune.remove(layers(model)[0], "weight")
    see(infer(model))


def functional_call() -> None:
    model = manage(Net(linear()))
    others = {name: p.detach() / 2 for name, p in model.named_parameters()}
    see(torch.func.functional_call(model, others, (batch(),)))
    see(infer(model))


def move_to_same_device() -> None:
    model = manage(Net(linear()))
    model.to(device()).float()
    see([infer(model), infer(model)])


def cast_model() -> None:
    model = manage(Net(linear()), budget=2 * BUDGET)
    model.double()
    see(model(batch().double()))


def layers_out_of_order() -> None:
    model = manage(Net(*[linear() for _ in range(8)]))
    infer(model), infer(model)
    for index in (7, 0, 3, 3, 6, 1, 5, 2, 4):
        see(layers(model)[index](batch()))
    see(infer(model))


@needs("training")
def view_sees_step() -> None:
    model = manage(Net(linear()))
    row = layers(model)[0].weight.detach()[2]
    train(model, optimizer_for(model, lr=0.5))
    see(row)


@needs("training")
def penalty_in_loss() -> None:
    model = manage(Net(linear()))
    penalty = sum(p.square().sum() for p in model.parameters())
    (loss(model(batch())) + penalty / 100).backward()
    see(gradients(model))


@needs("training")
def grad_of_parameter() -> None:
    model = manage(Net(linear()))
    see(torch.autograd.grad(loss(model(batch())), layers(model)[0].weight))
    see(gradients(model))


@needs("training")
def backward_to_parameter() -> None:
    model = manage(Net(linear()))
    loss(model(batch())).backward(inputs=[layers(model)[0].weight])
    see(gradients(model))


@needs("training")
def tensor_hook() -> None:
    model = manage(Net(linear()))
    hook = layers(model)[0].weight.register_hook(lambda grad: grad * 3)
    loss(model(batch())).backward()
    see(gradients(model))
    hook.remove()
    loss(model(batch())).backward()
    see(gradients(model))


@needs("training")
def write_before_backward() -> None:
    model = manage(Net(linear()))
    value = loss(model(batch()))
    layers(model)[0].weight.detach().mul_(2)
    with raises(RuntimeError):  # the weight that backward needs is gone
        value.backward()
