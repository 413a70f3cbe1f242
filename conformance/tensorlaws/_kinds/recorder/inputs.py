"""The inputs that recorders are tried on, as source: any set-up lines, and then an expression."""

from typing import Any

from hypothesis import strategies as st

from tensorlaws._core.checking import ON_DEVICE

INTEGERS = ("int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64", "bool")
FLOATS = ("float32", "float64", "float16", "bfloat16", "complex64", "float8_e4m3fn")

X = f"torch.arange(3, {ON_DEVICE})"
GRID = f"torch.arange(12., {ON_DEVICE}).view(3, 4)"
IMAGES = f"torch.arange(48., {ON_DEVICE}).view(2, 3, 2, 4)"
CHANNELS_LAST = f"{IMAGES}.contiguous(memory_format=torch.channels_last)"
COMPLEX = f"torch.tensor([1 + 2j, 3 - 4j], {ON_DEVICE})"
LEAF = f"torch.ones(3, {ON_DEVICE}, requires_grad=True)"

WHOLE_NUMBERS = [f"{X}.to(torch.{name})" for name in INTEGERS]
FRACTIONS = [f"{X}.to(torch.{name})" for name in FLOATS]
VIEWS = [
    f"{X}[:, None].expand(3, 2)",
    *(f"{GRID}{view}" for view in ("[1:, 1::2]", ".t()", "[2, 3]", "[2:, 3:3]", ".diagonal(1)")),
    f"torch.arange(6, {ON_DEVICE}).unfold(0, 3, 1)",
    CHANNELS_LAST,
]
BITS = [f"{COMPLEX}.conj()", f"{COMPLEX}.conj().imag", f"{COMPLEX}.conj()[1:]"]
SPECIAL_VALUES = [
    f"torch.zeros(3, dtype=torch.long, {ON_DEVICE})",
    f"torch.tensor([2**62 + 1, -2**63], {ON_DEVICE})",
    f"torch.tensor([-0., torch.inf, 1e-320, 0.1], dtype=torch.float64, {ON_DEVICE})",
    f"torch.tensor([torch.nan, 1.], {ON_DEVICE})",
]
GRADIENTS = [
    *(LEAF, f"{LEAF} * 2", f"{LEAF}[1:]", f"{LEAF}.expand(2, 3)"),
    f"torch.nn.Parameter({GRID})",
    f"x = {LEAF}\n(x, x.detach(), x[1:])",
]
SHARING = [
    f"x = {X}\n(x, x[1:])",
    f"x = {X}\n(x, x, x[1:])",
    f"x = {GRID}\n{{'row': x[2], 'rest': [x.t(), x[:, 1]]}}",
    f"x = {GRID}\n(x[0], x[2])",
    f"x = {GRID}\n(x, x.clone(), x.clone())",
    f"x = {GRID}\n(x[1:], x.view(torch.uint8)[0, 3:], x.view(torch.float64))",
    f"x = {COMPLEX}\n(x, x.conj(), x.imag)",
    f"x = {LEAF}\n(x, x[1:], x.detach())",
]


def over_x(*sources: str) -> list[str]:
    return [f"x = {X}\n{source}" for source in sources]


CONTAINERS = {
    "builtin": over_x("(x, [x + 1, {'b': x + 2, 'a': ()}], {1: x + 3, (2, 3): []})", "[]", "{}"),
    "leaves": [
        "(1, 1.0, True, 'ab', b'c', None, torch.half, subject.device, slice(2), range(3), len)"
    ],
    "namedtuple": over_x("NamedPair(x, 2)", "x.view(1, 3).max(0)", "x.shape"),
    "ordered_dict": over_x("OrderedDict(b=x, a=1)"),
    "defaultdict": over_x("defaultdict(list, a=x)"),
    "deque": over_x("deque([x, 1])", "deque([x], maxlen=2)"),
    "dataclass": over_x("DataPair(x, [x + 1])", "FrozenPair(x, 2)", "Derived(x)"),
    "model_output": over_x("ModelOutput(logits=x)", "ModelOutput(loss=x.sum(), logits=x)"),
    "user_dict": over_x("Batch(input_ids=x)"),
    "subclass": over_x("ListSubclass([x, 1])", "DictSubclass(a=x)"),
}
_SQUARE = f"torch.tensor([[0., 2.], [3., 0.]], {ON_DEVICE})"
_ROWS = f"[torch.arange(2., {ON_DEVICE}), torch.arange(3., {ON_DEVICE})]"
OTHER_LAYOUTS = {
    "sparse_coo": f"{_SQUARE}.to_sparse()",
    "sparse_csr": f"{_SQUARE}.to_sparse_csr()",
    "sparse_bsc": f"{_SQUARE}.to_sparse_bsc((1, 1))",
    "nested": f"torch.nested.nested_tensor({_ROWS})",
    "jagged": f"torch.nested.nested_tensor({_ROWS}, layout=torch.jagged)",
}


_SIZES = st.sampled_from([2, 3, 1, 4, 2, 3, 0])
_CASTS = st.sampled_from(["", ".float()", ".bfloat16()", ".char()", ".remainder(3).bool()"])


@st.composite
def _strided_views(draw: st.DrawFn) -> str:
    shape = draw(st.lists(_SIZES, max_size=4))
    strides, dense = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape))[::-1])):
        strides[dim] = [dense, dense, dense, 2 * dense, dense + 1, 0, 1][draw(st.integers(0, 6))]
        dense = max(dense, strides[dim] * shape[dim])
    offset = draw(st.sampled_from([0, 0, 1, 5]))
    size = offset + 1 + sum(n * stride for n, stride in zip(shape, strides, strict=True))
    base = f"torch.arange({size}, {ON_DEVICE}){draw(_CASTS)}"
    return f"{base}.as_strided({shape}, {strides}, {offset})"


# A view whose dimensions may be in any order, have gaps, be expanded or overlap.
any_layout = _strided_views()

_PARTS_OF_A_VIEW: list[Any] = [
    ["x", "y"],
    ["[:", "[1:", "[::2", "[3", "[1:2", "[:1"],
    [", :]", ", 2:]", ", 1::2]", ", 0]", ", None]"],
    ["", ".flatten()", ".transpose(0, -1)", ".clone()", ".unsqueeze(-1).view(torch.int32)"],
]
_TWO_TENSORS = f"x = torch.arange(24, {ON_DEVICE}).view(4, 6)\ny = x + 100"
# A few views of two tensors.
any_sharing = st.lists(
    st.tuples(*map(st.sampled_from, _PARTS_OF_A_VIEW)).map("".join), min_size=2, max_size=4
).map(lambda views: f"{_TWO_TENSORS}\n[{', '.join(views)}]")

_LEAVES = st.sampled_from(["x", "x + 1", "1", "None", "'ab'", "()"])
_PAIRS = st.sampled_from(
    [
        *("[{}, {}]", "({}, {})", "{{'b': {}, 'a': {}}}", "deque([{}, {}])"),
        *(f"{name}({{}}, {{}})" for name in ("NamedPair", "DataPair", "FrozenPair")),
        *("OrderedDict(b={}, a={})", "ModelOutput({}, {})"),
    ]
)


def _trees(depth: int) -> st.SearchStrategy[str]:
    parts = _LEAVES | _trees(depth - 1) if depth else _LEAVES
    return st.builds(lambda form, *pair: form.format(*pair), _PAIRS, parts, parts)


# Containers of all kinds inside each other.
any_containers = _trees(3).map(lambda tree: f"x = {X}\n{tree}")
