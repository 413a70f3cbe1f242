"""Reports as JSON. Format 1 is public: later releases may add keys, and must still read it."""

import dataclasses
import json
import os
import site
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.result import FAULTS, VERDICTS, Result
from tensorlaws._report.model import Report, Shard

FORMAT = 1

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
}
_ORDER = ("subject", "law", "device", "op", "verdict", *list(_OPTIONAL)[1:])
_JSON_NAMES = {
    str: "text",
    int: "an integer",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


def to_json(report: Report) -> str:
    """One result a line, so that two reports can be compared with diff."""
    head = {"format": FORMAT, **dataclasses.asdict(dataclasses.replace(report, results=[]))}
    del head["results"]
    lines = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in head.items())
    rows = (json.dumps({key: getattr(result, key) for key in _ORDER}) for result in report.results)
    return "{\n" + lines + '  "results": [\n    ' + ",\n    ".join(rows) + "\n  ]\n}\n"


def without_machine_paths(report: Report, targets: Iterable[str]) -> Report:
    """The report with paths that hold in another checkout, from the same working folder."""
    files = {place for place, _ in map(_targets.split, targets) if place.endswith(".py")}
    swaps = {repr(f)[1:-1]: Path(_relative(f)).as_posix() for f in files}  # as scripts quote them
    homes = {*site.getsitepackages(), site.getusersitepackages(), sys.base_prefix, os.getcwd()}
    for home in sorted(homes, key=len, reverse=True):
        if len(Path(home).parts) > 1:
            swaps[home + os.sep] = ""

    def shorten(text: Any) -> Any:
        for path, short in swaps.items():
            text = text and text.replace(path, short)
        return text

    results = [
        dataclasses.replace(
            r, message=shorten(r.message), script=shorten(r.script), cause=shorten(r.cause)
        )
        for r in report.results
    ]
    return dataclasses.replace(report, results=results)


def _relative(path: str) -> str:
    same_drive = Path(path).drive == Path.cwd().drive
    return os.path.relpath(path) if same_drive else path


@dataclasses.dataclass(frozen=True)
class Fields:
    """An object in a file, whose errors say where the file is wrong."""

    values: dict[str, Any]
    where: str

    def get(self, key: str, *types: type, default: Any = ...) -> Any:
        if key not in self.values:
            if default is ...:
                raise UsageError(f'{self.where}: "{key}" is missing')
            return default
        value = self.values[key]
        if type(value) not in types:
            wanted = " or ".join(_JSON_NAMES[each] for each in types)
            raise UsageError(f'{self.where}: "{key}" must be {wanted}, not {_show(value)}')
        return value

    def one_of(self, key: str, choices: Iterable[str]) -> str:
        value: str = self.get(key, str)
        if value not in choices:
            problem = f'"{key}" is {_show(value)}, which is none of {", ".join(choices)}'
            raise UsageError(f"{self.where}: {problem}")
        return value

    def inner(self, key: str, default: Any = ...) -> "Fields":
        return Fields(self.get(key, dict, default=default), f'{self.where}, in "{key}"')

    def each_inner(self) -> list[tuple[str, "Fields"]]:
        return [(key, self.inner(key)) for key in self.values]

    def each_item(self, key: str) -> list["Fields"]:
        items = []
        for number, item in enumerate(self.get(key, list), 1):
            where = f'{self.where}, in item {number} of "{key}"'
            if not isinstance(item, dict):
                raise UsageError(f"{where}: expected an object, not {_show(item)}")
            items.append(Fields(item, where))
        return items

    def texts(self) -> dict[str, str]:
        return {key: self.get(key, str) for key in self.values}


def _show(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:40]}..."


def load(path: Path, role: str) -> Fields:
    """A JSON file of a format that this release reads."""
    where = f"{role} {path}"
    try:
        data = path.read_bytes()
        if not data.strip():
            raise UsageError(f"{where} is empty")
        values = json.loads(data)  # from bytes, it sees to BOMs and UTF-16
    except OSError as error:
        raise UsageError(f"{where} cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        problem = "it has merge conflict markers" if b"\n<<<<<<<" in data else error
        raise UsageError(f"{where} is not valid JSON: {problem}") from error
    if not isinstance(values, dict) or "format" not in values:
        raise UsageError(f'{where} was not written by tensorlaws: it has no "format"')
    fields = Fields(values, where)
    version = fields.get("format", int)
    if version != FORMAT:
        advice = "which is newer: upgrade tensorlaws" if version > FORMAT else "which never existed"
        raise UsageError(f"{where} has format {version}, {advice} (this one reads {FORMAT})")
    return fields


def results_in(fields: Fields) -> list[Result]:
    results = []
    for row in fields.each_item("results"):
        values = {key: row.get(key, *types) for key, types in _REQUIRED.items()}
        values |= {"op": None, "fails": row.one_of("verdict", VERDICTS) in FAULTS}
        values |= {
            key: row.get(key, *types) for key, types in _OPTIONAL.items() if key in row.values
        }
        results.append(Result(**values))
    return results


def read_report(path: Path) -> Report:
    fields = load(path, "report")
    if "verdicts" in fields.values:
        raise UsageError(f"{path} is a baseline: give a report that --json wrote")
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
        [str(glob) for glob in fields.get("laws", list, default=[])],
    )
