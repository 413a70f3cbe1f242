"""Which of a run's faults its baseline excuses. See Note [Other cases] in ``pairing``."""

import enum
from collections import Counter, defaultdict
from dataclasses import replace

from tensorlaws._core.law import all_laws
from tensorlaws._core.result import FAULTS, Result
from tensorlaws._report import symptoms
from tensorlaws._report.baseline import FAILS, UNJUDGED, standing
from tensorlaws._report.causes import only
from tensorlaws._report.model import counted, first_few, has_a_pass, job_of
from tensorlaws._report.pairing import Pairing

# For each way to fail, the earlier standings that excuse it. A crash does not excuse a wrong
# answer, which is silent and so worse.
_EXCUSED_BY = {
    "wrong": ("wrong", "known"),
    "crash": ("wrong", "crash", "known"),
    FAILS: ("wrong", "crash", FAILS),
}
_LAWS_OF_ONE_CALL = ("dispatch.own_shapes", "dispatch.opinfo")


class _Age(enum.Enum):
    OLD = enum.auto()
    UNKNOWN = enum.auto()
    NEW = enum.auto()


class Faults:
    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self._old_causes = self._causes_of_baseline("")
        self._old_wrong_causes = self._causes_of_baseline("wrong")
        self._worse_symptoms = self._compare_symptoms()
        self.new: list[Result] = []
        self.excused: list[Result] = []
        # Those of ``excused`` with a new cause, which only the suite's other cases have met.
        self.untried: list[Result] = []
        # For a new result whose op failed before too, which of its cases got worse.
        self.worse: dict[tuple[object, ...], str] = {}
        self.reached = 0  # cases that did not fail this way before, and now reach an old bug
        for result in pairing.results:
            if result.verdict in (*FAULTS, "known") and set(result.outcomes.values()) & {*FAULTS}:
                self._sort_by_cases(result)
            elif result.fails:
                record = pairing.record_of(result)
                is_old = record is not None and record.standing in _EXCUSED_BY[standing(result)]
                is_judged = result.verdict != "not_exercised"  # as with the compiler disabled
                (self.excused if is_old and is_judged else self.new).append(result)

    def _causes_of_baseline(self, verdict: str) -> set[tuple[str, str]]:
        """Each subject's old causes: all, or those that gave this verdict."""
        pairing = self._pairing
        subjects = {job[0] for job in pairing.jobs}
        named = {(s, cause) for s in subjects for cause in pairing.baseline.causes_of(s, verdict)}
        if pairing.same_suite:
            return named
        # Another release may word a cause in another way. It is old if its ops mostly failed then.
        failing = (verdict,) if verdict else (*FAULTS, "known")
        votes: Counter[tuple[str, str]] = Counter()
        for result in pairing.results:
            if record := pairing.record_of(result):
                before = pairing.before[result.key]
                for cause, cases in result.causes.items():
                    was = [before[case].verdict for case in cases if case in before]
                    if any(each in failing for each in was or [record.standing]):
                        votes[result.subject, cause] += 1
                    elif was or not result.seeded:
                        votes[result.subject, cause] -= 1
        return named | set(+votes)

    def _compare_symptoms(self) -> dict[tuple[object, str], str]:
        """How each case that failed before has got worse, by its result's key and its ID.

        Two bugs can partly cancel, so mending one may move a few cases further off. A cause has
        got worse only if more of its cases did than got better.
        """
        worse: defaultdict[object, dict[tuple[object, str], str]] = defaultdict(dict)
        better: Counter[object] = Counter()
        for result in self._pairing.results if self._pairing.same_values else ():
            cause_of, before = _cause_by_case(result), self._pairing.before[result.key]
            for case, new in result.symptoms.items():
                if case in before and (old := before[case].symptom):
                    cause = result.subject, cause_of.get(case)
                    if words := symptoms.how_worse(old, new):
                        worse[cause][result.key, case] = words
                    else:
                        better[cause] += symptoms.is_better(old, new)
        outweighing = (cases for cause, cases in worse.items() if len(cases) > better[cause])
        return {case: words for cases in outweighing for case, words in cases.items()}

    def _sort_by_cases(self, result: Result) -> None:
        """An entry in ``known`` excuses no more than the baseline has."""
        record, cause_of = self._pairing.record_of(result), _cause_by_case(result)
        ages = {
            case: self._age_of(result, case, cause_of.get(case))
            for case, verdict in result.outcomes.items()
            if verdict in FAULTS
        }
        worse = {case: words for case, (age, words) in ages.items() if age is _Age.NEW}
        if result.verdict == "known":
            if not worse or job_of(result) not in self._pairing.baseline.jobs:
                return
            verdict = min((result.outcomes[case] for case in worse), key=FAULTS.index)
            result = replace(result, verdict=verdict, fails=True)
        if worse:
            self.new.append(only(result, {cause_of.get(case) for case in worse}))
        else:
            self.excused.append(result)
        if worse and record and record.standing in (*FAULTS, "known"):
            moves = Counter(worse.values()).items()
            words = ", ".join(f"{counted(n, 'case')} went {move}" for move, n in moves)
            causes = first_few(cause_of[case] for case in worse if case in cause_of)
            self.worse[result.key] = f"{words} (cause: {causes})" if causes else words
        if not worse and any(age is _Age.UNKNOWN for age, _ in ages.values()):
            self.untried.append(result)

    def _age_of(self, result: Result, case: str, cause: str | None) -> tuple[_Age, str]:
        """Whether a faulty case is new, and words for how it has changed."""
        now, earlier = result.outcomes[case], self._pairing.before[result.key].get(case)
        has_old_cause = (result.subject, cause) in self._old_causes
        if earlier is None:
            return self._age_of_untried(result, now, has_old_cause), f"from not tried to {now}"
        was = earlier.verdict
        if words := self._worse_symptoms.get((result.key, case)):
            return _Age.NEW, words
        if was in _EXCUSED_BY[now]:
            return _Age.OLD, ""
        if was != "pass" and self._is_newly_broken_by_itself(result, now):
            is_old = False
        elif was == "crash":  # mending a crash lets a case run on, as adding an op does
            is_old = (result.subject, cause) in self._old_wrong_causes
        else:  # with other values, a case can show a bug that it missed
            is_old = has_old_cause and (was in UNJUDGED or not self._pairing.same_values)
        self.reached += is_old
        return _Age.OLD if is_old else _Age.NEW, f"from {was} to {now}"

    def _is_newly_broken_by_itself(self, result: Result, now: str) -> bool:
        """An op that gets no plain call right has a bug of its own, whichever cause it shares."""
        record = self._pairing.record_of(result)
        failed_so = record is not None and record.standing in _EXCUSED_BY[now]
        return result.law in _LAWS_OF_ONE_CALL and not (failed_so or has_a_pass(result))

    def _age_of_untried(self, result: Result, now: str, has_old_cause: bool) -> _Age:
        """Of a fault in a case that the baseline did not try, as far as it knows."""
        pairing, record = self._pairing, self._pairing.record_of(result)
        if job_of(result) not in pairing.baseline.jobs:
            if not self._is_added_since(result):
                return _Age.NEW
            return _Age.OLD if has_old_cause else _Age.UNKNOWN
        if record and not record.ids and record.standing in _EXCUSED_BY[now]:
            return _Age.OLD
        if record and record.standing == "pass" and not pairing.knows_cases:  # format 1
            return _Age.NEW
        if has_old_cause and not (record and record.standing == "crash" and now == "wrong"):
            self.reached += 1
            return _Age.OLD
        if pairing.suite_picks_alike([result]) or not pairing.knows_cases:
            return _Age.NEW
        # Whichever cases an op passed then, to fail each of several now is no luck of the draw.
        verdicts = result.outcomes.values()
        fails_throughout = len(verdicts) > 1 and all(verdict in FAULTS for verdict in verdicts)
        if record and record.has_a_pass and fails_throughout:
            return _Age.NEW
        # Format 2 cannot say which cases of a list are new, so this one may have passed.
        return _Age.UNKNOWN if pairing.knows_ids or result.seeded else _Age.NEW

    def _is_added_since(self, result: Result) -> bool:
        """Whether a law that the baseline lacks is new in the suite, and was not just left out."""
        law, place = all_laws().get(result.law), (result.subject, result.device)
        if law is None or self._pairing.same_suite:
            return False
        had = {job[2] for job in self._pairing.baseline.jobs if job[:2] == place}
        alike = [each for each in all_laws().values() if each.kind == law.kind]
        if all(each.packed for each in alike if each.id in had):  # no others suit a packed weight
            alike = [each for each in alike if each.packed] or alike
        return len(had) > sum(result.device in each.lanes and not each.is_job for each in alike) / 2


def _cause_by_case(result: Result) -> dict[str, str]:
    return {case: cause for cause, cases in result.causes.items() for case in cases}
