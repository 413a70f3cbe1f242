"""A user's law gets what the suite's own get: cases, shrinking, blame, a script and a baseline."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import own_laws
from tensorlaws import TensorSubject, law, strategies
from tensorlaws._core.errors import UsageError
from tensorlaws._core.lane import open_lane
from tensorlaws._core.law import laws_for
from tensorlaws._core.profile import PROFILES
from tensorlaws._core.trial import Trial
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor

LIBRARY = Path(__file__).with_name("scratch") / "rollinglib.py"


def run(subject, name, lane="cpu", **options):
    job = Job(f"{own_laws.__file__}:{subject}", subject, f"own.{name}", lane, **options)
    [result] = supervisor.run(job)
    assert result.suite_error is None, result.suite_error
    return result


def blamed_line(result):
    file, _, line = result.blame.rpartition(":")
    assert Path(file) == LIBRARY
    return LIBRARY.read_text().splitlines()[int(line) - 1]


def stands_alone(result):
    return "tensorlaws" not in result.script.replace(str(LIBRARY.parents[3]), "")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", range(4))
def test_a_failure_is_shrunk_from_the_case_that_failed(seed):
    result = run("rolling", "rolls", seed=seed, scripts=not seed)
    assert result.verdict == "wrong"
    assert "torch.roll(x, 37) gave [1, 2]; plain torch gives [2, 1]" in result.message
    assert blamed_line(result).endswith("# the bug")
    assert len(result.causes) == 1
    assert seed or (stands_alone(result) and "torch.tensor([1.0, 2.0])" in result.script)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("name", "line"),
    [
        *[(name, "the bug") for name in ("rolls_back", "nested", "structures", "gradients")],
        *[(name, "another") for name in ("calls", "models")],
    ],
)
def test_each_form_of_law_gets_blame_and_a_script(name, line):
    result = run("rolling", name)
    assert result.verdict == "wrong", result.message
    assert blamed_line(result).endswith(line)
    assert stands_alone(result), result.script


def test_a_failed_assert_is_a_wrong_result_whatever_it_says():
    message = run("rolling", "rolls_back", scripts=False).message
    assert message.endswith("does not hold: rolling back is not supported")


def test_a_law_that_never_meets_the_subject_is_no_pass():
    result = run("sound", "no_tensor")
    assert (result.verdict, "no argument holds a tensor" in result.message) == (
        "not_exercised",
        True,
    )


def test_unbounded_integers_are_often_small():
    assert run("rolling", "unbounded", scripts=False).verdict == "wrong"


@pytest.mark.sampled(2)
@pytest.mark.lanes("cpu", "meta", "sim", "cuda")
@pytest.mark.parametrize("name", ["rolls", "nested", "structures", "aliases", "calls", "models"])
def test_a_sound_subject_passes_on_every_lane(name, device):
    result = run("sound", name, device.type)
    assert result.verdict == "pass", result.message
    assert result.cases > len(result.outcomes) / 2


@pytest.mark.lanes("meta")
def test_a_law_that_needs_values_is_not_exercised_on_meta():
    assert run("sound", "rolls_back", "meta").verdict == "not_exercised"


@pytest.mark.parametrize(
    ("subject", "name", "verdict"),
    [
        ("moving", "infers", "pass"),
        ("doubling", "infers", "wrong"),
        ("input_storage", "replays", "pass"),
        ("forgetful", "replays", "wrong"),
        ("stateful_tensor", "holds", "pass"),
    ],
)
def test_the_other_kinds_take_laws_too(subject, name, verdict):
    result = run(subject, name)
    assert result.verdict == verdict, result.message
    assert verdict == "pass" or "tensorlaws run the case" not in result.script


@pytest.mark.parametrize(
    ("subject", "name", "words"),
    [
        ("sound", "misspelt", "own.misspelt can judge nothing on cpu.*no attribute 'rol'"),
        ("sound", "unsteady", "two runs on plain torch differ"),
        ("forgetful", "no_pair", "yield pairs"),
    ],
)
def test_a_law_that_can_judge_nothing_is_wrong_usage(subject, name, words):
    with pytest.raises(UsageError, match=words):
        run(subject, name)


def cases(subject=own_laws.sound, seed=0, **keywords):
    namespace = {}
    exec("def function(x): yield x", namespace)
    namespace["function"].__module__ = "mine"
    law("own.law", **keywords)(namespace["function"])
    trial = Trial(subject, "", TensorSide, open_lane("cpu"), PROFILES["quick"], seed)
    with torch.random.fork_rng():
        return list(laws_for(namespace)["own.law"].cases(trial))


def drawn(*arguments, **keywords):
    return [case.inputs["x"].make("cpu") for case in cases(*arguments, **keywords)]


def test_a_seed_fixes_the_cases():
    first, again, other = (
        [case.id for case in cases(seed=seed, x=strategies.tensors())] for seed in (0, 0, 1)
    )
    assert first == again != other
    assert len(set(first)) > 150


def test_whole_numbers_cover_their_range_with_any_release_of_hypothesis():
    def numbers(*bounds):
        return {case.inputs["x"] for case in cases(x=st.integers(*bounds))}

    assert numbers(-2, 3) == {-2, -1, 0, 1, 2, 3}
    assert numbers(1000, 1001) == {1000, 1001}
    wide = numbers(5, 10**9)
    assert min(wide) == 5 and 10**8 < max(wide) <= 10**9
    assert max(numbers(None, -7)) == -7


def test_tensors_vary_in_every_way():
    tensors = drawn(x=strategies.tensors())
    assert {t.dim() for t in tensors} == {0, 1, 2, 3, 4}
    assert len({t.dtype for t in tensors}) > 7
    assert any(0 in t.stride() for t in tensors)
    assert any(t.storage_offset() for t in tensors)
    assert any(not t.numel() for t in tensors)


def test_tensors_are_those_that_the_subject_accepts():
    def accepts(t):
        return t.dim() == 2 and t.shape[1] % 32 == 0 and t.dtype == torch.bfloat16

    picky = TensorSubject(name="picky", wrap=torch.clone, unwrap=torch.clone, accepts=accepts)
    tensors = drawn(picky, x=strategies.tensors(), examples=30)
    assert len(tensors) == 30
    assert all(map(accepts, tensors))
    assert drawn(picky, x=strategies.tensors(dtype=torch.int64), examples=3) == []


def test_a_subject_of_one_rank_gets_many_shapes_down_to_the_smallest():
    matrices = replace(own_laws.sound, accepts=lambda t: t.dim() == 2)
    shapes = {t.shape for t in drawn(matrices, x=strategies.tensors())}
    assert (1, 1) in shapes and len(shapes) > 30


def test_each_option_is_a_value_or_a_strategy():
    shapes, dtypes = st.tuples(st.integers(2, 3), st.just(5)), st.just(torch.int32)
    tensors = drawn(x=strategies.tensors(dtypes, shapes, "transposed"), examples=20)
    assert {(t.dtype, t.shape, t.stride()) for t in tensors} == {
        (torch.int32, (n, 5), (1, n)) for n in (2, 3)
    }
    images = drawn(x=strategies.tensors(layout=torch.channels_last), examples=10)
    assert all(t.is_contiguous(memory_format=torch.channels_last) for t in images)


def test_a_law_gets_the_values_that_its_strategy_saw():
    large = strategies.tensors(torch.float32).filter(lambda t: t.numel() and t.min() > 0)
    changed = large.map(lambda t: t.clone().neg_().unsqueeze(0).expand(2, *t.shape))
    assert all(t.min() > 0 for t in drawn(x=large, examples=10))
    assert all(t.max() < 0 and t.stride(0) == 0 for t in drawn(x=changed, examples=10))


@settings(max_examples=10, derandomize=True, database=None, deadline=None)
@given(strategies.tensors(torch.int64, (2, 3)))
def test_tensors_can_be_drawn_without_a_law(x):
    assert (x.dtype, x.shape) == (torch.int64, (2, 3))


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({}, "x needs a strategy"),
        ({"x": 3}, r"x=st.just"),
        ({"x": st.none(), "y": st.none()}, "y, which is no parameter"),
        ({"x": st.none(), "kind": "engine"}, "kind must be one of"),
        ({"x": st.none(), "lanes": ["gpu"]}, "lanes must list"),
        ({"x": st.none(), "promise": "speed"}, "no promise"),
        ({"x": st.none(), "examples": 0}, "examples must be"),
        ({"x": st.data()}, "st.composite"),
        ({"x": st.builds(lambda: 1 / 0)}, "a strategy raised ZeroDivisionError"),
        ({"x": strategies.tensors(layout=st.just("diagonal"))}, "takes a layout from"),
    ],
)
def test_a_mistake_in_a_declaration_is_named(keywords, words):
    with pytest.raises(UsageError, match=words):
        cases(**keywords)


def test_two_laws_cannot_share_an_id():
    with pytest.raises(UsageError, match=r"two laws have the ID own\.rolls"):
        namespace = {"__name__": "mine", "law": law, "rolls": own_laws.rolls}
        exec("@law('own.rolls')\ndef other(): pass", namespace)
        laws_for(namespace)


USERS_FILE = """
import torch
from hypothesis import strategies as st
from rollinglib import Rolling
from tensorlaws import TensorSubject, law, parametrize_with_laws, strategies

