"""Layers and expressions, as source text. Each fits a quarter of the budget, or not much more."""

import ast
from dataclasses import dataclass

import torch
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tensorlaws._core.case import NAMES, Evaluated, Fragment, Text
from tensorlaws._core.syntax import Renamer
from tensorlaws._kinds.offload import helpers, models, optimizers


class WithModels(Fragment):
    """Source that may use the names of ``models``, ``helpers`` and ``optimizers``."""

    names = {  # noqa: RUF012
        **NAMES,
        **{k: v for m in (models, helpers, optimizers) for k, v in vars(m).items() if k[0] != "_"},
        "nn": torch.nn,
        "checkpoint": checkpoint,
        "parametrizations": parametrizations,
        "prune": prune,
    }
    defaults = ()


@dataclass(frozen=True)
class Expression(WithModels, Text):
    """An entry of this catalog. A program gets it as a function, and a script has it in place."""


class Managed(Evaluated):
    """A model that reaches a law once the engine has it."""

    names = WithModels.names


class Statement(Expression):
    is_expression = False


# Expressions in a 32 by 32 parameter ``p`` and rows ``x``, which give rows again.
EXPRESSIONS = {
    "matmul": "x @ p",
    "transpose": "x @ p.T",
    "rsub": "x @ (1 - p) / 8",
    "rpow": "x @ 2**p / 8",
    "compare": "x + (p == 1).sum(0) + (p > 9).any(0) + (p < 9).all(0)",
    "setitem": "(y := x.new_zeros(32, 32), y.__setitem__(slice(None), p), x @ y)[-1]",
    "index": "x * p[2] + p[tokens(x)[0]].sum(0)",
    "slice": "x[:, 1::2] @ p[1::2]",
    "reshape": "x @ p.t().reshape(16, 64).reshape(32, 32)",
    "expand": "x * p[:1].expand(len(x), 32)",
    "diagonal": "x * p.diagonal()",
    "twice": "x @ (p @ p)",
    "cat": "torch.cat([x, x], 1) @ torch.cat([p, p])",
    "keywords": "F.linear(input=x, weight=p, bias=p[0])",
    "result_in_place": "F.linear(x, p).add_(100) - 99",
    "split_whole": "x @ p.split(32)[0]",
    "chunk": "torch.cat([x @ part for part in p.chunk(2, 1)[::-1]], 1)",
    "iterate": "x * sum(row for row in p[:3])",
    "max": "x * p.max(0).values",
    "einsum": 'torch.einsum("bi,ji->bj", x, p)',
    "detach": "x @ p.detach()",
    "data": "x @ p.data",
    "cast": "(x.double() @ p.double()).float()",
    "same_device": "x @ p.to(x.device).contiguous()",
    "item": "x * p[1, 2].item()",
    "like": "x @ (p + torch.ones_like(p) / 8) + p.new_ones(32)",
    "custom_function": "Matmul.apply(x, p)",
    "custom_function_of_view": "Matmul.apply(x, p.T)",
    "custom_function_attribute": "StashingMatmul.apply(x, p)",
    "custom_op": "x + scale(x.detach(), p.detach()[0])",
}


def using(expression: str) -> str:
    """A layer whose forward is the expression."""
    on_self = Renamer({"p": ast.parse("self.p", mode="eval").body}).visit(ast.parse(expression))
    return f"Layer(lambda self, x: {ast.unparse(on_self)}, p=weight(32, 32))"


def _calling(expression: str, layer: str) -> str:
    return f"Layer(lambda self, x: {expression}, inner={layer})"


def _recurrent(layer: str) -> str:
    return _calling("self.inner(x.view(-1, 4, 8))[0].flatten(1)", layer)


def _passing(made: str, used: str) -> str:
    """Two layers: the first makes ``y`` of its Linear's result ``x``, and the second uses it."""
    return (
        f"nn.Sequential(Layer(lambda self, x: (lambda x: {made})(self.inner(x)), inner=linear()), "
        f"Layer(lambda self, y: self.inner({used}), inner=linear()))"
    )


_SEQUENCE = "x.view(-1, 4, 8)"
# Not GELU. In eval mode a plain encoder layer takes a fused path, where on CUDA it is approximated
# by tanh. Hooks or subclasses turn that path off, so a sound engine would differ from plain torch.
_TRANSFORMER = "8, 2, 16, dropout=0.0, activation=F.silu, batch_first=True"

