"""Reading a JSON file, with errors that say where it is wrong."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorlaws._core.errors import UsageError

_CONFLICT_MARKER = re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE)
_JSON_NAMES = {
    str: "text",
    int: "an integer",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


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

    def words(self, key: str) -> list[str]:
        """A list of texts, which may be absent."""
        items: list[str] = self.get(key, list, default=[])
        if not all(isinstance(item, str) for item in items):
            raise UsageError(f'{self.where}: "{key}" must be a list of texts, not {_show(items)}')
        return items

    def texts(self) -> dict[str, str]:
        return {key: self.get(key, str) for key in self.values}


def _show(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:40]}..."


def load(path: Path, role: str, newest: int = 1) -> Fields:
    """A file whose "format" is from 1 to ``newest``."""
    where = f"{role} {path}"
    try:
        data = path.read_bytes()
        if not data.strip():
            raise UsageError(f"{where} is empty")
        # From bytes, it sees to BOMs and UTF-16.
        values = json.loads(data, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise UsageError(f"{where} cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        if marker := _CONFLICT_MARKER.search(getattr(error, "doc", "")):
            line = marker.string.count("\n", 0, marker.start()) + 1
            raise UsageError(
                f"{where} has merge conflict markers, from line {line}: "
                "take either side, then write the file again from a run"
            ) from error
        raise UsageError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(values, dict) or "format" not in values:
        raise UsageError(f'{where} was not written by tensorlaws: it has no "format"')
    fields = Fields(values, where)
    version = fields.get("format", int)
    if not 1 <= version <= newest:
        advice = "which is newer: upgrade tensorlaws" if version > newest else "which never existed"
        raise UsageError(f"{where} has format {version}, {advice} (this one reads {newest})")
    return fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A merge that kept both sides repeats a key, and ``json`` would silently take the last."""
    values = dict(pairs)
    if len(values) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {_show(key)} twice")
    return values
