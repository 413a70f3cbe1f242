"""The report in the terminal."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from tensorlaws._core.result import Result
from tensorlaws._report import works_with
from tensorlaws._report.causes import Cause, by_cause, inherited
from tensorlaws._report.changes import Change
from tensorlaws._report.judgement import Judgement
from tensorlaws._report.model import Report, counted, first_few, grouped, job_of, label, name_jobs

ENTRIES_IN_FULL = 6
GIST_LENGTH = 140
MOST_INHERITED = 3
MOST_MISSING_OPS = 10
HARM_WORDS = {
    "values": "wrong values",
    "death": "ends the process",
    "error": "raises",
    "metadata": "wrong metadata",
    "none": "fails",
}

# Control characters, those that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a subject, with whatever could garble a screen or a file spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _entry(heading: Iterable[str | None], lines: Iterable[str]) -> str:
    body = textwrap.indent("\n".join(filter(None, lines)), "  ")
    return printable(f"{one_line('  '.join(filter(None, heading)))}\n{body}".rstrip())


def describe_failures(results: Iterable[Result]) -> str:
    """One entry for each cause that fails the run."""
    return "\n\n".join(
        describe_cause(cause, {}) for cause in by_cause(r for r in results if r.fails)
    )


def _heading(cause: Cause) -> tuple[str | None, ...]:
    head = cause.head
    return cause.title.upper(), head.subject, head.law, head.op, head.device


def describe_cause(cause: Cause, worse: Mapping[tuple[object, ...], str]) -> str:
    head = cause.head
    lines = [head.message]
    if cause.blame:
        lines.append(f"blame: {cause.blame}")
    if head.key in worse:
        lines.append(f"since the baseline: {worse[head.key]}")
    if cause.jobs:
        lines.append(f"breaks: {', '.join(cause.jobs)}")
    if cause.also_wrong:
        lines.append(f"silently wrong too, as in {label(cause.also_wrong)}")
    if cause.others:
        lines.append(f"same cause: {first_few(cause.others)}")
    if cause.lanes[1:]:
        lines.append(f"also on: {', '.join(cause.lanes[1:])}")
    if cause.advice:
        lines.append(f"what to do: {cause.advice}")
    if cause.scripted and cause.scripted.repro:
        lines.append(f"reproduce: python {cause.scripted.repro}")
    return _entry(_heading(cause), lines)


def describe_briefly(cause: Cause) -> str:
    """What is known of a cause while the run goes on."""
    return _entry(
        _heading(cause), [cause.head.message, f"blame: {cause.blame}" if cause.blame else ""]
    )


def describe_in_a_line(cause: Cause) -> str:
    parts = (*_heading(cause), gist(cause.head.message), cause.blame and f"({cause.blame})")
    return one_line("  ".join(filter(None, parts)))


def gist(message: str) -> str:
    """A message cut to fit a line. The call is near its start, and the outcome at its end."""
    line = " ".join(re.sub(r"^with [\w, ]+ wrapped, | \(at \S+:\d+\)$", "", message).split())
    half = GIST_LENGTH // 2
    return line if len(line) <= GIST_LENGTH + 5 else f"{line[:half]} ... {line[-half:]}"


def describe_causes(judgement: Judgement, in_full: int = ENTRIES_IN_FULL) -> list[str]:
    """The first few entries in full, and then one block with a line for each of the others."""
    causes = by_cause(judgement.failing)
    entries = [describe_cause(cause, judgement.worse) for cause in causes[:in_full]]
    if rest := causes[in_full:]:
        heading = f"{len(rest)} more, which --html and --summary give in full:"
        entries.append("\n".join([heading, *map(describe_in_a_line, rest)]))
    return entries


def describe_inherited(report: Report) -> list[str]:
    """Every death, and the worst few of the rest."""
    entries = []
    for subject, results in grouped(report.results, lambda result: result.subject).items():
        if causes := inherited(results):
            count = max(MOST_INHERITED, sum(cause.harm == "death" for cause in causes))
            lines = [
                one_line(f"{HARM_WORDS[cause.harm]}  {label(cause.head)}  ")
                + gist(cause.head.message)
                for cause in causes[:count]
            ]
            if causes[count:]:
                lines.append(f"and {len(causes) - count} more, which --html lists")
            heading = f"Users of {subject} will meet these too, though torch is at fault:"
            entries.append(_entry([heading], lines))
    return entries


def describe_jobs(report: Report) -> list[str]:
    """For each subject and lane, what it works with."""
    return [
        _entry(
            [f"What {subject} works with, on {lane}:"],
            _columns([(row.job, row.status, row.detail) for row in rows]),
        )
        for (subject, lane), rows in works_with.table(report).items()
    ]


def describe_change(change: Change) -> str:
    return _entry((change.kind, change.heading), [change.detail])


def describe_suite_errors(report: Report) -> list[str]:
    return [
        _entry(
            ("ERROR", name_jobs(map(job_of, results))),
            ["not finished, through a bug in tensorlaws:", str(results[0].suite_error)],
        )
        for results in report.suite_errors()
    ]


def describe_missing_ops(report: Report) -> list[str]:
    entries = []
    for subject, ops in works_with.ops_to_write(report).items():
        rows = [(op, what_it_blocks(jobs, cases)) for op, jobs, cases in ops[:MOST_MISSING_OPS]]
        lines = _columns(rows)
        if len(ops) > MOST_MISSING_OPS:
            lines.append(f"and {len(ops) - MOST_MISSING_OPS} more")
        entries.append(_entry([f"Ops that {subject} lacks, and what each blocks:"], lines))
    return entries


def what_it_blocks(jobs: Sequence[str], cases: int) -> str:
    return ", ".join(jobs) or counted(cases, "case")


def describe_unreached(report: Report) -> list[str]:
    return [
        _entry([f"Lines of {subject} that no case reached:"], map(one_line, lines))
        for subject, lines in report.unreached.items()
        if lines
    ]


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def describe(judgement: Judgement) -> str:
    closing = [f"note: {note}" for note in judgement.notes]
    closing += [f"NOT CHECKED  {gap}" for gap in judgement.gaps]
    parts = [
        *describe_jobs(judgement.report),
        *describe_causes(judgement),
        *map(describe_change, judgement.changes),
        *describe_suite_errors(judgement.report),
        *describe_inherited(judgement.report),
        *describe_missing_ops(judgement.report),
        *describe_unreached(judgement.report),
        "\n".join(_columns(judgement.report.table())),
        "\n".join(judgement.report.settings()),
        "\n".join(map(one_line, [*closing, judgement.headline])),
    ]
    return printable("\n\n".join(parts))
