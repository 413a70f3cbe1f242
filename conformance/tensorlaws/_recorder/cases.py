"""The inputs that recorders are tried on."""

from collections.abc import Iterable, Sequence

import torch
from hypothesis import strategies as st

from tensorlaws._recorder.recording import Inputs
from tensorlaws._tensor.layouts import layouts

KEEPS = ("all", "integers", "none")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64", "bool")
FLOATS = ("float32", "float64", "float16", "bfloat16", "complex64", "float8_e4m3fn")

X = "torch.arange(3, device=device)"
GRID = "torch.arange(12., device=device).view(3, 4)"
IMAGES = "torch.arange(48., device=device).view(2, 3, 2, 4)"
CHANNELS_LAST = f"{IMAGES}.contiguous(memory_format=torch.channels_last)"
COMPLEX = "torch.tensor([1 + 2j, 3 - 4j], device=device)"
LEAF = "torch.ones(3, device=device, requires_grad=True)"
BIG = "torch.zeros(2_000_000, device=device)"  # 8 MB

VIEWS = (
    f"{X}[:, None].expand(3, 2)",
    f"{GRID}[1:, 1::2]",
    f"{GRID}.t()",
    f"{GRID}[2, 3]",
    f"{GRID}[2:, 3:3]",
    f"{GRID}.diagonal(1)",
    "torch.arange(6, device=device).unfold(0, 3, 1)",
    CHANNELS_LAST,
)
BITS = (f"{COMPLEX}.conj()", f"{COMPLEX}.conj().imag", f"{COMPLEX}.conj()[1:]")
SPECIAL_VALUES = (
    "torch.zeros(3, dtype=torch.long, device=device)",
    "torch.tensor([2**62 + 1, -2**63], device=device)",
    "torch.tensor([-0., torch.nan, torch.inf, 1e-320, 0.1], dtype=torch.float64, device=device)",
)
GRADIENTS = (
    LEAF,
    f"{LEAF} * 2",
    f"{LEAF}[1:]",
    f"{LEAF}.expand(2, 3)",
    f"torch.nn.Parameter({GRID})",
    f"x = {LEAF}\n(x, x.detach(), x[1:])",
)
SHARING = (
    f"x = {X}\n(x, x[1:])",
    f"x = {X}\n(x, x, x[1:])",
    f"x = {GRID}\n{{'row': x[2], 'rest': [x.t(), x[:, 1]]}}",
    f"x = {GRID}\n(x[0], x[2])",
    f"x = {GRID}\n(x, x.clone(), x.clone())",
    f"x = {GRID}\n(x[1:], x.view(torch.uint8)[0, 3:], x.view(torch.float64))",
    f"x = {COMPLEX}\n(x, x.conj(), x.imag)",
    f"x = {LEAF}\n(x, x[1:], x.detach())",
)
CONTAINERS = {
    "builtin": ("(x, [x + 1, {'b': x + 2, 'a': ()}], {1: x + 3, (2, 3): []})", "[]", "{}"),
    "leaves": ("(1, 1.0, True, 'ab', b'c', None, torch.half, device, slice(2), range(3), len)",),
    "namedtuple": ("NamedPair(x, 2)", "x.view(1, 3).max(0)", "x.shape"),
    "ordered_dict": ("OrderedDict(b=x, a=1)",),
    "defaultdict": ("defaultdict(list, a=x)",),
    "deque": ("deque([x, 1])", "deque([x], maxlen=2)"),
    "dataclass": ("DataPair(x, [x + 1])", "FrozenPair(x, 2)", "Derived(x)"),
    "model_output": ("ModelOutput(logits=x)", "ModelOutput(loss=x.sum(), logits=x)"),
    "user_dict": ("Batch(input_ids=x)",),
    "subclass": ("ListSubclass([x, 1])", "DictSubclass(a=x)"),
}
_EYE = "torch.tensor([[0., 2.], [3., 0.]], device=device)"
_ROWS = "[torch.arange(2., device=device), torch.arange(3., device=device)]"
OTHER_LAYOUTS = {
    "sparse_coo": f"{_EYE}.to_sparse()",
    "sparse_csr": f"{_EYE}.to_sparse_csr()",
    "sparse_bsc": f"{_EYE}.to_sparse_bsc((1, 1))",
    "nested": f"torch.nested.nested_tensor({_ROWS})",
    "jagged": f"torch.nested.nested_tensor({_ROWS}, layout=torch.jagged)",
}
NESTING = {
    "cycle": (f"x = [{X}]\nx.append(x)\nx", f"x = {{'a': {X}}}\nx['self'] = (x,)\nx"),
    "deep": tuple(f"reduce(lambda x, _: [x], range({n}), {X})" for n in (600, 1500)),
}


def of(sources: Iterable[str], keeps: Sequence[str] = KEEPS) -> list[Inputs]:
    return [Inputs(source, keep) for source in sources for keep in keeps]


def of_dtypes(names: Iterable[str]) -> list[str]:
    return [f"{X}.to(torch.{name})" for name in names]


def in_containers(kind: str) -> list[str]:
    return [f"x = {X}\n{source}" for source in CONTAINERS[kind]]


def drawn_layouts(keep: str, dtypes: Sequence[torch.dtype]) -> st.SearchStrategy[Inputs]:
    return st.builds(
        lambda layout, dtype: Inputs(layout.source(dtype), keep), layouts(), st.sampled_from(dtypes)
    )


def drawn_sharing(keeps: Sequence[str] = KEEPS) -> st.SearchStrategy[Inputs]:
    """A few views of two tensors."""
    rows = st.sampled_from([":", "1:", "::2", "3", "1:2", ":1"])
    columns = st.sampled_from([":", "2:", "1::2", "0", "None"])
    after = st.sampled_from(
        ["", ".flatten()", ".transpose(0, -1)", ".view(torch.int32)", ".clone()"]
    )
    views = st.builds("{}[{}, {}]{}".format, st.sampled_from("xy"), rows, columns, after)
    bases = "x = torch.arange(24, device=device).view(4, 6)\ny = x + 100\n"
    return st.builds(
        lambda chosen, keep: Inputs(f"{bases}[{', '.join(chosen)}]", keep),
        st.lists(views, min_size=2, max_size=4),
        st.sampled_from(keeps),
    )


def drawn_containers() -> st.SearchStrategy[Inputs]:
    """Containers of all kinds inside each other."""
    forms = (
        *("[{}, {}]", "({}, {})", "{{'b': {}, 'a': {}}}", "deque([{}, {}])"),
        *("NamedPair({}, {})", "DataPair({}, {})", "FrozenPair({}, {})"),
        *("OrderedDict(b={}, a={})", "ModelOutput({}, {})"),
    )
    sources = st.recursive(
        st.sampled_from(["x", "x + 1", "1", "None", "'ab'", "()"]),
        lambda inner: st.builds(str.format, st.sampled_from(forms), inner, inner),
        max_leaves=8,
    )
    return sources.map(lambda source: Inputs(f"x = {X}\n{source}"))
