"""Whether a failure is the subject's or torch's, and that what was not judged is no pass."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import Tensor

from mutants.surrounding_mutants import Labelled, plain, subclass, wrapper
from tensorlaws import TensorSubject, law, strategies
from tensorlaws._core.errors import UsageError
from tensorlaws._kinds.tensor import controls
from tensorlaws._kinds.tensor.overrides import overridden_ops
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor

aten = torch.ops.aten
FIELD = Path(__file__).parents[1] / "field"
USUAL = f"{FIELD / 'usual_wrapper_subjects.py'}:usual_wrapper"


class HookOff(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class DropsP(HookOff):
    def dist(self, other, p=2):
        return torch.dist(self, other)


class PassesOn(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


class Boxes(Tensor):
    """Its ops give plain tensors by design, even those that write."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return plain(result) if isinstance(result, cls) else result


class ClampsNothing(Boxes):
    def clamp_(self, *args, **kwargs):
        return plain(self)


class PlainWhenExpanded(Tensor):
    def expand(self, *size):
        return plain(self).expand(*size)


class NoMul(controls.Wrapper):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func.overloadpacket in (aten.mul, aten.mul_):
            raise NotImplementedError("no mul")
        return super().__torch_dispatch__(func, types, args, kwargs)


class RoundsEachWrite(controls.Wrapper):
    """Rounds at random to 8 bits, as a weight for quantized training does."""

    @classmethod
    def rounded(cls, tensor, levels=127):
        step = tensor.abs().amax().clamp(min=1e-9) / levels
        return cls((tensor / step + torch.rand(tensor.shape)).floor() * step)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is aten.copy_.default and isinstance(result, cls) and result.numel():
            result.held.copy_(cls.rounded(result.held).held)
        return result


FEW_VALUES = strategies.tensors(torch.float32, (2, 3), torch.contiguous_format)


@law("own.writes_a_few_values", x=FEW_VALUES, y=FEW_VALUES, examples=5)
def writes_a_few_values(x, y):
    yield x.copy_(y)


def rounding_at_random(name, generator):
    def wrap(tensor):
        noise = torch.rand(tensor.shape, generator=generator)
        return ((tensor * 16 + noise).floor() / 16).as_subclass(PassesOn)

    return TensorSubject(
        name=name, wrap=wrap, unwrap=plain, accepts=lambda t: t.dtype == torch.float32
    )


def with_format(kind, name, **options):
    def wrap(tensor):
        boxes = tensor.as_subclass(kind)
        boxes.format = "XYXY"
        return boxes

    options["state"] = lambda boxes: {"format": boxes.format}
    return TensorSubject(name=name, wrap=wrap, unwrap=plain, **options)


COMPILER_OFF = {
    "TORCHDYNAMO_DISABLE": lambda: mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"),
    "config.disable": lambda: torch._dynamo.config.patch(disable=True),
    "suppress_errors": lambda: torch._dynamo.config.patch(suppress_errors=True),
    "force_eager": lambda: torch.compiler.set_stance("force_eager"),
}
BY_DESIGN = {"waives": {"class": "ops give plain tensors"}}
SUBJECTS = [
    *map(subclass, (HookOff, DropsP, PassesOn, PlainWhenExpanded, Labelled)),
    wrapper(NoMul),
    with_format(Boxes, "unwaived"),
    with_format(Boxes, "waived", **BY_DESIGN),
    with_format(ClampsNothing, "clamps_nothing", **BY_DESIGN),
    TensorSubject(
        name="rounds_each_write",
        wrap=lambda t: RoundsEachWrite.rounded(t, 127 if t.numel() > 6 else 10_000),  # by luck
        unwrap=lambda t: t.held,
        accepts=lambda t: t.dtype == torch.float32 and t.numel() > 0,
        shapes=[(8, 8), (2, 3)],
        waives={"strides": "it is stored densely"},
    ),
    rounding_at_random("own_generator", torch.Generator()),
    rounding_at_random("global_generator", None),
    *(
        TensorSubject(name=name, wrap=plain, unwrap=plain, context=context)
        for name, context in COMPILER_OFF.items()
    ),
]


def run(subject, law, *ops, seed=0):
    target = subject if ":" in subject else f"{__file__}:{subject}"
    job = Job(target, target.rpartition(":")[2], law, "cpu", seed=seed, ops=ops, scripts=False)
    results = supervisor.run(job)
    assert results
    assert [result.suite_error for result in results if result.suite_error] == []
    return results


def verdicts(subject, law, *ops, **options):
    return {result.verdict for result in run(subject, law, *ops, **options)}


