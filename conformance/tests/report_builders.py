"""Results and reports made by hand, for the tests of what comes after a run."""

from dataclasses import replace

from tensorlaws._core.result import FAULTS, Result, Symptom
from tensorlaws._report.model import Report

# In the order in which a case decides its op's verdict.
VERDICT_OF = {
    "W": "wrong",
    "C": "crash",
    "i": "inherited",
    ".": "pass",
    "u": "unsupported",
    "-": "not_exercised",
}


def cases(letters, op="add", cause="bug", *, subject="s", law="a.one", lane="cpu", ids="", **more):
    """A result with one case for each letter. Another ``ids`` makes them other cases."""
    outcomes = {f"{ids}{i:03}": VERDICT_OF[letter] for i, letter in enumerate(letters)}
    verdict = next(verdict for letter, verdict in VERDICT_OF.items() if letter in letters)
    result = Result(subject, law, lane, op, verdict, len(letters.replace("-", "")))
    if failed := [case for case, outcome in outcomes.items() if outcome in FAULTS]:
        result = replace(result, fails=True, cause=cause, causes={cause: failed})
    return replace(result, outcomes=outcomes, **more)


def failing(*symptoms, op="add", **more):
    """A result with one failing case for each text, such as "values/1/0.5" or "error/1/-"."""
    letters = "".join("C" if text.startswith(("error/", "death/")) else "W" for text in symptoms)
    result = cases(letters, op, **more)
    return replace(
        result, symptoms=dict(zip(result.outcomes, map(Symptom.parse, symptoms), strict=True))
    )


def run_of(*results, **fields):
    return replace(Report(list(results), 0, "quick", ["cpu"], laws=["*"]), **fields)
