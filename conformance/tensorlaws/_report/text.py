"""The report in the terminal."""

import re
import textwrap
from collections.abc import Iterable, Mapping

from tensorlaws._core.result import Result
from tensorlaws._report.causes import Cause, by_cause
from tensorlaws._report.changes import Change
from tensorlaws._report.judgement import Judgement
from tensorlaws._report.model import Report, first_few, job_of, label, name_jobs

MOST_MISSING_OPS = 10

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


def describe_cause(cause: Cause, worse: Mapping[tuple[object, ...], str]) -> str:
    head = cause.head
    lines = [head.message]
    if cause.blame:
        lines.append(f"blame: {cause.blame}")
    if head.key in worse:
        lines.append(f"since the baseline: {worse[head.key]}")
    if cause.also_wrong:
        lines.append(f"silently wrong too, as in {label(cause.also_wrong)}")
    if cause.others:
        lines.append(f"same cause: {first_few(cause.others)}")
    if cause.lanes[1:]:
        lines.append(f"also on: {', '.join(cause.lanes[1:])}")
    if cause.scripted and cause.scripted.repro:
        lines.append(f"reproduce: python {cause.scripted.repro}")
    return _entry((cause.title.upper(), head.subject, head.law, head.op, head.device), lines)


def describe_causes(judgement: Judgement) -> list[str]:
    return [describe_cause(cause, judgement.worse) for cause in by_cause(judgement.failing)]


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
    for subject, ops in report.missing_ops().items():
        width = len(f"{ops[0][1]:,}")
        lines = [f"{count:{width},}  {op}" for op, count in ops[:MOST_MISSING_OPS]]
        if len(ops) > MOST_MISSING_OPS:
            lines.append(f"and {len(ops) - MOST_MISSING_OPS} more")
        heading = f"Ops that {subject} lacks, by the number of refused cases that each blocks:"
        entries.append(_entry([heading], lines))
    return entries


def _counts(report: Report) -> str:
    rows = [[one_line(cell) for cell in row] for row in report.table()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe(judgement: Judgement) -> str:
    closing = [f"note: {note}" for note in judgement.notes]
    closing += [f"NOT CHECKED  {gap}" for gap in judgement.gaps]
    parts = [
        *describe_causes(judgement),
        *map(describe_change, judgement.changes),
        *describe_suite_errors(judgement.report),
        *describe_missing_ops(judgement.report),
        _counts(judgement.report),
        "\n".join(judgement.report.settings()),
        "\n".join(map(one_line, [*closing, judgement.headline])),
    ]
    return printable("\n\n".join(parts))
