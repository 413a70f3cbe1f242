"""The offload laws raise no false alarm, and their adapter rejects what it cannot use."""

from pathlib import Path

import pytest
import torch
from tensorlaws._run.search import attempt

from mutants.offload_mutants import streaming
from offload_control import on_device
from tensorlaws import OffloadSubject
from tensorlaws._core.errors import UsageError
from tensorlaws._core.profile import PROFILES
from tensorlaws._law import Trial, all_laws
from tensorlaws._offload.program import Program
from tensorlaws._offload.values import difference, snapshot
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor


def keep(module, device, budget):
    return module.to(device)


def sulks_after_errors(module, device, budget):
    def enter(module, inputs):
        if module.running:
            raise RuntimeError("the last call did not end")
        module.running = True

    module.running = False
    module.register_forward_pre_hook(enter)
    module.register_forward_hook(lambda *_: setattr(module, "running", False))
    return module


def shifted(module, device, budget):
    module.register_forward_hook(lambda module, inputs, output: output + 1)
    return module


SUBJECTS = [
    streaming("sound"),
    OffloadSubject(name="sulks", manage=sulks_after_errors),
    OffloadSubject(
        name="recovers", manage=sulks_after_errors, recover=lambda m: setattr(m, "running", False)
    ),
    OffloadSubject(name="shifted", manage=shifted),
    OffloadSubject(name="inference", manage=keep, waives={"training": "it has no backward"}),
    OffloadSubject(name="returns_nothing", manage=lambda module, device, budget: None),
    OffloadSubject(name="no_optimizer", manage=keep, optimizer=lambda model, kind, **options: 3),
]


def run(name, law, lane="cpu", **options):
    return supervisor.run(Job(f"{Path(__file__)}:{name}", name, law, lane, **options))


def each_law():
    for law in all_laws().values():
        # sim is itself tested against the CPU, so there only the laws that differ run.
        own = law.id in ("offload.races", "offload.recovery", "offload.host_memory")
        lanes = [lane for lane in law.lanes if law.applies(on_device, lane)]
        if lanes and law.promise not in on_device.waives:
            marks = pytest.mark.lanes(*(lane for lane in lanes if own or lane != "sim"))
            yield pytest.param(law.id, marks=marks)


@pytest.mark.parametrize("law", list(each_law()))
def test_plain_torch_passes_every_case(law, device, profile):
    results = run("on_device", law, device.type, profile=profile)
    assert [result for result in results if result.verdict != "pass"] == []


@pytest.mark.lanes("sim", "cuda")
@pytest.mark.parametrize("law", ["offload.budget", "offload.races", "offload.host_memory"])
def test_the_engine_that_the_mutants_break_is_sound(law, device):
    assert {result.verdict for result in run("sound", law, device.type)} == {"pass", "unsupported"}


def test_recover_is_called_after_a_caught_error():
    assert run("sulks", "offload.recovery", ops=("bad_input",))[0].verdict == "crash"
    assert run("recovers", "offload.recovery", ops=("bad_input",))[0].verdict == "pass"


def test_an_engine_that_fails_everywhere_has_one_cause():
    results = run("shifted", "offload.isolation")
    assert {result.cause for result in results if result.fails} == {
        "inference of a stack of Linear"
    }


@pytest.mark.parametrize(
    ("change", "magnified", "verdict"),
    [
        (lambda x: x * (1 + 2e-7), True, "not_exercised"),
        (lambda x: x * (1 + 3e-4), False, "wrong"),
        (lambda x: x * 2, True, "wrong"),
    ],
)
def test_only_rounding_that_a_drawn_model_magnifies_is_excused(change, magnified, verdict):
    def manage(module, device, budget):
        module.register_forward_pre_hook(lambda module, inputs: change(inputs[0]))
        return module

    subject = OffloadSubject(name="engine", manage=manage)
    trial = Trial(subject, "", "cpu", torch.device("cpu"), PROFILES["quick"], seed=0)
    layer = "Layer(lambda self, x: (x * 500).sin())" if magnified else "nn.Identity()"
    program = Program(f"see(infer(manage({layer})))")
    with torch.random.fork_rng():
        assert attempt(all_laws()["offload.schedules"], trial, program).verdict == verdict


def test_a_waiver_covers_only_the_cases_that_need_it():
    verdicts = {result.op: result.verdict for result in run("inference", "offload.state_dict")}
    assert (verdicts["read"], verdicts["after_step"]) == ("pass", "unsupported")


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("returns_nothing", "manage must return the module, not NoneType"),
        ("no_optimizer", "optimizer must return an optimizer, not int"),
    ],
)
def test_an_adapter_that_returns_the_wrong_thing_is_wrong_usage(name, problem):
    with pytest.raises(UsageError, match=problem):
        run(name, "offload.layers")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"manage": None}, "manage must be a function"),
        ({"optimizer": "adam"}, "optimizer must be a function or None"),
        ({"save": print}, "both save and load"),
        ({"waives": {"speed": "slow"}}, "no promise to waive"),
        *(({"ranks": bad}, "world sizes from 1 to 64") for bad in (2, [0], [65], [2, 2], [True])),
    ],
)
def test_bad_options_are_rejected(options, problem):
    with pytest.raises(UsageError, match=problem):
        OffloadSubject(**{"name": "engine", "manage": keep, **options})


@pytest.mark.parametrize(
    ("got", "right", "text"),
    [
        (torch.tensor([1.0, 2.00001]), torch.tensor([1.0, 2.0]), "None"),
        (torch.tensor([1.0, 2.001]), torch.tensor([1.0, 2.0]), "2.001 at [1]"),
        (torch.tensor([torch.nan, 2.0]), torch.tensor([1.0, 2.0]), "nan at [0]"),
        (torch.tensor([1.0, 5.0]), torch.tensor([torch.inf, 5.0]), "1 at [0]"),
        (torch.tensor([10**6 + 1]), torch.tensor([10**6]), "1000001 at [0]"),
        (torch.ones(2).double(), torch.ones(2), "a torch.float64 tensor of shape (2,)"),
        (torch.ones(2, device="meta"), torch.ones(2), "a meta tensor, with no data"),
        ({"w": torch.zeros(2)}, {"w": None}, "a torch.float32 tensor of shape (2,) at ['w']"),
        ({}, {"w": None}, "no entry at ['w']"),
        ([1], [1, 2], "a sequence of 1"),
    ],
)
def test_what_counts_as_a_difference(got, right, text):
    assert str(difference(snapshot(got), snapshot(right), None)) == text
