"""Reading, writing and merging reports. The samples pin the formats: never change them."""

import json
import os
import site
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from report_builders import cases, failing, run_of
from tensorlaws._core.errors import UsageError
from tensorlaws._core.result import Result
from tensorlaws._report import baseline_file, console, files, outputs, paths
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.judgement import judge
from tensorlaws._report.merge import merge
from tensorlaws._report.model import Shard
from tensorlaws._report.publish import Publisher

REPORT = Path(__file__).parent / "samples" / "report-format-1.json"
BASELINE = REPORT.with_name("baseline-format-1.json")
BASELINE_2 = REPORT.with_name("baseline-format-2.json")
BASELINE_3 = REPORT.with_name("baseline-format-3.json")
SAMPLE = files.read_report(REPORT)
DETAILED = replace(
    SAMPLE,
    shard=None,
    results=[
        cases("..W.uC", "copy_", "the handler of aten.copy_", blame="lib/q.py:7", complexity=3),
        cases("..u", "mm", missing_ops={"aten.bmm.default": 1}),
        cases("uu", "exp"),
        *(cases("...", op) for op in ("abs", "add", "t")),
        cases("ii", None, law="b.one"),
    ],
)
WITH_SYMPTOMS = replace(
    DETAILED,
    results=[*DETAILED.results, failing("dtype,values/2/0.25", "error/1/-", op="pow", seeded=True)],
    suite="0123456789ab",
    accepted={"s": {"cpu": {"(4, 6)": "float32 int8", "()": ""}}},
    required={"s": ["mm"]},
)