@pytest.mark.parametrize("setting", COMPILER_OFF)
@pytest.mark.parametrize("law", ["compile.static", "compile.export", "lifecycle.compile"])
def test_a_disabled_compiler_fails_the_run_and_is_named(setting, law):
    [result] = run(setting, law, "mul")
    assert (result.verdict, result.fails) == ("not_exercised", True)
    assert "the compiler is disabled" in result.message
    assert setting in result.message


def test_a_wrap_that_does_not_repeat_is_wrong_usage():
    with pytest.raises(UsageError, match=r"wrap does not repeat.*global generator"):
        run("own_generator", "dispatch.own_shapes", "mm")


def test_a_wrap_may_round_at_random_from_the_global_generator():
    assert verdicts("global_generator", "dispatch.own_shapes", "mm", "add", "linear") == {"pass"}


def test_a_write_may_round_worse_than_a_few_values_did_by_luck():
    assert verdicts("rounds_each_write", "dispatch.in_place", "copy") == {"pass"}
    assert verdicts("rounds_each_write", "own.writes_a_few_values") == {"pass"}


@pytest.mark.parametrize("seed", [0, 1])  # a sum follows the write, or a test for zeros
def test_the_rounding_of_a_write_may_show_in_the_next_op(seed):
    assert verdicts("rounds_each_write", "programs.op_then_op", "copy", seed=seed) == {"pass"}


@pytest.mark.parametrize(
    "law", ["autograd.inference_mode", "autograd.no_grad", "compile.static", "lifecycle.compile"]
)
def test_what_is_refused_eagerly_may_be_refused_under_a_mode(law):
    assert verdicts("NoMul", law, "mul") == {"unsupported"}


@pytest.mark.parametrize("law", ["compile.static", "compile.backward", "lifecycle.compile"])
def test_turning_the_hook_off_is_no_fault_under_the_compiler(law):
    allowed = {"pass", "inherited"} if law == "lifecycle.compile" else {"pass"}
    assert verdicts("HookOff", law, "mul") <= allowed


def test_what_the_compiler_cannot_do_for_any_hook_is_inherited():
    assert verdicts("PassesOn", "compile.static", "T") <= {"inherited", "pass"}


def test_an_error_of_torchs_is_no_refusal_of_the_subjects():
    results = [
        *run(USUAL, "dispatch.dtypes", "all", "any"),
        *run(USUAL, "dispatch.own_shapes", "tolist"),
    ]
    assert not any(
        r.fails or r.missing_ops or "unsupported" in r.outcomes.values() for r in results
    )


@pytest.mark.skipif(sys.platform != "linux", reason="the segfault was seen there")
def test_a_segfault_that_any_wrapper_has_is_inherited_and_told():
    [result] = run(USUAL, "transport.shared_memory")
    assert not result.fails
    if result.verdict == "inherited":  # a later torch may mend it
        assert "sound_wrapper" in result.message
    if torch.__version__.startswith("2.13"):
        assert "SIGSEGV" in result.message


def test_an_op_that_the_class_overrides_gets_every_sample():
    [usual], [overridden] = (
        run(name, "dispatch.spellings", "dist") for name in ("HookOff", "DropsP")
    )
    assert (usual.verdict, overridden.verdict) == ("pass", "wrong")
    assert usual.outcomes.keys() < overridden.outcomes.keys()


def test_overrides_are_found_in_methods_hooks_and_tables():
    handlers = {torch.cumsum: None, aten.native_layer_norm.default: None}

    class Handles(Tensor):
        def __truediv__(self, other): ...

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func in handlers or func is torch.erf or func.__name__ in ("topk", "sort_")

    assert {"div", "cumsum", "layer_norm", "erf", "topk", "sort"} <= overridden_ops(Handles)
    assert not {"mm", "add"} & overridden_ops(Handles)


@pytest.mark.parametrize(
    ("law", "op"),
    [
        ("dispatch.in_place", "add"),
        ("dispatch.out", "add"),
        ("lifecycle.to_dtype", "half"),
        ("lifecycle.clone_and_detach", "clone"),
    ],
)
def test_the_class_waiver_lets_results_be_plain(law, op):
    assert verdicts("unwaived", law, op) == {"wrong"}
    assert verdicts("waived", law, op) == {"pass"}


def test_the_class_waiver_hides_no_lost_write():
    assert verdicts("clamps_nothing", "dispatch.in_place", "clamp") == {"wrong"}


def test_a_subject_that_is_lost_before_vmap_does_not_pass_by_that():
    [result] = run("PlainWhenExpanded", "transforms.vmap", "tanh")
    assert sorted(result.outcomes.values()) == ["not_exercised", "pass"]


def test_a_view_from_a_custom_function_is_the_fault_of_a_class_that_carries_state():
    assert verdicts("Labelled", "autograd.custom_function", "mul") == {"crash"}
    assert verdicts("PassesOn", "autograd.custom_function", "mul") == {"inherited"}
