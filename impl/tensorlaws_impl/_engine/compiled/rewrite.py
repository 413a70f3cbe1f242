"""Rewrites a traced graph so that only the ops of `kernels.py` touch offloaded tensors.

    t = permute(weight)
    y = mm(x, t)                     y = offloaded.mm_3f2a(weight, x)
    ...                        ->    ...
    dx = mm(dy, permute(t))          dx = offloaded.mm_91c0(weight, dy)
    dw = mm(permute(dy), x)          dw = offloaded.gradient(weight, mm(permute(dy), x))

A view, a cast or the dequantized form of a weight is *deferred*: it is made inside each op that
reads it. So it is never a value of the graph, and the compiler cannot keep it for backward.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from tensorlaws_impl._engine.compiled import kernels
from tensorlaws_impl._engine.tensors.large_embedding import never_fits
from tensorlaws_impl._engine.tensors.ops import Op, describe
from tensorlaws_impl._engine.tensors.parts import LOOKUPS
from tensorlaws_impl._private import compiler as private
from tensorlaws_impl._private.compiler import OpOverload, Traced, is_known

aten = torch.ops.aten

# Beside views and pointwise ops, these only convert or unpack a weight.
_CONVERSIONS = ("_to_copy", "prims::convert_element_type", "clone", "cat", "stack", "repeat")
_TABLE_BACKWARD = aten.embedding_dense_backward.default
_TAKE_PARTS = (*LOOKUPS, "_grouped_mm")


def rewrite(traced: Traced) -> None:
    if traced.inputs:
        _Rewriter(traced).run()


class _Rewriter:
    def __init__(self, traced: Traced) -> None:
        self._traced, self._graph = traced, traced.graph
        self._order = {node: i for i, node in enumerate(self._graph.nodes)}
        placeholders = self._graph.find_nodes(op="placeholder")
        self._written = traced.written_later | {
            node for node in placeholders if any(_writes(user, node) for user in node.users)
        }
        # The weights, and what is made of them inside each op that reads it.
        self._deferred = set(traced.inputs) - self._written

    def run(self) -> None:
        for weight in self._traced.inputs:
            if weight in self._written:
                self._read_before_writing(weight)
        self._hand_over_gradients()
        results = {_base(node) for node in self._graph.output_node().all_input_nodes}
        for node in list(self._graph.nodes):
            if node.op != "call_function" or self._deferred.isdisjoint(node.all_input_nodes):
                continue
            if node.target is aten._assert_tensor_metadata.default:  # the guards see to that
                self._graph.erase_node(node)
            elif _is_ours(node):  # its first operand is the weight itself
                self._give_copies(node, node.all_input_nodes[1:])
            elif _asks_for_size(node):
                continue
            elif node not in results and self._can_defer(node):
                self._deferred.add(node)
            elif _can_run_inside(node):
                self._replace_by_reader(node)
            else:
                self._give_copies(node, node.all_input_nodes)
        self._keep_gradients_in_order()
        for node in reversed(list(self._graph.nodes)):
            if node in self._deferred and node.op != "placeholder" and not node.users:
                self._graph.erase_node(node)
        for weight in self._traced.gradient_of.values():
            if not any(map(_may_read_in_backward, weight.users)):
                private.allow_writes_before_backward(weight)  # only its place is needed there
        self._graph.lint()

    # Reading.

    def _can_defer(self, node: fx.Node) -> bool:
        if _is_view(node):
            return True
        if not (_can_run_inside(node) and isinstance(node.meta["val"], Tensor)):
            return False
        if sum(not is_known(size == 1) for size in _value(node).shape) < 2:
            return False  # a vector is as small as an activation, and is better made only once
        op = describe(node.target)
        size = sum(_value(each).numel() for each in node.all_input_nodes if each in self._deferred)
        others = [each for each in _tensors(node.all_input_nodes) if each not in self._deferred]
        return (
            (op.is_pointwise or op.name in _CONVERSIONS)
            and is_known(_value(node).numel() <= size)
            and all(is_known(_value(each).numel() < size) for each in others)  # such as a scale
            and self._written.isdisjoint(map(_base, others))
        )

    def _replace_by_reader(self, node: fx.Node) -> None:
        is_several = not isinstance(node.meta["val"], Tensor)
        results = [each for each in node.users if each.users] if is_several else [node]
        if results:
            with self._graph.inserting_before(node):
                new = self._call_reader(results, like=node)
            for old, replacement in zip(results, new, strict=True):
                old.replace_all_uses_with(replacement)
        for old in [*node.users, node]:
            self._graph.erase_node(old)

    def _give_copies(self, node: fx.Node, operands: list[fx.Node]) -> None:
        """For an op that has to stay in the graph: a random one, `torch.cond`, a Triton kernel."""
        operands = [each for each in operands if each in self._deferred]
        needed = sum(_value(each).numel() * _value(each).itemsize for each in operands)
        residencies = (tensor._segment.residency for tensor in self._traced.inputs.values())
        budget = max((each.store.budget for each in residencies if each), default=None)
        if budget is not None and len(operands) > 1 and is_known(needed > budget):
            raise torch.OutOfMemoryError(
                f"when compiled, {node.target} needs {needed} bytes of weights on the device at "
                f"once, but the budget is {budget} bytes. Raise the budget, or compile without it."
            )
        for operand in operands:
            with self._graph.inserting_before(node):
                node.replace_input_with(operand, self._copy(operand, like=node))

    def _copy(self, source: fx.Node, like: fx.Node) -> fx.Node:
        value = _value(source)
        clone = self._graph.call_function(aten.clone.default, (source,))
        with value.fake_mode:  # type: ignore[attr-defined]
            clone.meta["val"] = value.clone()
        [copy] = self._call_reader([clone], like)
        self._graph.erase_node(clone)
        return copy

    def _call_reader(self, results: list[fx.Node], like: fx.Node) -> list[fx.Node]:
        """Call an op that computes `results`, which are one node or the items of one."""
        last = results[0].all_input_nodes[0] if _is_item(results[0]) else results[0]
        inside = self._deferred_into(last)
        steps = [*inside, last, *filter(_is_item, results)]
        operands = [n for step in steps for n in step.all_input_nodes if n not in steps]
        operands = list(dict.fromkeys(operands))
        name = describe(last.target).name.replace("::", "_")
        if private.is_in_backward(like):  # or else the compiler could reuse a forward result
            name += "_in_backward"
        types = ["Tensor" if _is_tensor(each) else "SymInt" for each in operands]
        op = kernels.reader(
            name, _graph_of(operands, steps, results), types, len(results), _read_whole(steps)
        )
        call = self._graph.call_function(op, tuple(operands))
        values = tuple(map(_value, results))
        private.describe_node(call, values if len(values) > 1 else values[0], like, True)
        if len(results) == 1:
            return [call]
        items = [self._graph.call_function(operator.getitem, (call, i)) for i in range(len(values))]
        for item, value in zip(items, values, strict=True):
            private.describe_node(item, value, like, True)
        return items

    def _deferred_into(self, node: fx.Node) -> list[fx.Node]:
        found, pending = set(), [node]
        while pending:
            for each in pending.pop().all_input_nodes:
                if each in self._deferred and each.op != "placeholder" and each not in found:
                    found.add(each)
                    pending.append(each)
        return sorted(found, key=self._order.__getitem__)

    # Writing.

    def _read_before_writing(self, weight: fx.Node) -> None:
        """The graph reads one copy of the old values, so the write need not wait for its end."""
        users = sorted(weight.users, key=self._order.__getitem__)
        readers = [each for each in users if not _writes(each, weight) and each.op != "output"]
        copy = None
        if readers:
            with self._graph.inserting_before(readers[0]):
                copy = self._copy(weight, like=weight)
            private.never_run_again(copy)
            for each in readers:
                each.replace_input_with(weight, copy)
        for old in users:
            if old.target is aten.copy_.default and _writes(old, weight):
                values = old.args[1]
                is_late = private.is_in_backward(old) or values.op == "placeholder"  # type: ignore[union-attr]
                with self._graph.inserting_after(old if is_late else max([values, copy or values])):  # type: ignore[type-var, arg-type]
                    write = self._graph.call_function(kernels.write, (weight, values, copy))
                private.describe_node(write, None, like=old)
                old.replace_all_uses_with(weight)
                self._graph.erase_node(old)

    # Gradients.

    def _hand_over_gradients(self) -> None:
        """A backward graph returns all gradients at once, so each has to leave as it is made."""
        output = self._graph.output_node()
        results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        for position, weight in self._traced.gradient_of.items():
            grad, real = results[position], self._traced.inputs[weight]
            is_parameter = isinstance(real, torch.nn.Parameter) or not real.requires_grad  # inner
            if grad is None or not is_parameter or _value(grad).layout != torch.strided:
                continue
            if grad.target is _TABLE_BACKWARD and never_fits(real):
                op, operands = kernels.table_gradient, (weight, *grad.args)
            else:
                op, operands = kernels.gradient, (weight, grad)
            with self._graph.inserting_before(output if grad.op == "placeholder" else grad.next):
                results[position] = call = self._graph.call_function(op, operands)
            with _value(grad).fake_mode:  # type: ignore[attr-defined]
                value = op(*fx.map_arg(operands, _value))
            private.describe_node(call, value, like=grad)
            private.keep_in_backward(call)
            sequence: Any = type(output.args[0])
            output.args = (sequence(results),)
            if not grad.users:
                self._graph.erase_node(grad)
        # For a large table's sake this op was not decomposed, and Inductor has no kernel for it.
        for node in self._graph.find_nodes(op="call_function", target=_TABLE_BACKWARD):
            self._replace_by_reader(node)

    def _keep_gradients_in_order(self) -> None:
        """Or else Inductor might make many gradients before it hands over the first."""
        latest = None
        for node in self._graph.nodes:
            if not _is_ours(node) or not private.is_in_backward(node):
                continue
            if latest is not None and node.target is not kernels.write:
                node.args = (*node.args, latest)
                private.describe_node(node, node.meta["val"], like=node)
            if node.target in kernels.GRADIENTS:
                latest = node


def _graph_of(operands: list[fx.Node], steps: list[fx.Node], results: list[fx.Node]) -> fx.Graph:
    """With names of its own, so that all layers of one kind get the same code."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"operand{i}") for i, node in enumerate(operands)}
    for i, step in enumerate(steps):
        args, kwargs = fx.map_arg((step.args, step.kwargs), copies.__getitem__)
        copies[step] = graph.create_node("call_function", step.target, args, kwargs, f"step{i}")
    graph.output(copies[results[0]] if len(results) == 1 else tuple(copies[n] for n in results))
    _use_linear(graph)
    return graph


