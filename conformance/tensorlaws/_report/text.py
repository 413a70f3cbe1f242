"""The report in the terminal."""

import textwrap
from collections import Counter
from collections.abc import Iterable

from tensorlaws._lanes import LANES
from tensorlaws._report.model import Report, by_cause
from tensorlaws._result import VERDICTS, Result


def describe_failures(results: Iterable[Result]) -> str:
    """One entry for each cause that fails the run."""
    return "\n\n".join(_entry(group) for group in by_cause(r for r in results if r.fails))


def _entry(group: list[Result]) -> str:
    first, *others = group
    heading = (first.verdict.upper(), first.subject, first.law, first.op, first.device)
    lines = ["  ".join(filter(None, heading)), textwrap.indent(first.message, "  ")]
    if others:
        names = list(dict.fromkeys(f"{r.law}[{r.op}]" if r.op else r.law for r in others))
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        lines.append(f"  same cause: {', '.join(names[:3])}{more}")
    if first.repro:
        lines.append(f"  reproduce: python {first.repro}")
    return "\n".join(lines)


def describe_counts(report: Report) -> str:
    """A table of verdicts for each subject and lane, then what the run was."""
    counts: dict[tuple[str, str], Counter[str]] = {}
    for result in report.results:
        row = counts.setdefault((result.subject, result.device), Counter())
        row.update({result.verdict: 1, "cases": result.cases})
    columns = (*VERDICTS, "cases")
    rows = [("subject", "lane", *columns)]
    rows += [(*key, *(str(row[column]) for column in columns)) for key, row in counts.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += ["", ", ".join(f"{name} {version}" for name, version in report.versions.items())]
    absent = ", ".join(lane for lane in LANES if lane not in report.lanes) or "none"
    shard = f", shard {report.shard}" if report.shard else ""
    lines.append(f"profile {report.profile}, seed {report.seed}{shard}; lanes not run: {absent}")
    return "\n".join(lines)


def describe(report: Report) -> str:
    causes = len(by_cause(result for result in report.results if result.fails))
    closing = [f"NOT CHECKED  {gap}" for gap in report.gaps()]
    if causes:
        closing.append(f"FAULTS: {causes} {'cause' if causes == 1 else 'causes'}")
    parts = (describe_failures(report.results), describe_counts(report), "\n".join(closing))
    return "\n\n".join(filter(None, parts)) + ("\n\nCONFORMS" if report.conforms else "")
