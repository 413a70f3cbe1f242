"""What a command prints. A stream that cannot be written never costs a run its results."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from tensorlaws._core.errors import UsageError
from tensorlaws._report.text import one_line, printable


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


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[str, bool], None]]:
    """Gives a function to call with a line for each finished step, and whether the step failed.

    A terminal shows a bar, and keeps the lines of the steps that failed. A log gets every line.
    """
    if sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        with _bar(total) as advance:
            yield advance
        return
    numbers = iter(range(1, total + 1))
    yield lambda line, failed: say(f"[{next(numbers)}/{total}] {one_line(line)}")
    say("")


@contextlib.contextmanager
def _bar(total: int) -> Iterator[Callable[[str, bool], None]]:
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
    task = bar.add_task("", total=total)

    def advance(line: str, failed: bool) -> None:
        if failed:
            bar.console.print(one_line(line), style="red", soft_wrap=True)
        bar.update(task, advance=1, description=one_line(line))

    with bar:
        yield advance
    say("")