def verdicts(baseline):
    ops = ((job, op, each) for job, law in baseline.jobs.items() for op, each in law.ops.items())
    return {(job, op): each.standing for job, op, each in ops if each.standing != "unsupported"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, name="saved.json", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return Path(name)


def test_format_1_is_read_as_pinned_and_only_gains_keys():
    assert (SAMPLE.seed, SAMPLE.libraries) == (3, {"mine": {"mylib": "1.2"}})
    assert SAMPLE.results[0].key == ("mine", "dispatch.values", "cpu", "add")
    pinned, written = json.loads(REPORT.read_text()), json.loads(files.to_json(SAMPLE))
    assert written.pop("results") == [row | {"blame": None} for row in pinned.pop("results")]
    assert pinned.items() <= written.items()
    assert baseline_file.read(REPORT) == Baseline.of(SAMPLE)
    assert verdicts(baseline_file.read(BASELINE)) == verdicts(Baseline.of(SAMPLE))


def test_baseline_format_2_is_read_as_pinned_and_gates_by_case():
    baseline = baseline_file.read(BASELINE_2)
    assert verdicts(baseline) == verdicts(Baseline.of(DETAILED))
    assert judge(DETAILED, baseline, strict=True).passes
    worse = [cases(".WW.uC", "copy_", "the handler of aten.copy_"), *DETAILED.results[1:]]
    assert judge(replace(DETAILED, results=worse), baseline).failing == worse[:1]


def test_baseline_format_3_is_read_as_pinned_and_as_written():
    baseline = Baseline.of(WITH_SYMPTOMS)
    text = baseline_file.to_json(baseline)
    assert baseline_file.read(BASELINE_3) == baseline_file.read(saved(text)) == baseline
    assert json.loads(text)["subjects"] == json.loads(BASELINE_3.read_text())["subjects"]
    reformatted = json.dumps(json.loads(text), sort_keys=True, indent=4)
    assert baseline_file.read(saved(reformatted)) == baseline
    assert ("t", "cpu", "a.one") in baseline_file.read(saved(text.replace('"s"', '"t"'))).jobs


def test_a_report_carries_all_that_a_baseline_needs():
    report = saved(files.to_json(WITH_SYMPTOMS))
    assert files.read_report(report) == merge([report]) == WITH_SYMPTOMS
    assert baseline_file.read(report) == Baseline.of(WITH_SYMPTOMS)
    narrow = replace(DETAILED, ops=["a*"], rerun=True, partial="SIGTERM")
    assert files.read_report(saved(files.to_json(narrow))) == merge([report]) == narrow
    assert judge(narrow).exit_status == 1


def test_keys_of_a_later_release_are_passed_over():
    text = REPORT.read_text().replace('"seed"', '"later": 1, "seed"')
    assert files.read_report(saved(text.replace('"cases"', '"later": 1, "cases"'))) == SAMPLE


def test_a_baseline_needs_only_the_verdicts():
    row = {"subject": "s", "law": "a.b", "device": "cpu", "op": None, "verdict": "crash"}
    baseline = baseline_file.read(saved(json.dumps({"format": 1, "results": [row]})))
    assert verdicts(baseline) == {(("s", "cpu", "a.b"), ""): "crash"}


@pytest.mark.parametrize(
    "sample", [REPORT, BASELINE, BASELINE_2, BASELINE_3], ids=lambda path: path.name
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_from_windows_reads_the_same(sample, encoding):
    path = saved(sample.read_text().replace("\n", "\r\n"), encoding=encoding)
    assert baseline_file.read(path) == baseline_file.read(sample)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line", [1, 9])
def test_merge_markers_are_named_with_their_line(encoding, line):
    lines = BASELINE_2.read_text().splitlines()
    lines[line - 1 : line] = ["<<<<<<< HEAD", lines[line - 1], "=======", ">>>>>>> main"]
    with pytest.raises(UsageError, match=f"has merge conflict markers, from line {line}: take"):
        baseline_file.read(saved("\r\n".join(lines), encoding=encoding))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("\n", "is empty"),
        (REPORT.read_text()[:300], "is not valid JSON: .* line"),
        ('{"format": 1, "format": 1}', 'has the key "format" twice'),
        ("[" * 100_000, "is not valid JSON"),
        ("[]", "was not written by tensorlaws"),
        ('{"format": 4}', "has format 4, which is newer: upgrade"),
        ('{"format": true}', '"format" must be an integer, not true'),
        ('{"format": 1}', '"results" is missing'),
        ('{"format": 1, "results": [3]}', 'item 1 of "results": expected an object'),
        (REPORT.read_text().replace('"abs"', "7"), 'item 2 .* "op" must be text or null, not 7'),
        (REPORT.read_text().replace('"pass"', '"ok"'), 'item 2 .* "verdict" is "ok"'),
        (BASELINE.read_text().replace('"pass"', '"ok"'), 'in "dispatch.values": "abs" is "ok"'),
        (BASELINE_2.read_text().replace('"pass"', '"ok"'), 'in "a.one": "ok" is none of wrong'),
        (BASELINE_2.read_text().replace("..W", "..?"), '"copy_" is not a digest and'),
        (BASELINE_2.read_text().replace('"mm"', '"copy_"'), '"copy_" is both wrong and pass'),
        (BASELINE_3.read_text().replace('"bug"', '"gone"'), "was edited or merged by hand"),
        (BASELINE_3.read_text().replace('"cpu": "e', '"cpu": "f'), "was edited or merged by hand"),
        (BASELINE_3.read_text().replace('"cases"', '"others"'), '"cases" is missing'),
    ],
    ids=lambda text: text[:20],
)
def test_a_broken_baseline_is_explained(text, complaint):
    with pytest.raises(UsageError, match=f"baseline saved.json.*{complaint}"):
        baseline_file.read(saved(text))


def shard(index, count=2, plan="one", **fields):
    results = [replace(result, subject=f"s{index}") for result in SAMPLE.results]
    return replace(SAMPLE, results=results, shard=Shard(index, count, plan), **fields)


def merged(*reports):
    return merge([saved(files.to_json(each), f"part{i}") for i, each in enumerate(reports)])


