"""Calls that can be built at any shape, for subjects that no OpInfo sample fits.

Write each argument by keyword, in the order of the signature: the other spellings are derived.
``x`` is the tensor of the subject's own shape, and ``calls.OPERANDS`` has the other names. The
fields are ``{m}`` and ``{n}`` (first and last size), ``{half}`` (of m), ``{last}`` (the last
dimension), ``{shape}``, ``{dims}`` (reversed) and ``{numel}``. Plain torch rejects what does not
fit a shape. A line starts with ``op:`` where the function's name is not the op's.

Each line of ``COMPUTING``, ``COPIES``, ``VIEWS`` and ``WRITES`` is tried in every spelling, layout,
size and setting.
"""

_UNARY = "abs neg exp sin tanh sigmoid sqrt rsqrt reciprocal square sign floor round isnan relu"
_BINARY = (
    "add sub mul div remainder floor_divide eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor"
)
_REDUCTIONS = "sum mean prod amax amin max min argmax argmin all any"

COMPUTING = [
    *(f"torch.{op}(input=x)" for op in _UNARY.split() + _REDUCTIONS.split()),
    *(f"torch.{op}(input=x, other={other})" for op in _BINARY.split() for other in ("y", "2")),
    *(
        f"torch.{op}(input=x, other={other})"
        for op in ("add", "mul", "div")
        for other in ("row", "column", "scalar", "x", "-0.5")
    ),
    *(f"torch.{op}(input=x, dim={{last}}, keepdim=True)" for op in _REDUCTIONS.split()),
    *(f"torch.{op}(input=x, dim=0)" for op in _REDUCTIONS.split()),
    "torch.add(input=x, other=y, alpha=3)",
    "torch.sub(input=x, other=y, alpha=3)",
    "torch.div(input=x, other=y, rounding_mode='floor')",
    "torch.div(input=x, other=0.3, rounding_mode='trunc')",
    "torch.pow(input=x, exponent=2)",
    "torch.pow(input=x, exponent=y)",
    "torch.maximum(input=x, other=y)",
    "torch.minimum(input=x, other=y)",
    "torch.addcmul(input=x, tensor1=y, tensor2=z, value=3)",
    "torch.addcdiv(input=x, tensor1=y, tensor2=z, value=3)",
    "torch.lerp(input=x, end=y, weight=0.25)",
    "torch.clamp(input=x, min=-0.5, max=0.5)",
    "torch.bitwise_not(input=x)",
    "torch.isfinite(input=x)",
    "torch.nan_to_num(input=x, nan=3.0)",
    "torch.where(condition=mask, input=x, other=y)",
    "torch.where(condition=mask, input=x, other=scalar)",
    "torch.masked_fill(input=x, mask=mask, value=3)",
    "torch.sum(input=x, dim=0, keepdim=False, dtype=torch.float64)",
    "torch.var(input=x, dim={last}, correction=0)",
    "torch.linalg.vector_norm(x=x, ord=1, dim=0)",
    "torch.cumsum(input=x, dim={last})",
    "torch.softmax(input=x, dim=0)",
    "torch.softmax(input=x, dim={last})",
    "torch.log_softmax(input=x, dim={last})",
    "torch.sort(input=x, dim=0, descending=True, stable=True)",
    "torch.topk(input=x, k=2, dim={last}, largest=False)",
    "F.relu(input=x, inplace=False)",
    "F.gelu(input=x, approximate='tanh')",
    "F.silu(input=x)",
    "F.layer_norm(input=x, normalized_shape=({n},), weight=row, bias=row, eps=0.1)",
    "F.mse_loss(input=x, target=y)",
    "F.pad(input=x, pad=(1, 2), mode='constant', value=3)",
    "F.linear(input=a, weight=x)",
    "F.linear(input=a, weight=x, bias=b)",
    "F.linear(input=batch, weight=x, bias=b)",
    "F.linear(input=row, weight=x, bias=b)",
    "F.linear(input=a[:0], weight=x, bias=b)",
    "F.linear(input=batch.transpose(0, 1), weight=x)",
    "F.linear(input=x, weight=y)",
    "F.embedding(input=index, weight=x)",
    "F.embedding(input=index[None], weight=x, padding_idx=0)",
    "F.conv1d(input=signal, weight=x, bias=b, stride=2, padding=1)",
    "F.conv2d(input=image, weight=x, bias=b, stride=2, padding=1)",
    "F.scaled_dot_product_attention(query=x, key=y, value=z)",
    "torch.matmul(input=left, other=x)",
    "torch.matmul(input=x, other=right)",
    "torch.matmul(input=x, other=row)",
    "torch.matmul(input=b, other=x)",
    "torch.matmul(input=batch, other=x.mT)",
    "torch.matmul(input=x, other=y.mT)",
    "torch.mm(input=left, mat2=x)",
    "torch.mm(input=x, mat2=right)",
    "torch.mm(input=a, mat2=x.t())",
    "torch.mv(input=x, vec=row)",
    "torch.dot(input=x, tensor=y)",
    "torch.bmm(input=x, mat2=y.mT)",
    "torch.addmm(input=row, mat1=left, mat2=x)",
    "torch.addmm(input=row, mat1=left, mat2=x, beta=0.5, alpha=3)",
    "torch.addmm(input=b, mat1=a, mat2=x.t(), beta=0.5, alpha=3)",
    "torch.einsum('...i,ji->...j', x, a)",
    "torch.cat(tensors=[x, y], dim=0)",
    "torch.cat(tensors=[x, y], dim={last})",
    "torch.cat(tensors=[x, x])",
    "torch.cat(tensors=[x, y, z], dim=0)",
    "torch.stack(tensors=[x, y], dim=0)",
    "torch.stack(tensors=[x, y], dim=1)",
    "torch.stack(tensors=[x, x], dim=0)",
    "torch.index_select(input=x, dim=0, index=index)",
    "torch.index_select(input=x, dim={last}, index=index)",
    "torch.gather(input=x, dim=0, index=positions)",
    "torch.flip(input=x, dims=(0,))",
    "torch.roll(input=x, shifts=1, dims={last})",
    "torch.tril(input=x, diagonal=1)",
    "torch.zeros_like(input=x)",
    "torch.ones_like(input=x, dtype=torch.float64)",
    "torch.full_like(input=x, fill_value=3)",
    "x.to(dtype=torch.float64)",
    "x.half()",
    "x.new_zeros(size=(2, 3))",
    "x.new_ones(size={shape})",
    "x.new_full(size=(2, 3), fill_value=3)",
    "x.new_tensor(data=[1, 2])",
    "new: x.new([1, 2])",
    "torch.equal(input=x, other=y)",
    "torch.equal(input=x, other=x)",
    "__getitem__: x[index]",
    "__getitem__: x[..., index]",
    "__getitem__: x[[1, 0]]",
    "__getitem__: x[numpy.array([1, 0])]",
    "__getitem__: x[mask]",
    "item: x.flatten()[1].item()",
    "tolist: x.tolist()",
    "repr: bool(repr(x))",
    "len: len(x), x.dim(), x.numel(), x.size(-1), x.is_floating_point()",
]

