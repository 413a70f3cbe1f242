"""What an earlier run found, reduced to what a later one is compared with.

A case's ID comes from its content. So one digest of an op's IDs tells whether a later run tried
the same cases, and then one letter for each case tells how it ended. An op that has no passing or
failing case is left out, unless the run had only some ops.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tensorlaws._core.errors import UsageError
from tensorlaws._core.result import FAULTS, Result
from tensorlaws._report import files
from tensorlaws._report.fields import Fields, load
from tensorlaws._report.model import Job, Report, grouped, job_of

FAILS = "fails"  # the standing of a result that fails the run without being a fault
UNJUDGED = ("unsupported", "not_exercised")
_STANDINGS = (*FAULTS, FAILS, "known", "inherited", "pass", *UNJUDGED)

_LETTERS = {
    "pass": ".",
    "wrong": "W",
    "crash": "C",
    "known": "k",
    "inherited": "i",
    "unsupported": "u",
    "not_exercised": "-",
}
_VERDICTS = {letter: verdict for verdict, letter in _LETTERS.items()}
_DIGEST_AND_LETTERS = re.compile(rf"([0-9a-f]+)(?: ([{re.escape(''.join(_VERDICTS))}]+))?|")


def standing(result: Result) -> str:
    return FAILS if result.fails and result.verdict not in FAULTS else result.verdict


def _digest(ids: Iterable[str]) -> str:
    text = " ".join(sorted(ids))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:5]


@dataclass(frozen=True)
class OpRecord:
    standing: str
    digest: str = ""  # of the cases' IDs; empty if only the verdict is known
    letters: str = ""  # by sorted ID; empty if every case ended as the standing says

    @classmethod
    def of(cls, result: Result) -> "OpRecord":
        if not result.outcomes:
            return cls(standing(result))
        verdicts = [verdict for _, verdict in sorted(result.outcomes.items())]
        alike = set(verdicts) == {standing(result)}
        letters = "" if alike else "".join(_LETTERS[verdict] for verdict in verdicts)
        return cls(standing(result), _digest(result.outcomes), letters)

    def outcomes(self, ids: Iterable[str]) -> dict[str, str] | None:
        """How each of these cases ended, or None if they are not the cases that were recorded."""
        ids = sorted(ids)
        if self.digest != _digest(ids) or len(self.letters) not in (0, len(ids)):
            return None
        if not self.letters:
            return dict.fromkeys(ids, self.standing)
        return {case: _VERDICTS[letter] for case, letter in zip(ids, self.letters, strict=True)}


@dataclass(frozen=True)
class LawRecord:
    ops: dict[str, OpRecord]  # with "" for no op
    causes: frozenset[str] = frozenset()
    # Of the IDs of all its cases. Only if there is one was an absent op refused, or not exercised.
    digest: str | None = None

    @classmethod
    def of(cls, results: list[Result], all_ops: bool) -> "LawRecord":
        kept = (r for r in results if standing(r) not in UNJUDGED or not all_ops)
        ops = {result.op or "": OpRecord.of(result) for result in kept}
        causes = frozenset(cause for result in results for cause in result.causes)
        knows_every_case = all_ops and all(r.outcomes or not r.cases for r in results)
        ids = (f"{result.op}:{case}" for result in results for case in result.outcomes)
        return cls(ops, causes, _digest(ids) if knows_every_case else None)


@dataclass(frozen=True)
class Baseline:
    jobs: dict[Job, LawRecord]
    seed: int | None
    profile: str | None
    versions: dict[str, str]

    @classmethod
    def of(cls, report: Report) -> "Baseline":
        jobs = _records(report.results, report.all_ops)
        return cls(jobs, report.seed, report.profile, _deciding(report.versions))

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        """From a saved baseline of either format, or from a whole report."""
        fields = load(path, "baseline", newest=files.BASELINE_FORMAT)
        if fields.get("format", int) == 2:
            jobs = {job: _read_law(law) for job, law in _each_law(fields.inner("subjects"))}
        elif "verdicts" in fields.values:
            jobs = {
                job: LawRecord({op: OpRecord(ops.one_of(op, _STANDINGS)) for op in ops.values})
                for job, ops in _each_law(fields.inner("verdicts"))
            }
        else:
            jobs = _records(files.results_in(fields), files.has_all_ops(fields))
        seed = fields.get("seed", int, default=None)
        profile = fields.get("profile", str, default=None)
        return cls(jobs, seed, profile, _deciding(fields.inner("versions", {}).texts()))

    def to_json(self) -> str:
        """Sorted, with a line for each op that is more than a plain pass."""
        subjects: dict[str, dict[str, dict[str, str]]] = {}
        for (subject, lane, law), record in sorted(self.jobs.items()):
            subjects.setdefault(subject, {}).setdefault(lane, {})[law] = _law_json(record)
        head = {
            "format": files.BASELINE_FORMAT,
            "seed": self.seed,
            "profile": self.profile,
            "versions": self.versions,
        }
        body = {
            subject: _object({lane: _object(laws) for lane, laws in lanes.items()})
            for subject, lanes in subjects.items()
        }
        members = {key: json.dumps(value) for key, value in head.items()}
        return _object(members | {"subjects": _object(body)}) + "\n"

    def causes_of(self, subject: str) -> set[str]:
        return {c for job, law in self.jobs.items() if job[0] == subject for c in law.causes}


def _deciding(versions: dict[str, str]) -> dict[str, str]:
    """Only the versions that decide which cases there are, so that the file seldom changes."""
    wanted = (name for name in ("tensorlaws", "torch") if name in versions)
    return {name: versions[name].partition("+")[0] for name in wanted}


def _records(results: list[Result], all_ops: bool) -> dict[Job, LawRecord]:
    """A law that the suite did not finish is left out."""
    return {
        job: LawRecord.of(of_law, all_ops)
        for job, of_law in grouped(results, job_of).items()
        if not any(result.suite_error for result in of_law)
    }


def _each_law(subjects: Fields) -> Iterator[tuple[Job, Fields]]:
    for subject, lanes in subjects.each_inner():
        for lane, laws in lanes.each_inner():
            for law, fields in laws.each_inner():
                yield (subject, lane, law), fields


def _read_law(law: Fields) -> LawRecord:
    if unknown := law.values.keys() - {"cases", "causes", *_STANDINGS}:
        raise UsageError(f'{law.where}: "{min(unknown)}" is none of {", ".join(_STANDINGS)}')
    ops: dict[str, OpRecord] = {}
    for name in _STANDINGS:
        listed = law.inner(name, {})
        for op, text in listed.texts().items():
            if op in ops:
                raise UsageError(f'{law.where}: "{op}" is both {ops[op].standing} and {name}')
            if not (parts := _DIGEST_AND_LETTERS.fullmatch(text)):
                raise UsageError(f'{listed.where}: "{op}" is not a digest and its cases\' letters')
            ops[op] = OpRecord(name, *parts.groups(default=""))
    return LawRecord(ops, frozenset(law.words("causes")), law.get("cases", str, type(None)))


def _law_json(law: LawRecord) -> str:
    members = {"cases": json.dumps(law.digest)}
    if law.causes:
        members["causes"] = _block("[]", map(json.dumps, sorted(law.causes)))
    for name in _STANDINGS:
        if ops := sorted((op, each) for op, each in law.ops.items() if each.standing == name):
            members[name] = _block("{}", _op_lines(ops))
    return _object(members)


def _op_lines(ops: list[tuple[str, OpRecord]]) -> Iterator[str]:
    """Plain passes share a line if they have one initial, so that a new op changes one line."""

    def line_key(item: tuple[str, OpRecord]) -> object:
        op, record = item
        return op[:1] if record.standing == "pass" and not record.letters else item

    for _, line in itertools.groupby(ops, line_key):
        texts = {op: f"{record.digest} {record.letters}".strip() for op, record in line}
        yield json.dumps(texts, separators=(", ", ":"))[1:-1]


def _object(members: dict[str, str]) -> str:
    """A JSON object from members that are JSON already."""
    return _block("{}", (f"{json.dumps(key)}: {value}" for key, value in members.items()))


def _block(brackets: str, lines: Iterable[str]) -> str:
    inside = ",\n".join(lines).replace("\n", "\n ")
    return f"{brackets[0]}\n {inside}\n{brackets[1]}"
