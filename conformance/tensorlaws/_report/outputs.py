"""The files that a command writes: refused before the run if they cannot be, and written whole."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path

from tensorlaws._core.errors import UsageError

# The kinds of file, in the words that messages use.
REPORT, BASELINE, FIGURES = "a report of check", "a baseline of check", "the figures of bench"
PAGE, TRACE = "a page", "a trace"

# A JSON file of tensorlaws has "format", and one of these keys.
_KIND_BY_KEY = {
    "results": REPORT,
    "subjects": BASELINE,
    "verdicts": BASELINE,
    "benchmarks": FIGURES,
}
_PAGE_START = re.compile(rb"\s*<!doctype html>.{0,1000}?<title>tensorlaws", re.DOTALL)
_TRACE_END = b'"displayTimeUnit": "ns"}'
_LARGEST_FILE = 2**30  # bytes; a report of the full profile has a few million


def check_apart(outputs: Mapping[str, Path], inputs: Mapping[Path, str]) -> None:
    """Refuse an output that would overwrite another, or one of the inputs, given with its role."""
    roles = {os.path.realpath(path): role for path, role in inputs.items()}
    for option, path in outputs.items():
        role = roles.setdefault(os.path.realpath(path), option)
        if role != option and not _is_stream(path):
            raise UsageError(f"{option} {path} would overwrite the file given as {role}")


def check_writable(option: str, path: Path) -> None:
    try:
        with contextlib.suppress(FileNotFoundError):
            path.stat()  # from Python 3.14 on, the queries below take any error for "absent"
        if path.is_dir():
            raise UsageError(f"{option} {path} is a folder: name a file")
        if path.exists() and not os.access(path, os.W_OK):
            raise UsageError(f"{option} {path} is read-only")
        if not _is_stream(path):
            if not (folder := Path(os.path.realpath(path)).parent).is_dir():
                raise UsageError(f"{option} {path}: there is no folder {folder}")
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"{option} {path} cannot be written: {error.strerror}") from error


def check_replaceable(option: str, path: Path, *kinds: str) -> None:
    """As ``check_writable``, and a file that is there must be empty or of one of these kinds."""
    check_writable(option, path)
    if not has_content(path):
        return
    try:
        found = kind_of(path)
    except OSError as error:
        raise UsageError(
            f"{option} {path} is there and cannot be read: {error.strerror}"
        ) from error
    if found not in kinds:
        what = found or "a file that tensorlaws did not write"
        raise UsageError(f"{option} {path} would overwrite {what}: remove it, or name another file")


def check_appendable(option: str, path: Path) -> None:
    """As ``check_writable``, for Markdown that is added to a file. It would ruin code or data."""
    check_writable(option, path)
    if has_content(path) and path.suffix in (".py", ".json", ".html", ".toml", ".yml", ".yaml"):
        raise UsageError(f"{option} {path} would add Markdown to that file: name another")


def has_content(path: Path) -> bool:
    return not _is_stream(path) and path.exists() and path.stat().st_size > 0


def kind_of(path: Path) -> str | None:
    """Which of the files of tensorlaws this is, if any."""
    if path.stat().st_size > _LARGEST_FILE:
        return None
    data = path.read_bytes()
    if _PAGE_START.match(data):
        return PAGE
    if data.startswith(b'{"traceEvents": [') and data.rstrip().endswith(_TRACE_END):
        return TRACE
    try:
        values = json.loads(data)
        keys = list(values) if isinstance(values, dict) else []
    except (ValueError, RecursionError) as error:
        # After a merge conflict, the advice is to write the file again.
        text = getattr(error, "doc", "")
        is_conflict = re.match(r'(<{7}.*\n)?\{\s*"format": ', text) and "\n=======" in text
        keys = re.findall(r'^ +"(\w+)": ', text, re.MULTILINE) if is_conflict else []
    if "format" not in keys or "versions" not in keys:
        return None
    return next((_KIND_BY_KEY[key] for key in keys if key in _KIND_BY_KEY), None)


def same_file(a: Path, b: Path) -> bool:
    return os.path.realpath(a) == os.path.realpath(b)


def _is_stream(path: Path) -> bool:
    """Such as /dev/null or a pipe, which must be written to and never replaced."""
    is_descriptor = os.path.abspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/"))
    return path.exists() and (is_descriptor or not path.is_file())


def write(path: Path, text: str, append: bool = False) -> None:
    """A file that is replaced is at all times either the old one or the whole new one."""
    data = text.encode(errors="backslashreplace")
    if append or _is_stream(path):
        with path.open("ab") as file:
            file.write(data)
        return
    path = Path(os.path.realpath(path))  # a link keeps pointing at the report
    draft = path.with_name(f".tensorlaws-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
