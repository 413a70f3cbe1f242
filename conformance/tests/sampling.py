"""Where a law has thousands of cases, the tests take some of its ops."""

SOME_OPS = (
    *("", "__getitem__", "__setitem__", "add", "addmm", "batch_norm", "cat", "chunk", "clone"),
    *("conj", "copy", "detach", "embedding", "fft.fft", "index_*", "linalg.qr", "linear", "max"),
    *("mul", "softmax", "sum", "t", "to", "unwrap", "view", "where"),
)
_LONG_FAMILIES = ("autograd", "compile", "dispatch", "layout", "programs", "transforms")
_SHORT_LAWS = ("autograd.bookkeeping", "dispatch.random", "dispatch.round_trip")


def some_ops_of(law):
    """The ops to ask for, or () for all of them."""
    is_long = law.id.startswith(_LONG_FAMILIES) and law.id not in _SHORT_LAWS
    return SOME_OPS if law.kind == "tensor" and is_long else ()


def ops_to_try(law, lane, profile, is_sample):
    """The sweep takes every op on cpu. On meta and sim, `--profile full` does."""
    takes_all = not is_sample and (lane in ("cpu", "cuda") or profile == "full")
    return () if takes_all else some_ops_of(law)
