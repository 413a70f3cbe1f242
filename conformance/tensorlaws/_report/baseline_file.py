"""Baselines as JSON. Format 3 is written; formats 1 to 3 and whole reports are read.

A reviewer reads the diff of this file. So it opens with a line for each cause, and lists what
passes. How each case ended follows in one packed line for each subject and lane, and which cases
there were in another, which a change of the subject's code leaves as it is.
"""

import base64
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorlaws._core.errors import UsageError
from tensorlaws._core.law import family
from tensorlaws._core.result import Symptom
from tensorlaws._report import files
from tensorlaws._report.baseline import (
    EXTRA_PASS,
    PASS,
    STANDINGS,
    Baseline,
    LawRecord,
    OpRecord,
    Outcome,
    deciding,
)
from tensorlaws._report.fields import Fields, load
from tensorlaws._report.model import Accepted, Job, Report

_OUTCOMES = {
    ".": PASS,
    "+": EXTRA_PASS,
    "W": Outcome("wrong"),
    "C": Outcome("crash"),
    "k": Outcome("known"),
    "i": Outcome("inherited"),
    "u": Outcome("unsupported"),
    "-": Outcome("not_exercised"),
}
_LETTERS = {outcome: letter for letter, outcome in _OUTCOMES.items()}
_DIGEST_AND_LETTERS = re.compile(rf"([0-9a-f]+)(?: ([{re.escape(''.join(_OUTCOMES))}]+))?|")
_SEARCHED = "found by explore"
_LARGEST_UNPACKED = 2**28  # bytes of one line; that of the full profile has a few million

Laws = dict[str, LawRecord]


def to_json(baseline: Baseline) -> str:
    places: dict[tuple[str, str], Laws] = {}
    for (subject, lane, law), record in sorted(baseline.jobs.items()):
        places.setdefault((subject, lane), {})[law] = record
    parts: dict[str, dict[str, dict[str, Any]]] = {"subjects": {}, "outcomes": {}, "cases": {}}
    for (subject, lane), laws in places.items():
        summary = _summary(laws, baseline.causes[subject, lane])
        outcomes = {law: [sorted(each.causes), _outcomes(each)] for law, each in laws.items()}
        ids = {
            law: {op: "".join(each.ids) for op, each in sorted(record.ops.items())}
            for law, record in laws.items()
        }
        accepted = baseline.accepted.get(subject, {}).get(lane)
        values = summary, _pack([_checksum(summary), outcomes]), _pack([accepted, ids])
        for part, value in zip(parts.values(), values, strict=True):
            part.setdefault(subject, {})[lane] = value
    head: dict[str, Any] = {
        "format": files.BASELINE_FORMAT,
        "seed": baseline.seed,
        "profile": baseline.profile,
    }
    head |= {"versions": baseline.versions, "suite": baseline.suite}
    for (subject, lane), causes in sorted(baseline.searched.items()):
        head.setdefault(_SEARCHED, {}).setdefault(subject, {})[lane] = causes
    return json.dumps(head | parts, indent=1) + "\n"


def _summary(laws: Laws, causes: dict[str, str]) -> dict[str, Any]:
    """Names share a line if they begin alike, so that a new one changes one line."""
    passes = [(law, op) for law in laws for op, each in laws[law].ops.items() if each.has_a_pass]
    ops = itertools.groupby(sorted({op for _, op in passes if op}), lambda op: op[0])
    families = itertools.groupby(sorted({law for law, _ in passes}), family)
    return {
        "faults": causes,
        "laws with a pass": [", ".join(line) for _, line in families],
        "ops with a pass": [", ".join(line) for _, line in ops],
    }


def _outcomes(law: LawRecord) -> list[list[Any]]:
    """For each op in sorted order: its standing, a letter for each case, and their symptoms."""
    return [
        [
            record.standing,
            "".join(_LETTERS[each._replace(symptom=None)] for each in record.outcomes),
            {i: str(each.symptom) for i, each in enumerate(record.outcomes) if each.symptom},
        ]
        for _, record in sorted(law.ops.items())
    ]


def _checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def _pack(value: Any) -> str:
    text = json.dumps(value, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), 9)).decode()


def _unpack(text: str) -> Any:
    data = base64.b64decode(text, validate=True)
    return json.loads(zlib.decompressobj().decompress(data, _LARGEST_UNPACKED))


