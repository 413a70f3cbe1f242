"""What a command prints. A stream that cannot be written never costs a run its results."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from tensorlaws._core.errors import UsageError
from tensorlaws._core.result import Result
from tensorlaws._report.causes import by_cause, cause_key
from tensorlaws._report.text import (
    ENTRIES_IN_FULL,
    describe_briefly,
    describe_in_a_line,
    one_line,
    printable,
)


def silence(stream: TextIO) -> None:
    """Give up on a stream. Python would try its buffer again at exit, and change the status."""
    with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def say(words: str) -> None:
    """Print to stderr, if it can be written."""
    try:
        if sys.stderr is not None:  # as after `2>&-`, when print would choose stdout
            print(printable(words), file=sys.stderr, flush=True)
    except OSError:
        silence(sys.stderr)


def show(text: str) -> None:
    """Print a command's result to stdout. Write the command's files first, as this may fail."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        silence(sys.stdout)
        raise UsageError(f"the report could not be printed: {error.strerror}") from error


class Progress:
    """Call it with a line for each finished step, and whether the step failed."""

    def __init__(self, total: int, bar: Any = None) -> None:
        self._total, self._bar = total, bar
        self._finished = 0
        self._shown: set[tuple[str, str]] = set()

    def __call__(self, line: str, failed: bool) -> None:
        self._finished += 1
        if self._bar is None:
            say(f"[{self._finished}/{self._total}] {one_line(line)}")
            return
        if failed and not self._shown:  # once findings are shown, they say more
            self._keep(one_line(line))
        self._bar.update(self._bar.task_ids[0], advance=1, description=one_line(line))

    def found(self, results: Iterable[Result]) -> None:
        """Show each cause of these results that fails the run, and has not been shown yet."""
        for cause in by_cause(result for result in results if result.fails):
            if cause_key(cause.head) not in self._shown:
                self._shown.add(cause_key(cause.head))
                is_early = len(self._shown) <= ENTRIES_IN_FULL
                self._keep(describe_briefly(cause) if is_early else describe_in_a_line(cause))

    def _keep(self, text: str) -> None:
        if self._bar is None:
            say(text)
        else:
            self._bar.console.print(text, style="red", soft_wrap=True)


@contextlib.contextmanager
def progress(total: int) -> Iterator[Progress]:
    """A terminal shows a bar, with what has failed above it. A log gets a line for every step."""
    if sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        with _bar(total) as bar:
            yield Progress(total, bar)
    else:
        yield Progress(total)
    say("")


def _bar(total: int) -> Any:
    from rich import console, progress, table  # only a terminal pays for the import

    last_line = table.Column(no_wrap=True, overflow="ellipsis", ratio=1)
    bar = progress.Progress(
        progress.BarColumn(bar_width=24),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False, table_column=last_line),
        console=console.Console(stderr=True, markup=False, emoji=False, highlight=False),
        refresh_per_second=2,
        transient=True,
        expand=True,
    )
    bar.add_task("", total=total)
    return bar
