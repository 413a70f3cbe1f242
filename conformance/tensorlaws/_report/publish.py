"""The end of a command: judge the report, show it, and write the files that were asked for."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tensorlaws._core.errors import UsageError
from tensorlaws._report import files, markdown, outputs, page, text
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.judgement import Judgement, judge
from tensorlaws._report.model import Report
from tensorlaws._run import repro

_RENDERERS: dict[str, Callable[[Judgement], str]] = {
    "--json": lambda judgement: files.to_json(judgement.report),
    "--save-baseline": lambda judgement: Baseline.of(judgement.report).to_json(),
    "--html": page.to_html,
    "--summary": markdown.summary,
}
_MAY_REPLACE_BASELINE = ("--json", "--save-baseline")


@dataclass
class Publisher:
    """Made before the run, so that a bad path or baseline costs no time."""

    paths: Mapping[str, Path]  # by option
    inputs: Mapping[Path, str]  # the role of each file that must not be overwritten
    baseline_path: Path | None = None
    strict: bool = False
    baseline: Baseline | None = field(init=False)

    def __post_init__(self) -> None:
        if self.strict and self.baseline_path is None:
            raise UsageError("--strict-baseline needs --baseline")
        self.baseline = Baseline.read(self.baseline_path) if self.baseline_path else None
        outputs.check_apart(self.paths, self.inputs)
        for option, path in self.paths.items():
            outputs.check_writable(option, path)
            if self._is_baseline(path) and option not in _MAY_REPLACE_BASELINE:
                raise UsageError(f"{option} {path} would overwrite the baseline")

    def _is_baseline(self, path: Path) -> bool:
        return self.baseline_path is not None and outputs.same_file(path, self.baseline_path)

    def publish(self, report: Report, portable: Report) -> int:
        """Returns the exit status. Scripts come from ``report``, and all else from ``portable``."""
        judgement = judge(portable, self.baseline, self.strict)
        failures = []
        # Files come first, and each is tried: a run's results are dear, and stdout may be closed.
        for option, path in self.paths.items():
            # Otherwise a second try would excuse the new faults, or the rest would be forgotten.
            if self._is_baseline(path) and (judgement.partial or not judgement.passes):
                why = "covers only a part of it" if judgement.passes else "fails"
                print(f"tensorlaws: {path} is left as it was, as the run {why}", file=sys.stderr)
                continue
            try:
                outputs.write(path, _RENDERERS[option](judgement), append=option == "--summary")
            except OSError as error:
                failures.append(f"{option} {path} could not be written: {error.strerror}")
        try:
            repro.write_scripts(report.results)
        except OSError as error:
            print(f"tensorlaws: no scripts in {repro.FOLDER}: {error.strerror}", file=sys.stderr)
        print(text.describe(judgement), flush=True)
        if failures:
            raise UsageError("; ".join(failures))
        return 0 if judgement.passes else 1