def read(path: Path) -> Baseline:
    fields = load(path, "baseline", newest=files.BASELINE_FORMAT)
    seed = fields.get("seed", int, type(None), default=None)
    profile = fields.get("profile", str, type(None), default=None)
    versions = deciding(fields.inner("versions", {}).texts())
    suite = fields.get("suite", str, type(None), default=None)
    baseline = Baseline({}, {}, seed, profile, versions, suite)
    if fields.get("format", int) == 3:
        _read_format_3(fields, baseline)
    elif fields.get("format", int) == 2:
        for job, law in _each_law(fields.inner("subjects")):
            baseline.jobs[job] = _law_of_format_2(law)
            baseline.causes.setdefault(job[:2], {}).update(dict.fromkeys(law.words("causes"), ""))
    elif "verdicts" in fields.values:
        for job, ops in _each_law(fields.inner("verdicts")):
            records = {op: OpRecord(ops.one_of(op, STANDINGS)) for op in ops.values}
            baseline.jobs[job] = LawRecord(records)
    else:
        results, accepted = files.results_in(fields), files.accepted_in(fields)
        report = Report(
            results, seed, profile, [], versions=versions, suite=suite, accepted=accepted
        )
        return Baseline.of(report)
    return baseline


def _read_format_3(fields: Fields, baseline: Baseline) -> None:
    for subject, lanes in fields.inner(_SEARCHED, {}).each_inner():
        baseline.searched.update({(subject, lane): c.texts() for lane, c in lanes.each_inner()})
    for subject, lanes in fields.inner("subjects").each_inner():
        for lane, summary in lanes.each_inner():
            packed = [fields.inner(k).inner(subject).get(lane, str) for k in ("outcomes", "cases")]
            try:
                accepted, laws = _unpack_place(summary, *packed)
            except (ValueError, TypeError, KeyError, AttributeError, zlib.error) as error:
                raise UsageError(
                    f"{summary.where}: this was edited or merged by hand, and no longer agrees "
                    "with its packed lines: write the file again with --save-baseline"
                ) from error
            baseline.jobs.update({(subject, lane, law): record for law, record in laws.items()})
            baseline.causes[subject, lane] = summary.inner("faults").texts()
            if accepted is not None:
                baseline.accepted.setdefault(subject, {})[lane] = accepted


def _unpack_place(summary: Fields, outcomes: str, cases: str) -> tuple[Accepted | None, Laws]:
    (checksum, rows), (accepted, ids) = _unpack(outcomes), _unpack(cases)
    if checksum != _checksum(summary.values):
        raise ValueError("the summary has changed")
    laws = {}
    for law, ops in ids.items():
        causes, of_ops = rows[law]
        pairs = zip(ops.items(), of_ops, strict=True)
        records = {op: _op_of_format_3(text, *row) for (op, text), row in pairs}
        laws[law] = LawRecord(records, frozenset(causes))
    return accepted, laws


def _op_of_format_3(ids: str, standing: str, letters: str, symptoms: dict[str, str]) -> OpRecord:
    if len(ids) != 4 * len(letters) or standing not in STANDINGS:
        raise ValueError("the two lines come from different runs")
    parsed = {int(i): Symptom.parse(text) for i, text in symptoms.items()}
    outcomes = (_OUTCOMES[each]._replace(symptom=parsed.get(i)) for i, each in enumerate(letters))
    return OpRecord(standing, tuple(outcomes), tuple(re.findall("....", ids)))


def _each_law(subjects: Fields) -> Iterator[tuple[Job, Fields]]:
    for subject, lanes in subjects.each_inner():
        for lane, laws in lanes.each_inner():
            for law, fields in laws.each_inner():
                yield (subject, lane, law), fields


def _law_of_format_2(law: Fields) -> LawRecord:
    if unknown := law.values.keys() - {"cases", "causes", *STANDINGS}:
        raise UsageError(f'{law.where}: "{min(unknown)}" is none of {", ".join(STANDINGS)}')
    ops: dict[str, OpRecord] = {}
    for name in STANDINGS:
        listed = law.inner(name, {})
        for op, text in listed.texts().items():
            if op in ops:
                raise UsageError(f'{law.where}: "{op}" is both {ops[op].standing} and {name}')
            if not (parts := _DIGEST_AND_LETTERS.fullmatch(text)):
                raise UsageError(f'{listed.where}: "{op}" is not a digest and its cases\' letters')
            digest, letters = parts.groups(default="")
            ops[op] = OpRecord(name, tuple(_OUTCOMES[each] for each in letters), digest=digest)
    return LawRecord(ops, frozenset(law.words("causes")), law.get("cases", str, type(None)))
