"""What each job says of sound classes, of the reference, and of classes that lack ops."""

import json

import pytest

from mutation import all_mutants
from tensorlaws._core.law import JOB_PREFIX, all_laws
from tensorlaws._kinds.tensor.subject import JOBS
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor

# One file has all subjects, so that one worker imports transformers for all tests.
ADAPTERS = """
from pathlib import Path

from job_subjects import Int8, LimitedInt8, LimitedWrapper, ReadsItsScale, adapt, limited
from mutants.job_mutants import SUBJECTS as MUTANTS
from tensorlaws._kinds.tensor.controls import empty_subclass, plain, sound_wrapper
from tensorlaws_impl.subjects import hook_param, inference_parameter, offloaded_param

ALLOWED = Path(__file__).with_name("allowed.json")
SUBJECTS = [*map(adapt, [Int8, ReadsItsScale])]
SUBJECTS += [limited(LimitedInt8, ALLOWED), limited(LimitedWrapper, ALLOWED)]
"""
MUTANTS = {m.law.removeprefix(JOB_PREFIX): m.subject.name for _, m in all_mutants()}
ACCELERATE = "accelerate rebuilds a parameter by calling its class"
# For each sound subject, the jobs that are blocked and how their messages start.
BLOCKED = {
    "plain": {},
    "empty_subclass": {"accelerate": ACCELERATE},
    "sound_wrapper": {"accelerate": ACCELERATE},
    "inference_parameter": {"accelerate": ACCELERATE, "data_pipeline": "default_collate stacks"},
    "hook_param": {},
    "offloaded_param": {},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    (folder / "all_subjects.py").write_text(ADAPTERS)
    return folder


@pytest.fixture
def run(folder, device):
    def run(subject, job, allowed=()):
        (folder / "allowed.json").write_text(json.dumps(list(allowed)))
        target, law = f"{folder / 'all_subjects.py'}:{subject}", JOB_PREFIX + job
        [result] = supervisor.run(Job(target, subject, law, device.type, scripts=False))
        assert result.suite_error is None, result.suite_error
        return result

    return run


def case(subject, job, is_sample=True):
    law = all_laws()[JOB_PREFIX + job]
    marks = [pytest.mark.lanes(*law.lanes)]
    if law.slow or not is_sample:
        marks.append(pytest.mark.sweep)
    return pytest.param(subject, job, id=f"{subject}-{job}", marks=marks)


def test_the_adapter_knows_every_job():
    assert {JOB_PREFIX + name for name in JOBS} == {k for k, v in all_laws().items() if v.is_job}


@pytest.mark.sampled(8)
@pytest.mark.parametrize(
    ("subject", "job"),
    [
        case(subject, job, subject not in ("plain", "hook_param", "empty_subclass"))
        for subject in BLOCKED
        for job in JOBS
        if job != "data_pipeline" or subject == "inference_parameter"
    ],
)
def test_a_sound_class_works_or_is_blocked_by_a_convention(run, subject, job):
    result = run(subject, job)
    why = BLOCKED[subject].get(job)
    assert result.verdict == ("unsupported" if why else "pass"), result.message
    assert why is None or why in result.message.partition("\n")[0]
    assert not (result.fails or result.missing_ops)


@pytest.mark.parametrize("job", [job for job in JOBS if all_laws()[JOB_PREFIX + job].imports])
def test_the_mutant_of_a_library_is_wrong(run, job):
    result = run(MUTANTS[job], job)
    assert (result.verdict, result.fails) == ("wrong", True), result.message


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("subject", "job"),
    [
        *(
            case("LimitedInt8", job)
            for job in JOBS
            if job not in ("accelerate", "fsdp2", "data_pipeline")
        ),
        *(case("LimitedWrapper", job) for job in ("peft", "fused_loading", "experts")),
        *(case("LimitedWrapper", job, False) for job in ("transformers", "compile", "fsdp2")),
    ],
)
def test_adding_the_missing_ops_makes_a_job_work(run, subject, job):
    blocked = run(subject, job)
    assert (blocked.verdict, blocked.fails) == ("unsupported", False), blocked.message
    mended = run(subject, job, blocked.missing_ops)
    assert mended.verdict == "pass", (blocked.missing_ops, mended.message)
    assert blocked.message.partition("\n")[0] == f"lacks {', '.join(blocked.missing_ops)}"


@pytest.mark.parametrize("job", ["fused_loading", "experts", "reload", "peft_merge"])
def test_every_missing_op_is_needed(run, job):
    missing = set(run("LimitedInt8", job).missing_ops)
    assert len(missing) >= 4
    for op in missing:
        assert list(run("LimitedInt8", job, missing - {op}).missing_ops) == [op]


def test_a_convention_comes_with_its_line_and_after_the_ops(run):
    heading, *rest = run("LimitedInt8", "accelerate").message.split("\n")
    assert heading.startswith("lacks aten.") and f"; then {ACCELERATE}" in heading
    assert any(
        line.startswith("at accelerate/utils/modeling.py:") and "param_cls(" in line
        for line in rest
    )


@pytest.mark.lanes("cpu", "sim", "cuda")
def test_a_call_that_reads_a_value_cannot_be_captured(run):
    result = run("ReadsItsScale", "reload")
    assert result.verdict == "unsupported"
    assert "reads values on the host (aten._local_scalar_dense.default)" in result.message


def test_a_job_that_works_says_what_it_costs(run):
    assert run("Int8", "transformers").message.startswith("but only torch.save can save it")
    assert "add_safe_globals([Wrapper])" in run("sound_wrapper", "fsdp2").message
    plain_shards = run("empty_subclass", "tensor_parallel")
    assert plain_shards.verdict == "pass"
    assert plain_shards.message == "but the weight becomes a plain tensor"


@pytest.mark.sweep
@pytest.mark.parametrize("job", JOBS)
def test_a_mutant_passes_the_op_laws(folder, job):
    name = MUTANTS[job]
    for law in ("dispatch.opinfo", "dispatch.own_shapes", "dispatch.keyword_arguments"):
        ops = ("linear", "mm", "matmul", "t", "copy", "narrow", "select", "add", "nn.*linear")
        target = f"{folder / 'all_subjects.py'}:{name}"
        results = supervisor.run(Job(target, name, law, "cpu", ops=ops, scripts=False))
        assert [result.message for result in results if result.fails] == []
        assert any(result.verdict == "pass" for result in results)


@pytest.mark.sweep
def test_a_job_keeps_the_hub_offline(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    (tmp_path / "watchful.py").write_text(
        "import dataclasses, sys\n"
        "from tensorlaws._kinds.tensor.controls import plain\n"
        "def wrap(tensor):\n"
        "    if 'peft' in sys.modules:\n"
        "        assert sys.modules['huggingface_hub.constants'].HF_HUB_OFFLINE\n"
        "    return tensor\n"
        "watchful = dataclasses.replace(plain, name='watchful', wrap=wrap)\n"
    )
    job = Job(f"{tmp_path / 'watchful.py'}:watchful", "watchful", "works_with.peft_merge", "cpu")
    assert [result.verdict for result in supervisor.run(job)] == ["pass"]
