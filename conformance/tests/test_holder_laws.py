"""The recorder and state laws raise no false alarm, and their adapters say what is wrong."""

import pytest
import torch

import idle_holders
import plain_holders
from plain_holders import Slot, slot
from tensorlaws import RecorderSubject, StateSubject
from tensorlaws._core.errors import UsageError
from tensorlaws._core.law import all_laws
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor

# These have nothing to judge in a subject that lacks what they look at.
IDLE = {"recorder.memory_format", "recorder.sparse_and_nested"}
IDLE |= {"state.byte_counts", "state.copy_payload", "state.queries"}


@pytest.mark.sampled(1)
@pytest.mark.lanes("cpu", "sim", "cuda")
@pytest.mark.parametrize("subject", [plain_holders.deep_copier, slot], ids=lambda s: s.name)
def test_an_independent_subject_passes(subject, device, profile):
    target, lane = f"{plain_holders.__file__}:{subject.name}", device.type
    laws = [law for law in all_laws().values() if law.applies(subject, lane)]
    if lane != "cpu" and profile == "quick":
        laws = [law for law in laws if "cpu" not in law.lanes]
    results = [
        result
        for law in laws
        for result in supervisor.run(Job(target, subject.name, law.id, lane, profile))
    ]
    assert [result.message for result in results if result.fails] == []
    assert {r.law for r in results if r.verdict == "pass"} == {law.id for law in laws} - IDLE


def verdicts(name, law, lane):
    results = supervisor.run(Job(f"{idle_holders.__file__}:{name}", name, law, lane))
    return {outcome for result in results for outcome in result.outcomes.values()}


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["refusing_holder", "refusing_recorder"])
def test_a_subject_that_refuses_every_call_passes_no_case(name):
    laws = [
        law.id for law in all_laws().values() if law.applies(getattr(idle_holders, name), "cpu")
    ]
    found = {law: verdicts(name, law, "cpu") - {"not_exercised"} for law in laws}
    assert found == {law: {"unsupported"} for law in laws}


@pytest.mark.lanes("sim", "cuda")
@pytest.mark.parametrize(
    ("name", "law"),
    [
        ("never_moves", "state.out_of_memory"),
        ("never_allocates", "recorder.failed_get"),
        ("never_allocates", "recorder.failed_put"),
    ],
)
def test_a_law_on_running_out_of_memory_needs_an_allocation_to_fail(name, law, device):
    assert verdicts(name, law, device.type) == {"not_exercised"}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"methods": {}}, r"Slot has no state: in methods=\{'state': ...\}"),
        ({"methods": {"free": "drop"}}, "methods has the key 'free'"),
        ({"methods": {"payload": None}}, "every law needs it"),
        ({"methods": {**slot.methods, "payload": "phase"}}, "must give a Tensor, not str"),
        (
            {"methods": {**slot.methods, "move_to": len}},
            r"methods\['move_to'\] must take the holder",
        ),
        ({"methods": {**slot.methods, "state": len}}, r"methods\['state'\] raised TypeError"),
        ({"states": {0: "empty"}}, "states must have names as its keys"),
        ({"free": "HOLD"}, "free='HOLD' has no payload"),
        ({"states": None}, "its state is no enum member"),
        ({"states": ["empty"]}, "states must be an enum"),
        ({"hold": "RESTING"}, "it has no state RESTING: set hold="),
        ({"make": lambda: None}, r"make\(torch.ones\(2\)\) raised TypeError"),
    ],
)
def test_a_wrong_state_adapter_is_explained(options, complaint):
    right = {"name": "slot", "make": Slot, "states": slot.states, "methods": slot.methods}
    with pytest.raises(UsageError, match=complaint):
        StateSubject(**{**right, **options})._try_out(torch.device("cpu"))


@pytest.mark.parametrize(
    ("make", "complaint"),
    [(lambda: None, r"make\(keep_int_input_tensors=False.* raised TypeError"), (dict, "no put")],
)
def test_a_wrong_recorder_adapter_is_explained(make, complaint):
    with pytest.raises(UsageError, match=complaint):
        RecorderSubject(name="recorder", make=make)._try_out(torch.device("cpu"))
