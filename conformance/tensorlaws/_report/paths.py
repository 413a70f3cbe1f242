"""Taking this machine's folders out of a report."""

import os
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorlaws._core.result import Result


def portable(results: Iterable[Result], adapters: Iterable[str]) -> list[Result]:
    """The results with paths that hold in another checkout, from the same working folder.

    A file of an installed library is named from its site-packages folder. ``adapters`` are the
    absolute paths of the adapters' files, which may lie anywhere.
    """
    libraries = (entry for entry in map(str, sys.path) if entry.endswith("-packages"))
    folders = {*libraries, sys.base_prefix, os.getcwd()}
    swaps = {folder + os.sep: "" for folder in folders if len(Path(folder).parts) > 1}
    swaps |= {repr(path)[1:-1]: _relative(path) for path in adapters}  # as scripts quote them
    longest_first = "|".join(map(re.escape, sorted(swaps, key=len, reverse=True)))
    # Only at the start of a path: /tmp/ is no part to cut out of /var/tmp/.
    machine_path = re.compile(rf"(?<![\w.])(?:{longest_first})")

    def shorten(text: Any) -> Any:
        return text and machine_path.sub(lambda found: swaps[found[0]], text)

    def shorten_blame(blame: str) -> str:
        path, _, line = shorten(blame).rpartition(":")
        return f"{_relative(path)}:{line}"

    def shorten_all(result: Result) -> Result:
        return replace(
            result,
            message=shorten(result.message),
            script=shorten(result.script),
            cause=shorten(result.cause),
            causes={shorten(cause): cases for cause, cases in result.causes.items()},
            blame=result.blame and shorten_blame(result.blame),
            suite_error=shorten(result.suite_error),
            advice=shorten(result.advice),
            also=list(map(shorten_all, result.also)),
        )

    return list(map(shorten_all, results))


def portable_path(path: str) -> str:
    """One file's path, as ``portable`` gives it in a blame."""
    [result] = portable([Result("", "", "", None, "", blame=f"{path}:0")], [])
    return str(result.blame).removesuffix(":0")


def _relative(path: str) -> str:
    on_this_drive = Path(path).is_absolute() and Path(path).drive == Path.cwd().drive
    return Path(os.path.relpath(path) if on_this_drive else path).as_posix()
