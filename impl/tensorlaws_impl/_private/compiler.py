"""The private torch names behind compiling an offloaded model.

torch.compile traces a tensor class with a `__torch_dispatch__` only if it wraps plain tensors. An
offloaded tensor wraps none, so this module hooks in at two places: where Dynamo meets a tensor, and
where AOTAutograd has traced the ATen graph and has yet to split it into forward and backward.
"""

import dataclasses
import functools
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx

from tensorlaws_impl._private import torch_name
from tensorlaws_impl._private.engine import never_compile

OpOverload = torch_name("torch._ops.OpOverload")
_compile_context = torch_name("torch._guards.CompileContext.try_get")
_BUILDER = "torch._dynamo.variables.builder"
_DESCRIPTORS = "torch._functorch._aot_autograd.descriptors"


@dataclasses.dataclass
class Traced:
    """An ATen graph. For training it is the forward and the backward pass in one."""

    graph: fx.Graph
    # The inputs that were traced as plain tensors, each with the real one.
    inputs: dict[fx.Node, Any]
    # The inputs that are written after the graph has run, by its caller.
    written_later: set[fx.Node]
    # By their position among the outputs, the gradients of such inputs.
    gradient_of: dict[int, fx.Node]


def is_being_compiled() -> bool:
    """Whether a compiler is at work in this thread. It is not while a compiled function runs."""
    return _compile_context() is not None