# Each row of the output depends on its own row of the input alone, so ranks can share a batch.
ROW_BY_ROW = {
    "Linear": "linear()",
    "Bilinear": _calling("self.inner(x[:, :4], x[:, 4:12])", "nn.Bilinear(4, 8, 32)"),
    "Conv1d": "shaped(nn.Conv1d(4, 4, 3, padding=1), 4, 8)",
    "Conv2d": "shaped(nn.Conv2d(2, 2, 3, padding=1), 2, 4, 4)",
    "Conv3d": "shaped(nn.Conv3d(4, 4, 3, padding=1, groups=2), 4, 2, 2, 2)",
    "ConvTranspose2d": "shaped(nn.ConvTranspose2d(8, 2, 2, stride=2), 8, 2, 2)",
    "LayerNorm": "nn.LayerNorm(32)",
    "RMSNorm": "nn.RMSNorm(32)",
    "GroupNorm": "shaped(nn.GroupNorm(2, 4), 4, 8)",
    "Embedding": _calling("x + self.inner(tokens(x)).flatten(1)", "nn.Embedding(8, 8, 0)"),
    "EmbeddingBag": _calling("x + self.inner(tokens(x))", "nn.EmbeddingBag(8, 32)"),
    "RNN": _recurrent("nn.RNN(8, 8, 2, batch_first=True)"),
    "GRU": _recurrent("nn.GRU(8, 4, batch_first=True, bidirectional=True)"),
    "LSTM": _recurrent("nn.LSTM(8, 8, batch_first=True)"),
    "GRUCell": _calling("self.inner(x[:, :8]).repeat(1, 4)", "nn.GRUCell(8, 8)"),
    "LSTMCell": _calling("self.inner(x[:, :8])[0].repeat(1, 4)", "nn.LSTMCell(8, 8)"),
    "MultiheadAttention": _calling(
        f"self.inner(*[{_SEQUENCE}] * 3)[0].flatten(1)",
        "nn.MultiheadAttention(8, 2, batch_first=True)",
    ),
    "TransformerEncoderLayer": f"shaped(nn.TransformerEncoderLayer({_TRANSFORMER}), 4, 8)",
    "TransformerDecoderLayer": _calling(
        f"self.inner({_SEQUENCE}, {_SEQUENCE}).flatten(1)",
        f"nn.TransformerDecoderLayer({_TRANSFORMER})",
    ),
    "ParameterList": _calling(
        "x * self.inner[0] + self.inner[1]", "nn.ParameterList([weight(32), weight(32)])"
    ),
    "ParameterDict": _calling('x @ self.inner["w"]', "nn.ParameterDict({'w': weight(32, 32)})"),
    "child_weight": _calling("F.linear(x, self.inner.weight, self.inner.bias)", "linear()"),
    "called_twice": _calling("self.inner(self.inner(x).tanh())", "linear()"),
    "tied": _calling("self.inner[1](self.inner[0](x).tanh())", "tied(linear(), linear())"),
    "tied_embedding": _calling(
        "self.inner[0](x + self.inner[1](tokens(x)).mean(1))",
        "tied(linear(), nn.Embedding(32, 32))",
    ),
    "frozen": "linear().requires_grad_(False)",
    "unused": "Layer(lambda self, x: self.used(x), used=linear(), unused=nn.Linear(3, 5))",
    "odd_sizes": "nn.Sequential(nn.Linear(32, 7), nn.Linear(7, 1), nn.Linear(1, 32))",
    "scalar": "Layer(lambda self, x: x * (1 + self.p), p=weight())",
    "empty": "Layer(lambda self, x: x + self.p.sum(), p=weight(0, 3))",
    "transposed": "Layer(lambda self, x: x @ self.p, p=nn.Parameter(weight(32, 32).detach().T))",
    "channels_last": (
        "shaped(nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last), 2, 4, 4)"
    ),
    "float64": _calling("self.inner(x.double()).float()", "nn.LayerNorm(32).double()"),
    "complex": "Layer(lambda self, x: (x * self.p).real, p=weight(32, dtype=torch.complex64))",
    "integer": (
        "Layer(lambda self, x: x * self.p / 16, "
        "p=nn.Parameter(torch.arange(32, dtype=torch.int8), requires_grad=False))"
    ),
    "buffer": "Layer(lambda self, x: x + self.b, b=nn.Buffer(torch.randn(32), persistent=False))",
    "weight_norm": "parametrizations.weight_norm(linear())",
    "checkpoint": _calling("checkpoint(self.inner, x, use_reentrant=False)", "linear()"),
    "reentrant_checkpoint": _calling("checkpoint(self.inner, x, use_reentrant=True)", "linear()"),
}

