"""The end of a command: judge the report, show it, and write the files that were asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tensorlaws._core.errors import UsageError
from tensorlaws._report import console, files, markdown, outputs, page, scripts, text
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.judgement import Judgement, judge
from tensorlaws._report.model import Report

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
    writes_scripts: bool = True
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

    def publish(self, report: Report) -> int:
        """Returns the exit status."""
        failures = [
            f"--op {glob!r} matches no op of this run: "
            "ops are named as in the report, such as linear or copy_"
            for glob in report.unmatched_ops()
        ]
        if failures and not report.results:  # nothing ran, so the last run's files and scripts stay
            raise UsageError("; ".join(failures))
        if self.writes_scripts:
            # A cause that is partly old gets the script of a new failure.
            new = judge(report, self.baseline).failing
            report = replace(report, results=scripts.attach(report.results, first=new))
        judgement = judge(report, self.baseline, self.strict)
        # Files come first, and each is tried: a run's results are dear, and stdout may be closed.
        for option, path in self.paths.items():
            if why := self._reason_to_keep(option, path, judgement):
                console.say(f"tensorlaws: {path} is left as it was, as the run {why}")
                continue
            try:
                outputs.write(path, _RENDERERS[option](judgement), append=option == "--summary")
            except OSError as error:
                failures.append(f"{option} {path} could not be written: {error.strerror}")
        try:
            if self.writes_scripts:
                scripts.write(report.results)
        except OSError as error:
            console.say(f"tensorlaws: no scripts in {scripts.FOLDER}: {error.strerror}")
        try:
            console.show(text.describe(judgement))
        except UsageError as error:
            failures.append(str(error))
        if failures:
            raise UsageError("; ".join(failures))
        return judgement.exit_status

    def _reason_to_keep(self, option: str, path: Path, judgement: Judgement) -> str | None:
        """Why a baseline must not be replaced: it would excuse new faults, or forget the rest."""
        compared = self._is_baseline(path)
        if not (compared or (option == "--save-baseline" and path.is_file())):
            return None
        if judgement.report.suite_errors():
            return "was not finished"
        if compared and not judgement.passes:
            return "fails"
        if not judgement.report.all_ops or (compared and judgement.partial):
            return "covers only a part of it"
        return None