def with_version(**versions):
    return shard(2, versions=SAMPLE.versions | versions)


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        (shard(1), "part0 and part1 are both shard 1/2"),
        (shard(2, seed=4), "differ in their seed: 3 and 4"),
        (shard(2, profile="full"), "differ in their profile"),
        (shard(2, count=3), "differ in their number of shards: 2 and 3"),
        (shard(2, plan="another"), "differ in their choice of targets, lanes and laws"),
        (shard(2, ops=["add"]), "differ in their choice of ops"),
        (shard(3), "there can be no shard 3/2"),
        (replace(SAMPLE, shard=None), "differ in their number of shards: 2 and none"),
        (with_version(torch="2.14.0"), "differ in their version of torch"),
        (with_version(python="3.12.7"), "differ in their version of python"),
        (shard(2, libraries={"s2": {"mylib": "1.3"}}), "differ in their version of mylib"),
    ],
)
def test_shards_that_do_not_belong_together_are_refused(other, complaint):
    with pytest.raises(UsageError, match=complaint):
        merged(shard(1), other)


def test_missing_shards_are_named():
    with pytest.raises(UsageError, match="missing shard 1/4, 3/4"):
        merged(shard(2, count=4), shard(4, count=4))


def test_runners_may_differ_in_the_patch_release_of_python():
    assert len(merged(shard(1), with_version(python="3.11.9")).results) == 8


def test_whole_runs_merge_unless_they_overlap():
    cpu = replace(SAMPLE, shard=None)
    sim = replace(cpu, lanes=["sim"], results=[replace(r, device="sim") for r in cpu.results])
    both = merged(cpu, sim)
    assert (both.lanes, both.results) == (["cpu", "sim"], cpu.results + sim.results)
    with pytest.raises(UsageError, match=r"both have dispatch\.values for mine on cpu"):
        merged(cpu, sim, cpu)


@pytest.mark.parametrize("baseline", [BASELINE, BASELINE_2, BASELINE_3], ids=lambda path: path.name)
def test_a_baseline_is_no_report_to_merge(baseline):
    with pytest.raises(UsageError, match="is a baseline"):
        merge([baseline])


def test_a_write_that_fails_loses_neither_the_old_file_nor_the_run(monkeypatch, capsys):
    def fsync(descriptor):
        raise OSError(28, "No space left on device")

    old = saved(REPORT.read_text())
    publisher = Publisher({"--json": old, "--summary": Path("summary")}, {})
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(UsageError, match="could not be written: No space left"):
        publisher.publish(SAMPLE)
    assert old.read_text() == REPORT.read_text()
    assert sorted(os.listdir()) == ["saved.json", "summary", "tensorlaws-repro"]
    assert "FAULTS: 2 causes" in capsys.readouterr().out


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_the_json_is_written_though_a_stream_is_full(stream, monkeypatch):
    publisher = Publisher({"--json": Path("report")}, {})
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:  # closing it must not fail
        patch.setattr(sys, stream, full)
        with console.progress(1) as advance:
            advance("a law", False)
        if stream == "stdout":
            with pytest.raises(UsageError, match="could not be printed: No space left"):
                publisher.publish(DETAILED)
        else:
            assert publisher.publish(DETAILED) == 1
    assert files.read_report(Path("report")) == DETAILED


def test_an_error_of_the_suite_is_in_every_output_and_spares_the_baseline(capsys):
    error = Result("s", "c.one", "cpu", None, "not_exercised", suite_error="Trace\nKeyError: 7")
    report = replace(DETAILED, results=[*DETAILED.results, error])
    given = {option: Path(option[2:]) for option in ("--json", "--html", "--summary")}
    old = BASELINE_2.read_text()
    assert Publisher(given | {"--save-baseline": saved(old)}, {}).publish(report) == 3
    out, err = capsys.readouterr()
    for shown in (out, *(path.read_text() for path in given.values())):
        assert "KeyError: 7" in shown and "copy_" in shown
    assert out.endswith("FAULTS: 1 cause; ERROR IN TENSORLAWS: 1 law not finished\n")
    assert (Path("saved.json").read_text(), "was not finished" in err) == (old, True)
    assert merge([given["--json"]]).suite_errors() == [[error]]


