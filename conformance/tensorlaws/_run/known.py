"""The bugs that an adapter admits in ``known``."""

from collections.abc import Mapping
from dataclasses import replace

from tensorlaws._core.lane import LANES
from tensorlaws._core.law import Law
from tensorlaws._core.result import Result
from tensorlaws._core.subject import KNOWN_KEY, Subject


def admit_known(
    subject: Subject, law_id: str, lane: str, results: list[Result], whole: bool
) -> list[Result]:
    """Mark the law's admitted faults as known, and fail each admission that is not needed.

    Unless the ``whole`` law ran, an admission is judged only if it names an op that did.
    """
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
        judged = whole or (entry["op"] is not None and covered)
        if judged and not faults and (lane != "meta" or entry["lane"] == "meta"):
            if not covered:
                results.append(Result(subject.name, law_id, lane, entry["op"], "not_exercised"))
            i = covered[0] if covered else -1
            message = f"known lists {key!r}, which does not fail: remove the entry"
            results[i] = replace(results[i], fails=True, message=message, cause=f"known {key}")
    return results


def check_known(subject: Subject, laws: Mapping[str, Law]) -> None:
    for key in subject.known:
        entry = KNOWN_KEY.fullmatch(key)
        assert entry is not None
        law = laws.get(entry["law"])
        if law is None or law.kind != subject._kind:
            subject._reject(f"known names {entry['law']}, which is no law for this kind of subject")
        if entry["lane"] not in (None, *LANES):
            subject._reject(f"known names the lane {entry['lane']}: choose from {LANES}")
