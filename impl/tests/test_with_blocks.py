"""Ctrl-C just as a `with` is entered does not skip its cleanup."""

import _thread
import functools
import signal

import pytest

from tensorlaws_impl._private.with_blocks import always_exiting


class SendsCtrlC:
    """Its `__enter__` is in C, and leaves a signal for Python to handle at the next chance."""

    exits = 0
    __enter__ = staticmethod(functools.partial(next, map(_thread.interrupt_main, [signal.SIGINT])))

    def __exit__(self, *error):
        self.exits += 1


def test_ctrl_c_as_a_block_is_entered_still_exits_it():
    context, handler = SendsCtrlC(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), always_exiting(lambda: context)():
            sum([])  # Python handles the signal after this call at the latest
    finally:
        signal.signal(signal.SIGINT, handler)
    assert context.exits == 1
