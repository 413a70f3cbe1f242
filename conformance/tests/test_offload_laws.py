"""The offload laws raise no false alarm, and their adapter rejects what it cannot use."""

import contextlib
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st

from mutants.offload_mutants import MUTANTS, streaming
from offload_control import on_device
from tensorlaws import OffloadSubject
from tensorlaws._core.case import Case
from tensorlaws._core.errors import UsageError
from tensorlaws._core.judge import judge
from tensorlaws._core.lane import Lane, Shortage, open_lane
from tensorlaws._core.law import all_laws
from tensorlaws._core.profile import PROFILES
from tensorlaws._core.trial import Trial
from tensorlaws._explain.cause import cause_of
from tensorlaws._kinds.offload.models import Layer
from tensorlaws._kinds.offload.side import Engine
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


def refusing(module, device, budget):
    def refuse(*_):
        raise NotImplementedError("no forward pass")

    module.register_forward_pre_hook(refuse)
    return module.to(device)


def forgets_to_fetch(module, device, budget):
    forward = module.to("meta").forward
    module.forward = lambda *inputs: forward(*inputs)
    return module


def fails_to_fetch(module, device, budget):
    module.register_forward_pre_hook(lambda module, inputs: module.no_such_weight)
    return module


def blocking(module, device, budget):
    """Waits for the device before each layer, as an engine does whose copies block."""
    for layer in module.to(device).modules():
        layer.register_forward_pre_hook(lambda *_: torch.get_device_module(device).synchronize())
    return module


