"""The passes of a baseline that a run has lost, and its faults that are gone.

See Note [Other cases] in ``pairing``.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tensorlaws._core.law import all_laws
from tensorlaws._core.result import FAULTS, Result
from tensorlaws._report.baseline import FAILS, PASS, UNJUDGED, OpRecord, short_id
from tensorlaws._report.model import Job, first_few, has_a_pass, job_of
from tensorlaws._report.pairing import Pairing

IMPROVED = "IMPROVED"  # cases stopped failing, while all of the law's causes still fail others
_NO_LONGER_PASSING = (*UNJUDGED, "inherited")
_SEVERAL_LAWS = 3  # no draw takes an op out of so many at once


class Move(NamedTuple):
    kind: str  # LOST, MENDED, GONE, FOUND or IMPROVED
    result: Result
    was: str
    now: str
    cases: int = 0  # if only some cases of the op moved


def moves(pairing: Pairing) -> Iterator[Move]:
    for result in pairing.results:
        if record := pairing.record_of(result):
            yield from _of_op(pairing, result, record)
    for job in pairing.covered():
        yield from _of_absent_cases(pairing, job)


def how_a_fault_went(was: str, now: Result) -> str | None:
    if now.fails or now.verdict == "known":
        return "GONE" if was == "wrong" and now.verdict not in ("wrong", "known") else None
    if was in (*FAULTS, FAILS):
        return "MENDED" if now.cases and now.verdict != "inherited" else "GONE"
    return "MENDED" if (was, now.verdict) == ("known", "pass") else None


def _of_op(pairing: Pairing, result: Result, record: OpRecord) -> Iterator[Move]:
    before = pairing.before[result.key]
    if kind := how_a_fault_went(record.standing, result):
        yield Move(kind, result, record.standing, result.verdict)
    stopped_passing = record.standing == "pass" and not has_a_pass(result)
    goes_by_verdict = not (before or _may_be_the_draw(pairing, result))
    if stopped_passing and goes_by_verdict and result.verdict in _NO_LONGER_PASSING:
        yield Move("LOST", result, "pass", result.verdict)
    steps = Counter((before[case].verdict, result.outcomes[case]) for case in before)
    for (was, now), count in sorted(steps.items()):
        if was == "pass" and now in _NO_LONGER_PASSING:
            # Whether a case can be judged depends on its values, and on the suite's rules.
            if now != "not_exercised" or (pairing.same_values and pairing.same_suite):
                yield Move("LOST", result, was, now, 0 if stopped_passing else count)
        elif was in FAULTS and now == "pass" and kind is None:
            left = {cause for each in pairing.jobs[job_of(result)] for cause in each.causes}
            are_all_left = pairing.baseline.jobs[job_of(result)].causes <= left
            is_mended = pairing.report.all_ops and not are_all_left
            yield Move("MENDED" if is_mended else IMPROVED, result, was, now, count)


def _may_be_the_draw(pairing: Pairing, result: Result) -> bool:
    """Whether an op may have no pass only because the suite picked other cases for it."""
    if not pairing.knows_cases:  # format 1 has only verdicts to gate by
        return result.seeded and not pairing.same_values
    return result.seeded and not pairing.suite_picks_alike([result])


def _of_absent_cases(pairing: Pairing, job: Job) -> Iterator[Move]:
    ran = {result.op or "": result for result in pairing.jobs.get(job, [])}
    # A law that is waived, or that has no cases left, gives one result for all its ops.
    has_no_cases = list(ran) == [""] and ran[""].verdict in UNJUDGED and not ran[""].outcomes
    narrowed = _no_longer_accepted(pairing, job)
    by_adapter = bool(narrowed) or _only_lost_cases(pairing, job)
    why = f"accepts no longer takes {narrowed}" if narrowed else "the adapter no longer asks for it"
    blank = Result(job[0], job[2], job[1], None, "not_exercised", message=why)
    for op, record in pairing.baseline.jobs[job].ops.items():
        if op in ran:
            if by_adapter and (count := _passes_not_tried(record, ran[op])):
                yield Move("LOST", replace(ran[op], message=why), "pass", "not tried", count)
        elif not pairing.report.all_ops:
            continue
        elif record.has_a_pass and has_no_cases:
            yield Move("LOST", replace(ran[""], op=op), "pass", ran[""].verdict)
        elif record.has_a_pass and (by_adapter or _is_dropped_by_adapter(pairing, job, op)):
            yield Move("LOST", replace(blank, op=op or None), "pass", "not tried")
        elif record.standing in (*FAULTS, FAILS):
            yield Move("GONE", replace(blank, op=op or None), record.standing, "not tried")


def _passes_not_tried(record: OpRecord, result: Result) -> int:
    if not (record.ids and result.outcomes):
        return 0
    tried = set(map(short_id, result.outcomes))
    pairs = zip(record.ids, record.outcomes, strict=True)
    return sum(case not in tried and outcome == PASS for case, outcome in pairs)


def _no_longer_accepted(pairing: Pairing, job: Job) -> str:
    subject, lane, _ = job
    then = pairing.baseline.accepted.get(subject, {}).get(lane, {})
    now = pairing.report.accepted.get(subject, {}).get(lane, {})
    pairs = ((form, dtype) for form in then if form in now for dtype in then[form].split())
    return first_few(f"{dtype} {form}" for form, dtype in pairs if dtype not in now[form].split())


def _only_lost_cases(pairing: Pairing, job: Job) -> bool:
    """An adapter that asks for more also shifts the picks, but then some case is new."""
    results = pairing.jobs.get(job, [])
    if not (pairing.knows_ids and pairing.report.all_ops and pairing.suite_picks_alike(results)):
        return False
    return all(len(pairing.before[result.key]) == len(result.outcomes) for result in results)


def _is_dropped_by_adapter(pairing: Pairing, job: Job, op: str) -> bool:
    """For an op that passed in this law and has no case there now."""
    subject, lane, law = job
    if job not in pairing.jobs:  # a release may drop a law, but otherwise it no longer applies
        return pairing.same_suite or law in all_laws()
    is_seeded = any(result.seeded for result in pairing.jobs[job])
    if pairing.knows_ids:  # an adapter that asks for more shifts what a seed picks
        return not is_seeded and pairing.suite_picks_alike([])
    if pairing.other_settings.keys() & {"torch", "profile"}:  # the op may no longer be on offer
        return False
    if not is_seeded:
        return True
    laws = [name for *place, name in pairing.jobs if place == [subject, lane]]
    if any((subject, name, lane, op) in pairing.before for name in laws):
        return False
    earlier = (pairing.baseline.jobs.get((subject, lane, name)) for name in laws)
    passes = sum(op in each.ops and each.ops[op].has_a_pass for each in earlier if each)
    return passes >= _SEVERAL_LAWS