def _use_linear(graph: fx.Graph) -> None:
    """Nearly all readers are a transpose and a product, and as one call those take half as long."""
    for node in list(graph.nodes):
        if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
            *bias, rows, weight = node.args
            if len(weight.users) == 1 and (
                weight.target is aten.t.default
                or (weight.target is aten.permute.default and list(weight.args[1]) == [1, 0])
            ):
                node.target, node.args = F.linear, (rows, weight.args[0], *bias)
                graph.erase_node(weight)


def _read_whole(steps: list[fx.Node]) -> bool:
    """Whether a fast path suits the steps. The general one can fetch a part, and watch an op."""
    for step in steps:
        if _is_view(step) and _is_tensor(step):
            if not is_known(2 * _value(step).numel() >= _value(_base(step)).numel()):
                return False
        elif (op := _op(step)) and (op.name in _TAKE_PARTS or _is_foreign(op)):
            return False
    return True


def _can_run_inside(node: fx.Node) -> bool:
    op, value = _op(node), node.meta.get("val")
    if (
        op is None
        or private.mutates(node.target)
        or op.keeps_operands
        or private.has_unknown_size(node)
    ):
        return False
    if torch.Tag.nondeterministic_seeded in node.target.tags:  # type: ignore[union-attr]
        return False  # the compiler has to know, or it would merge two draws or repeat one
    results = [node] if isinstance(value, Tensor) else list(node.users)
    return (
        (isinstance(value, Tensor) or (bool(results) and all(map(_is_item, results))))
        and all(_is_tensor(each) for each in results if each.users)
        and all(
            isinstance(each.meta.get("val"), Tensor | torch.SymInt | int)
            for each in node.all_input_nodes
        )
    )


def _op(node: fx.Node) -> Op | None:
    return describe(node.target) if isinstance(node.target, OpOverload) else None


def _is_foreign(op: Op) -> bool:
    return op.is_foreign and not op.name.startswith("prims::")


def _is_ours(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "offloaded"


def _may_read_in_backward(node: fx.Node) -> bool:
    is_late = private.is_in_backward(node) or private.may_run_again(node)
    return is_late and node.target not in kernels.GRADIENTS


def _writes(node: fx.Node, target: fx.Node) -> bool:
    return _op(node) is not None and private.mutates(node.target) and node.args[0] is target


def _asks_for_size(node: fx.Node) -> bool:
    return (op := _op(node)) is not None and op.name.startswith("sym_")


def _is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def _is_view(node: fx.Node) -> bool:
    if _is_item(node):
        return _is_view(node.all_input_nodes[0])
    return (op := _op(node)) is not None and op.is_view


def _base(node: fx.Node) -> fx.Node:
    while _is_view(node):
        node = node.all_input_nodes[0]
    return node


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _tensors(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return list(filter(_is_tensor, nodes))


def _value(node: fx.Node) -> Tensor:
    return node.meta["val"]
