"""Reading, writing and merging reports. The samples pin format 1: never change them."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from tensorlaws._core.errors import UsageError
from tensorlaws._report import files, outputs
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.merge import merge
from tensorlaws._report.model import Shard
from tensorlaws._report.publish import Publisher

REPORT = Path(__file__).parent / "samples" / "report-format-1.json"
BASELINE = REPORT.with_name("baseline-format-1.json")
SAMPLE = files.read_report(REPORT)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, name="saved.json", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return Path(name)


def test_format_1_is_read_and_written_as_pinned():
    assert (SAMPLE.seed, SAMPLE.libraries) == (3, {"mine": {"mylib": "1.2"}})
    assert SAMPLE.results[0].key == ("mine", "dispatch.values", "cpu", "add")
    assert files.to_json(SAMPLE) == REPORT.read_text()
    assert Baseline.read(BASELINE) == Baseline.read(REPORT) == Baseline.of(SAMPLE)
    assert Baseline.of(SAMPLE).to_json() == BASELINE.read_text()


def test_keys_of_a_later_release_are_passed_over():
    text = REPORT.read_text().replace('"seed"', '"later": 1, "seed"')
    assert files.read_report(saved(text.replace('"cases"', '"later": 1, "cases"'))) == SAMPLE


def test_a_baseline_needs_only_the_verdicts():
    row = {"subject": "s", "law": "a.b", "device": "cpu", "op": None, "verdict": "crash"}
    baseline = Baseline.read(saved(json.dumps({"format": 1, "results": [row]})))
    assert baseline.jobs == {("s", "cpu", "a.b"): {"": "crash"}}


@pytest.mark.parametrize("sample", [REPORT, BASELINE], ids=["report", "baseline"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_from_windows_reads_the_same(sample, encoding):
    path = saved(sample.read_text().replace("\n", "\r\n"), encoding=encoding)
    assert Baseline.read(path) == Baseline.of(SAMPLE)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("\n", "is empty"),
        (REPORT.read_text()[:300], "is not valid JSON: .* line"),
        ('{\n<<<<<<< HEAD\n"format": 1', "merge conflict markers"),
        ("[" * 100_000, "is not valid JSON"),
        ("[]", "was not written by tensorlaws"),
        ('{"format": 2}', "has format 2, which is newer: upgrade"),
        ('{"format": true}', '"format" must be an integer, not true'),
        ('{"format": 1}', '"results" is missing'),
        ('{"format": 1, "results": [3]}', 'item 1 of "results": expected an object'),
        (REPORT.read_text().replace('"abs"', "7"), 'item 2 .* "op" must be text or null, not 7'),
        (REPORT.read_text().replace('"pass"', '"ok"'), 'item 2 .* "verdict" is "ok"'),
        (BASELINE.read_text().replace('"pass"', '"ok"'), 'in "dispatch.values": "abs" is "ok"'),
    ],
    ids=lambda text: text[:20],
)
def test_a_broken_baseline_is_explained(text, complaint):
    with pytest.raises(UsageError, match=f"baseline saved.json.*{complaint}"):
        Baseline.read(saved(text))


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


def test_a_baseline_is_no_report_to_merge():
    with pytest.raises(UsageError, match="is a baseline"):
        merge([BASELINE])


def test_a_write_that_fails_loses_neither_the_old_file_nor_the_run(monkeypatch, capsys):
    def fsync(descriptor):
        raise OSError(28, "No space left on device")

    old = saved("old")
    publisher = Publisher({"--json": old, "--summary": Path("summary")}, {})
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(UsageError, match="could not be written: No space left"):
        publisher.publish(SAMPLE, SAMPLE)
    assert old.read_text() == "old"
    assert sorted(os.listdir()) == ["saved.json", "summary", "tensorlaws-repro"]
    assert "FAULTS: 2 causes" in capsys.readouterr().out


def test_a_page_never_replaces_the_baseline():
    baseline = saved(BASELINE.read_text())
    with pytest.raises(UsageError, match="would overwrite the baseline"):
        Publisher({"--html": baseline}, {}, baseline)


def test_a_summary_is_appended():
    summary = saved("earlier\n", "summary")
    Publisher({"--summary": summary}, {}).publish(SAMPLE, SAMPLE)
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
