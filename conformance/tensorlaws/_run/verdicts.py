"""From what the cases did, and what the adapter admits, to results."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tensorlaws._core.findings import Waived
from tensorlaws._core.result import FAULTS, Result
from tensorlaws._core.subject import KNOWN_KEY, Subject
from tensorlaws._lanes import LANES
from tensorlaws._law import Law, Trial, all_laws
from tensorlaws._run import repro
from tensorlaws._run.search import Tally, search, verdict_of


def results_of(law: Law, trial: Trial[Any], op: str | None, skip: int) -> Iterator[Result]:
    """One result for each op of the law, or for ``op`` alone, after the first ``skip``."""
    subject = trial.subject
    blank = Result(subject.name, law.id, trial.lane, None, "not_exercised")
    if law.promise in subject.waives:
        message = f"waives {law.promise}: {subject.waives[law.promise]}"
        yield replace(blank, verdict="unsupported", message=message)
        return
    found = skip > 0
    wanted = (cases for cases in law.cases(trial) if op in (None, cases.op))
    for cases in itertools.islice(wanted, skip, None):
        found = True
        yield _result(law, trial, replace(blank, op=cases.op), search(law, trial, cases))
    if not found:
        yield replace(blank, message="no case fits the subject")


def _result(law: Law, trial: Trial[Any], blank: Result, tally: Tally) -> Result:
    verdict = verdict_of(tally)
    result = replace(blank, verdict=verdict, cases=tally.ran)
    if verdict not in tally.examples:
        refused = tally.counts["unsupported"]
        return replace(result, message=f"{refused} of the cases were refused" if refused else "")
    finding, case = tally.examples[verdict]
    required = (
        verdict == "unsupported"
        and blank.op in trial.subject.requires
        and not isinstance(finding, Waived)
    )
    message = f"{blank.op} is required, but {finding.message}" if required else finding.message
    result = replace(result, message=message, fails=required or verdict in FAULTS)
    if not result.fails:
        return result
    cause = f"{blank.op} is refused" if required else finding.cause or f"{law.id}[{blank.op}]"
    result = replace(result, cause=cause, repro=repro.path_for(result))
    return replace(result, script=repro.script_for(result, trial, case))


def admit_known(subject: Subject, law_id: str, lane: str, results: list[Result]) -> list[Result]:
    """Mark the law's admitted faults as known, and fail each admission that is not needed."""
    original, results = results, list(results)
    for key, reason in subject.known.items():
        entry = KNOWN_KEY.fullmatch(key)
        assert entry is not None
        if entry["law"] != law_id or entry["lane"] not in (None, lane):
            continue
        covered = [i for i, result in enumerate(original) if entry["op"] in (None, result.op)]
        faults = [i for i in covered if original[i].fails]
        for i in faults:
            message = f"{reason}: {original[i].message}"
            results[i] = replace(original[i], verdict="known", fails=False, message=message)
        # A bug in values cannot show on meta, so only an entry for that lane is strict there.
        if not faults and (lane != "meta" or entry["lane"] == "meta"):
            if not covered:
                results.append(Result(subject.name, law_id, lane, entry["op"], "not_exercised"))
            i = covered[0] if covered else -1
            message = f"known lists {key!r}, which does not fail: remove the entry"
            results[i] = replace(results[i], fails=True, message=message, cause=f"known {key}")
    return results


def check_known(subject: Subject) -> None:
    for key in subject.known:
        entry = KNOWN_KEY.fullmatch(key)
        assert entry is not None
        law = all_laws().get(entry["law"])
        if law is None or not isinstance(subject, law.kind):
            subject._reject(f"known names {entry['law']}, which is no law for this kind of subject")
        if entry["lane"] not in (None, *LANES):
            subject._reject(f"known names the lane {entry['lane']}: choose from {LANES}")
