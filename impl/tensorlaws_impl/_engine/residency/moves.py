"""The two moves of a chunk's bytes, and the state that each leaves it in."""

import functools
from collections.abc import Callable

from torch import Tensor

from tensorlaws_impl._engine.residency.chunk import CLEAN, DIRTY, STALE, UNREDUCED, Chunk
from tensorlaws_impl._engine.residency.streams import Streams


def upload(chunk: Chunk, streams: Streams | None, to_add: bool = False) -> None:
    """Fill the chunk's buffer. With `to_add`, well enough only for gradients to be added to it."""
    assert chunk.state is STALE, chunk
    state = CLEAN
    if chunk.segments:
        move: Callable[[Tensor], None] = chunk.backing.upload
        if to_add and chunk.backing.needs_reduce:
            assert chunk.gradient_dtype is not None
            move = functools.partial(chunk.backing.upload_to_add, dtype=chunk.gradient_dtype)
            state = UNREDUCED
        if streams is None:
            move(chunk.views[chunk.nbytes])
        else:
            streams.copy(streams.uploads, chunk, move)
    chunk.state = state


def write_back(chunk: Chunk, streams: Streams | None) -> None:
    """Give the backing the chunk's values, if it lacks them."""
    if chunk.state is DIRTY:
        move: Callable[[Tensor], None] = chunk.backing.download
        state = CLEAN
    elif chunk.state is UNREDUCED:
        assert chunk.gradient_dtype is not None
        reduce, starts = chunk.backing.reduce, sorted(chunk.segments)
        move = functools.partial(reduce, dtype=chunk.gradient_dtype, contents=starts)
        state = STALE
    else:
        return
    if chunk.segments:
        if streams is None:
            move(chunk.views[chunk.nbytes])
        else:
            streams.copy(streams.downloads, chunk, move)
    chunk.state = state
