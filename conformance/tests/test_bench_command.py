"""`tensorlaws bench` from end to end."""

import json
import signal
from pathlib import Path

import pytest

from tensorlaws._bench import command
from tensorlaws._bench import run as running
from tensorlaws._bench.results import Benchmark
from tensorlaws._run.pool import SuiteError
from test_command import run  # noqa: F401

SUBJECTS = Path(__file__).with_name("bench_subjects.py")
WATCHED = f"{SUBJECTS}:watched"
TWO = ["--workload", "add.small", "--workload", "relu.small"]


@pytest.fixture
def bench(run, monkeypatch):  # noqa: F811
    def bench(*arguments, trouble=""):
        monkeypatch.setenv("TROUBLE", trouble)
        return run("bench", *arguments)

    return bench


def rows(name="bench.json"):
    saved = json.loads(Path(name).read_text())
    assert saved["format"] == 1
    return {row["workload"]: row for row in saved["benchmarks"]}


def test_ratios_and_counts_are_shown_and_written(bench):
    status, out, err = bench(SUBJECTS, *TWO, "--json", "bench.json", "--html", "bench.html")
    assert status == 0
    assert out.endswith("OK: 4 of 4 workloads measured\n")
    assert "[1/4] watched  add.small  cpu: " in err
    row = rows()["add.small"]
    low, high = row["quartiles"]
    assert 0 < low <= row["ratio"] <= high
    assert (row["device"], row["modelled"]) == ("cpu", False)
    assert row["counts"].pop("python_calls") > row["plain_counts"].pop("python_calls")
    assert row["counts"] == {"allocations": 1, "dispatches": 1, "bytes_moved": 0}
    page = Path("bench.html").read_text()
    assert page.count('<table class="ratios">') == 1
    assert page.count('<svg class="plot"') == 4
    assert "&lt;b&gt;odd&lt;/b&gt; &amp; co" in page


def test_a_baseline_gates_on_answers_counts_and_times(bench):
    assert bench(WATCHED, *TWO, "--json", "bench.json")[0] == 0
    saved = Path("bench.json").read_bytes()
    for trouble, status, words in [
        ("", 0, "NO COUNT ROSE"),
        ("few calls", 0, "NO COUNT ROSE"),
        ("calls", 1, "COSTS MORE  watched  cpu  add.small\n  python_calls rose from"),
        ("copies", 1, "bytes_moved rose from 0 to 32"),
        ("refuses", 1, "LOST  watched  cpu  add.small"),
        ("is slow", 1, "SLOWER  watched  cpu  add.small"),
        ("repeats its first result", 1, "WRONG  watched  cpu  add.small"),
    ]:
        files = ["--baseline", "bench.json", *(["--json", "bench.json"] if status else [])]
        outcome = bench(WATCHED, *TWO, *files, trouble=trouble)
        assert (outcome[0], words in outcome[1]) == (status, True), outcome
    assert Path("bench.json").read_bytes() == saved


@pytest.mark.parametrize(
    ("trouble", "status", "verdict", "words"),
    [
        ("wrong", 1, "wrong", "plain torch gives"),
        ("refuses", 0, "unsupported", "no <sums> here"),
        ("raises", 1, "crash", "TypeError"),
        ("exits", 1, "crash", "killed the process (exit status 7)"),
    ],
)
def test_a_workload_that_fails_gets_no_ratio(bench, trouble, status, verdict, words):
    assert bench(WATCHED, *TWO, "--json", "bench.json", trouble=trouble)[0] == status
    add, relu = rows().values()
    assert (add["verdict"], add["ratio"], add["counts"]) == (verdict, None, {})
    assert words in add["message"]
    assert relu["ratio"] > 0
    assert bench(WATCHED, *TWO, "--baseline", "bench.json", trouble=trouble)[0] == 0


def test_an_op_that_hangs_is_waited_for_once(bench):
    arguments = ["--workload", "add.*", "--timeout", 1, "--json", "bench.json"]
    assert bench(WATCHED, *arguments, trouble="hangs")[0] == 1
    small, large = rows().values()
    assert "did not end within 1 s (in <lambda>, at bench_subjects.py:" in small["message"]
    assert large["message"] == "not tried, as add.small hung"


def test_a_changed_setting_ends_with_its_workload(bench):
    arguments = [WATCHED, "--workload", "add.small", "--workload", "wrap.small", "--json"]
    bench(*arguments, "bench.json")
    bench(*arguments, "after.json", trouble="sets dtype")
    assert rows("after.json")["wrap.small"]["plain_counts"] == rows()["wrap.small"]["plain_counts"]


