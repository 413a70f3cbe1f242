"""Ctrl-C at many places in the engine's own code."""

import inspect
import itertools
import random
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from tensorlaws._core.case import Case
from tensorlaws._core.findings import NotExercised
from tensorlaws._kinds.offload.cases import Scenario
from tensorlaws._kinds.offload.catalog import Statement
from tensorlaws._kinds.offload.helpers import gradients, loss
from tensorlaws._kinds.offload.models import Net, linear
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law

# Work that changes no weight however far it gets, each with the promises that it needs.
_WORK = {
    "forward": ("with torch.no_grad():\n    model(x)", ()),
    "state_dict": ("model.load_state_dict(model.state_dict())", ("state_dict",)),
}


@law("offload.interrupts", kind="offload")
def interrupts(trial: EngineTrial) -> Iterator[Case]:
    """An interrupt anywhere in the engine loses no weight or gradient, and work goes on."""
    rounds = {"rounds": 12 * trial.profile.effort}  # the number of places to try
    for op, (source, needs) in _WORK.items():
        inputs = {"work": Statement(source, ("model", "x")), **rounds}
        yield Scenario(op, in_work, inputs, needs).case()
    yield Scenario("backward", in_backward, rounds, ("training",)).case()
    # A step has few enough places that most can be tried, on the lane where that is cheap.
    steps = {"rounds": 80} if trial.is_quick and trial.lane.name == "cpu" else rounds
    yield Scenario("step", in_step, steps, ("training",)).case()


class Interrupter:
    """Sends SIGINT where Python would handle one: as a function starts, and after a C call.

    The first ``run`` lists the places in the engine's code. Each later one picks one of them. A
    line is another place for each of its callers, as it may serve both to set up and to clean up.
    """

    def __init__(self, rounds: int, seed: int, recover: Callable[[], object]) -> None:
        self.rounds, self.choices, self.recover = rounds, random.Random(seed), recover
        self.chosen: list[Any] | None = None
        self.sent = 0

    def run(self, work: Callable[[], object]) -> None:
        places: dict[Any, None] = {}
        others = {"torch", "tensorlaws", "__main__", *sys.stdlib_module_names}
        target = self.chosen.pop() if self.chosen else None

        def watch(frame: FrameType, event: str, argument: object) -> None:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package in others or frame.f_code.co_filename.startswith("<"):
                return
            # An error from here would skip the handlers of a generator that is being resumed.
            starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
            if starts or event == "c_return":
                callers = itertools.islice(traceback.walk_stack(frame), 3)
                place = tuple((caller.f_code, caller.f_lasti) for caller, _ in callers)
                places[place] = None
                if place == target:
                    sys.setprofile(None)
                    self.sent += 1
                    signal.raise_signal(signal.SIGINT)

        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            # On an accelerator, backward would run in a thread that no signal reaches.
            with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                sys.setprofile(watch)
                work()
        except KeyboardInterrupt:
            sys.setprofile(None)
            self.recover()
        finally:
            sys.setprofile(None)
            signal.signal(signal.SIGINT, handler)
        if self.chosen is None:
            self.chosen = self.choices.sample(list(places), min(self.rounds, len(places)))

    def finish(self, is_plain: bool) -> None:
        if not (self.sent or is_plain):
            raise NotExercised("no code of the engine's own ran, so none was interrupted")


def in_work(subject: Engine, work: Any, rounds: int) -> Steps:
    model, x = subject.manage(Net(linear())), subject.batch()
    ctrl_c = Interrupter(rounds, subject.seed, lambda: subject.recover and subject.recover(model))
    subject.infer(model), subject.infer(model)
    for _ in range(rounds + 1):
        ctrl_c.run(lambda: work(model, x))
        yield subject.infer(model)
    ctrl_c.finish(subject.is_plain)


def in_backward(subject: Engine, rounds: int) -> Steps:
    model, x = subject.manage(Net(linear())), subject.batch()
    ctrl_c = Interrupter(rounds, subject.seed, lambda: subject.recover and subject.recover(model))
    for _ in range(rounds + 1):
        model.zero_grad()
        loss(model(x)).backward()
        yield gradients(model)
        ctrl_c.run(lambda: loss(model(x)).backward())
    ctrl_c.finish(subject.is_plain)


def in_step(subject: Engine, rounds: int) -> Steps:
    model = subject.manage(Net(linear(), depth=3))
    optimizer = subject.optimizer_for(model, lr=0.01)
    ctrl_c = Interrupter(rounds, subject.seed, lambda: subject.recover and subject.recover(model))
    for _ in range(rounds + 1):
        optimizer.zero_grad()
        output = model(subject.batch())
        yield output
        loss(output).backward()
        optimizer.param_groups[0]["lr"] = 0.0  # so that it does not matter how far this step gets
        ctrl_c.run(optimizer.step)
        optimizer.param_groups[0]["lr"] = 0.01
        optimizer.step()
    subject.train(model, optimizer)
    yield subject.infer(model)
    ctrl_c.finish(subject.is_plain)