ONE_LAW = DETAILED.results[:-1]
PARTS = [
    *({"ops": ["abs"]}, {"rerun": True}, {"partial": "SIGTERM"}),
    {"results": ONE_LAW, "laws": ["a.*"]},
    {"results": ONE_LAW, "shard": Shard(1, 2, "")},
    {"results": [replace(result, device="sim") for result in DETAILED.results]},
    {"results": [replace(result, subject="other") for result in DETAILED.results]},
]


@pytest.mark.parametrize("narrowed", PARTS, ids=lambda part: str(list(part)))
@pytest.mark.parametrize("sample", [BASELINE_2, BASELINE_3], ids=lambda path: path.name)
def test_a_part_never_replaces_a_wider_baseline(narrowed, sample, capsys):
    report, baseline = replace(DETAILED, **narrowed), saved(sample.read_text())
    Publisher({"--save-baseline": baseline}, {}).publish(report)
    Publisher({"--json": baseline}, {}, baseline).publish(report)
    assert baseline.read_text() == sample.read_text()
    assert capsys.readouterr().err.count("is left as it was") == 2


def test_only_a_whole_run_settles_a_conflict_and_none_replaces_the_full_profile():
    conflict = BASELINE_3.read_text().replace(' "seed"', '<<<<<<< a\n=======\n>>>>>>> b\n "seed"')
    full = BASELINE_3.read_text().replace("quick", "full")
    for old, laws, stays in [(conflict, "a.*", True), (conflict, "*", False), (full, "*", True)]:
        Publisher({"--save-baseline": saved(old)}, {}).publish(replace(DETAILED, laws=[laws]))
        assert (Path("saved.json").read_text() == old) == stays


@pytest.mark.parametrize("option", ["--json", "--html", "--save-baseline"])
def test_an_output_replaces_only_an_empty_file_or_one_of_its_kind(option):
    for text in ("import torch\n", '{"format": 1, "results": []}', "<!doctype html>", "\0" * 9):
        with pytest.raises(UsageError, match="a file that tensorlaws did not write"):
            Publisher({option: saved(text)}, {})
    path = saved("")
    for _ in range(2):
        assert Publisher({option: path}, {}).publish(run_of(cases("."))) == 0
    with pytest.raises(UsageError, match=r"would overwrite a (report|baseline|page)"):
        Publisher({"--html" if option == "--json" else "--json": path}, {})


def test_a_summary_is_not_added_to_source():
    with pytest.raises(UsageError, match="would add Markdown"):
        Publisher({"--summary": saved("import torch\n", "first.py")}, {})


def test_paths_of_this_machine_are_taken_out(tmp_path):
    library = Path(site.getsitepackages()[0], "lib", "q.py")
    blames = [library, tmp_path / "src" / "q.py", tmp_path.parent / "beside" / "q.py"]
    message = f"in {library} and /var{tmp_path}/x"
    results = [cases("W", blame=f"{path}:7", message=message) for path in blames]
    results = paths.portable(results, [])
    assert [r.blame for r in results] == ["lib/q.py:7", "src/q.py:7", "../beside/q.py:7"]
    assert results[0].message == f"in lib/q.py and /var{tmp_path}/x"


def test_a_page_never_replaces_the_baseline():
    baseline = saved(BASELINE.read_text())
    with pytest.raises(UsageError, match="would overwrite the baseline"):
        Publisher({"--html": baseline}, {}, baseline)


def test_a_summary_is_appended():
    summary = saved("earlier\n", "summary")
    Publisher({"--summary": summary}, {}).publish(SAMPLE)
    assert summary.read_text().startswith("earlier\n## tensorlaws: FAULTS")


def test_a_write_keeps_a_link_and_the_mode():
    real, link = saved("old"), Path("link")
    real.chmod(0o640)
    link.symlink_to(real)
    outputs.write(link, "new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        "new",
        0o640,
    )


def test_a_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        outputs.write(Path("pipe"), "text")
        assert (reader.read(), Path("pipe").is_fifo()) == ("text", True)
