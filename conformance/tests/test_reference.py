"""The reference conforms on every lane, admits no bug, and refuses only what is listed here."""

import re

import pytest

from sampling import ops_to_try, some_ops_of
from tensorlaws import _targets
from tensorlaws._core.lane import LANES
from tensorlaws._core.law import all_laws
from tensorlaws._report.text import describe_failures
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor

SUBJECTS = _targets.load("tensorlaws_impl.subjects")

_NEEDS_VALUES = (
    "__[gs]etitem__|allclose|argwhere|bincount|bool|equal|index_put|istft|item|linalg.lstsq|narrow"
    "|masked_select|nonzero|one_hot|repeat_interleave|tensor_split|tolist|unique.*"
)
# Sequences draw those ops too. torch has no meta kernel for the last three.
_WITHOUT_DATA = rf"programs.*|.*\[({_NEEDS_VALUES}|sparse\..*|to_sparse|torch._scaled_mm.*)\]"
# For each subject, the `law[op]` in which it may refuse a case.
REFUSED = {
    "meta_tensor": _WITHOUT_DATA,
    "meta_tensor_cuda": rf"{_WITHOUT_DATA}|layout.(computed_values|conj.*)\[(addmm|linear)\]",
    "inference_parameter": r"transport.safetensors.*",  # which would lose its aux tensors
    "hook_param": r"transport.(dlpack|shared_memory).*",  # it has no lasting address
    "offloaded_param": r"transport.(dlpack|shared_memory).*",
    "input_storage": r"recorder.(deep_nesting\[deep.*|sparse_and_nested\[(jagged|nested)\])",
    "stateful_tensor": r"state.queries.*",
}
# The laws that may have no pass: no subject has __tensor_flatten__, and the rest are refused above.
WITHOUT_PASS = ("lifecycle.flatten", "transport.dlpack", "transport.shared_memory")
# The same for one subject: it is refused above, becomes a plain tensor, or gives no graph.
OWN_WITHOUT_PASS = {
    "inference_parameter": ("transport.safetensors", "distributed.dtensor"),
    "meta_tensor": ("lifecycle.compile",),
    "meta_tensor_cuda": ("lifecycle.compile",),
}


def lanes_of(subject, law):
    lanes = [lane for lane in LANES if law.applies(subject, lane)]
    # The general path differs from the fast one in its bookkeeping, which the CPU exercises too.
    repeats_cpu = subject.name == "offload_general" and "cpu" in lanes
    return [
        lane for lane in lanes if lane != "sim" or not repeats_cpu or law.id.endswith("recovery")
    ]


def marks_of(law, lanes):
    """A law on an engine, or on thousands of cases, takes seconds, so the sample has fewer."""
    is_long = some_ops_of(law) or law.kind == "offload"
    return [pytest.mark.lanes(*lanes), pytest.mark.sampled(12 if is_long else 60)]


@pytest.mark.parametrize(
    ("target", "law"),
    [
        pytest.param(target, law, id=f"{subject.name}-{law.id}", marks=marks_of(law, lanes))
        for target, subject in SUBJECTS.items()
        for law in all_laws().values()
        if not law.is_job and (lanes := lanes_of(subject, law))  # test_jobs.py has the jobs
    ],
)
def test_reference_conforms(target, law, device, profile, is_sample):
    name, lane = SUBJECTS[target].name, device.type
    ops = ops_to_try(law, lane, profile, is_sample)
    results = supervisor.run(Job(target, name, law.id, lane, profile, ops=ops))
    assert [result.suite_error for result in results if result.suite_error] == []
    assert not any(result.fails for result in results), describe_failures(results)
    refused = [f"{law.id}[{r.op}]" for r in results if "unsupported" in r.outcomes.values()]
    assert [each for each in refused if not re.fullmatch(REFUSED.get(name, ""), each)] == []
    # Ranks on cuda need as many GPUs.
    may_have_none = law.id in WITHOUT_PASS + OWN_WITHOUT_PASS.get(name, ())
    if not may_have_none and not (lane == "cuda" and name == "sharded"):
        assert any(result.verdict == "pass" for result in results)


def test_reference_admits_no_bug_and_widens_no_tolerance():
    for subject in SUBJECTS.values():
        assert not subject.known
        assert not getattr(subject, "tolerance", None)