def test_a_subject_that_refuses_everything_fails(bench):
    status, out, _ = bench(WATCHED, "--workload", "add.*", trouble="refuses")
    assert status == 1
    assert "NOTHING MEASURED  watched  cpu" in out


def test_a_bug_in_the_suite_costs_one_workload(bench, monkeypatch):
    def measured(team, task, name, timeout, real=running._measured):
        if name == "add.small":
            raise SuiteError("Traceback: planted")
        return real(team, task, name, timeout)

    monkeypatch.setattr(running, "_measured", measured)
    status, out, _ = bench(WATCHED, *TWO, "--json", "bench.json")
    assert (status, "planted" in out) == (3, True)
    assert [row["suite_error"] for row in rows().values()] == [True, False]


def faking(monkeypatch, measure):
    """Let ``measure(workload)`` give the fields of each benchmark, with no worker."""

    def benchmarks_of(task, timeout):
        for name in task.ops:
            yield Benchmark(task.subject, task.lane, name, **measure(name))

    monkeypatch.setattr(command, "benchmarks_of", benchmarks_of)


def timed(ratio, spread=1.1, plain_seconds=1e-6):
    quartiles, seconds = (ratio / spread, ratio * spread), ratio * plain_seconds
    return {
        "ratio": ratio,
        "quartiles": quartiles,
        "seconds": seconds,
        "plain_seconds": plain_seconds,
    }


@pytest.mark.parametrize(
    ("tries", "status"),
    [
        pytest.param([timed(10)] * 3, 1, id="five times slower"),
        pytest.param([timed(5)], 0, id="within what machines differ by"),
        pytest.param([timed(2, plain_seconds=1e-4)], 0, id="a slow machine"),
        pytest.param([timed(10, plain_seconds=2e-7)], 0, id="plain torch got faster"),
        pytest.param([timed(10, spread=3)], 0, id="rounds that disagree"),
        pytest.param([timed(100), timed(100), timed(2)], 0, id="a slow spell"),
    ],
)
def test_only_a_slowdown_that_cannot_be_noise_fails(bench, monkeypatch, tries, status):
    waiting = [timed(2), *tries]
    faking(monkeypatch, lambda name: waiting.pop(0))
    assert bench(WATCHED, *TWO[:2], "--json", "bench.json")[0] == 0
    assert (bench(WATCHED, *TWO[:2], "--baseline", "bench.json")[0], waiting) == (status, [])


def test_a_part_never_replaces_a_wider_baseline(bench, monkeypatch):
    faking(monkeypatch, lambda name: timed(2))
    bench(WATCHED, *TWO, "--json", "bench.json")
    status, _, err = bench(WATCHED, *TWO[:2], "--json", "bench.json")
    assert (status, "would lose 1 workload" in err, "relu.small" in err) == (2, True, True)
    status, _, err = bench(WATCHED, *TWO[:2], "--json", "bench.json", "--baseline", "bench.json")
    assert (status, "covers only a part" in err) == (0, True)
    assert list(rows()) == ["add.small", "relu.small"]
    assert bench(WATCHED, *TWO, "--workload", "sum.small", "--json", "bench.json")[0] == 0
    assert len(rows()) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_that_is_stopped_keeps_what_it_measured(bench, monkeypatch, request, number):
    earlier = signal.signal(number, signal.default_int_handler)  # a shell may have it ignored
    request.addfinalizer(lambda: signal.signal(number, earlier))
    faking(monkeypatch, lambda name: timed(2))
    bench(WATCHED, *TWO, "--json", "whole.json")
    whole = Path("whole.json").read_bytes()
    faking(
        monkeypatch, lambda name: timed(2) if name == "add.small" else signal.raise_signal(number)
    )
    for given, written in [("new.json", "new.json"), ("whole.json", "whole.partial.json")]:
        files = ["--baseline", "whole.json", "--json", given, "--html", "bench.html"]
        status, out, _ = bench(WATCHED, *TWO, *files)
        assert (status, "add.small" in out, "LOST" in out) == (128 + number, True, False)
        assert f"PARTIAL, stopped by {number.name}" in out
        assert "PARTIAL" in Path("bench.html").read_text()
        assert json.loads(Path(written).read_text())["partial"] == number.name
        assert list(rows(written)) == ["add.small"]
    assert Path("whole.json").read_bytes() == whole


