"""The files that a command writes: refused before the run if they cannot be, and written whole."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path

from tensorlaws._core.errors import UsageError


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


def check_apart(outputs: Mapping[str, Path], inputs: Mapping[Path, str]) -> None:
    """Refuse an output that would overwrite another, or one of the inputs, given with its role."""
    roles = {os.path.realpath(path): role for path, role in inputs.items()}
    for option, path in outputs.items():
        role = roles.setdefault(os.path.realpath(path), option)
        if role != option and not _is_stream(path):
            raise UsageError(f"{option} {path} would overwrite the file given as {role}")


def same_file(a: Path, b: Path) -> bool:
    return os.path.realpath(a) == os.path.realpath(b)


def _is_stream(path: Path) -> bool:
    """Such as /dev/null or a pipe, which must be written to and never replaced."""
    return path.exists() and not path.is_file()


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
