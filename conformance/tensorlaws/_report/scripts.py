"""The folder of scripts: one file for each cause.

Each script's checksum is kept in a hidden folder beside it, so that the script can be posted as it
is. A file without the right checksum is the user's, be it an edited script or a copy, and is never
replaced or removed.
"""

import contextlib
import hashlib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from tensorlaws._core.result import Result
from tensorlaws._report import outputs
from tensorlaws._report.causes import by_cause, cause_key
from tensorlaws._report.text import printable

FOLDER = Path("tensorlaws-repro")
_CHECKSUMS = FOLDER / ".checksums"  # for each script: that of its cause, and that of its text

_LONGEST_PART = 48  # characters of a name's part; a file's name may have 255
# Earlier releases kept the two checksums in a script's last line, which their reports hold too.
_SIGNED = re.compile(r"(?P<text>.*\n)# (\w{6})-(\w{6}): the next run [^\n]*\n", re.DOTALL)
# pytest, and each process of xdist, imports this while it collects, before any test runs.
_IMPORTED_AT = time.time()


def attach(results: list[Result], first: Iterable[Result] = ()) -> list[Result]:
    """Give each result the script of its cause's head, and a path for it.

    A cause that has results in ``first`` takes its head from those.
    """
    scripts: dict[tuple[str, str], tuple[str, str]] = {}
    taken: set[str] = set()
    for cause in (*by_cause(first), *by_cause(_scripted(results))):
        head = cause.scripted
        if head is not None and cause_key(head) not in scripts:
            path = next(p for p in _paths_for(head) if p.name.lower() not in taken and _is_free(p))
            taken.add(path.name.lower())
            scripts[cause_key(head)] = path.as_posix(), printable(unsigned(str(head.script)))
    return [_with_script(result, lambda r: scripts.get(cause_key(r))) for result in results]


def write(results: list[Result], all_ops: bool = True) -> None:
    """Write the scripts that ``attach`` named, and remove the older ones that they outdate."""
    written = _write(_scripted(results))
    for path in _outdated(results, all_ops):
        if path not in written:
            _remove(path)
    with contextlib.suppress(OSError):  # it is absent, or still has checksums
        _CHECKSUMS.rmdir()


def write_for_test(results: list[Result], first: Iterable[Result] = ()) -> list[Result]:
    """As ``attach`` and ``write``, for one of the tests of a pytest run.

    A cause that another of the run's tests has written a script for gets no second.
    """
    of_this_run = {}
    outdated = _outdated(results, all_ops=True)
    for path, cause_id in _own_scripts().items():
        with contextlib.suppress(FileNotFoundError):  # another process of xdist removed it
            if path.stat().st_mtime >= _IMPORTED_AT:
                of_this_run[cause_id] = path.as_posix(), path.read_text(encoding="utf-8")
            elif path in outdated:
                _remove(path)
    results = attach(results, first)
    _write([result for result in _scripted(results) if _cause_id(result) not in of_this_run])
    return [_with_script(result, lambda r: of_this_run.get(_cause_id(r))) for result in results]


def unsigned(script: str) -> str:
    parts = _SIGNED.fullmatch(script)
    return parts["text"] if parts else script.rstrip("\n") + "\n"


def _outdated(results: list[Result], all_ops: bool) -> list[Path]:
    """The scripts of the laws that were judged whole, and of the ops that no longer fail."""
    unfinished = {_stem(replace(result, op=None)) for result in results if result.suite_error}
    whole = {_stem(replace(result, op=None)) for result in results if all_ops} - unfinished
    mended = {_stem(r) for r in results if r.outcomes and not (r.fails or r.script)}

    def is_outdated(path: Path) -> bool:
        parts = re.sub(r"-\d+$", "", path.stem).split("-")
        return "-".join(parts) in mended or "-".join([*parts[:2], parts[-1]]) in whole

    return list(filter(is_outdated, _own_scripts()))


def _scripted(results: list[Result]) -> list[Result]:
    """One result for each example that has a script."""
    examples = (each for result in results for each in (result, *result.also))
    return [replace(each, also=[]) for each in examples if each.script]


def _with_script(result: Result, find: Callable[[Result], tuple[str, str] | None]) -> Result:
    if result.also:
        result = replace(result, also=[_with_script(other, find) for other in result.also])
    found = find(result)
    return replace(result, repro=found[0], script=found[1]) if found else result


def _write(results: list[Result]) -> set[Path]:
    scripted = {Path(r.repro): r for r in results if r.repro and r.script}
    for path, result in scripted.items():
        _CHECKSUMS.mkdir(parents=True, exist_ok=True)
        checksums = f"{_cause_id(result)} {_checksum(path.name, str(result.script))}\n"
        outputs.write(_CHECKSUMS / path.stem, checksums)
        outputs.write(path, str(result.script))
    return set(scripted)


def _remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    (_CHECKSUMS / path.stem).unlink(missing_ok=True)


def _stem(result: Result) -> str:
    parts = (result.subject, result.law, result.op, result.device)
    return "-".join(_safe(part) for part in parts if part is not None)


def _paths_for(result: Result) -> Iterator[Path]:
    yield FOLDER / f"{_stem(result)}.py"
    for number in itertools.count(2):
        yield FOLDER / f"{_stem(result)}-{number}.py"


def _safe(part: str) -> str:
    """A name that needs no quotes in a shell, and that other names do not turn into."""
    safe = re.sub(r"[^\w.]+", "_", part, flags=re.ASCII).lstrip(".")[:_LONGEST_PART]
    return safe if safe == part else f"{safe.rstrip('_')}_{_checksum(part)}"


def _checksum(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:6]


def _cause_id(result: Result) -> str:
    return _checksum(*cause_key(result))


def _cause_id_if_own(path: Path) -> str | None:
    """None unless tensorlaws wrote the file as it is."""
    try:
        if path.is_symlink() or not path.is_file():
            return None
        text = path.read_text(encoding="utf-8")
        if signed := _SIGNED.fullmatch(text):
            text, cause_id, checksum = signed.groups()
        else:
            cause_id, checksum = (_CHECKSUMS / path.stem).read_text(encoding="utf-8").split()
    except (OSError, ValueError):  # it has no checksum, or is no text
        return None
    return cause_id if checksum == _checksum(path.name, text) else None


def _own_scripts() -> dict[Path, str]:
    return {
        path: found for path in sorted(FOLDER.glob("*.py")) if (found := _cause_id_if_own(path))
    }


def _is_free(path: Path) -> bool:
    return not os.path.lexists(path) or _cause_id_if_own(path) is not None
