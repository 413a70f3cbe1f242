"""Tensor subclasses that are right but for one fault."""

import inspect
import threading

import torch
from torch import Tensor

from mutation import Mutant, listed
from tensorlaws import TensorSubject

FOUND = []


def plain(tensor):
    return tensor.as_subclass(Tensor)


def takes(function, /, *args, **kwargs):
    """To crash on another spelling of its op would be a second fault."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def mutant(law, *intercepts, op=None, verdict="wrong", wrap=lambda t: t, **options):
    """Send the named functions to the decorated fault, as ``fault(right, *args, **kwargs)``."""

    def decorate(fault):
        handlers = dict.fromkeys(intercepts, fault)

        def torch_function(cls, func, types, args=(), kwargs=None):
            def right(*args, **kwargs):
                return super(kind, cls).__torch_function__(func, types, args, kwargs)

            handler = handlers.get(func.__name__)
            # To mishandle another library's subclass would be a second fault.
            is_due = law == "dispatch.defers" or all(issubclass(cls, other) for other in types)
            if handler and is_due and takes(handler, right, *args, **(kwargs or {})):
                return handler(right, *args, **(kwargs or {}))
            return right(*args, **(kwargs or {}))

        name = fault.__name__.title()
        members = {"__torch_function__": classmethod(torch_function), "__module__": __name__}
        kind = globals()[name] = type(name, (Tensor,), members)  # pickle finds it by name

        def wrapped(tensor):
            tensor = wrap(tensor).as_subclass(kind)
            tensor.from_wrap = True
            return tensor

        subject = TensorSubject(name=fault.__name__, wrap=wrapped, unwrap=plain, **options)
        FOUND.append(Mutant(law, subject, op, verdict=verdict))
        if law == "transport.distributed_checkpoint":
            torch.serialization.add_safe_globals([kind])

    return decorate


# dispatch


@mutant("dispatch.opinfo", "erf", op="erf")
def tanh_for_erf(right, x):
    return x.tanh()


@mutant("dispatch.own_shapes", "addmm", op="addmm", shapes=[(32, 64)])
def drops_alpha(right, *args, **kwargs):
    return right(*args)


@mutant("dispatch.spellings", "__rsub__", op="sub")
def unreflected(right, x, other):
    return x - other


@mutant("dispatch.keyword_arguments", "linear", op="linear")
def drops_keyword_bias(right, *args, bias=None, **kwargs):
    return right(*args, **kwargs)


@mutant("dispatch.negative_dims", "cumsum", op="cumsum")
def clamps_dim(right, x, dim):
    return right(x, max(dim, 0))


@mutant("dispatch.in_place", "zero_", op="zero")
def zeroes_a_copy(right, x):
    return right(x.clone())


@mutant("dispatch.out", "add", op="add")
def ignores_out(right, *args, out=None, **kwargs):
    return right(*args, **kwargs)


@mutant("dispatch.dtypes", "neg", op="neg")
def computes_in_float(right, x):
    return right(x.float())


@mutant("dispatch.promotion", "add", op="add")
def never_promotes(right, x, other):
    return right(x, other).to(x.dtype)


@mutant("dispatch.autocast", "linear", op="linear")
def escapes_autocast(right, *args):
    with torch.autocast("cpu", enabled=False):
        return right(*args)


@mutant("dispatch.random", "rand_like", op="rand_like")
def forks_the_generator(right, x):
    with torch.random.fork_rng(devices=[]):
        return right(x)


@mutant("dispatch.errors", "select", op="select")
def wraps_the_index(right, x, dim, index):
    return right(x, dim, index % x.shape[dim])


@mutant("dispatch.inputs_unchanged", "neg", op="neg")
def negates_its_input(right, x):
    return x.neg_().clone()


@mutant("dispatch.defers", "add", op="add")
def handles_strangers(right, x, other):
    result = right(x, other)
    return plain(x) + plain(other) if result is NotImplemented else result


@mutant("dispatch.round_trip", wrap=torch.sign)
def keeps_signs(): ...


# layout


@mutant("layout.wrap_values", wrap=lambda t: t.as_strided(t.shape, t.stride(), 0))
def forgets_the_offset(): ...


@mutant("layout.wrap_strides", wrap=Tensor.contiguous)
def packs_on_wrap(): ...


@mutant("layout.view_strides", "select", op="select")
def selects_a_copy(right, *args):
    return right(*args).clone()


@mutant("layout.computed_values", "neg", op="neg")
def assumes_contiguous(right, x):
    strides = torch.empty(x.shape, device="meta").stride()
    fits = x.untyped_storage().nbytes() >= x.numel() * x.element_size()
    return right(x.as_strided(x.shape, strides, 0) if fits else x)


@mutant("layout.computed_strides", "exp", op="exp")
def packs_results(right, x):
    return right(x).contiguous()


@mutant("layout.view_aliases", "narrow", op="narrow")
def narrows_a_copy(right, *args):
    return right(*args).clone()


@mutant("layout.copies_do_not_alias", "clone", op="clone")
def clones_nothing(right, x, **kwargs):
    return x


@mutant("layout.conj_and_neg_bits", "conj", op="conj")
def drops_the_bit(right, x):
    return x


@mutant("layout.reshape_in_place", "t_", op="t")
def transposes_a_view(right, x):
    return x.t()


# programs


@mutant("programs.op_then_op", "t", "transpose", "permute", "narrow", "select", "unsqueeze")
def views_of_results_are_zero(right, x, *args):
    view = right(x, *args)
    return view if hasattr(x, "from_wrap") else torch.zeros_like(view)


@mutant("programs.op_twice", "softmax", op="softmax")
def caches_by_tensor(right, x, *args):
    return vars(x).setdefault("cached", right(x, *args))


@mutant("programs.view_then_write", "mul_", "add_", "fill_", "zero_", "neg_", "clamp_", "copy_")
def writes_from_the_start(right, x, *args, **kwargs):
    right(x.as_strided(x.shape, x.stride(), 0), *args, **kwargs)
    return x


@mutant("programs.sequences", "mul", "add", "sub", "clone", "neg", "abs", "tanh", "sum", "cat")
def reads_results_as_zero(right, *args, **kwargs):
    result = right(*args, **kwargs)
    operands = [t for t in args if isinstance(t, Tensor)]
    return result if all(hasattr(t, "from_wrap") for t in operands[:1]) else result.zero_()


# autograd


@mutant("autograd.gradients", "tanh", op="tanh")
def straight_through(right, x):
    return x + (right(x) - x).detach() if x.requires_grad else right(x)


@mutant("autograd.frozen_operand", "linear", op="linear")
def cuts_the_graph(right, *args):
    return right(*args).detach()


@mutant("autograd.no_grad", "clone", op="clone")
def enables_grad(right, x, **kwargs):
    with torch.enable_grad():
        return right(x, **kwargs)


@mutant("autograd.inference_mode", "t", op="t", verdict="crash")
def reads_the_version(right, x):
    if torch.is_inference_mode_enabled():
        torch.ones(1)._version  # noqa: B018 (inference tensors have none)
    return right(x)


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 1 - x.tanh() ** 2
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


@mutant("autograd.double_backward", "tanh", op="tanh")
def constant_slope(right, x):
    return right(x) if torch._C._are_functorch_transforms_active() else Tanh.apply(plain(x))


@mutant("autograd.bookkeeping", "register_hook", op="register_hook")
def ignores_hooks(right, x, hook):
    return None


@mutant("autograd.inner_tensors", "requires_grad_")
def tracks_an_inner_tensor(right, x, *args):
    x.inner = plain(x).detach().requires_grad_()
    return right(x, *args)


# What users reported, and features in combination


@mutant("dispatch.own_shapes", "max", op="max")
def gives_a_bare_tuple(right, *args, **kwargs):
    result = right(*args, **kwargs)
    return tuple(result) if isinstance(result, tuple) else result


@mutant("layout.conj_and_neg_bits", "matmul", op="matmul")
def ignores_the_conj_bit(right, *operands):
    return right(*(t.conj() if t.is_conj() else t for t in operands))


@mutant("dispatch.sizes", "abs", op="abs")
def skips_the_last_block(right, x):
    result = right(x).contiguous() if x.numel() > 1000 else right(x)
    if x.numel() > 1000:
        result.view(-1)[x.numel() // 64 * 64 :] = 0
    return result


@mutant("dispatch.special_values", "relu", op="relu")
def turns_nan_to_zero(right, x, **kwargs):
    return right(torch.where(x.isnan(), 0, x) if x.isnan().any() else x, **kwargs)


@mutant("dispatch.shared_operands", "addcmul", op="addcmul")
def squares_a_shared_operand(right, x, y, z, **kwargs):
    return right(x, y, y if x is y else z, **kwargs)


@mutant("dispatch.threads", "exp", op="exp")
def keeps_a_setting_for_each_thread(right, x):
    return right(x if threading.current_thread() is threading.main_thread() else x * 0)


@mutant("dispatch.modes", "exp", op="exp", verdict="crash")
def fears_other_modes(right, x):
    assert not torch._C._len_torch_dispatch_stack()
    return right(x)


@mutant("dispatch.keeps", "add", op="add", keeps=["add"], state=lambda t: {"name": name_of(t)})
def resets_its_name(right, *args, **kwargs):
    return right(*args, **kwargs)


def name_of(tensor):
    return "given" if hasattr(tensor, "from_wrap") else "unnamed"


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, weight):
        ctx.save_for_backward(a, weight)
        return a @ weight.mT

    @staticmethod
    def backward(ctx, grad):
        a, weight = ctx.saved_tensors
        return grad @ weight, grad.mT @ a


@mutant("autograd.autocast", "linear", op="linear", verdict="crash")
def saves_its_weight_uncast(right, a, weight, *bias, **kwargs):
    if bias or kwargs or (a.ndim, weight.ndim) != (2, 2) or not torch.is_autocast_enabled("cpu"):
        return right(a, weight, *bias, **kwargs)
    return Linear.apply(plain(a), plain(weight))


@mutant("autograd.forward_mode", "tanh", op="tanh")
def drops_the_tangent(right, x):
    return right(torch.autograd.forward_ad.unpack_dual(x).primal)


@mutant("training.foreach", "_foreach_add_", op="_foreach_add_")
def drops_foreach_alpha(right, *args, alpha=1):
    return right(*args)


@mutant("training.optimizers", "_foreach_addcdiv_", op="Adam")
def drops_the_step_size(right, weights, numerators, denominators, *scalars):
    return right(weights, numerators, denominators)


@mutant("training.clipping", "_foreach_norm", op="clip_norm")
def takes_the_wrong_norm(right, tensors, order, **options):
    return right(tensors, 1, **options)


@mutant("training.version_counter", "_foreach_mul_", op="_foreach_mul_")
def writes_behind_autograd(right, tensors, other):
    right([tensor.data for tensor in tensors], other)
    return tensors


@mutant("transport.numpy", "numpy")
def gives_numpy_its_codes(right, x):
    return right(x.round())


@mutant("transport.dlpack", "__dlpack__")
def exports_its_codes(right, x, **kwargs):
    return right(x.round(), **kwargs)


@mutant("transport.shared_memory", "share_memory_")
def shares_a_copy(right, x):
    return right(x.clone())


@mutant("transport.safetensors", "data_ptr")
def points_at_its_codes(right, x):
    return right(vars(x).setdefault("codes", x.round()))


@mutant("transport.distributed_checkpoint", "copy_")
def loads_nothing(right, x, source):
    return x


@mutant("models.transformer", "linear", op="generate")
def flattens_one_token(right, a, weight, *args, **kwargs):
    result = right(a, weight, *args, **kwargs)
    return result.flip(0) if a.shape[:2] == (2, 1) else result


@mutant("dispatch.protocols", "__float__", op="float")
def gives_float_its_code(right, x):
    return float(round(right(x)))


@mutant("dispatch.defaults", "tanh", op="tanh")
def computes_in_the_default_dtype(right, x):
    is_usual = x.dtype != torch.float32 or torch.get_default_dtype() == torch.float32
    return right(x if is_usual else x.to(torch.get_default_dtype()))


@mutant("lifecycle.module_tools", "mul", "__rmul__", op="prune")
def ignores_a_mask(right, *operands):
    weights = [t for t in operands if isinstance(t, torch.nn.Parameter)]
    is_masked = weights and all(isinstance(t, Tensor) for t in operands)
    return weights[0].clone() if is_masked else right(*operands)


MUTANTS, SUBJECTS = listed(*FOUND)
