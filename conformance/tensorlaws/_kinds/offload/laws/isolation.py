"""Several models, copies and threads."""

import copy
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tensorlaws._core.case import Case
from tensorlaws._kinds.offload.cases import scenario, scenario_of, scenarios_in, under_budgets
from tensorlaws._kinds.offload.helpers import gradients, loss
from tensorlaws._kinds.offload.models import Layer, Net, linear
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law


@law("offload.isolation", kind="offload")
def isolation(trial: EngineTrial) -> Iterator[Case]:
    """Models, their copies and their threads do not disturb one another."""
    return under_budgets(trial, scenarios_in(__name__))


def two_models(subject: Engine) -> Steps:
    nets = Net(linear()), Net(linear())
    first, second = map(subject.manage, nets)
    yield subject.infer(first), subject.infer(second), subject.infer(first)


def model_inside_model(subject: Engine) -> Steps:
    nets = Net(linear()), Net(Layer(lambda self, x: inner(x)))
    inner, outer = map(subject.manage, nets)
    yield subject.infer(outer), subject.infer(outer)


def one_model_dropped(subject: Engine) -> Steps:
    nets = [Net(linear()), Net(linear())]
    kept, dropped = subject.manage(nets.pop()), subject.manage(nets.pop())
    subject.infer(kept), subject.infer(dropped)
    del dropped
    yield subject.infer(kept)


def outputs_are_kept(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    x = subject.batch()
    outputs = [model(x).detach(), subject.infer(model), subject.infer(model)]
    yield x, outputs, outputs[0].device


def deepcopy(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.infer(model)
    twin = copy.deepcopy(model)
    yield subject.infer(twin), subject.infer(model), subject.infer(twin)


def two_threads(subject: Engine) -> Steps:
    models = [subject.manage(net) for net in (Net(linear()), Net(linear()))]
    inputs = [[subject.batch() for _ in range(4)] for _ in models]
    with ThreadPoolExecutor(2) as pool:
        yield list(pool.map(lambda model, xs: [model(x).detach() for x in xs], models, inputs))


def another_thread(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.infer(model)
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(subject.infer, model).result()
    yield subject.infer(model)


@scenario("training")
def two_models_in_one_graph(subject: Engine) -> Steps:
    nets = Net(linear()), Net(linear())
    first, second = map(subject.manage, nets)
    loss(second(first(subject.batch()))).backward()
    yield gradients(first), gradients(second)


@scenario("training")
def deepcopy_is_independent(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    twin = copy.deepcopy(model)
    subject.train(model, subject.optimizer_for(model, lr=0.1))
    yield subject.infer(twin), subject.infer(model)


@scenario("training", builds_on=[scenario_of(two_threads)])
def two_threads_training(subject: Engine) -> Steps:
    models = [subject.manage(net) for net in (Net(linear()), Net(linear()))]
    inputs = [[subject.batch() for _ in range(2)] for _ in models]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda model, xs: [loss(model(x)).backward() for x in xs], models, inputs))
    yield [gradients(model) for model in models]
