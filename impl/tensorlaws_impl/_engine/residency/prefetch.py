"""Chooses the chunks to upload while an op runs."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from tensorlaws_impl._engine.residency.chunk import Chunk

_LOOKAHEAD = 64  # uses


def worth_prefetching(
    current: Sequence[Chunk], upcoming: Iterable[tuple[int, Chunk]]
) -> Iterator[tuple[int, Chunk]]:
    """The absent chunks among the next ones, each with the time when it is expected.

    An op can hide about as many bytes as it uses itself, so that is how far this looks. Looking
    further would take room from chunks that are then fetched again. Gradients are counted apart:
    adding to one takes no time, so the op before has to hide the next weights as well.
    """
    window = sum([chunk.nbytes for chunk in current])
    weights = gradients = 0
    seen = set(current)
    for due, chunk in itertools.islice(upcoming, _LOOKAHEAD):
        if chunk in seen:
            continue
        seen.add(chunk)
        is_gradient = chunk.gradient_dtype is not None
        # Gradients that must be reduced load in one way to be added to, in another to be read.
        if chunk.segments and not (
            chunk.is_on_device()
            or (is_gradient and chunk.backing.needs_reduce)
            or chunk.is_exposed()
        ):
            yield due, chunk
        if is_gradient:
            gradients += chunk.nbytes
        else:
            weights += chunk.nbytes
        if weights >= window or gradients > 2 * window:
            return
