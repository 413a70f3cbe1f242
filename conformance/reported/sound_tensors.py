"""Sound tensor subclasses, one of each common design. The reported faults are changes to these."""

import copy
import functools

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorlaws import TensorSubject

aten = torch.ops.aten


class Loadable(Tensor):
    def __init_subclass__(cls):
        torch.serialization.add_safe_globals([cls])


def is_new(result, operands):
    return not any(isinstance(x, Tensor) and torch._C._is_alias_of(result, x) for x in operands)


class Tagged(Loadable):
    """A real tensor whose metadata follows it into every result, as a medical image's does."""

    @classmethod
    def of(cls, plain, modality="ct"):
        tagged = plain.as_subclass(cls)
        tagged.meta = {"modality": modality, "spacing": torch.tensor([0.5, 2.0], device="cpu")}
        return tagged

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = cls.call(func, types, args, kwargs or {})
        metas = [vars(x).get("meta") for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]
        if metas := [meta for meta in metas if meta is not None]:
            for each in tree_leaves(result):
                if isinstance(each, cls) and "meta" not in vars(each):
                    each.meta = dict(metas[0])
            if func in (Tensor.copy_, Tensor.data.__set__) and isinstance(args[0], cls):
                args[0].meta = dict(metas[-1])
        return result

    @classmethod
    def call(cls, func, types, args, kwargs):
        result = super().__torch_function__(func, types, args, kwargs)
        # torch gives the class by making a view, which a custom Function must not return.
        if type(result) is cls and not torch.is_grad_enabled():
            with torch._C.DisableTorchFunctionSubclass():
                if result._is_view() and is_new(result, tree_leaves((args, kwargs))):
                    return Tensor._make_subclass(cls, result)
        return result

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    @classmethod
    def adapter(cls, name, **options):
        return TensorSubject(
            name=name,
            wrap=cls.of,
            unwrap=lambda tagged: tagged.as_subclass(Tensor),
            state=lambda tagged: tagged.meta,
            host_state=["spacing"],
            keeps=["add", "mul", "clone", "chunk", "cat"],
            variants=[functools.partial(cls.of, modality="mri")],
            **options,
        )


class Quantized(Loadable):
    """Immutable int8 codes with one scale and one zero point. Ops compute on the decoded values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale, zero, levels):
        layout = {"strides": codes.stride(), "storage_offset": codes.storage_offset()}
        return Tensor._make_wrapper_subclass(
            cls, codes.shape, dtype=scale.dtype, device=codes.device, **layout
        )

    def __init__(self, codes, scale, zero, levels):
        self.codes, self.scale, self.zero, self.levels = codes, scale, zero, levels

    @classmethod
    def of(cls, plain, levels=127):
        plain = plain.detach()
        scale = plain.abs().max().clamp(min=1e-3)
        codes = (plain.double() / scale * levels).round().to(torch.int8)
        return cls(codes, scale, codes.new_zeros(()), levels)

    def decoded(self):
        return ((self.codes - self.zero).double() / self.levels * self.scale).to(self.dtype)

    def rebuilt(self, codes, scale, zero):
        return type(self)(codes, scale, zero, self.levels)

    def viewed(self, codes):
        # A view of a normal tensor is a normal tensor, even under inference mode.
        with torch.inference_mode(self.is_inference()):
            return self.rebuilt(codes, self.scale, self.zero)

    def converted(self, dtype=None, device=None, **options):
        codes = aten._to_copy(self.codes, device=device, **options)
        scale = self.scale.to(device, dtype, copy=True)
        return self.rebuilt(codes, scale, self.zero.to(device, copy=True))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if not all(issubclass(other, (Quantized, FakeTensor, FunctionalTensor)) for other in types):
            return NotImplemented
        return cls.call(func, args, kwargs or {})

    @classmethod
    def call(cls, func, args, kwargs):
        # Under inference mode, ops such as reshape and linear arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        schema = func._schema.arguments
        given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in schema if each.is_write]
        if any(isinstance(x, cls) for x in tree_leaves(written)):
            raise NotImplementedError(f"{func}: a quantized tensor is immutable")
        first = args[0] if args else None
        if isinstance(first, cls):
            if func in (aten.view.dtype, aten.view_as_complex.default, aten._neg_view.default):
                raise NotImplementedError(f"{func}: the codes are not the values' bytes")
            if func.is_view:
                return tree_map_only(Tensor, first.viewed, func(first.codes, *args[1:], **kwargs))
            copies = func in (aten.clone.default, aten._to_copy.default)
            if copies and (kwargs.get("dtype") or first.dtype) in FLOATS:
                return first.converted(**kwargs)
        args, kwargs = tree_map_only(cls, cls.decoded, (args, kwargs))
        return func(*args, **kwargs)

    def __tensor_flatten__(self):
        return ["codes", "scale", "zero"], self.levels

    @classmethod
    def __tensor_unflatten__(cls, inner, levels, size, stride):
        return cls(inner["codes"], inner["scale"], inner["zero"], levels)

    def tolist(self):
        return self.decoded().tolist()

    def numpy(self, **options):
        return self.decoded().numpy(**options)

    def __repr__(self):
        return f"{type(self).__name__}({self.codes}, scale={self.scale})"

    @classmethod
    def adapter(cls, name, **options):
        return TensorSubject(
            name=name,
            wrap=cls.of,
            unwrap=lambda q: q.decoded(),
            accepts=lambda t: t.dtype in FLOATS and t.numel() > 0 and bool(t.isfinite().all()),
            state=lambda q: {"zero": q.zero, "levels": q.levels},
            keeps=["clone", "t", "view"],
            variants=[functools.partial(cls.of, levels=63)],
            waives={"strides": "the codes are stored densely", "in-place": "it is immutable"},
            **options,
        )


FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
SUBJECTS = [Tagged.adapter("tagged"), Quantized.adapter("quantized")]
