"""Where a law has thousands of cases, the tests run all its ops only where that says the most.

`nox -s check -- tensorlaws_impl.subjects --device sim` runs everything, as the CPU workflow does.
"""

SOME_OPS = (
    *("", "__getitem__", "__setitem__", "add", "addmm", "batch_norm", "cat", "chunk", "clone"),
    *("copy", "detach", "embedding", "fft.fft", "index_*", "linalg.qr", "linear", "max", "mul"),
    *("softmax", "sum", "t", "to", "view", "where"),
)
_LONG_FAMILIES = ("autograd", "compile", "dispatch", "layout", "programs", "transforms")
_SHORT_LAWS = ("autograd.bookkeeping", "dispatch.random", "dispatch.round_trip")


def some_ops_of(law):
    """The ops to ask for, or () for all of them."""
    is_long = law.id.startswith(_LONG_FAMILIES) and law.id not in _SHORT_LAWS
    return SOME_OPS if law.kind == "tensor" and is_long else ()
