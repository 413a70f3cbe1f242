"""The report as text, Markdown and HTML."""

import functools
import sys
import types
from dataclasses import replace
from html.parser import HTMLParser
from importlib import metadata

import pytest
import torch

from tensorlaws import RecorderSubject
from tensorlaws._core.result import VERDICTS, Result
from tensorlaws._report import markdown, page, text
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.judgement import judge
from tensorlaws._report.libraries import libraries_of
from tensorlaws._report.model import Report

MARKUP = "\"'></pre><img src=x> | {{ 7 * 7 }} &amp;\n````\n# \x1b[2J\0\u202e\ud800"


def report_with(words):
    """Every verdict, with the words wherever a subject or a file can put text."""
    results = [
        Result(words, f"{words}.law", words, f"{words}{v}", v, 1, words, words, words, words, i < 2)
        for i, v in enumerate(VERDICTS)
    ]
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
    assert plain.values("href") == {f"#{name}" for name in plain.values("id")}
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
    assert len(outside) == 3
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


def test_one_cause_makes_one_entry_and_wrong_answers_come_first():
    def fault(verdict, op, lane, script):
        repro = f"{op}.py"
        return Result("s", "a.b", lane, op, verdict, 1, f"{op} fails", repro, script, "why", True)

    faults = [
        fault("crash", "div", "cpu", "x"),
        fault("wrong", "add", "cpu", "longer"),
        fault("wrong", "mul", "cpu", "short"),
        fault("wrong", "mul", "sim", "short"),
    ]
    assert text.describe_failures(faults) == (
        "WRONG  s  a.b  mul  cpu\n  mul fails\n  same cause: a.b[add]\n  also on: sim\n"
        "  reproduce: python mul.py\n\n"
        "CRASH  s  a.b  div  cpu\n  div fails\n  reproduce: python div.py"
    )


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
