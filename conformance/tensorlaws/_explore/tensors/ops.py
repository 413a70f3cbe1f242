"""The ops that programs are made of, with the kind of each argument.

A call is its function and its arguments in the order of the signature: ``name=kind``, or a kind
alone if it is the name too. ``input=x`` comes first unless ``x`` is placed. ``?`` marks what may be
left out, and ``*`` the start of what goes only by keyword. A kind is a method of ``Arguments``, a
list of literals with ``|`` between them, or the shape of a new tensor, in which ``m`` and ``n`` are
the first and the last size of x, ``j`` and ``k`` are drawn, and ``lead`` is all but two sizes of x.

Other code is ``op: source``, with each kind in braces.

Left out is whatever plain torch leaves open: uninitialised memory, the order of ties, and writes
to one element twice.
"""

import enum
import re
from dataclasses import dataclass


class Sort(enum.Enum):
    VIEW = enum.auto()
    COPY = enum.auto()  # the same values, in new memory or in the same
    ELEMENTWISE = enum.auto()  # it may also be spelt in place, or with ``out``
    SELECTS = enum.auto()  # it moves or picks elements
    SUMS = enum.auto()  # the order of its arithmetic is open, so rounding can move its result
    WRITE = enum.auto()
    RESHAPE = enum.auto()  # it changes the form of x itself
    GRADIENT = enum.auto()


@dataclass(frozen=True)
class Op:
    name: str
    sort: Sort
    text: str  # its function, or its whole source if it has no list of arguments
    arguments: tuple[tuple[str, str, bool], ...] | None  # each name and kind, and if it is optional
    positional: int = 0  # how many of them may go by position


def _each(function: str, names: str, arguments: str = "") -> list[str]:
    return [f"{function}.{name} {arguments}" for name in names.split()]


