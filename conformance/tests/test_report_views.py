"""The report as text, Markdown and HTML."""

import functools
import io
import itertools
import sys
import types
from dataclasses import replace
from html.parser import HTMLParser
from importlib import metadata

import pytest
import torch

from report_builders import cases, run_of
from tensorlaws import RecorderSubject
from tensorlaws._core.result import VERDICTS, Result
from tensorlaws._report import console, markdown, page, text
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.judgement import judge
from tensorlaws._report.model import Report
from tensorlaws._run.libraries import libraries_of

MARKUP = "\"'></pre><img src=x> | {{ 7 * 7 }} &amp;\n````\n# \x1b[2J\0\u202e\ud800"


def report_with(words):
    """Every verdict, with the words wherever a subject or a file can put text."""
    more = {"blame": words, "missing_ops": {words: 1}}
    results = [
        Result(words, f"{words}.law", words, f"{words}{v}", v, 1, *[words] * 4, i < 2, **more)
        for i, v in enumerate(VERDICTS)
    ]
    results.append(Result(words, f"{words}.cut", words, None, "not_exercised", suite_error=words))
    return Report(results, 0, words, [words], None, {words: words}, {words: {words: words}})


def judged(words):
    now = report_with(words)
    old = replace(
        now, seed=1, results=[replace(r, verdict="pass", fails=False) for r in now.results]
    )
    return judge(now, Baseline.of(old))


class Page(HTMLParser):
    def __init__(self, judgement):
        super().__init__()
        self.tags, self.words = [], []
        self.feed(page.to_html(judgement))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words.append(data)

    def skeleton(self):
        return [(tag, list(attributes)) for tag, attributes in self.tags]

    def values(self, name):
        return {attributes[name] for _, attributes in self.tags if name in attributes}


def test_no_text_changes_the_structure_of_the_page():
    marked = Page(judged(MARKUP))
    assert marked.skeleton() == Page(judged("plain")).skeleton()
    assert text.printable(MARKUP) in marked.words


def test_the_page_links_only_to_itself():
    plain = Page(judged("plain"))
    assert plain.values("href") == {f"#{name}" for name in plain.values("id")} > {"#c1"}
    assert not plain.values("src")


def test_the_page_sums_up_each_op_over_the_laws():
    verdicts = {"add": ("pass", "wrong"), "abs": ("unsupported", "pass"), "mm": ("unsupported",)}
    results = [
        Result("s", f"a.law{i}", "cpu", op, verdict, 1, fails=verdict == "wrong")
        for op, listed in verdicts.items()
        for i, verdict in enumerate(listed)
    ]
    words = Page(judge(Report(results, 0, "quick", ["cpu"]))).words
    assert {"1 cause", "2 of 5 pass"} <= set(words)
    assert any(line.startswith("Op coverage: 1 of 3 ops pass") for line in words)


@pytest.mark.parametrize("view", [text.describe, markdown.summary, page.to_html])
def test_control_characters_are_spelled_out(view):
    shown = view(judged(MARKUP))
    assert shown.replace("\n", "").isprintable()
    assert r"\x1b[2J\x00\u202e\ud800" in shown


def test_no_text_breaks_out_of_the_summary():
    outside = markdown.summary(judged(MARKUP)).split("`````")[::2]
    assert len(outside) == 7
    lines = "".join(outside).splitlines()
    assert all("<" not in line.replace("\\<", "") for line in lines)
    assert {line.replace("\\|", "").count("|") for line in lines if line.startswith("|")} == {11}


def test_a_summary_stays_within_what_github_takes():
    results = [
        Result("s", "a.b", "cpu", str(op), "wrong", 1, "é" * 5000, fails=True) for op in range(500)
    ]
    summary = markdown.summary(judge(Report(results, 0, "quick", ["cpu"])))
    assert len(summary.encode()) < 2**20
    assert "and 460 more" in summary


FAULTS = [
    cases("C", "div", "another", message="div fails", complexity=0),
    cases("W", "matrix_power", "why", complexity=9),
    cases("C", "mul", "why", lane="sim", complexity=2),
    cases("C", "mul", "why", message="mul fails", complexity=2, repro="mul.py", script="1 / 0"),
    cases("C", "neg", "why", complexity=2, blame="lib/q.py:7"),
    cases("W", "abs", "silent", message="abs differs", complexity=5),
]


def test_one_cause_makes_one_entry_and_wrong_answers_come_first():
    assert text.describe_failures(FAULTS) == (
        "WRONG  s  a.one  abs  cpu\n  abs differs\n\n"
        "CRASH  s  a.one  mul  cpu\n  mul fails\n  blame: lib/q.py:7\n"
        "  silently wrong too, as in a.one[matrix_power]\n"
        "  same cause: a.one[neg], a.one[matrix_power]\n  also on: sim\n"
        "  reproduce: python mul.py\n\n"
        "CRASH  s  a.one  div  cpu\n  div fails"
    )


def test_entries_do_not_depend_on_the_order_of_the_results():
    assert len({text.describe_failures(order) for order in itertools.permutations(FAULTS)}) == 1


@pytest.mark.parametrize("view", [text.describe, markdown.summary, page.to_html])
def test_each_view_leads_with_the_causes_and_has_each_once(view):
    elsewhere = cases("C", "mul", "why", law="b.one", complexity=3, blame="lib/q.py:7")
    shown = view(judge(run_of(*FAULTS, elsewhere)))
    assert shown.count("lib/q.py:7") == shown.count("mul.py") == 1
    places = [shown.index(words) for words in ("abs differs", "mul fails", "div fails")]
    assert places == sorted(places)
    assert places[-1] < shown.rindex("pass")


def test_missing_ops_are_ranked_by_the_cases_that_they_block():
    rare = {f"aten.op{number:02}.default": 1 for number in range(12)}
    run = run_of(
        cases("u", "a", missing_ops={"aten.exp.default": 600, "aten.add.Tensor": 700}),
        cases("u", "b", missing_ops={"aten.exp.default": 600, **rare}),
    )
    assert (
        "Ops that s lacks, and what each blocks:\n  aten.exp.default   1,200 cases\n"
        "  aten.add.Tensor    700 cases\n  aten.op00.default  1 case\n"
    ) in text.describe(judge(run))
    assert "aten.op07.default  1 case\n  and 4 more\n" in text.describe(judge(run))


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    with console.progress(2) as advance:
        advance("int8 [/sym] :smile:\n", True)
        advance("second", False)
    if terminal:
        assert "\x1b[" in stream.getvalue()
        assert "int8 [/sym] :smile:\\n" in stream.getvalue()
    else:
        assert stream.getvalue() == "[1/2] int8 [/sym] :smile:\\n\n[2/2] second\n\n"


def test_libraries_are_told_from_what_the_adapter_names(monkeypatch):
    monkeypatch.setitem(sys.modules, "mylib", types.ModuleType("mylib"))
    sys.modules["mylib"].__version__ = "1.2.dev0"
    mine = type("Recorder", (), {"__module__": "mylib.recorders"})
    # Its name is found among the installed distributions, as it has no __version__.
    namespaced = type("Recorder", (), {"__module__": "pytest_xdist.recorders"})

    def helper():
        return mine(), torch.ones(1), helper

    def of(make):
        return libraries_of(RecorderSubject(name="s", make=make))

    for make in (mine, lambda: helper(), functools.partial(mine), type("Sub", (mine,), {})):
        assert of(make) == {"mylib": "1.2.dev0"}
    assert of(namespaced) == {"pytest_xdist": metadata.version("pytest-xdist")}
    assert of(lambda: torch.ones(1)) == {}
