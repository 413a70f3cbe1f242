"""The end of a command: judge the report, show it, and write the files that were asked for."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tensorlaws._core.errors import UsageError
from tensorlaws._report import baseline_file, console, files, markdown, outputs, page, scripts, text
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.judgement import Judgement, judge
from tensorlaws._report.model import Job, Report, name_jobs, no_such_op
from tensorlaws._report.pairing import Pairing

_RENDERERS: dict[str, Callable[[Judgement], str]] = {
    "--json": lambda judgement: files.to_json(judgement.report),
    "--html": page.to_html,
    "--summary": markdown.summary,
}
_MAY_REPLACE = {
    "--json": [outputs.REPORT],
    "--save-baseline": [outputs.BASELINE, outputs.REPORT],
    "--html": [outputs.PAGE],
}


@dataclass
class Publisher:
    """Made before the run, so that a bad path or baseline costs no time."""

    paths: Mapping[str, Path]  # by option
    inputs: Mapping[Path, str]  # the role of each file that must not be overwritten
    baseline_path: Path | None = None
    strict: bool = False
    writes_scripts: bool = True
    failed_path: Path | None = None  # of the report whose failures are run again
    baseline: Baseline | None = field(init=False)

    def __post_init__(self) -> None:
        if self.strict and self.baseline_path is None:
            raise UsageError("--strict-baseline needs --baseline")
        self.baseline = baseline_file.read(self.baseline_path) if self.baseline_path else None
        outputs.check_apart(self.paths, self.inputs)
        for option, path in self.paths.items():
            if _is_same(path, self.failed_path) and option != "--json":
                raise UsageError(f"{option} {path} would overwrite the file given as --failed")
            if _is_same(path, self.baseline_path):
                if option not in ("--json", "--save-baseline"):
                    raise UsageError(f"{option} {path} would overwrite the baseline")
                outputs.check_writable(option, path)
            elif option == "--summary":
                outputs.check_appendable(option, path)
            else:
                outputs.check_replaceable(option, path, *_MAY_REPLACE[option])

    def expect(self, jobs: Collection[Job], is_search: bool = False) -> None:
        """Call this with the whole run's jobs, as soon as they are known."""
        if self.strict and is_search:
            raise UsageError(
                "--strict-baseline is not for a search, which need not meet an old fault"
            )
        if self.baseline is not None:
            self.baseline.check_fits(jobs, is_search)

    def publish(self, report: Report, failures: Report | None = None) -> int:
        """Returns the exit status. ``failures`` are those that the run has tried again."""
        problems = [f"--op {no_such_op(glob)}" for glob in report.unmatched_ops()]
        if problems and not report.results:  # nothing ran, so the last run's files and scripts stay
            raise UsageError("; ".join(problems))
        if self.writes_scripts:
            # A cause that is partly old gets the script of a new failure.
            new = judge(report, self.baseline, self.strict).failing
            report = replace(report, results=scripts.attach(report.results, first=new))
        judgement = judge(report, self.baseline, self.strict, failures)
        # Files come first, and each is tried: a run's results are dear, and stdout may be closed.
        for option, path in self.paths.items():
            try:
                if why := self._reason_to_keep(option, path, judgement):
                    console.say(f"tensorlaws: {path} is left as it was, as the run {why}")
                else:
                    outputs.write(
                        path, _render(option, path, judgement), append=option == "--summary"
                    )
            except OSError as error:
                problems.append(f"{option} {path} could not be written: {error.strerror}")
        try:
            if self.writes_scripts:
                scripts.write(report.results, report.all_ops)
        except OSError as error:
            console.say(f"tensorlaws: no scripts in {scripts.FOLDER}: {error.strerror}")
        try:
            console.show(text.describe(judgement))
        except UsageError as error:
            problems.append(str(error))
        if problems:
            raise UsageError("; ".join(problems))
        return judgement.exit_status

    def _reason_to_keep(self, option: str, path: Path, judgement: Judgement) -> str | None:
        """Why a file must not be replaced: it would excuse new faults, or forget the rest."""
        report, compared = judgement.report, _is_same(path, self.baseline_path)
        is_baseline = compared or option == "--save-baseline"
        if report.partial and (is_baseline or _is_same(path, self.failed_path)):
            return "was not finished"
        if not (is_baseline and outputs.has_content(path)):
            return None
        if report.suite_errors():
            return "was not finished"
        if compared and not judgement.passes:
            return "fails"
        if report.is_search and option == "--save-baseline":
            return None if _can_add_to(path) else "cannot add to it: save it again with `check`"
        if left_out := _left_out(report, path):
            return f"covers only a part of it, without {left_out}: remove the file to replace it"
        return None


def _render(option: str, path: Path, judgement: Judgement) -> str:
    if option != "--save-baseline":
        return _RENDERERS[option](judgement)
    earlier, report = _baseline_in(path), judgement.report
    return baseline_file.to_json(earlier.updated_by(report) if earlier else Baseline.of(report))


def _baseline_in(path: Path) -> Baseline | None:
    try:
        return baseline_file.read(path) if outputs.has_content(path) else None
    except UsageError:  # as after a merge conflict, which a whole run is to settle
        return None


def _can_add_to(path: Path) -> bool:
    """Formats 1 and 2 lack what it takes to write them as format 3."""
    earlier = _baseline_in(path)
    return earlier is not None and (earlier.suite is not None or not earlier.jobs)


def _is_same(path: Path, other: Path | None) -> bool:
    return other is not None and outputs.same_file(path, other)


def _left_out(report: Report, path: Path) -> str:
    """What the baseline in this file has, and one of the report would not."""
    if not report.all_ops:
        return "the other ops"
    if (earlier := _baseline_in(path)) is None:
        is_whole = "*" in report.laws and not report.is_one_of_several_shards
        return "" if is_whole else "the other laws, if it has any: it cannot be read"
    if (earlier.profile, report.profile) == ("full", "quick"):
        return "the cases of the full profile"
    covered = set(Pairing(report, earlier).covered())
    return name_jobs(job for job in earlier.jobs if job not in covered)