def is_known(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes holds for all inputs. This adds no guard."""
    return torch_name("torch.fx.experimental.symbolic_shapes.statically_known_true")(condition)


def mutates(op: Any) -> bool:
    return op._schema.is_mutable


def bypass_dispatcher(op: Any, kernel: Callable[..., Any], classes: set[type]) -> None:
    """Have a call of `op` from Python go straight to `kernel` if an operand is of `classes`.

    The kernel gets no keyword arguments.
    """
    dispatch = op._op

    def call(*args: Any, **kwargs: Any) -> Any:
        return dispatch(*args, **kwargs) if classes.isdisjoint(map(type, args)) else kernel(*args)

    op._op = never_compile(call)


def trace_as_plain(
    kind: type[Tensor],
    is_traceable: Callable[[Any], bool],
    rewrite: Callable[[Traced], None],
    ops_to_keep: Callable[[Sequence[Any]], set[Any]],
) -> None:
    """Have torch.compile treat tensors of `kind` as plain, and `rewrite` each graph that has one.

    `ops_to_keep(tensors)` are not decomposed. Importing the compiler takes seconds, so none of this
    happens until someone else does.
    """

    def hook_builder() -> None:
        builder = torch_name(f"{_BUILDER}.VariableBuilder")
        wrap = builder._wrap

        def wrap_as_plain(self: Any, value: Any) -> Any:
            if not (issubclass(type(value), kind) and is_traceable(value)) or _is_in_step(self.tx):
                return wrap(self, value)
            output = self.tx.output
            if not isinstance(output.compiler_fn, _Backend):
                output.compiler_fn = _Backend(output.compiler_fn, rewrite, ops_to_keep)
            output.compiler_fn.tensors.append(value)
            variable = self.wrap_tensor(value)  # it guards on the real class
            # Or else Dynamo would trace the class's `__torch_function__`.
            variable.__class__ = torch_name(f"{_BUILDER}.TensorVariable")
            plain = torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else Tensor
            variable.class_type = getattr(value, "_plain_class", plain)
            return variable

        builder._wrap = wrap_as_plain

    if _BUILDER in sys.modules:
        hook_builder()
    else:
        sys.meta_path.insert(0, _AfterImport(_BUILDER, hook_builder))


def _is_in_step(translator: Any) -> bool:
    """An optimizer's step works on all weights at once, so it is better left to run eagerly."""
    while translator is not None:
        if translator.f_globals.get("__name__", "").startswith("torch.optim."):
            return True
        translator = getattr(translator, "parent", None)
    return False


class _AfterImport:
    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self._name, self._work = name, work

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_work(module: Any) -> None:
            load(module)
            self._work()

        spec.loader.exec_module = load_and_work
        return spec


class _Backend:
    """The user's backend. One that does without AOTAutograd runs its ops on the real tensors."""

    def __init__(self, backend: Any, rewrite: Any, ops_to_keep: Any) -> None:
        self.tensors: list[Tensor] = []
        self.__name__ = getattr(backend, "__name__", type(backend).__name__)
        self._backend, self._rewrite, self._ops_to_keep = backend, rewrite, ops_to_keep

    def __call__(self, module: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        name = "torch._functorch.aot_autograd.aot_stage1_graph_capture"
        capture = functools.partial(self._capture, torch_name(name))
        # That cache cannot tell this graph from a plain model's. Inductor's own stays on.
        no_cache = torch_name("torch._functorch.config.patch")(
            enable_autograd_cache=False, enable_remote_autograd_cache=False
        )
        try:
            with mock.patch(name, capture), no_cache:  # Dynamo holds its lock meanwhile
                return self._backend(module, inputs, **options)
        finally:
            self.tensors = []

    def _capture(self, capture: Any, state: Any, function: Any) -> Any:
        kept, config = self._ops_to_keep(self.tensors), state.aot_config
        if kept and config.decompositions:
            others = {op: each for op, each in config.decompositions.items() if op not in kept}
            state.aot_config = dataclasses.replace(config, decompositions=others)
        captured = capture(state, function)
        self._rewrite(self._traced(captured.graph_module.graph))
        captured.graph_module.recompile()
        return captured

    def _traced(self, graph: fx.Graph) -> Traced:
        fakes = {
            node: value
            for node in graph.find_nodes(op="placeholder")
            if isinstance(value := node.meta.get("val"), Tensor) and value.layout == torch.strided
        }
        # A fake mode remembers the fake that it made of each real tensor.
        real = {
            mode.from_tensor(tensor, static_shapes=True).untyped_storage(): tensor
            for mode in {fake.fake_mode for fake in fakes.values()}  # type: ignore[attr-defined]
            for tensor in self.tensors
        }
        inputs = {n: real[s] for n, fake in fakes.items() if (s := fake.untyped_storage()) in real}
        traced = Traced(graph, inputs, set(), {})
        gradient, write = (
            torch_name(f"{_DESCRIPTORS}.{name}")
            for name in ("GradAOTOutput", "InputMutationAOTOutput")
        )
        for position, output in enumerate(graph.output_node().meta["desc"]):
            if isinstance(output, gradient):
                if weights := _within(output.grad_of, inputs):
                    traced.gradient_of[position] = weights[0]
            elif isinstance(whole := _outermost(output), write):
                traced.written_later.update(_within(whole.mutated_input, inputs))
        return traced


def _outermost(descriptor: Any) -> Any:
    """From the descriptor of a wrapper's inner tensor, that of the wrapper."""
    while hasattr(descriptor, "attr"):
        descriptor = descriptor.base
    return descriptor


def _within(descriptor: Any, inputs: dict[fx.Node, Any]) -> list[fx.Node]:
    return [node for node in inputs if _outermost(node.meta["desc"]) == descriptor]


# What the partitioner and Inductor read from a node.


def is_in_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def has_unknown_size(node: fx.Node) -> bool:
    """Whether the size or the value of the result depends on the data."""
    return bool(node.meta.get("unbacked_bindings"))


def describe_node(node: fx.Node, value: Any, like: fx.Node, replaces: bool = False) -> None:
    """Give a new node its fake `value`, and the pass and the source line of the node `like`."""
    kept = ["partitioner_tag", "stack_trace", "nn_module_stack", "seq_nr", "custom"]
    if replaces:  # so that activation checkpointing treats it alike
        kept += ["recompute", "ac_graph_id"]
    node.meta.update({key: like.meta[key] for key in kept if key in like.meta}, val=value)
    if isinstance(node.target, OpOverload):  # the strides that Inductor is to give the operands
        node.meta["eager_input_vals"] = fx.map_arg(node.args, lambda each: each.meta["val"]), {}


def keep_in_backward(node: fx.Node) -> None:
    node.meta["partitioner_tag"] = "must_be_in_backward"


def never_run_again(node: fx.Node) -> None:
    node.meta["recompute"] = torch_name("torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE")


def may_run_again(node: fx.Node) -> bool:
    return "RECOMPUTE" in str(node.meta.get("recompute"))


def allow_writes_before_backward(node: fx.Node) -> None:
    node.meta["saved_tensor_with_no_vc_check"] = True
