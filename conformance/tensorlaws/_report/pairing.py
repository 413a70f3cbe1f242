"""A run beside its baseline: which of its cases the baseline tried, and why others differ.

Note [Other cases]
A run need not try the cases that its baseline tried, for two reasons that must be told apart.

* The suite picked others: the seed, the profile, or the release of tensorlaws, torch or Hypothesis
  differs. The baseline records all of these. The subject is no worse for it, so a pass that is not
  tried again is not lost, and a fault in a case that was never tried may be an old one.
* The adapter asks for others, as through ``accepts``. Then a pass that is not tried is lost, and a
  fault with a new cause is new.

If none of those settings differs, it was the adapter. If one does, the cases prove nothing, so the
baseline also holds what ``accepts`` said of a fixed list of tensors, which no setting changes.
Formats 1 and 2 lack that list. There, an op counts as lost if it is gone from a law whose cases
the seed does not pick, or from all of the several laws in which it passed.
"""

from collections.abc import Iterable, Iterator

from tensorlaws._core.result import Result
from tensorlaws._report.baseline import (
    Baseline,
    LawRecord,
    OpRecord,
    Outcome,
    deciding,
    usual_cases,
)
from tensorlaws._report.model import Job, Report, grouped, job_of


class Pairing:
    def __init__(self, report: Report, baseline: Baseline) -> None:
        self.report, self.baseline = report, baseline
        self.jobs = grouped(report.results, job_of)
        self.results = [result for result in report.results if not result.suite_error]
        then = {"seed": baseline.seed, "profile": baseline.profile, **baseline.versions}
        now = {"seed": report.seed, "profile": report.profile, **deciding(report.versions)}
        self.other_settings = {
            name: (then[name], value)
            for name, value in now.items()
            if then.get(name) not in (None, value)
        }
        self.same_suite = baseline.suite == report.suite
        self.same_values = "seed" not in self.other_settings  # in the tensors of one case
        self.knows_ids = any(record.ids for record in self._records())  # from format 3 on
        self.knows_cases = self.knows_ids or any(record.digest for record in self._records())
        # For each result's key, how those of its cases ended that the baseline tried.
        self.before = dict(self._earlier_outcomes())

    def _records(self) -> Iterator[OpRecord]:
        return (record for law in self.baseline.jobs.values() for record in law.ops.values())

    def _earlier_outcomes(self) -> Iterator[tuple[object, dict[str, Outcome]]]:
        for job, results in self.jobs.items():
            law = self.baseline.jobs.get(job, LawRecord({}))
            same_cases = law.digest is not None and law.had_the_cases_of(results)
            for result in results:
                if record := law.ops.get(result.op or ""):
                    yield result.key, record.outcomes_of(result)
                else:  # format 2 leaves out an op that only refuses
                    refused = dict.fromkeys(usual_cases(result), Outcome("unsupported"))
                    yield result.key, refused if same_cases else {}

    def record_of(self, result: Result) -> OpRecord | None:
        law = self.baseline.jobs.get(job_of(result))
        return law.ops.get(result.op or "") if law else None

    def suite_picks_alike(self, results: Iterable[Result]) -> bool:
        """Whether only the adapter can have changed the cases of these results' law."""
        without_effect = () if any(result.seeded for result in results) else ("seed", "hypothesis")
        return self.same_suite and all(name in without_effect for name in self.other_settings)

    def vanished(self) -> list[Job]:
        """Laws of the baseline that the run asked for, but that no longer exist or apply."""
        if self.report.is_one_of_several_shards or not self.report.all_ops:
            return []
        places = {job[:2] for job in self.jobs}
        absent = (job for job in self.baseline.jobs if job not in self.jobs and job[:2] in places)
        return [job for job in absent if self.report.asks_for(job[2])]

    def covered(self) -> list[Job]:
        """The laws of the baseline that the run has an answer for."""
        finished = (job for job, own in self.jobs.items() if not any(r.suite_error for r in own))
        return [job for job in finished if job in self.baseline.jobs] + self.vanished()