# These need the values on the host, so the compiler cannot put them in a graph.
NEED_VALUES = ("equal", "item", "tolist", "repr")

# Each gives new memory.
COPIES = [
    "torch.clone(input=x)",
    "torch.clone(input=x, memory_format=torch.contiguous_format)",
    "x.to(dtype=x.dtype, copy=True)",
    "x.repeat(repeats=(1,) * x.dim())",
    "x.repeat(repeats=(2,) * x.dim())",
    "torch.mul(input=x, other=1)",
    "torch.cat(tensors=[x])",
]

# Each gives a view of a contiguous x, or several.
VIEWS = [
    "torch.detach(input=x)",
    "data: x.data",
    "x.view(size=({numel},))",
    "x.view(size=(-1, {m}))",
    "x.view(size={shape})",
    "x.view(size=(1, *{shape}))",
    "x.view_as(other=y)",
    "torch.reshape(input=x, shape=(-1, {m}))",
    "torch.reshape(input=x, shape=(-1, {n}))",
    "torch.flatten(input=x, start_dim=0, end_dim={last})",
    "torch.unflatten(input=x, dim=0, sizes=(2, -1))",
    "x.contiguous()",
    "torch.t(input=x)",
    "T: x.T",
    "mT: x.mT",
    "torch.transpose(input=x, dim0=0, dim1={last})",
    "torch.transpose(input=x, dim0={last}, dim1=0)",
    "torch.transpose(input=x, dim0=0, dim1=0)",
    "torch.permute(input=x, dims={dims})",
    "torch.permute(input=x, dims=tuple(range(x.dim())))",
    "torch.movedim(input=x, source=0, destination={last})",
    "torch.unsqueeze(input=x, dim=0)",
    "torch.unsqueeze(input=x, dim=1)",
    "torch.squeeze(input=x)",
    "torch.squeeze(input=x, dim=0)",
    "x.expand(size=(2, *{shape}))",
    "torch.select(input=x, dim=0, index=1)",
    "torch.select(input=x, dim=0, index=-1)",
    "torch.select(input=x, dim={last}, index=1)",
    "torch.narrow(input=x, dim=0, start={half}, length={half})",
    "torch.narrow(input=x, dim={last}, start=1, length=2)",
    "torch.narrow(input=x, dim={last}, start={n} // 2, length={n} // 2)",
    "torch.diagonal(input=x, offset=1)",
    "x.unfold(dimension={last}, size=2, step=2)",
    "torch.split(tensor=x, split_size_or_sections={half}, dim=0)",
    "torch.split(tensor=x, split_size_or_sections={n} // 2, dim={last})",
    "torch.split(tensor=x, split_size_or_sections={m})",
    "torch.split(tensor=x, split_size_or_sections=[1, {m} - 1])",
    "torch.chunk(input=x, chunks=2, dim=0)",
    "torch.chunk(input=x, chunks=2, dim={last})",
    "torch.unbind(input=x, dim=0)",
    "__getitem__: x[1]",
    "__getitem__: x[{half}:]",
    "__getitem__: x[:{half}]",
    "__getitem__: x[-{half}:]",
    "__getitem__: x[:-1]",
    "__getitem__: x[::2]",
    "__getitem__: x[1:1]",
    "__getitem__: x[:99999]",
    "__getitem__: x[..., {n} // 2:]",
    "__getitem__: x[..., :{n} // 2]",
    "__getitem__: x[..., -{n} // 2:]",
    "__getitem__: x[..., {n} // 4:-{n} // 4]",
    "__getitem__: x[..., 1::2]",
    "__getitem__: x[..., 1]",
    "__getitem__: x[None]",
    "__getitem__: x[...]",
    "__getitem__: x[1:0]",
]

