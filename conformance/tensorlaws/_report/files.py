"""Reports as JSON. Format 1 is public: later releases may add keys, and must still read it."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from tensorlaws._core.errors import UsageError
from tensorlaws._core.result import FAULTS, VERDICTS, Result, Symptom
from tensorlaws._report.fields import Fields, load
from tensorlaws._report.model import Accepted, Report, Shard

FORMAT = 1
BASELINE_FORMAT = 3

_TEXT_OR_NULL = (str, type(None))
_REQUIRED = {"subject": (str,), "law": (str,), "device": (str,), "verdict": (str,)}
_OPTIONAL = {
    "op": _TEXT_OR_NULL,
    "cases": (int,),
    "message": (str,),
    "repro": _TEXT_OR_NULL,
    "script": _TEXT_OR_NULL,
    "cause": _TEXT_OR_NULL,
    "fails": (bool,),
    "blame": _TEXT_OR_NULL,
    "complexity": (int,),
    "seeded": (bool,),
    "harm": _TEXT_OR_NULL,
    "advice": _TEXT_OR_NULL,
    "statement": _TEXT_OR_NULL,
    "suite_error": _TEXT_OR_NULL,
}
_ALWAYS_WRITTEN = (
    *("subject", "law", "device", "op", "verdict", "cases", "message"),
    *("repro", "script", "cause", "fails", "blame"),
)


def to_json(report: Report) -> str:
    """One result a line, so that two reports can be compared with diff."""
    head = {"format": FORMAT, **dataclasses.asdict(dataclasses.replace(report, results=[]))}
    del head["results"]
    lines = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in head.items())
    rows = (json.dumps(_row(result)) for result in report.results)
    return "{\n" + lines + '  "results": [\n    ' + ",\n    ".join(rows) + "\n  ]\n}\n"


def _row(result: Result) -> dict[str, Any]:
    by_verdict = {
        verdict: sorted(case for case, outcome in result.outcomes.items() if outcome == verdict)
        for verdict in VERDICTS
    }
    unless_empty = {
        **{key: getattr(result, key) for key in _OPTIONAL if key not in _ALWAYS_WRITTEN},
        "also": [_row(other) for other in result.also],
        "missing_ops": result.missing_ops,
        "causes": {cause: " ".join(cases) for cause, cases in result.causes.items()},
        "outcomes": {verdict: " ".join(cases) for verdict, cases in by_verdict.items() if cases},
        "extra": " ".join(sorted(result.extra)),
        "symptoms": {case: str(symptom) for case, symptom in result.symptoms.items()},
    }
    row = {key: getattr(result, key) for key in _ALWAYS_WRITTEN}
    return row | {key: value for key, value in unless_empty.items() if value}


def _result(row: Fields) -> Result:
    values = {key: row.get(key, *types) for key, types in _REQUIRED.items()}
    values |= {"op": None, "fails": row.one_of("verdict", VERDICTS) in FAULTS}
    values |= {key: row.get(key, *types) for key, types in _OPTIONAL.items() if key in row.values}
    outcomes, causes, missing = (row.inner(k, {}) for k in ("outcomes", "causes", "missing_ops"))
    if unknown := outcomes.values.keys() - set(VERDICTS):
        raise UsageError(f'{outcomes.where}: "{min(unknown)}" is no verdict')
    return Result(
        **values,
        outcomes={
            case: verdict for verdict, ids in outcomes.texts().items() for case in ids.split()
        },
        causes={cause: ids.split() for cause, ids in causes.texts().items()},
        extra=frozenset(row.get("extra", str, default="").split()),
        symptoms=_symptoms(row.inner("symptoms", {})),
        also=[_result(other) for other in row.each_item("also")] if "also" in row.values else [],
        missing_ops={op: missing.get(op, int) for op in missing.values},
    )


def _symptoms(fields: Fields) -> dict[str, Symptom]:
    try:
        return {case: Symptom.parse(text) for case, text in fields.texts().items()}
    except ValueError as error:
        raise UsageError(f"{fields.where}: expected texts such as values/1/0.5") from error


def results_in(fields: Fields) -> list[Result]:
    return [_result(row) for row in fields.each_item("results")]


def accepted_in(fields: Fields) -> dict[str, dict[str, Accepted]]:
    return {
        subject: {lane: forms.texts() for lane, forms in lanes.each_inner()}
        for subject, lanes in fields.inner("accepted", {}).each_inner()
    }


def _lists_in(fields: Fields) -> dict[str, list[str]]:
    return {key: fields.words(key) for key in fields.values}


def read_report(path: Path) -> Report:
    fields = load(path, "report", newest=BASELINE_FORMAT)
    if "verdicts" in fields.values or "subjects" in fields.values:
        raise UsageError(f"{path} is a baseline: give a report that --json wrote")
    if (version := fields.get("format", int)) != FORMAT:
        raise UsageError(f"{fields.where} has format {version}, which is newer: upgrade tensorlaws")
    shard = None
    if fields.get("shard", dict, type(None), default=None) is not None:
        part = fields.inner("shard")
        shard = Shard(part.get("index", int), part.get("count", int), part.get("plan", str))
        if not 1 <= shard.index <= shard.count:
            raise UsageError(f"{fields.where}: there can be no shard {shard}")
    return Report(
        results_in(fields),
        fields.get("seed", int),
        fields.get("profile", str),
        [str(lane) for lane in fields.get("lanes", list)],
        shard,
        fields.inner("versions").texts(),
        {name: each.texts() for name, each in fields.inner("libraries", {}).each_inner()},
        fields.words("laws"),
        fields.words("ops"),
        fields.get("rerun", bool, default=False),
        fields.get("partial", *_TEXT_OR_NULL, default=None),
        fields.get("suite", *_TEXT_OR_NULL, default=None),
        accepted_in(fields),
        _lists_in(fields.inner("required", {})),
        _lists_in(fields.inner("unreached", {})),
    )