mine = TensorSubject(name="mine", wrap=Rolling, unwrap=lambda t: t.inner)

@law("mine.flips", x=strategies.tensors(shape=(2, 3)), examples=5)
def flips(x):
    return x.flip(0)

@parametrize_with_laws(mine, laws="mine.*")
def test_laws(subject, law):
    law(subject)

@law("mine.rolls", x=strategies.tensors(), k=st.integers(0, 50))  # below the test
def rolls(x, k):
    yield x.roll(k)
"""


@pytest.mark.sweep
def test_the_command_and_pytest_find_a_law_and_gate_on_it(tmp_path):
    def python(*words):
        command = [sys.executable, "-m", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "rollinglib.py").write_text(LIBRARY.read_text())
    (tmp_path / "test_mine.py").write_text(USERS_FILE)
    check = ("tensorlaws", "check", "test_mine.py", "--law", "mine.*", "-n", "1")
    assert python(*check, "--json", "report.json", "--save-baseline", "old.json").returncode == 1
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert {r["law"]: r["verdict"] for r in results} == {
        "mine.flips": "pass",
        "mine.rolls": "wrong",
    }
    assert python(*check, "--baseline", "old.json", "--no-scripts").returncode == 0
    tested = python("pytest", "-q", "-p", "no:cacheprovider")
    assert "1 failed, 2 passed" in tested.stdout
    assert "x.roll(37)" in tested.stdout


@pytest.mark.sweep
def test_the_laws_in_the_docs_hold_for_the_reference(tmp_path):
    page = Path(__file__).parents[2] / "docs" / "writing-laws.md"
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    target = tmp_path / "documented.py"
    target.write_text("\n".join(["from tensorlaws_impl.subjects import *", *blocks]))
    subjects = {"trains": "offload", "holds": "stateful_tensor"}
    for name in re.findall(r'"mylib\.(\w+)"', "".join(blocks)):
        subject = subjects.get(name, "inference_parameter")
        [result] = supervisor.run(Job(f"{target}:{subject}", subject, f"mylib.{name}", "cpu"))
        assert result.verdict == "pass", result.message
