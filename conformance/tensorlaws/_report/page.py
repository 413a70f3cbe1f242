"""The report as one HTML page, with no scripts and nothing to fetch."""

import textwrap
from dataclasses import dataclass
from importlib import resources
from typing import Any

from tensorlaws._core.law import all_laws, family
from tensorlaws._core.result import Result
from tensorlaws._report import model, scripts, text, works_with
from tensorlaws._report.causes import Cause, by_cause, cause_key, inherited
from tensorlaws._report.judgement import Judgement
from tensorlaws._report.model import grouped, severity

# An op that passes some law is supported, whatever other laws could not try it.
_OP_ORDER = ("wrong", "crash", "known", "inherited", "pass", "unsupported", "not_exercised")


@dataclass(frozen=True)
class _Group:
    """Some results, as the page sums them up."""

    results: list[Result]

    @property
    def verdict(self) -> str:
        return min((result.verdict for result in self.results), key=_OP_ORDER.index)

    @property
    def tally(self) -> dict[str, int]:
        return model.tally(self.results)

    @property
    def causes(self) -> list[Cause]:
        return by_cause(result for result in self.results if result.fails)

    @property
    def example(self) -> Result:
        """A result that explains the verdict."""
        verdict = self.verdict
        return next(result for result in self.results if result.verdict == verdict)

    @property
    def reason(self) -> str:
        """Why something was not judged. Faults have entries of their own."""
        unjudged = ("inherited", "unsupported", "not_exercised")
        results = sorted(self.results, key=severity)
        return next((r.message for r in results if r.verdict in unjudged and r.message), "")

    def by(self, field: str) -> dict[Any, "_Group"]:
        def key(result: Result) -> Any:
            return family(result.law) if field == "family" else getattr(result, field)

        return {name: _Group(results) for name, results in grouped(self.results, key).items()}

    def ops(self) -> dict[str, list[tuple[str, "_Group"]]]:
        """Each op, under the verdict that sums it up over all laws and lanes."""
        found: dict[str, list[tuple[str, _Group]]] = {verdict: [] for verdict in _OP_ORDER}
        for op, group in sorted(item for item in self.by("op").items() if item[0] is not None):
            found[group.verdict].append((op, group))
        return {verdict: ops for verdict, ops in found.items() if ops}


def to_html(judgement: Judgement) -> str:
    import jinja2  # only a run that asks for the page pays for the import

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"label": model.label, "counted": model.counted}
    environment.filters |= {"versions": model.list_versions, "first_few": model.first_few}
    environment.filters |= {"unsigned": scripts.unsigned, "gist": text.gist}
    environment.filters["dedent"] = textwrap.dedent
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    report = judgement.report
    everything = _Group(report.results)
    new = by_cause(judgement.failing)
    shown = {cause_key(cause.head) for cause in new}
    admitted = judgement.excused + [r for r in report.results if r.verdict == "known"]
    old = by_cause(result for result in admitted if cause_key(result) not in shown)
    numbers = {cause_key(cause.head): number for number, cause in enumerate(new + old, 1)}
    environment.filters["number"] = lambda cause: numbers[cause_key(cause.head)]
    statements = {law.id: law.statement for law in all_laws().values()}
    statements |= {result.law: result.statement for result in report.results if result.statement}
    page = environment.from_string(source).render(
        judgement=judgement,
        report=report,
        new=new,
        old=old,
        subjects=everything.by("subject"),
        inherited=inherited(report.results),
        jobs=works_with.table(report),
        entry_of={r.key: numbers[cause_key(r)] for r in report.results if cause_key(r) in numbers},
        missing_ops=works_with.ops_to_write(report),
        statements=statements,
        harm_words=text.HARM_WORDS,
        what_it_blocks=text.what_it_blocks,
    )
    return text.printable(page) + "\n"