_VIEWS = [
    *("torch.detach", "data: {x}.data", "torch.t", "T: {x}.T", "mT: {x}.mT", "x.contiguous"),
    *["__getitem__: {x}[{subscript}]"] * 8,
    *["torch.transpose dim0=dim dim1=other_dim", "x.view size=new_shape"] * 2,
    *["torch.reshape shape=new_shape", "torch.narrow dim start=index length"] * 2,
    "torch.permute dims=order",
    "torch.movedim source=dim destination=other_dim",
    "torch.flatten start_dim=dim? end_dim=other_dim?",
    "torch.unflatten dim sizes=factors",
    "torch.unsqueeze dim=new_dim",
    "torch.squeeze dim=dims?",
    "x.expand size=larger_shape",
    "torch.select dim index",
    "torch.diagonal offset=shift? dim1=dim? dim2=other_dim?",
    "x.unfold dimension=dim size=length step=count",
    "split: {x}.split({count_along}, {dim})",
    "split: {x}.split({sections}, {dim})",
    "torch.chunk chunks=count_along dim?",
    "torch.unbind dim=short_dim",
    "tensor_split: {x}.tensor_split({count_along}, {dim})",
    "tensor_split: {x}.tensor_split([{shift}, {shift}], {dim})",
]
_RARE_VIEWS = [
    *("torch.ravel", "torch.conj", "real: {x}.real", "imag: {x}.imag", "mH: {x}.mH"),
    *("x.view_as other=like", "x.reshape_as other=like", "x.expand_as other"),
    "torch.broadcast_to size=larger_shape",
    "torch.swapaxes axis0=dim axis1=other_dim",
    "atleast_2d: torch.atleast_2d({x})",
    "view: {x}.view({same_size_dtype})",
    "torch.view_as_real",
    "torch.swapdims dim0=dim dim1=other_dim",
    "torch.moveaxis source=dim destination=other_dim",
    *(f"{op}: {{x}}.{op}({{count_along}})" for op in ("hsplit", "vsplit")),
    "broadcast_tensors: torch.broadcast_tensors({x}, {other})",
    "as_strided: {x}.as_strided({window})",
]
_COPIES = [
    *["torch.clone * memory_format?", "x.to dtype * copy=flag? non_blocking=flag?"] * 2,
    "x.contiguous * memory_format",
    "to: {x}.to({float_dtype}, memory_format={memory_format})",
    "to: {x}.to(subject.device, copy={flag}, non_blocking={flag})",
    "cpu: {x}.cpu().to(subject.device)",
    *("x.half", "x.bfloat16", "x.float", "x.double", "x.type_as other=any_float"),
    *["deepcopy: copy.deepcopy({x})", "save: saved_and_loaded({x})"] * 2,
    "copy: copy.copy({x})",
    "pickle: pickle.loads(pickle.dumps({x}, {protocol}))",
    "parameter: torch.nn.Parameter({x}, requires_grad=False)",
    *["wrap: {wrapping}"] * 2,
]
_WRITES = [
    *["__setitem__: {x}[{subscript}] = {fill}"] * 4,
    "__setitem__: {x}[{scattered}] = {fill}",
    *["x.copy_ other=source non_blocking=flag?"] * 4,
    *["x.fill_ value=number", "x.zero_", "x.mul_ other=operand"] * 2,
    *["x.add_ other=operand * alpha=number?"] * 2,
    "add_: {x} += {operand}",
    "mul_: {x} *= {operand}",
    "sub_: {x} -= {operand}",
    "div_: {x} /= {operand}",
    "mul_: {x}.data.mul_({number})",
    "copy_: {x}.data.copy_({source})",
    "x.clamp_ min=number? max=number?",
    "x.index_add_ dim index=distinct_indices source=slices * alpha=number?",
    "x.scatter_ dim index=distinct_positions src=like",
    "index_put_: {x}.index_put_(({rows},), {any_like}, accumulate=True)",
    *_each("x", "tril_ triu_", "diagonal=shift?"),
    "x.masked_fill_ mask value=number",
    "x.index_fill_ dim index=indices value=number",
    "x.index_copy_ dim index=distinct_indices source=slices",
    "x.fill_diagonal_ fill_value=number",
    "_foreach_add_: torch._foreach_add_([{x}], [{like}], alpha={number})",
    "_foreach_mul_: torch._foreach_mul_([{x}], {number})",
    "_foreach_copy_: torch._foreach_copy_([{x}], [{like}])",
]
_RESHAPES = [
    *("x.t_", "x.transpose_ dim0=dim dim1=other_dim", "x.unsqueeze_ dim=new_dim"),
    "x.squeeze_ dim?",
]
_COMMON_ELEMENTWISE = [
    *_each("torch", "add sub", "other=operand * alpha=number?") * 3,
    *_each("torch", "mul mul div", "other=operand"),
    "torch.div other=operand * rounding_mode='floor'|'trunc'",
    *_each("torch", "neg abs relu"),
    *["torch.clamp min=number? max=number?"] * 2,
    "torch.pow exponent=operand",
    "torch.where condition=mask input=x other=operand",
    "torch.masked_fill mask value=number",
    "torch.round * decimals=-2|-1|0|1|2|3?",
    *(f"{op}: {{x}} {sign} {{operand}}" for op, sign in [("add", "+"), ("mul", "*")]),
    *(f"{op}: {{operand}} {sign} {{x}}" for op, sign in [("rsub", "-"), ("div", "/")]),
]
_ELEMENTWISE = [
    *_each("torch", "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal square sin cos tan"),
    *_each("torch", "asin acos atan sinh cosh tanh asinh sigmoid erf erfc sign sgn floor ceil"),
    *_each("torch", "trunc frac isnan isinf isfinite signbit logical_not bitwise_not positive"),
    *_each("torch", "eq ne lt le gt ge remainder fmod floor_divide true_divide", "other=operand"),
    *_each("torch", "bitwise_and bitwise_or bitwise_xor copysign xlogy", "other=operand"),
    *_each("torch", "bitwise_left_shift bitwise_right_shift", "other=count"),
    *_each("torch", "maximum minimum fmax fmin atan2 hypot logaddexp", "other"),
    *_each("torch", "logical_and logical_or logical_xor", "other"),
    *_each("torch", "addcmul addcdiv", "tensor1=other tensor2=other * value=number?"),
    *("torch.clamp_min min=operand", "torch.clamp_max max=operand"),
    *("torch.clamp min=other max=other?", "torch.rsub other=operand * alpha=number?"),
    "torch.lerp end=like weight=operand",
    "torch.nan_to_num nan=number? posinf=number? neginf=number?",
    "torch.isclose other=like rtol=positive? atol=positive? equal_nan=flag?",
    *_each("torch", "acosh atanh erfinv lgamma digamma sinc i0 deg2rad rad2deg angle isposinf"),
    *_each("torch", "gcd lcm heaviside nextafter ldexp logaddexp2", "other"),
    "torch.float_power exponent=operand",
    *_each("F", "logsigmoid tanhshrink"),
    "torch.logit eps=fraction?",
    "pow: {operand} ** {x}",
    "remainder: {operand} % {x}",
    "floor_divide: {x} // {operand}",
    *_each("F", "silu mish relu6 selu hardswish hardsigmoid softsign"),
    *_each("F", "hardshrink softshrink", "lambd=positive?"),
    *_each("F", "elu celu", "alpha=number?"),
    "F.gelu * approximate='none'|'tanh'?",
    "F.leaky_relu negative_slope=number?",
    "F.softplus beta=positive? threshold=number?",
    "F.hardtanh min_val=number? max_val=number?",
    "F.threshold threshold=number value=number",
    "F.dropout p=fraction training=False|False",
    "_foreach_add: torch._foreach_add([{x}, {like}], {number})",
    "_foreach_lerp: torch._foreach_lerp([{x}], [{like}], {number})",
]
_SELECTS = [
    *["torch.cat tensors=pieces dim?"] * 4,
    *["torch.stack tensors=equals dim=new_dim?", "torch.index_select dim index=indices"] * 2,
    *["__getitem__: {x}[{gathered}]"] * 3,
    *["torch.roll shifts=shift dims=dim?", "F.pad pad=padding mode=pad_mode? value=number?"] * 2,
    "roll: {x}.roll(({shift}, {shift}), ({dim}, {other_dim}))",
    "flip: {x}.flip({dims})",
    "torch.rot90 k=shift? dims=two_dims?",
    *_each("torch", "tril triu diag", "diagonal=shift?"),
    "torch.gather dim index=positions",
    "torch.take_along_dim indices=positions dim",
    "torch.scatter dim index=distinct_positions src=like",
    "torch.scatter dim index=positions value=number",
    "torch.index_fill dim index=indices value=number",
    "torch.index_copy dim index=distinct_indices source=slices",
    "torch.masked_select mask",
    "x.repeat repeats",
    "torch.tile dims=repeats",
    "torch.repeat_interleave repeats=count dim?",
    "torch.sort * stable=True|True dim? descending=flag?",
    "torch.argsort * stable=True|True dim? descending=flag?",
    "topk: {x}.topk({length}, {dim}, largest={flag}).values",
    "kthvalue: {x}.kthvalue({count_along}, {dim}, keepdim={flag}).values",
    "median: {x}.median({dim}, keepdim={flag}).values",
    "mode: {x}.mode({dim}, keepdim={flag}).values",
    *_each("torch", "max min", "dim keepdim=flag?"),
    *_each("torch", "max min median nonzero"),
    *_each("torch", "amax amin all any", "dim=dims? keepdim=flag?"),
    *_each("torch", "argmax argmin", "dim? keepdim=flag?"),
    *_each("torch", "cummax cummin", "dim"),
    "torch.aminmax * dim? keepdim=flag?",
    "torch.count_nonzero dim=dims?",
    "unique: torch.unique({x}, return_counts={flag})",
    "F.embedding input=rows weight=x padding_idx=row?",
    "F.embedding input=rows weight=x",
    *_each(
        "F", "max_pool1d max_pool2d", "kernel_size=few stride=few? padding=0|1? * ceil_mode=flag?"
    ),
    "F.pixel_shuffle upscale_factor=few",
    *_each("torch", "zeros_like ones_like", "* dtype? memory_format?"),
    "torch.full_like fill_value=number * dtype?",
    *_each("x", "new_zeros new_ones", "size=new_shape * dtype?"),
    "x.new_full size=new_shape fill_value=number * dtype?",
    "torch.diag_embed offset=-2|-1|0|1|3?",
    "torch.narrow_copy dim start=index length",
    "torch.take index=rows",
    "torch.masked_scatter mask source=like",
    "torch.select_scatter src=without_dim dim index",
    "torch.isin elements=x test_elements=[k] * invert=flag?",
    "bucketize: torch.bucketize({x}, {[k]}.sort().values, right={flag})",
    "unique_consecutive: torch.unique_consecutive({x}, return_counts={flag})",
    "nanmedian: {x}.nanmedian({dim}, keepdim={flag}).values",
    "F.pixel_unshuffle downscale_factor=few",
    "F.unfold kernel_size=few dilation=few? padding=0|1|2? stride=few?",
    *_each("torch", "fliplr flipud argwhere msort"),
    "dstack: torch.dstack({equals})",
    "hstack: torch.hstack({equals})",
    "vstack: torch.vstack({equals})",
]
_READS = [
    *("item: {x}[{element}].item()", "tolist: {x}[{subscript}].tolist()"),
    *("torch.equal other=like", "torch.allclose other=like atol=positive?"),
    "size: {x}.size({dim}), {x}.numel(), {x}.dim(), {x}.element_size()",
    "len: len({x})",
    "bool: bool({x}[{element}])",
    "repr: bool(repr({x}))",
    "iter: list({x}[:3])",
]
_REDUCTIONS = [
    *_each("torch", "sum sum sum mean mean nansum nanmean", "dim=dims? keepdim=flag? * dtype?"),
    "torch.prod dim? keepdim=flag? * dtype?",
    *_each("torch", "var std var_mean", "dim=dims? * correction=0|1|2|0.5? keepdim=flag?"),
    *_each("torch", "cumsum cumsum cumprod", "dim * dtype?"),
    *_each("torch", "softmax softmax log_softmax", "dim dtype=float_dtype?"),
    "torch.logsumexp dim=dims keepdim=flag?",
    "torch.logcumsumexp dim",
    "torch.norm p=norm? dim=dims? keepdim=flag?",
    "torch.linalg.vector_norm x=x ord=norm? dim=dims? keepdim=flag?",
    "torch.dist other p=norm?",
    "torch.diff n=few? dim?",
    "torch.trace",
    "torch.quantile q=fraction dim? keepdim=flag?",
    "torch.index_add dim index=indices source=slices * alpha=number?",
    "torch.scatter_add dim index=positions src=like",
    "F.normalize p=norm? dim? eps=fraction?",
    "F.layer_norm normalized_shape=last_size weight=[n]? bias=[n]? eps=fraction?",
    "F.rms_norm normalized_shape=last_size weight=[n]? eps=fraction?",
    "F.group_norm num_groups=few * eps=fraction?",
    *_each("F", "mse_loss l1_loss smooth_l1_loss", "target=like * reduction='none'|'sum'?"),
    "F.cross_entropy target=classes * reduction='none'|'sum'? label_smoothing=fraction?",
    "F.cosine_similarity x1=x x2=other dim?",
    *_each(
        "F", "avg_pool1d avg_pool2d", "kernel_size=few stride=few? padding=0|1? ceil_mode=flag?"
    ),
    *_each("F", "adaptive_avg_pool1d adaptive_avg_pool2d", "output_size=count"),
    "F.interpolate * scale_factor=2|3|0.5|1.5 mode='nearest'|'linear'|'bilinear'?",
    "F.glu dim?",
    "F.softmin dim",
    "F.batch_norm running_mean=None|None running_var=None|None * training=True|True eps=fraction?",
    "F.instance_norm * eps=fraction?",
    "F.huber_loss target=like * reduction='none'|'sum'? delta=positive?",
    "F.nll_loss target=classes * reduction='none'|'sum'? ignore_index=0|1|-100?",
    "F.binary_cross_entropy_with_logits target=like * reduction='none'|'sum'?",
    "torch.std_mean dim=dims? * correction=0|1|2? keepdim=flag?",
    "torch.scatter_reduce dim index=positions src=like reduce='sum'|'prod'|'amax'|'amin'|'mean'"
    " * include_self=flag?",
    "torch.renorm p=1|2|3 dim maxnorm=positive",
    "torch.trapezoid y=x * dx=positive? dim?",
    "torch.linalg.cross other=like * dim?",
    "torch.cdist x1=x x2=[k,n] p=2|1|3|0.5?",
    "torch.fft.fft n=count? dim? norm='forward'|'ortho'?",
    "torch.fft.rfft n=count? dim?",
]
_BETA_ALPHA = "* beta=number? alpha=number?"
_CONVOLUTION = "weight=x bias=[m]? stride=few? padding=0|1|2|'same'? dilation=few?"
_PRODUCTS = [
    *["F.linear input=[*batch,n] weight=x bias=[m]?"] * 8,
    "F.linear input=x weight=[k,n] bias=[k]?",
    *("torch.matmul other=[n,k]", "torch.matmul other=[n]", "torch.matmul other=[*lead,n,k]"),
    "torch.matmul input=[*batch,rows] other=x",
    "matmul: {[*batch,n]} @ {x}.mT",
    "matmul: {x} @ {[n,k]}",
    *("torch.mm mat2=[n,k]", "torch.mm input=[k,m] mat2=x", "mm: {[k,n]}.mm({x}.t())"),
    *("torch.bmm mat2=[m,n,k]", "torch.mv vec=[n]", "torch.dot tensor=like"),
    *("torch.outer vec2=[k]", "torch.inner other=[k,n]", "torch.kron other=[2,3]"),
    "tensordot: torch.tensordot({x}, {[n,k]}, dims=1)",
    f"torch.addr vec1=[m] vec2=[n] {_BETA_ALPHA}",
    f"torch.addbmm input=[k] batch1=x batch2=[m,n,k] {_BETA_ALPHA}",
    "F.conv_transpose1d weight=[rows,j,2] bias=[j]? stride=few? padding=0|1?",
    f"torch.addmm input=[n] mat1=[k,m] mat2=x {_BETA_ALPHA}",
    f"torch.addmm input=[m,k] mat1=x mat2=[n,k] {_BETA_ALPHA}",
    f"torch.addmm mat1=[m,k] mat2=[k,n] {_BETA_ALPHA}",
    "addmm: torch.addmm({[m]}, {[k,n]}, {x}.t(), beta={number}, alpha={number})",
    f"torch.addmv input=[m] mat=x vec=[n] {_BETA_ALPHA}",
    f"torch.baddbmm input=[k] batch1=x batch2=[m,n,k] {_BETA_ALPHA}",
    "einsum: torch.einsum('...i,ji->...j', {x}, {[k,n]})",
    f"F.conv1d input=[2,channels,n+k] {_CONVOLUTION}",
    f"F.conv2d input=[2,channels,rows+j,n+k] {_CONVOLUTION}",
    "F.conv1d weight=[j,rows,2] bias=[j]? stride=few? padding=0|1|2? dilation=few?",
    "F.conv2d weight=[j,channels,2,2] bias=[j]? stride=few? padding=0|1|2? dilation=few?",
    "F.scaled_dot_product_attention query=x key=like value=like * is_causal=flag? scale=fraction?",
]
_GRADIENTS = [
    *["requires_grad: {x}.requires_grad_()", "backward: {backward}"] * 2,
    "parameter: torch.nn.Parameter({x})",
]
# A packed weight means something only through its layer.
PACKED = "linear: subject.linear({x})({[*batch,n]})"