SUBJECTS = [
    streaming("sound"),
    OffloadSubject(name="refuses", manage=refusing, ranks=[1, 2]),
    OffloadSubject(name="refuses_alone", manage=refusing),
    OffloadSubject(name="blocks", manage=blocking),
    OffloadSubject(name="sulks", manage=sulks_after_errors),
    OffloadSubject(
        name="recovers", manage=sulks_after_errors, recover=lambda m: setattr(m, "running", False)
    ),
    OffloadSubject(name="forgets", manage=forgets_to_fetch),
    OffloadSubject(name="fails", manage=fails_to_fetch),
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


@pytest.mark.sampled(2)
@pytest.mark.parametrize("law", list(each_law()))
def test_plain_torch_passes_every_case(law, device, profile):
    results = run("on_device", law, device.type, profile=profile)
    right = "not_exercised" if law == "offload.interrupts" else "pass"  # it has no code of its own
    assert [result for result in results if result.verdict != right] == []


@pytest.mark.lanes("sim", "cuda")
@pytest.mark.parametrize("law", ["offload.budget", "offload.races", "offload.host_memory"])
def test_the_engine_that_the_mutants_break_is_sound(law, device):
    assert {result.verdict for result in run("sound", law, device.type)} == {"pass", "unsupported"}


@pytest.mark.sweep
@pytest.mark.lanes("cpu", "sim")
def test_an_engine_that_refuses_every_call_passes_nothing(device):
    on_cpu = device.type == "cpu"
    name = "refuses" if on_cpu else "refuses_alone"
    [subject] = [subject for subject in SUBJECTS if subject.name == name]
    for law in all_laws().values():
        if law.applies(subject, device.type) and (on_cpu or "cpu" not in law.lanes):
            # Each refusal on ranks costs new processes, so a few ops stand for the others.
            ops = ("Linear/2", "own_*/2", "weights/2", "2_to_1") * law.id.startswith("ranks.")
            results = run(name, law.id, device.type, ops=ops)
            # It leaves the whole model on the device, which the law on the budget rightly finds.
            right = ["unsupported", "not_exercised"] + ["wrong"] * (law.id == "offload.budget")
            assert [r for r in results if r.verdict not in right] == []


@pytest.mark.lanes("sim", "cuda")
def test_a_race_that_cannot_be_provoked_is_no_pass(device):
    [result] = run("blocks", "offload.races", device.type, ops=("steady_inference",))
    assert result.verdict == "not_exercised"
    assert result.message == "the host always waited for the device, so nothing raced"


@pytest.mark.lanes("sim")
def test_a_lack_of_memory_that_did_not_come_is_no_pass(device, monkeypatch):
    monkeypatch.setattr(Lane, "failing_allocation", lambda *_: contextlib.nullcontext(Shortage()))
    ops = ["out_of_memory*"]
    trial = Trial(on_device, "", Engine, open_lane("sim"), PROFILES["quick"], 0, ops)
    with torch.random.fork_rng():
        found = [judge(trial, case) for case in all_laws()["offload.recovery"].cases(trial)]
    assert [(f.verdict, f.finding.message) for f in found] == [
        ("not_exercised", "no allocation failed")
    ] * 2


@pytest.mark.parametrize(("name", "is_blamed"), [("forgets", False), ("fails", True)])
def test_a_line_that_only_calls_the_model_gets_no_blame(name, is_blamed):
    [result] = run(name, "offload.layers", ops=("Linear",), scripts=False)
    assert (result.verdict, "(at test_offload_laws.py:" in result.message) == ("crash", True)
    assert bool(result.blame) == is_blamed


def test_recover_is_called_after_a_caught_error():
    assert run("sulks", "offload.recovery", ops=("bad_input",))[0].verdict == "crash"
    assert run("recovers", "offload.recovery", ops=("bad_input",))[0].verdict == "pass"


def test_an_engine_that_fails_everywhere_has_one_cause():
    results = run("shifted", "offload.isolation")
    assert {result.cause for result in results if result.fails} == {
        "inference of a stack of Linear"
    }


@pytest.mark.parametrize(
    ("name", "ops", "cause"),
    [
        ("cuts_ties", ["tied*"], "tied weights"),
        ("zeros_for_unused", ["unused", "frozen", "*_not_*"], "a weight that gets no gradient"),
        ("NoFetchForTranspose", ["transpose", "view*", "*_of_view"], "the transpose of a weight"),
        ("overwrites_gradients", ["two_*_passes", "retain_graph"], "adding to a gradient"),
        ("one_global_buffer", ["two_models*", "two_threads"], "two models at once"),
        ("loses_init", ["init", "load_part", "stock_SGD", "clip_norm"], "a write to a weight"),
    ],
)
def test_one_bug_has_one_cause_in_all_laws(name, ops, cause):
    [subject] = [mutant.subject for mutant in MUTANTS if mutant.subject.name == name]
    trial = Trial(subject, "", Engine, open_lane("cpu"), PROFILES["quick"], 0, ops)
    laws = [law for law in all_laws().values() if law.applies(subject, "cpu")]
    with torch.random.fork_rng():
        judged = [(case, judge(trial, case)) for law in laws for case in law.cases(trial)]
        causes = [cause_of(trial, case, failure).cause for case, failure in judged if failure]
    assert len(causes) > 4
    assert set(causes) == {cause}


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

    def program(subject):
        layer = Layer(lambda self, x: (x * 500).sin() if magnified else x)
        yield subject.infer(subject.manage(layer))

    trial = Trial(subject, "", Engine, open_lane("cpu"), PROFILES["quick"], seed=0)
    with torch.random.fork_rng():
        [case] = trial.drawn(st.builds(Case, program=st.just(program)), 1)
        assert judge(trial, case).verdict == verdict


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


def test_a_variation_of_a_layer_shares_the_cause_of_the_simpler_one():
    [subject] = [m.subject for m in MUTANTS if m.subject.name == "NoFetchForTranspose"]
    ops = ["custom_function", "custom_function_attribute"]
    trial = Trial(subject, "", Engine, open_lane("cpu"), PROFILES["quick"], 0, ops)
    with torch.random.fork_rng():
        cases = [case for case in all_laws()["offload.expressions"].cases(trial) if case.op in ops]
        causes = {case.op: cause_of(trial, case, judge(trial, case)).cause for case in cases}
    assert causes == dict.fromkeys(ops, "the transpose of a weight")
