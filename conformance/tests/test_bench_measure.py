"""The workloads, the counters and the timer, in this process."""

import contextlib
import dataclasses
import functools
import itertools
import time

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from bench_subjects import adapt, watched
from tensorlaws import OffloadSubject, RecorderSubject, asv_suite
from tensorlaws._bench import counters, measure, timing
from tensorlaws._bench.workload import Job, Variant
from tensorlaws._bench.workloads import holders, recorders, workloads_for
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import Wrong
from tensorlaws._core.lane import open_lane
from tensorlaws._private.quantized import quantized
from tensorlaws_impl import subjects


@pytest.fixture
def lane(device):
    return open_lane(device.type)


def measured(subject, name, lane):
    return measure.measure(subject, workloads_for(subject, lane.name)[name], lane, lambda: None)


@pytest.mark.lanes("cpu", "meta", "sim", "cuda")
@pytest.mark.parametrize(
    "name", ["inference_parameter", "meta_tensor_cuda", "input_storage", "stateful_tensor"]
)
def test_the_reference_is_right_on_each_small_workload(name, lane):
    subject = getattr(subjects, name)
    for workload in workloads_for(subject, lane.name).values():
        if "large" not in workload.name:
            measure.check_again(subject, measure.checked(subject, workload, lane))


@pytest.mark.sampled(2)
@pytest.mark.lanes("cpu", "sim", "cuda")
@pytest.mark.parametrize("name", list(workloads_for(subjects.offload, "cpu")))
def test_the_engine_is_right_on_each_workload(name, lane):
    assert measure.checked(subjects.offload, workloads_for(subjects.offload, lane.name)[name], lane)


def test_a_quantizers_rounding_is_no_fault(lane):
    subject = adapt(wrap=lambda t: watched.wrap((t * 8).round() / 8), shapes=[(8, 16)])
    for name in ("wrap.large", "linear.large", "mul_.small"):
        assert measured(subject, name, lane).verdict == "pass"
    doubling = adapt(wrap=lambda t: watched.wrap(t * 2))
    assert measured(doubling, "wrap.small", lane).verdict == "wrong"


@pytest.mark.parametrize(
    ("options", "name", "verdict", "words"),
    [
        ({"waives": {"in-place": "frozen"}}, "mul_.small", "unsupported", "in-place: frozen"),
        ({"accepts": lambda t: t.numel() < 99}, "add.large", "not_exercised", "larger than (4, 6)"),
        ({"shapes": [(6,)]}, "linear.small", "not_exercised", "no matrix"),
        ({"accepts": lambda t: t.dtype == torch.int8}, "softmax.small", "not_exercised", "rejects"),
        ({"known": {"dispatch.opinfo[add]": "a bug"}}, "add.small", "known", "plain torch gives"),
        ({"known": {"dispatch.opinfo[add]@sim": "a bug"}}, "add.small", "wrong", "plain torch"),
    ],
)
def test_a_workload_without_a_ratio_says_why(lane, monkeypatch, options, name, verdict, words):
    monkeypatch.setenv("TROUBLE", "wrong")
    benchmark = measured(adapt(**options), name, lane)
    assert (benchmark.verdict, benchmark.ratio) == (verdict, None)
    assert words in benchmark.message


@pytest.mark.parametrize(
    ("name", "wrong_from", "words"),
    [
        ("transformer.token", 4, "step 4"),
        ("hooks.resident.backward", 9, "once it had been timed"),
        ("experts.token", 9, "once it had been timed"),
    ],
)
def test_an_engine_that_goes_wrong_once_it_has_learned_is_not_timed(lane, name, wrong_from, words):
    def manage(module, device, budget):
        passes = itertools.count(1)
        module.register_forward_hook(lambda m, x, y: y * (next(passes) < wrong_from))
        return module

    benchmark = measured(OffloadSubject(name="late", manage=manage), name, lane)
    assert (benchmark.verdict, benchmark.message[: len(words)]) == ("wrong", words)


def remembering(key, after=0):
    """A function that keeps its results by ``key(*args)``, once it has had ``after`` calls."""
    results, calls = {}, itertools.count()

    def remember(function, *args, **kwargs):
        if next(calls) < after or key(*args) not in results:
            results[key(*args)] = function(*args, **kwargs)
        return results[key(*args)]

    return remember