# Statements that change the values of x.
WRITES = [
    "mul: x.mul_(other=-2)",
    "zero: x.zero_()",
    "copy: x.copy_(other=y)",
    "copy: x.copy_(other=row)",
    "fill: x.fill_(value=3)",
    "add: x.add_(other=3)",
    "add: x.add_(other=y, alpha=3)",
    "add: x += y",
    "sub: x -= 3",
    "mul: x *= y",
    "div: x /= -2",
    "neg: x.neg_()",
    "clamp: x.clamp_(min=-0.1, max=0.1)",
    "relu: F.relu(input=x, inplace=True)",
    "lerp: x.lerp_(end=y, weight=0.75)",
    "addcmul: x.addcmul_(tensor1=y, tensor2=z, value=3)",
    "masked_fill: x.masked_fill_(mask=mask, value=3)",
    "index_fill: x.index_fill_(dim=0, index=index, value=3)",
    "constant: torch.nn.init.constant_(tensor=x, val=3)",
    "__setitem__: x[1] = 3",
    "__setitem__: x[...] = y",
    "__setitem__: x[{half}:] = y[{half}:]",
    "__setitem__: x[index] = 3",
    "__setitem__: x[mask] = 3",
]

# Statements that change the shape or the strides of x.
RESHAPES = [
    "t: x.t_()",
    "transpose: x.transpose_(dim0=0, dim1={last})",
    "unsqueeze: x.unsqueeze_(dim=0)",
    # No chain of calls: with the waiver "class", each may return another tensor than x.
    "squeeze: (x.unsqueeze_(1), x.unsqueeze_(0), x)[-1].squeeze_(2)",
    "resize: x.resize_(size=({half}, 1))",
    "as_strided: x.as_strided_(size=({half},), stride=(2,))",
    "set: x.set_(source=y[1:])",
]

RANDOM = [
    "F.dropout(input=x, p=0.5, training=True)",
    "torch.rand_like(input=x)",
    "torch.randn_like(input=x)",
    "torch.bernoulli(input=x.sigmoid())",
    "torch.normal(mean=x, std=2.0)",
    "uniform: x.uniform_(-2, 2)",
    "normal: x.normal_(mean=1, std=2)",
]