# Safe in drawn models on one rank: rounding cannot move their results far.
SMOOTH = {
    **ROW_BY_ROW,
    "BatchNorm1d": "shaped(nn.BatchNorm1d(4), 4, 8)",
    "BatchNorm2d": "shaped(nn.BatchNorm2d(2, momentum=None), 2, 4, 4)",
    "InstanceNorm1d": "shaped(nn.InstanceNorm1d(4, affine=True, track_running_stats=True), 4, 8)",
    "Dropout": "nn.Sequential(linear(), nn.Dropout(0.25))",
    "spectral_norm": "parametrizations.spectral_norm(linear())",
    "prune": 'prune.random_unstructured(linear(), "weight", 0.5)',
}

LAYERS = {
    **SMOOTH,
    "TransformerEncoderLayer_fused": (
        "shaped(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), 4, 8)"
    ),
    "PReLU": "nn.PReLU(32)",
    "Embedding_max_norm": _calling(
        "x + self.inner(tokens(x)).flatten(1)", "nn.Embedding(8, 8, max_norm=1.0)"
    ),
    "Embedding_sparse": _calling(
        "x + self.inner(tokens(x)).flatten(1)", "nn.Embedding(8, 8, sparse=True)"
    ),
    "orthogonal": "shaped(parametrizations.orthogonal(nn.Linear(8, 8)), 4, 8)",
    "legacy_weight_norm": "nn.utils.weight_norm(linear())",
    "legacy_spectral_norm": "nn.utils.spectral_norm(linear())",
    "shared_storage": (
        "(lambda whole: Layer(lambda self, x: x * self.a + self.b, "
        "a=nn.Parameter(whole[:32]), b=nn.Parameter(whole[32:])))(torch.randn(64))"
    ),
    "keyword_input": _calling("self.inner(input=x)", "linear()"),
    "returns_containers": _passing(
        '{"a": [x, None], "b": (x * 2, "text")}', 'y["a"][0] + y["b"][0]'
    ),
    "returns_namedtuple": _passing("x.sort(1)", "y.values"),
    "returns_dataclass": _passing("Output(x)", "y.hidden"),
    "returns_weight": _passing("(x, self.inner.bias)", "y[0] + y[1]"),
    "returns_view_of_weight": _passing("(x, self.inner.weight[2])", "y[0] + y[1]"),
    # Layers that write to their own weights as they run, as moving averages and codebooks do.
    "writes_weight": "Layer(lambda self, x: x * self.p.detach().mul_(0.5).clone(), p=weight(32))",
    "writes_buffer": "Layer(lambda self, x: x + self.b.add_(0.25), b=nn.Buffer(torch.zeros(32)))",
    "replaces_buffer": (
        'Layer(lambda self, x: (setattr(self, "b", self.b + 0.25), x + self.b)[1], '
        "b=nn.Buffer(torch.zeros(32)))"
    ),
}

# Each of these works like a simpler entry. If both fail, that is one fault.
SIMPLER = {
    "custom_function": "transpose",  # in its backward
    "custom_function_of_view": "custom_function",
    "custom_function_attribute": "custom_function",
    "legacy_spectral_norm": "legacy_weight_norm",  # a pre-hook reads the weight
    "prune": "legacy_weight_norm",
    "tied_embedding": "tied",
    "Conv2d": "Conv1d",
    "Conv3d": "Conv1d",
    "channels_last": "Conv2d",
    "BatchNorm2d": "BatchNorm1d",
    "Embedding_max_norm": "Embedding",
    "Embedding_sparse": "Embedding",
    "TransformerEncoderLayer": "MultiheadAttention",
    "TransformerEncoderLayer_fused": "TransformerEncoderLayer",
    "TransformerDecoderLayer": "MultiheadAttention",
    "GRU": "RNN",
    "LSTM": "RNN",
    "returns_view_of_weight": "returns_weight",
}
