"""The bugs that an adapter admits in ``known``."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tensorlaws._core.lane import LANES
from tensorlaws._core.law import Law
from tensorlaws._core.result import Result
from tensorlaws._core.subject import KNOWN_KEY, Subject


def admit(subject: Subject, result: Result) -> Result:
    """A failing result as ``known``, if the adapter admits it."""
    for _, op, _, reason in _entries(subject, result.law, result.device):
        if result.fails and result.verdict != "not_exercised" and op in (None, result.op):
            also = [admit(subject, other) for other in result.also]
            message = f"{reason}: {result.message}"
            return replace(result, verdict="known", fails=False, message=message, also=also)
    return result


def fail_needless_entries(
    subject: Subject, law_id: str, lane: str, results: list[Result], whole: bool
) -> list[Result]:
    """Unless the ``whole`` law ran, an entry is judged only if it names an op that did."""
    original, results = results, list(results)
    for key, op, names_lane, _ in _entries(subject, law_id, lane):
        covered = [i for i, result in enumerate(original) if op in (None, result.op)]
        is_needed = any(original[i].verdict == "known" for i in covered)
        is_judged = whole or (op is not None and covered)
        # A bug in values cannot show on meta, so only an entry for that lane is strict there.
        if is_judged and not is_needed and (lane != "meta" or names_lane):
            if not covered:
                results.append(Result(subject.name, law_id, lane, op, "not_exercised"))
            i = covered[0] if covered else -1
            message = f"known lists {key!r}, which does not fail: remove the entry"
            results[i] = replace(results[i], fails=True, message=message, cause=f"known {key}")
    return results


def _entries(
    subject: Subject, law_id: str, lane: str
) -> Iterator[tuple[str, str | None, bool, str]]:
    """Each entry that holds here: its key, its op, whether it names the lane, and its reason."""
    for key, reason in subject.known.items():
        entry = KNOWN_KEY.fullmatch(key)
        assert entry is not None
        if entry["law"] == law_id and entry["lane"] in (None, lane):
            yield key, entry["op"], entry["lane"] is not None, reason


def check_known(subject: Subject, laws: Mapping[str, Law]) -> None:
    for key in subject.known:
        entry = KNOWN_KEY.fullmatch(key)
        assert entry is not None
        law = laws.get(entry["law"])
        is_searched = entry["law"].startswith("explore.")  # only ``explore`` knows those
        if not is_searched and (law is None or law.kind != subject._kind):
            subject._reject(f"known names {entry['law']}, which is no law for this kind of subject")
        if entry["lane"] not in (None, *LANES):
            subject._reject(f"known names the lane {entry['lane']}: choose from {LANES}")
