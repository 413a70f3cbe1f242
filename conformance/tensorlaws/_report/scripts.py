"""The folder of scripts: one file for each cause, and none from an earlier run.

A script's last line has a checksum of its name and its text. A file without the right checksum is
the user's, be it an edited script or a copy, and is never replaced or removed.
"""

import contextlib
import hashlib
import itertools
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from tensorlaws._core.result import Result
from tensorlaws._report import outputs
from tensorlaws._report.causes import by_cause, cause_key
from tensorlaws._report.text import printable

FOLDER = Path("tensorlaws-repro")

_LONGEST_PART = 48  # characters of a name's part; a file's name may have 255
_LAST_LINE = "# {}-{}: the next run removes this file, unless you edit or rename it.\n"
_SIGNED = re.compile(r"(?P<text>.*\n)# (?P<cause>\w{6})-\w{6}: the next run [^\n]*\n", re.DOTALL)
# pytest, and each process of xdist, imports this while it collects, before any test runs.
_IMPORTED_AT = time.time()


def attach(results: list[Result], first: Iterable[Result] = ()) -> list[Result]:
    """Give each result the script of its cause's head, and a path for it.

    A cause that has results in ``first`` takes its head from those.
    """
    scripts: dict[tuple[str, str], tuple[str, str]] = {}
    taken: set[str] = set()
    for cause in (*by_cause(first), *by_cause(result for result in results if result.script)):
        head = cause.scripted
        if head is not None and cause_key(head) not in scripts:
            path = next(p for p in _paths_for(head) if p.name.lower() not in taken and _is_free(p))
            taken.add(path.name.lower())
            text = printable(unsigned(str(head.script)))
            scripts[cause_key(head)] = path.as_posix(), _signed(text, path, _cause_id(head))
    return [_with_script(result, scripts.get(cause_key(result))) for result in results]


def write(results: list[Result]) -> None:
    """Write the scripts that ``attach`` named, and remove those of earlier runs."""
    written = _write(results)
    for path, _ in _own_scripts():
        if path not in written:
            path.unlink(missing_ok=True)


def write_for_test(results: list[Result], first: Iterable[Result] = ()) -> list[Result]:
    """As ``attach`` and ``write``, for one of the tests of a pytest run.

    The scripts of the run's other tests stay, and a cause that has one already gets no second.
    """
    of_this_run = {}
    for path, text in _own_scripts():
        with contextlib.suppress(FileNotFoundError):  # another process of xdist removed it
            if path.stat().st_mtime < _IMPORTED_AT:
                path.unlink()
            elif parts := _SIGNED.fullmatch(text):
                of_this_run[parts["cause"]] = path.as_posix(), text
    results = attach(results, first)
    _write([result for result in results if _cause_id(result) not in of_this_run])
    return [_with_script(result, of_this_run.get(_cause_id(result))) for result in results]


def unsigned(script: str) -> str:
    parts = _SIGNED.fullmatch(script)
    return parts["text"] if parts else script.rstrip("\n") + "\n"


def _with_script(result: Result, found: tuple[str, str] | None) -> Result:
    return replace(result, repro=found[0], script=found[1]) if found else result


def _write(results: list[Result]) -> set[Path]:
    scripts = {Path(r.repro): r.script for r in results if r.repro and r.script}
    for path, text in scripts.items():
        FOLDER.mkdir(exist_ok=True)
        outputs.write(path, text)
    return set(scripts)


def _paths_for(result: Result) -> Iterator[Path]:
    parts = (result.subject, result.law, result.op, result.device)
    stem = "-".join(_safe(part) for part in parts if part is not None)
    yield FOLDER / f"{stem}.py"
    for number in itertools.count(2):
        yield FOLDER / f"{stem}-{number}.py"


def _safe(part: str) -> str:
    """A name that needs no quotes in a shell, and that other names do not turn into."""
    safe = re.sub(r"[^\w.]+", "_", part, flags=re.ASCII).lstrip(".")[:_LONGEST_PART]
    return safe if safe == part else f"{safe.rstrip('_')}_{_checksum(part)}"


def _checksum(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:6]


def _cause_id(result: Result) -> str:
    return _checksum(*cause_key(result))


def _signed(text: str, path: Path, cause_id: str) -> str:
    return text + _LAST_LINE.format(cause_id, _checksum(path.name, text))


def _own_text(path: Path) -> str | None:
    """The file's text, if tensorlaws wrote it as it is."""
    try:
        if path.is_symlink() or not path.is_file():
            return None
        text = path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError):
        return None
    if parts := _SIGNED.fullmatch(text):
        return text if text == _signed(parts["text"], path, parts["cause"]) else None
    # Release 0.1.0 wrote no checksum. Its scripts begin with their law, which is in their name.
    old = re.match(r"# .*  (\S+)\n(#.*\n)*from tensorlaws\._run\.repro import replay\n", text)
    is_old = old and re.fullmatch(rf".*-{re.escape(old[1])}-(.*-)?(cpu|meta|sim|cuda)", path.stem)
    return text if is_old else None


def _own_scripts() -> list[tuple[Path, str]]:
    return [(path, text) for path in sorted(FOLDER.glob("*.py")) if (text := _own_text(path))]


def _is_free(path: Path) -> bool:
    return not os.path.lexists(path) or _own_text(path) is not None