def test_a_run_that_is_stopped_as_it_starts_leaves_no_stale_page(bench, monkeypatch):
    Path("bench.html").write_text("<!doctype html><title>tensorlaws bench</title>OK")
    monkeypatch.setattr(command, "plan", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert bench(WATCHED, "--html", "bench.html")[0] == 143
    assert "PARTIAL" in Path("bench.html").read_text()


def test_the_figures_of_the_first_release_still_gate(bench):
    """The sample's count of calls is that of one Python and one torch, so it is set aside."""
    saved = json.loads((SUBJECTS.parent / "samples" / "bench-format-1.json").read_bytes())
    for row in saved["benchmarks"]:
        del row["counts"]["python_calls"]
    Path("old.json").write_text(json.dumps(saved))
    assert bench(WATCHED, *TWO, "--baseline", "old.json")[0] == 0
    for trouble, words in [("copies", "COSTS MORE"), ("is slow", "SLOWER")]:
        status, out, _ = bench(WATCHED, *TWO[:2], "--baseline", "old.json", trouble=trouble)
        assert (status, words in out) == (1, True)


@pytest.mark.parametrize("option", ["--json", "--html", "--trace"])
def test_no_output_replaces_a_file_of_the_users(bench, option):
    Path("mine.py").write_text("x = 1\n")
    status, _, err = bench(WATCHED, option, "mine.py")
    assert (status, "tensorlaws did not write" in err) == (2, True)
    assert Path("mine.py").read_text() == "x = 1\n"


OTHER_ROW = {"subject": "other", "device": "cpu", "workload": "add.small", "counts": {}}


@pytest.mark.parametrize(
    ("arguments", "baseline", "words"),
    [
        (["absent.py"], None, "there is no file absent.py"),
        ([WATCHED, "--workload", "ad"], None, "--workload ad matches none of: add.small"),
        ([WATCHED, "--trace", "t.json"], None, "--trace needs an overlap workload"),
        ([WATCHED, "--json", "absent/b.json"], None, "there is no folder"),
        ([WATCHED, "--json", SUBJECTS], None, "would overwrite the file given as a target"),
        (["tensorlaws_impl.subjects:offload", "--device", "meta"], None, "no workload applies"),
        ([WATCHED, "--baseline", "absent.json"], None, "cannot be read"),
        ([WATCHED, "--html", "b.json"], {"benchmarks": []}, "would overwrite the baseline"),
        ([WATCHED], {"results": []}, "give what `tensorlaws bench --json` wrote"),
        ([WATCHED], {"format": 2, "benchmarks": []}, "upgrade tensorlaws"),
        ([WATCHED], {"benchmarks": [OTHER_ROW]}, "it holds other on cpu"),
        ([WATCHED], {"benchmarks": [OTHER_ROW] * 2}, "is there twice"),
        ([WATCHED], {"benchmarks": [OTHER_ROW | {"counts": {"a": "1"}}]}, "must be an integer"),
        ([WATCHED], {"benchmarks": [OTHER_ROW | {"ratio": "2"}]}, '"ratio" must be null or a'),
        ([WATCHED], {"benchmarks": [OTHER_ROW | {"quartiles": [1]}]}, "null or two numbers"),
    ],
)
def test_wrong_usage_is_told_before_the_run(bench, arguments, baseline, words):
    if baseline is not None:
        Path("b.json").write_text(json.dumps({"format": 1, **baseline}))
        arguments = [*arguments, "--baseline", "b.json"]
    status, out, err = bench(*arguments)
    assert (status, out) == (2, "")
    assert words in err


@pytest.mark.sweep
def test_a_subject_with_ranks_runs_on_the_fewest(bench):
    arguments = ["--workload", "hooks.evicting.forward", "--json", "bench.json"]
    assert bench("tensorlaws_impl.subjects:sharded", *arguments)[0] == 0
    [row] = rows().values()
    assert row["ranks"] == 2
    assert row["counts"]["collectives"] > 0


@pytest.mark.sweep
@pytest.mark.lanes("sim")
def test_overlap_is_modelled_drawn_and_traced(bench):
    files = ["--json", "bench.json", "--html", "bench.html", "--trace", "trace.json"]
    arguments = ["--device", "sim", "--workload", "overlap.inference", *files]
    status, out, _ = bench("tensorlaws_impl.subjects:offload", *arguments)
    [row] = rows().values()
    assert (status, row["modelled"]) == (0, True)
    assert f"{row['ratio']:.2f} (modelled)" in out
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert "offload, overlap.inference: sim, modelled" in events[0]["args"]["name"]
    assert max(s["ts"] + s["dur"] for s in spans) == pytest.approx(4e6 * row["seconds"], rel=1e-3)
    assert Path("bench.html").read_text().count("</title></rect>") == len(spans)