# The ops that optimizers use. Those that end in an underscore write to x and y.
FOREACH = [
    *(
        f"torch._foreach_{op}{write}([x, y], {others})"
        for op in ("add", "sub", "mul", "div")
        for others in ("-2.5", "[-2.5, 3.0]", "[z, w]")
        for write in ("_", "")
    ),
    *(
        f"torch._foreach_{op}{write}([x, y]{others})"
        for op, others in (
            ("add", ", [z, w], alpha=-3"),
            ("sub", ", [z, w], alpha=-3"),
            ("mul", ", scalar"),
            ("addcmul", ", [z, w], [w, z], value=-3"),
            ("addcmul", ", [z, w], [w, z], [-3.0, 2.0]"),
            ("addcdiv", ", [z, w], [w, z], value=-3"),
            ("lerp", ", [z, w], 0.75"),
            ("maximum", ", [z, w]"),
            ("clamp_min", ", 0.25"),
            ("pow", ", 2"),
            ("neg", ""),
            ("abs", ""),
        )
        for write in ("_", "")
    ),
    "torch._foreach_norm([x, y], 1)",
    "torch._foreach_zero_([x, y])",
    "torch._foreach_copy_([x, y], [z, w])",
]

# The calls that a wrapper with few ops most often has. Each is tried after each of the others.
COMMON = [
    *("torch.detach(input=x)", "torch.clone(input=x)", "x.contiguous()", "torch.t(input=x)"),
    *("x.to(dtype=x.dtype, copy=True)", "torch.transpose(input=x, dim0=0, dim1={last})"),
    *("torch.permute(input=x, dims={dims})", "x.view(size={shape})", "x.view(size=(-1, {m}))"),
    *("torch.reshape(input=x, shape=(-1, {n}))", "torch.unsqueeze(input=x, dim=0)"),
    *("__getitem__: x[1]", "__getitem__: x[{half}:]", "__getitem__: x[..., {n} // 2:]"),
    *("torch.select(input=x, dim={last}, index=1)", "torch.chunk(input=x, chunks=2, dim=0)"),
    *("torch.index_select(input=x, dim=0, index=index)", "x.expand(size=(2, *{shape}))"),
    *("torch.mul(input=x, other=-0.5)", "torch.div(input=x, other=-0.5)", "torch.neg(input=x)"),
    *("torch.relu(input=x)", "torch.abs(input=x)", "torch.add(input=x, other=y)"),
    *("torch.cat(tensors=[x, y], dim=0)", "torch.cat(tensors=[x, x])", "torch.sum(input=x)"),
    *("F.linear(input=a, weight=x, bias=b)", "torch.mm(input=left, mat2=x)"),
    *("torch.mm(input=x, mat2=right)", "F.embedding(input=index, weight=x)"),
]
COMMON_WRITES = [
    "mul: x.mul_(other=-2)",
    "zero: x.zero_()",
    "copy: x.copy_(other=y)",
    "fill: x.fill_(value=3)",
    "add: x.add_(other=y, alpha=3)",
]

# Plain torch raises for each.
ERRORS = [
    "torch.add(input=x, other=misfit)",
    "torch.mul(input=x, other=misfit)",
    "torch.matmul(input=x, other=misfit)",
    "F.linear(input=misfit, weight=x)",
    "F.linear(input=a, weight=x, bias=misfit)",
    "F.embedding(input=index + {m}, weight=x)",
    "torch.cat(tensors=[x, misfit[None]], dim=0)",
    "torch.cat(tensors=[x, y], dim={last} + 1)",
    "torch.sum(input=x, dim={last} + 1)",
    "torch.transpose(input=x, dim0=0, dim1={last} + 1)",
    "torch.select(input=x, dim=0, index={m})",
    "torch.narrow(input=x, dim=0, start=1, length={m})",
    "torch.unsqueeze(input=x, dim={last} + 2)",
    "torch.reshape(input=x, shape=({numel} + 1,))",
    "x.view(size=({m} + 1, {n}))",
    "x.expand(size=({m} + 1, {n}))",
    "__getitem__: x[{m}]",
    "__getitem__: x[::0]",
    "copy: x.copy_(other=misfit)",
    "add: x.add_(other=misfit)",
    "item: x.item()",
    "bool: bool(x)",
]

OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "remainder": "%"},
    **{"floor_divide": "//", "matmul": "@", "bitwise_and": "&", "bitwise_or": "|"},
    **{"bitwise_xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
ALIASES = {
    **{"mul": "multiply", "div": "divide", "sub": "subtract", "neg": "negative"},
    **{"abs": "absolute", "cat": "concat", "clamp": "clip", "transpose": "swapaxes"},
    **{"lt": "less", "gt": "greater", "movedim": "moveaxis"},
}
UNARY_OPERATORS = {"neg": "-x", "abs": "abs(x)", "bitwise_not": "~x"}