KEYS = {
    "nothing": (lambda *args: None, 0),
    "addresses": (lambda *args: tuple(map(id, args)), 0),
    "nothing, once warm": (lambda *args: None, 6),
}


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("name", ["linear.small", "layer.forward.small"])
def test_a_subclass_that_reuses_a_result_is_not_timed(lane, name, key):
    remember = remembering(*KEYS[key])

    class Stale(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            run = super().__torch_function__
            if func is not torch.nn.functional.linear:
                return run(func, types, args, kwargs)
            return remember(lambda *args: run(func, types, args, kwargs), *args)

    benchmark = measured(adapt(wrap=lambda t: t.as_subclass(Stale)), name, lane)
    assert (benchmark.verdict, benchmark.ratio) == ("wrong", None)


@pytest.mark.parametrize("op", ["mul_", "copy_"])
def test_a_write_that_is_skipped_once_warm_is_not_timed(lane, op):
    calls = itertools.count()

    class Lazy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is getattr(torch.Tensor, op) and next(calls) >= 6:
                return args[0]
            return super().__torch_function__(func, types, args, kwargs)

    benchmark = measured(adapt(wrap=lambda t: t.as_subclass(Lazy)), f"{op}.small", lane)
    assert (benchmark.verdict, benchmark.message[:22]) == ("wrong", "once it had been timed")


def test_a_right_cache_of_results_is_timed_on_new_inputs(lane):
    remember = remembering(lambda x, weight: (id(weight), id(x), x._version))

    class Caching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            run = super().__torch_function__
            if func is not torch.nn.functional.linear:
                return run(func, types, args, kwargs)
            return remember(lambda *args: time.sleep(0.002) or run(func, types, args), *args)

    benchmark = measured(adapt(wrap=lambda t: t.as_subclass(Caching)), "linear.small", lane)
    assert benchmark.seconds >= 0.002
    assert "each timed step got new ones" in benchmark.message
    assert measured(watched, "linear.small", lane).message == ""


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("name", ["hooks.evicting.forward", "transformer.token"])
def test_an_engine_that_reuses_a_result_is_not_timed(lane, name, key):
    def manage(module, device, budget):
        module.forward = functools.partial(remembering(*KEYS[key]), module.forward)
        return module

    assert measured(OffloadSubject(name="stale", manage=manage), name, lane).verdict == "wrong"


class KeepsFirst(recorders.Clones):
    def put(self, inputs):
        if not hasattr(self, "_kept"):
            super().put(inputs)


class KeepsReferences(recorders.Clones):
    def put(self, inputs):
        self._kept = inputs


@pytest.mark.parametrize("kind", [KeepsFirst, KeepsReferences])
@pytest.mark.parametrize("name", ["put.small", "get.small"])
def test_a_recorder_that_skips_its_work_is_not_timed(lane, kind, name):
    assert measured(RecorderSubject(name="lazy", make=kind), name, lane).verdict == "wrong"


@pytest.mark.parametrize("name", ["make", "payload", "reset_payload", "copy_payload.small"])
def test_a_holder_that_skips_its_work_is_not_timed(lane, name):
    role, once = name.split(".")[0], remembering(lambda *args: None)
    if role == "make":
        options = {"make": functools.partial(once, holders.Bare)}
    elif role == "payload":
        options = {"methods": {role: lambda held: once(getattr, held, role)}}
    else:
        options = {"methods": {role: lambda held, new: once(getattr(held, role), new)}}
    assert measured(dataclasses.replace(holders.PLAIN, **options), name, lane).verdict == "wrong"


def test_an_engine_need_not_have_every_feature(lane):
    def manage(module, device, budget):
        assert all(type(weight) is torch.nn.Parameter for weight in module.parameters())
        return module

    for name, words in [
        ("quantized.token", "takes no quantized weights"),
        ("files.token", "no manage_files"),
        ("masters.training", "no master_optimizer"),
    ]:
        benchmark = measured(OffloadSubject(name="simple", manage=manage), name, lane)
        assert (benchmark.verdict, words in benchmark.message) == ("unsupported", True)


def test_an_optimizer_that_does_nothing_is_not_timed(lane):
    idle = OffloadSubject(
        name="idle",
        manage=lambda module, device, budget: module,
        optimizer=lambda model, kind, **options: kind(model.parameters(), lr=0),
    )
    assert measured(idle, "transformer.training", lane).verdict == "wrong"


@pytest.mark.lanes("cpu", "sim")
def test_counts_are_the_same_each_time(lane):
    name = "hooks.evicting.forward" if lane.name == "sim" else "hooks.evicting.backward"
    first, second = (measured(subjects.offload, name, lane) for _ in range(2))
    assert first.counts == second.counts
    assert first.counts["bytes_moved"] > first.plain_counts["bytes_moved"]


def test_a_subject_that_fails_under_a_dispatch_mode_keeps_its_ratio(lane, monkeypatch):
    monkeypatch.setattr(counters, "ops", lambda step: 1 / 0)
    benchmark = measured(watched, "add.small", lane)
    assert benchmark.ratio > 0
    assert list(benchmark.counts) == ["python_calls", "allocations"]
    assert "ops were not counted" in benchmark.message


def blocking(module, device, budget):
    """Each layer's weights come just before it runs, on its own stream."""
    for layer in module:
        weight, bias = layer.weight, layer.bias
        layer.forward = lambda x, w=weight, b=bias: torch.addmm(b.to(device), x, w.to(device).t())
    return module


@pytest.mark.lanes("sim")
def test_blocking_copies_give_an_overlap_of_two(lane):
    benchmark = measured(OffloadSubject(name="b", manage=blocking), "overlap.inference", lane)
    assert benchmark.ratio == pytest.approx(2, abs=0.03)


@pytest.mark.lanes("sim")
def test_an_engine_that_moves_nothing_is_told_so(lane):
    keeping = OffloadSubject(name="k", manage=lambda module, device, budget: module.to(device))
    benchmark = measured(keeping, "overlap.inference", lane)
    assert (benchmark.ratio, benchmark.message[:20]) == (1, "nothing was uploaded")


@pytest.mark.lanes("cpu", "sim")
def test_calls_are_counted_exactly_and_without_those_of_sim(device):
    def inner():
        return len("")

    x = torch.ones(2, device=device, requires_grad=True)
    assert counters.python_calls(lambda: None) == 0
    assert counters.python_calls(lambda: (inner(), inner())) == 4
    assert counters.python_calls(lambda: torch.relu(x)) == 1
    without_hook = counters.python_calls(lambda: torch.autograd.grad(x.sum(), x))
    x.register_hook(lambda grad: inner() or None)
    assert counters.python_calls(lambda: torch.autograd.grad(x.sum(), x)) == without_hook + 3


def test_the_length_of_the_path_costs_no_calls(monkeypatch, tmp_path):
    def step():
        with contextlib.suppress(ImportError):
            import an_absent_kernel_library  # noqa: F401

    before = counters.python_calls(step)
    monkeypatch.syspath_prepend(tmp_path)
    assert counters.python_calls(step) == before


def test_keys_that_collide_cost_no_calls():
    @dataclasses.dataclass(frozen=True)
    class Key:
        number: int
        address: int

        def __hash__(self):
            return self.address

    def calls(*addresses):
        keys = [Key(*pair) for pair in enumerate(addresses)]
        table = set(keys)
        return counters.python_calls(lambda: keys[-1] in table)

    assert calls(1, 2, 3) == calls(1, 1, 1)


@pytest.mark.lanes("cpu", "sim", "cuda")
def test_allocations_are_counted_exactly(device, capfd):
    x = torch.ones(8, device=device)
    assert counters.allocations(lambda: x.add_(x)[1:], device) == 0
    assert counters.allocations(lambda: (x + x) * x, device) == 2
    assert capfd.readouterr().err == ""


def test_ops_inside_a_subclass_are_counted():
    x = TwoTensor(torch.ones(8), torch.ones(8))
    assert dataclasses.astuple(counters.ops(x.clone)) == (3, 64, 0, 0)
    weight = quantized(torch.nn.Linear(4, 2)).weight
    assert counters.ops(weight.sum).bytes_moved == 32  # its handler casts the codes with to()
    assert counters.ops(lambda: torch.nn.Parameter(x.a).data.to("meta")).bytes_moved == 0


def test_a_slow_spell_hits_both_sides_and_the_device_is_waited_for():
    now, queued, samples = 0.0, 0.0, 0

    def step(seconds):
        nonlocal queued
        queued += seconds * (5 if 20 < samples < 41 else 1)

    def wait():
        nonlocal now, queued, samples
        now, queued, samples = now + queued, 0, samples + 1

    jobs = {
        "slow": Job([Variant(lambda: step(0.003))]),
        "quick": Job([Variant(lambda: step(0.001))]),
    }
    times = timing.in_turns(jobs, wait, seconds=0.05, clock=lambda: now)
    assert max(times["quick"]) == pytest.approx(0.005)
    assert timing.Ratio.of(times["slow"], times["quick"]) == pytest.approx((3, 3, 3))


def test_asv_gets_the_same_workloads_and_counts(lane, monkeypatch):
    suite = asv_suite(watched)
    assert (suite.__name__, suite.params) == ("watched", (list(workloads_for(watched, "cpu")),))
    for count, value in measured(watched, "clone.small", lane).counts.items():
        benchmarks = suite()
        benchmarks.setup("clone.small")
        assert getattr(benchmarks, f"track_{count}")("clone.small") == value
    benchmarks.time_step("clone.small")
    assert benchmarks.track_ratio("clone.small") > 0
    for trouble, error in [("refuses", NotImplementedError), ("wrong", Wrong)]:
        monkeypatch.setenv("TROUBLE", trouble)
        with pytest.raises(error):
            suite().setup("add.small")


def test_asv_names_stay_apart():
    suites = [asv_suite(adapt("int8 (sym)")), asv_suite(adapt("int8 [sym]"))]
    suites += [asv_suite(watched), asv_suite(watched, device="sim")]
    assert len({suite.__name__ for suite in suites if suite.__name__.isidentifier()}) == 4
    assert not hasattr(suites[-1], "time_step")
    with pytest.raises(UsageError, match="takes one subject"):
        asv_suite([watched])
