"""Where a law has thousands of cases, the tests take a sample of its ops.

`nox -s sweep` takes every op on cpu, and `--profile full` does on any lane.
"""

import pytest

SOME_OPS = (
    *("", "__getitem__", "__setitem__", "add", "addmm", "batch_norm", "cat", "chunk", "clone"),
    *(
        "conj",
        "copy",
        "detach",
        "embedding",
        "fft.fft",
        "index_*",
        "linalg.qr",
        "linear",
        "max",
        "mul",
    ),
    *("softmax", "sum", "t", "to", "unwrap", "view", "where"),
)
_LONG_FAMILIES = ("autograd", "compile", "dispatch", "layout", "programs", "transforms")
_SHORT_LAWS = ("autograd.bookkeeping", "dispatch.random", "dispatch.round_trip")


def some_ops_of(law):
    """The ops to ask for, or () for all of them."""
    is_long = law.id.startswith(_LONG_FAMILIES) and law.id not in _SHORT_LAWS
    return SOME_OPS if law.kind == "tensor" and is_long else ()


def sample_and_sweep(law, *values, lanes, id):
    """Parameters that end in the ops: a sample on each lane, and then all of them on cpu."""
    ops = some_ops_of(law)
    yield pytest.param(*values, ops, id=id, marks=pytest.mark.lanes(*lanes))
    if ops and "cpu" in lanes:
        yield pytest.param(*values, (), id=f"{id}-every_op", marks=pytest.mark.sweep)
