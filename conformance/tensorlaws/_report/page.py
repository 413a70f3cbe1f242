"""The report as one HTML page, with no scripts and nothing to fetch."""

from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2

from tensorlaws._core.result import Result
from tensorlaws._law import all_laws, family
from tensorlaws._report import model
from tensorlaws._report.judgement import Judgement
from tensorlaws._report.model import by_cause, grouped, severity
from tensorlaws._report.text import printable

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
    def causes(self) -> list[list[Result]]:
        return by_cause(r for r in self.results if r.fails or r.verdict == "known")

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
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"label": model.label, "counted": model.counted}
    environment.filters |= {"versions": model.list_versions, "first_few": model.first_few}
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    everything = _Group(judgement.report.results)
    page = environment.from_string(source).render(
        judgement=judgement,
        report=judgement.report,
        subjects=everything.by("subject"),
        families=sorted(everything.by("family")),
        statements={law.id: law.statement for law in all_laws().values()},
        failing={result.key for result in judgement.failing},
    )
    return printable(page) + "\n"