# Each list, with its share of the steps.
_LISTS = [
    (Sort.VIEW, _VIEWS, 20),
    (Sort.VIEW, _RARE_VIEWS, 2),
    (Sort.COPY, _COPIES, 10),
    (Sort.WRITE, _WRITES, 11),
    (Sort.RESHAPE, _RESHAPES, 1),
    (Sort.ELEMENTWISE, _COMMON_ELEMENTWISE, 9),
    (Sort.ELEMENTWISE, _ELEMENTWISE, 9),
    (Sort.SELECTS, _SELECTS, 15),
    (Sort.SELECTS, _READS, 2),
    (Sort.SUMS, _REDUCTIONS, 11),
    (Sort.SUMS, _PRODUCTS, 10),
    (Sort.GRADIENT, _GRADIENTS, 2),
]
# What reaches ``__torch_dispatch__`` under another name, and the hooks that a step calls.
_ALSO_CALLED = {
    "__getitem__": "slice select index",
    "__setitem__": "index_put slice",
    "narrow": "slice",
    "reshape": "view unsafe_view",
    "chunk": "split",
    "split": "split_with_sizes",
    "to": "to_copy",
    "contiguous": "clone",
    "pad": "constant_pad_nd",
    "linear": "addmm mm",
    "matmul": "mm bmm",
    "conv1d": "convolution",
    "conv2d": "convolution",
    "layer_norm": "native_layer_norm",
    "norm": "linalg_vector_norm",
    "vector_norm": "linalg_vector_norm",
    "item": "local_scalar_dense",
    "pickle": "reduce_ex getstate setstate",
    "save": "reduce_ex getstate setstate",
    "backward": "grad",
    "add_": "iadd",
    "mul_": "imul",
    "sub_": "isub",
    "rsub": "sub",
    "div": "truediv true_divide",
    "T": "permute t",
    "mT": "transpose",
    "movedim": "permute",
    "flatten": "view",
    "half": "to_copy to",
    "bfloat16": "to_copy to",
    "float": "to_copy to",
    "double": "to_copy to",
    "deepcopy": "clone",
    "softmax": "_softmax",
    "group_norm": "native_group_norm",
    "batch_norm": "native_batch_norm",
    "max_pool2d": "max_pool2d_with_indices",
    "wrap": "new init",
}


def parse(sort: Sort, line: str) -> Op:
    if labelled := re.match(r"(\w+): (.*)", line):
        return Op(labelled[1], sort, labelled[2], None)
    function, *words = line.split()
    arguments = []
    for word in (word for word in words if word != "*"):
        name, _, kind = word.removesuffix("?").partition("=")
        arguments.append((name, kind or name, word.endswith("?")))
    positional = words.index("*") if "*" in words else len(words)
    if not any(kind in ("x", "pieces", "equals") for _, kind, _ in arguments):
        arguments, positional = [("input", "x", False), *arguments], positional + 1
    name = function.rpartition(".")[2]
    return Op(name, sort, function, tuple(arguments), positional)


def weighted_ops() -> dict[Op, float]:
    weights: dict[Op, float] = {}
    for sort, lines, share in _LISTS:
        for op in (parse(sort, line) for line in lines):
            weights[op] = weights.get(op, 0) + share / len(lines)
    return weights


def words_for(name: str, op: Op) -> list[str]:
    keywords = [keyword for keyword, _, optional in op.arguments or () if optional]
    return [name, *_ALSO_CALLED.get(name, "").split(), *keywords]
