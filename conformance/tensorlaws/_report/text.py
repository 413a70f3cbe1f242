"""The report in the terminal."""

import re
import textwrap
from collections.abc import Iterable

from tensorlaws._core.result import Result
from tensorlaws._report.judgement import Change, Judgement
from tensorlaws._report.model import Report, by_cause, first_few, label

# Control characters, those that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a subject, with whatever could garble a screen or a file spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def describe_failures(results: Iterable[Result]) -> str:
    """One entry for each cause that fails the run."""
    return "\n\n".join(describe_cause(group) for group in by_cause(r for r in results if r.fails))


def describe_cause(group: list[Result]) -> str:
    first, *others = group
    # A required op that was refused, or an entry of `known` that is stale, has a milder verdict.
    verdict = first.verdict.upper() if first.verdict != "pass" else "STALE"
    heading = (verdict, first.subject, first.law, first.op, first.device)
    lines = ["  ".join(filter(None, heading)), textwrap.indent(first.message, "  ")]
    if names := [label(result) for result in others if label(result) != label(first)]:
        lines.append(f"  same cause: {first_few(names)}")
    if lanes := [result.device for result in others if result.device != first.device]:
        lines.append(f"  also on: {first_few(lanes)}")
    if first.repro:
        lines.append(f"  reproduce: python {first.repro}")
    return printable("\n".join(lines))


def describe_change(change: Change) -> str:
    return printable(f"{change.kind}  {change.heading}\n{textwrap.indent(change.detail, '  ')}")


def _counts(report: Report) -> str:
    rows = report.table()
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe(judgement: Judgement) -> str:
    closing = [f"note: {note}" for note in judgement.notes]
    closing += [f"NOT CHECKED  {gap}" for gap in judgement.gaps]
    parts = [
        describe_failures(judgement.failing),
        *map(describe_change, judgement.changes),
        _counts(judgement.report),
        "\n".join(judgement.report.settings()),
        "\n".join([*closing, judgement.headline]),
    ]
    return printable("\n\n".join(filter(None, parts)))
