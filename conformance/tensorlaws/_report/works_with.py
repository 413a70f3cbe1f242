"""What each subject works with, and which ops would unblock the rest. From results alone."""

from collections import defaultdict
from dataclasses import dataclass

from tensorlaws._core.law import JOB_PREFIX
from tensorlaws._core.result import Result
from tensorlaws._report.model import Report, grouped, severity

_NOT_INSTALLED = "not installed"  # how such a result's message starts
_STATUSES = {"pass": "works", "unsupported": "blocked", "not_exercised": "not judged"}
_ORDER = ("wrong", "crash", "known", "inherited", "works", "blocked", _NOT_INSTALLED, "not judged")
_DETAIL_LENGTH = 240


@dataclass(frozen=True)
class Row:
    job: str  # such as "peft"
    status: str  # one of ``_ORDER``
    detail: str  # one line, which may be empty
    result: Result


def table(report: Report) -> dict[tuple[str, str], list[Row]]:
    """The rows of each subject and lane, faults first. A job that does not fit has none."""
    results = [result for result in report.results if _is_shown(result)]
    rows: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
    for (subject, lane, _), own in grouped(results, lambda r: (r.subject, r.device, r.law)).items():
        rows[subject, lane].append(_row(min(own, key=severity)))
    return {
        place: sorted(own, key=lambda row: (_ORDER.index(row.status), row.job))
        for place, own in rows.items()
    }


def _is_shown(result: Result) -> bool:
    has_no_case = result.verdict == "not_exercised" and result.message.startswith("no case fits")
    return result.law.startswith(JOB_PREFIX) and not has_no_case


def _row(result: Result) -> Row:
    status = _STATUSES.get(result.verdict, result.verdict)
    detail = result.message.partition("\n")[0]
    if status == "not judged" and detail.startswith(_NOT_INSTALLED):
        status, detail = _NOT_INSTALLED, detail.partition(": ")[2].partition(", or 'tensorlaws")[0]
    elif result.suite_error:
        detail = "an error in tensorlaws"
    elif len(detail) > _DETAIL_LENGTH and not result.missing_ops:  # every op is shown
        detail = detail[:_DETAIL_LENGTH] + "..."
    return Row(result.law.removeprefix(JOB_PREFIX), status, detail, result)


def ops_to_write(report: Report) -> dict[str, list[tuple[str, list[str], int]]]:
    """For each subject, every missing op with the jobs that lack it and its refused cases.

    A job counts for the share that the op has in it, so the last op that one job lacks comes before
    one of thirty that another does. Ops that no job lacks come last, by their refused cases.
    """
    lacked: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for result in report.results:
        if result.law.startswith(JOB_PREFIX):
            lacked[result.subject, result.law.removeprefix(JOB_PREFIX)].update(result.missing_ops)

    def ranked(subject: str, counts: list[tuple[str, int]]) -> list[tuple[str, list[str], int]]:
        own = {job: ops for (name, job), ops in sorted(lacked.items()) if name == subject}
        rows = [(op, [job for job in own if op in own[job]], cases) for op, cases in counts]
        return sorted(rows, key=lambda row: -sum(1 / len(own[job]) for job in row[1]))

    return {subject: ranked(subject, counts) for subject, counts in report.missing_ops().items()}
