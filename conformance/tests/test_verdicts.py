"""What counts as a refusal, a crash or torch's fault, and what one case may cost the others."""

import itertools
import math
import os
import random

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from tensorlaws import TensorSubject
from tensorlaws._core.errors import UsageError
from tensorlaws._kinds.tensor.controls import Wrapper
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import Supervisor, supervisor


def plain(tensor):
    return tensor.as_subclass(torch.Tensor)


def doing(name, on, act, **options):
    """A subject that calls ``act`` before the op named ``on``."""

    class Acts(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func.__name__ == on:
                act(*args)
            return super().__torch_function__(func, types, args, kwargs)

    options = {"wrap": lambda t: t.as_subclass(Acts), "unwrap": plain, **options}
    return TensorSubject(name=name, **options)


def refuse(*_):
    raise ValueError("this is not supported")


def change_everything(*_):
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.use_deterministic_algorithms(True)
    torch.overrides.TorchFunctionMode.__enter__(Zeroes())
    torch.backends.mkldnn.enabled = False
    os.chdir(os.sep)
    raise NotImplementedError


class Zeroes(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return 0 if func is torch.sum else func(*args, **(kwargs or {}))


def poison_for_matrices(x):
    from tensorlaws.sim._poison import poison

    if x.ndim == 2:
        poison()


GUARDS = []


def leave_autograd_off(_):
    """As happens when an error keeps one of torch's guards alive."""
    GUARDS.append(torch._C._AutoDispatchBelowAutograd())
    GUARDS[-1].__enter__()


def overwrite_memory(_):
    """As a write out of bounds does, this kills a later and innocent op."""
    torch.Tensor.digamma_ = lambda self: os.abort()


class Float8(Wrapper):
    def __init__(self, held):
        self.codes = held.to(torch.float8_e4m3fn)


class NoData(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ == "tolist":
            raise KeyError("tolist")
        return super().__torch_function__(func, types, args, kwargs)


def no_data(tensor):
    return tensor.to("meta").as_subclass(NoData)


def jagged(tensor):
    return torch.nested.nested_tensor(list(tensor), layout=torch.jagged)


def is_matrix(tensor):
    return tensor.ndim == 2 and tensor.numel() > 0 and tensor.dtype == torch.float32


def half_has_no_state(tensor):
    return {"size": 1 // (tensor.dtype != torch.float16)}


class Tagged(Wrapper):
    def __init__(self, held):
        self.tags = {"affine": torch.eye(2), "space": "RAS", "history": [{"op": "load"}]}


SUBJECTS = [
    doing("sound", "", None),
    doing("adds_a_list", "linear", lambda *_: 1 + [2]),
    doing("refuses_in_words", "linear", refuse),
    doing("changes_everything", "abs", change_everything),
    doing("sets_a_flag", "abs", lambda x: setattr(torch.backends.cudnn, "benchmark", True)),
    doing("poisons", "abs", poison_for_matrices),
    doing("overwrites_memory", "abs", overwrite_memory, calls=["x.digamma_()"]),
    doing("leaves_autograd_off", "abs", leave_autograd_off),
    doing("bad_state", "", None, state=half_has_no_state),
    doing("own_call", "hypot", lambda x, y: x.neg_(), calls=["torch.hypot(x, y) + x"]),
    doing("mistyped_call", "", None, calls=["torch.ops.aten.no_such_op(x)"]),
    doing("mistyped_op", "", None, keeps=["chunck"]),
    TensorSubject(name="float8", wrap=Float8, unwrap=lambda t: t.held),
    TensorSubject(name="no_data", wrap=no_data, lift=no_data, unwrap=None),
    TensorSubject(
        name="jagged", wrap=jagged, unwrap=lambda t: t.to_padded_tensor(0), accepts=is_matrix
    ),
    *(
        TensorSubject(name=name, wrap=Tagged, unwrap=lambda t: t.held, state=vars_of, **options)
        for vars_of in [lambda t: t.tags]
        for name, options in {"strays": {}, "at_home": {"host_state": ["affine"]}}.items()
    ),
]


def run(name, law, *ops, lane="cpu", on=supervisor, **options):
    results = on.run(Job(f"{__file__}:{name}", name, law, lane, ops=ops, **options))
    assert [result.suite_error for result in results if result.suite_error] == []
    return results


@pytest.mark.parametrize(
    ("name", "law", "op", "verdict"),
    [
        ("adds_a_list", "dispatch.own_shapes", "linear", "crash"),
        ("refuses_in_words", "dispatch.own_shapes", "linear", "unsupported"),
        ("sound", "lifecycle.compile", "mul", "inherited"),
        ("no_data", "dispatch.own_shapes", "tolist", "crash"),
        ("float8", "lifecycle.pickle", "pickle", "inherited"),
        ("own_call", "dispatch.own_shapes", "hypot", "wrong"),
        ("strays", "lifecycle.to_device", "to", "wrong"),
        ("at_home", "lifecycle.to_device", "to", "pass"),
    ],
)
def test_verdict(name, law, op, verdict):
    [result] = run(name, law, op)
    # Later releases of torch may mend what is inherited.
    assert result.verdict in (verdict, "pass" if verdict == "inherited" else verdict), (
        result.message
    )


def test_global_state_does_not_outlive_a_case():
    after = run("changes_everything", "dispatch.own_shapes", "abs", "sum", "mm")
    assert [result.verdict for result in after] == ["unsupported", "pass", "pass"]
    sound = run("sound", "dispatch.own_shapes", "abs", "sum", "mm")
    assert [list(result.outcomes) for result in after] == [list(r.outcomes) for r in sound]


def test_dispatch_keys_do_not_outlive_a_case():
    run("leaves_autograd_off", "dispatch.own_shapes", "abs")
    [after] = run("leaves_autograd_off", "autograd.double_backward", "tanh")
    assert after.verdict == "pass"


def test_a_subject_may_set_a_backend_flag_after_opinfo_is_imported():
    assert [result.verdict for result in run("sets_a_flag", "dispatch.opinfo", "abs")] == ["pass"]


def test_cases_do_not_depend_on_what_the_subject_did():
    for law in ("programs.sequences", "programs.op_twice", "layout.view_strides"):
        sound, faulty = (run(name, law, "", "linear", "t") for name in ("sound", "adds_a_list"))
        assert [list(result.outcomes) for result in sound] == [list(r.outcomes) for r in faulty]


def test_a_seed_gives_the_same_samples_whatever_ran_before():
    def huber_loss(*before):
        fresh = Supervisor()
        try:
            results = run("sound", "dispatch.opinfo", *before, "huber_loss", on=fresh)
            return next(result.outcomes for result in results if result.op == "huber_loss")
        finally:
            fresh.stop()

    assert huber_loss() == huber_loss("b*", "smooth_l1_loss")


@pytest.mark.lanes("sim")
def test_a_poisoned_device_costs_one_case():
    absolute, negated = run("poisons", "dispatch.own_shapes", "abs", "neg", lane="sim")
    assert list(absolute.outcomes.values()) == ["crash", "pass", "pass"]
    assert "left the device unusable" in absolute.message
    assert negated.verdict == "pass"


def test_a_death_that_an_earlier_law_caused_is_not_blamed_on_a_later_one():
    run("overwrites_memory", "dispatch.own_shapes", "abs")
    [later] = run("overwrites_memory", "dispatch.in_place", "digamma")
    assert later.verdict == "pass"


def test_a_wrap_that_breaks_the_basics_is_told_once():
    results = [*run("jagged", "dispatch.round_trip"), *run("jagged", "dispatch.own_shapes")]
    failing = [result for result in results if result.fails]
    assert {(result.law, result.cause) for result in failing} == {("dispatch.round_trip", "wrap")}
    assert len({result.script for result in failing}) == 1


@pytest.mark.parametrize(
    ("name", "law", "message"),
    [
        ("bad_state", "lifecycle.to_dtype", r"state, on a torch.float16 tensor.*ZeroDivisionError"),
        ("mistyped_call", "dispatch.own_shapes", r"calls has .*no_such_op.*AttributeError"),
        ("mistyped_op", "dispatch.keeps", r"keeps names 'chunck', which is no op"),
    ],
)
def test_a_fault_in_the_adapter_names_the_option(name, law, message):
    with pytest.raises(UsageError, match=message):
        run(name, law)


@pytest.mark.parametrize("seed", [-1, 2**64 - 1, 16**40])  # the last is as large as a commit's hash
def test_any_whole_number_is_a_seed(seed):
    job = Job(f"{__file__}:sound", "sound", "dispatch.random", "cpu", seed=seed)
    assert {result.verdict for result in supervisor.run(job)} == {"pass"}


def test_an_error_in_the_suite_costs_one_law():
    job = Job(f"{__file__}:sound", "sound", "dispatch.random", "cpu", seed=math.nan)
    [result] = supervisor.run(job)
    assert (result.fails, "Traceback" in result.suite_error) == (False, True)
    assert {result.verdict for result in run("sound", "dispatch.random")} == {"pass"}


ADAPTER = """\
import torch
from tensorlaws import TensorSubject
from tensorlaws._kinds.tensor.controls import empty_subclass, sound_wrapper

base = {base}
subject = TensorSubject(name="drawn", wrap=base.wrap, unwrap=base.unwrap, {options})
"""
DRAWN_OPS = ["add", "chunk", "linear", "copy", "unbind", "to"]
SHAPES = st.lists(st.lists(st.sampled_from([1, 2, 3, 7]), max_size=5), min_size=1, max_size=2)
OPTIONS = {
    "accepts": st.sampled_from(["lambda t: t.dtype == torch.int8", "lambda t: t.numel() < 400"]),
    "lift": st.just("base.wrap"),
    "variants": st.just("[base.wrap]"),
    "waives": st.dictionaries(st.sampled_from(TensorSubject._promises), st.just("by design")),
    "keeps": st.lists(st.sampled_from(["add", "chunk", "clone", "erf"]), unique=True),
    "calls": st.lists(st.sampled_from(["torch.fmax(x, y)", "x.sgn_()"]), unique=True),
    "tolerance": st.just({"*": 0.1}),
}


@pytest.mark.sampled(1)
def test_a_sound_subject_has_no_fault_whatever_its_options(tmp_path_factory, is_sample):
    """From seeded bytes, since `derandomize` draws other options whenever some source changes."""

    @hypothesis.settings(deadline=None, database=None)
    @hypothesis.given(
        base=st.sampled_from(["empty_subclass", "sound_wrapper"]),
        options=st.fixed_dictionaries({"shapes": SHAPES}, optional=OPTIONS),
        ops=st.lists(st.sampled_from(DRAWN_OPS), min_size=2),
    )
    def test(base, options, ops):
        has_no_fault(tmp_path_factory.mktemp("drawn") / "adapter.py", base, options, ops)

    runs = (test.hypothesis.fuzz_one_input(random.Random(n).randbytes(4096)) for n in range(100))
    count = 1 if is_sample else 6
    assert len(list(itertools.islice(filter(None, runs), count))) == count


def has_no_fault(path, base, options, ops):
    written = ", ".join(f"{name}={value}" for name, value in options.items())
    path.write_text(ADAPTER.format(base=base, options=written))
    try:
        [described] = supervisor.describe(f"{path}:drawn", "cpu")
        costly = ("compile", "distributed", "works_with")
        cheap = [law for law in described["laws"] if not law.startswith(costly)]
        jobs = [Job(described["target"], "drawn", law, "cpu", ops=(*ops, "")) for law in cheap]
        results = [result for job in jobs for result in supervisor.run(job)]
    except UsageError as error:
        hypothesis.assume("accepts refuses every tensor" not in str(error))
        raise
    assert [(r.law, r.message, r.suite_error) for r in results if r.fails or r.suite_error] == []
    assert any(result.verdict == "pass" for result in results)
