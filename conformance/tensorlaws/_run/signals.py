"""Ctrl-C and SIGTERM end a run early, and leave it the time to write what it has found."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")
# CI runners send a second signal soon after the first. It must not cut the report short.
_SECONDS_TO_FINISH = 20

_ignored_until = 0.0


class Stopped(KeyboardInterrupt):
    """Raised in the main thread. ``name`` is the signal's, such as "SIGTERM"."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.name = signal.Signals(number).name
        self.exit_status = 128 + number  # as a shell gives it


@contextlib.contextmanager
def raising_stopped() -> Iterator[None]:
    """Inside, each of the signals raises ``Stopped``, unless it was ignored, as under nohup."""
    global _ignored_until
    _ignored_until = 0.0
    earlier = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                earlier[number] = signal.signal(number, _stop)
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def let_finish() -> None:
    """Ignore the signals for a while, as the command has only its files left to write."""
    global _ignored_until
    _ignored_until = time.monotonic() + _SECONDS_TO_FINISH


def _stop(number: int, frame: object) -> None:
    if time.monotonic() >= _ignored_until:
        let_finish()
        raise Stopped(number)
