"""The laws for tensors raise no false alarm on subjects that have no code of their own."""

import re

import pytest

from sampling import ops_to_try, some_ops_of
from tensorlaws import TensorSubject
from tensorlaws._core.law import all_laws
from tensorlaws._kinds.tensor import controls
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor

NO_OPERAND_OR_NO_CPU = re.compile(
    r"arange|broadcast_shapes|randn|randint|ones|zeros|full|eye|empty\w*|scalar_tensor"
    r"|tri[ul]_indices|signal\.windows\.\w+|.*(_scaled_mm|_attention_forward)\w*"
)

# Real tensors, held to the answers that the laws for subjects without data state themselves.
as_if_without_data = TensorSubject(name="as_if_without_data", wrap=lambda t: t, unwrap=None)


def run(subject, law, lane="cpu", module="tensorlaws._kinds.tensor.controls", **options):
    return supervisor.run(Job(f"{module}:{subject.name}", subject.name, law, lane, **options))


def each_law():
    for law in (law for law in all_laws().values() if not law.is_job):  # test_jobs.py has those
        # sim is itself tested against the CPU, so there only the laws that the CPU lacks run.
        lanes = {"cpu", "cuda"} if "cpu" in law.lanes else set(law.lanes)
        if lanes := [lane for lane in lanes if law.applies(controls.plain, lane)]:
            yield pytest.param(law, id=law.id, marks=pytest.mark.lanes(*lanes))


@pytest.mark.sampled(10)
@pytest.mark.parametrize("law", list(each_law()))
def test_plain_tensors_pass(law, device, profile, is_sample):
    ops = ops_to_try(law, device.type, profile, is_sample)
    results = run(controls.plain, law.id, device.type, profile=profile, ops=ops)
    assert [r for r in results if r.verdict not in ("pass", "not_exercised")] == []
    assert [result.suite_error for result in results if result.suite_error] == []


@pytest.mark.sampled(35)
@pytest.mark.parametrize("law", list(each_law()))
@pytest.mark.parametrize("name", ["empty_subclass", "sound_wrapper"])
def test_a_sound_subject_passes_or_inherits(name, law, device, profile):
    ops = some_ops_of(law) if profile == "quick" else ()
    results = run(getattr(controls, name), law.id, device.type, profile=profile, ops=ops)
    assert [result for result in results if result.fails or result.suite_error] == []
    if name == "sound_wrapper":  # it excuses other wrappers, so it must give no wrong answer itself
        assert [
            r.message for r in results if r.verdict == "inherited" and " gave " in r.message
        ] == []


def test_what_torch_does_to_every_subclass_is_inherited():
    [result] = run(controls.empty_subclass, "lifecycle.save", ops=("safe_globals",))
    assert (result.verdict, result.fails) == ("inherited", False)
    assert "empty_subclass" in result.message


@pytest.mark.sweep
def test_the_quick_profile_reaches_every_opinfo_that_takes_a_tensor():
    results = run(controls.plain, "dispatch.opinfo")
    missed = [result.op for result in results if not result.cases]
    assert len(results) > 550
    assert [op for op in missed if not NO_OPERAND_OR_NO_CPU.fullmatch(op)] == []


@pytest.mark.lanes("sim", "cuda")
@pytest.mark.parametrize("law", ["devices.propagation", "devices.mixing"])
def test_stated_answers_are_those_of_a_real_device(law, device):
    results = run(as_if_without_data, law, device.type, module=__file__)
    assert {result.verdict for result in results} == {"pass"}, results
