"""Several models, copies and threads."""

import copy
from concurrent.futures import ThreadPoolExecutor

from tensorlaws._offload.models import (
    Layer,
    Net,
    linear,
)
from tensorlaws._offload.program import needs
from tensorlaws._offload.vocabulary import (
    batch,
    gradients,
    infer,
    loss,
    manage,
    optimizer_for,
    see,
    train,
)


def two_models() -> None:
    nets = Net(linear()), Net(linear())
    first, second = map(manage, nets)
    see([infer(first), infer(second), infer(first)])


def model_inside_model() -> None:
    nets = Net(linear()), Net(Layer(lambda self, x: inner(x)))
    inner, outer = map(manage, nets)
    see([infer(outer), infer(outer)])


def one_model_dropped() -> None:
    nets = [Net(linear()), Net(linear())]
    kept, dropped = manage(nets.pop()), manage(nets.pop())
    infer(kept), infer(dropped)
    del dropped
    see(infer(kept))


def outputs_are_kept() -> None:
    model = manage(Net(linear()))
    x = batch()
    outputs = [model(x).detach(), infer(model), infer(model)]
    see([x, outputs, outputs[0].device])


def deepcopy() -> None:
    model = manage(Net(linear()))
    infer(model)
    twin = copy.deepcopy(model)
    see([infer(twin), infer(model), infer(twin)])


def two_threads() -> None:
    models = [manage(net) for net in (Net(linear()), Net(linear()))]
    inputs = [[batch() for _ in range(4)] for _ in models]
    with ThreadPoolExecutor(2) as pool:
        see(list(pool.map(lambda model, xs: [model(x).detach() for x in xs], models, inputs)))


def another_thread() -> None:
    model = manage(Net(linear()))
    infer(model)
    with ThreadPoolExecutor(1) as pool:
        see(pool.submit(infer, model).result())
    see(infer(model))


@needs("training")
def two_models_in_one_graph() -> None:
    nets = Net(linear()), Net(linear())
    first, second = map(manage, nets)
    loss(second(first(batch()))).backward()
    see([gradients(first), gradients(second)])


@needs("training")
def deepcopy_is_independent() -> None:
    model = manage(Net(linear()))
    twin = copy.deepcopy(model)
    train(model, optimizer_for(model, lr=0.1))
    see([infer(twin), infer(model)])


@needs("training")
def two_threads_training() -> None:
    models = [manage(net) for net in (Net(linear()), Net(linear()))]
    inputs = [[batch() for _ in range(2)] for _ in models]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda model, xs: [loss(model(x)).backward() for x in xs], models, inputs))
    see([gradients(model) for model in models])
