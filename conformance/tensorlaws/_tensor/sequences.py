"""Programs of several steps, each a line of the catalog applied to an earlier result."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from tensorlaws._tensor import catalog
from tensorlaws._tensor.calls import NAME, build
from tensorlaws._tensor.kit import REJECTED, Kit, result_of
from tensorlaws._tensor.layouts import Shape
from tensorlaws._tensor.program import Program

_WRITES = set(catalog.WRITES)
_VIEWS = set(catalog.VIEWS)
# A rounding error in an earlier step can move these by a whole unit, or without bound.
_ABRUPT = {
    *("sign", "floor", "round", "remainder", "floor_divide", "div", "addcdiv", "reciprocal"),
    *("eq", "ne", "lt", "le", "gt", "ge", "equal", "argmax", "argmin", "max", "min", "sort"),
    *("sqrt", "rsqrt", "pow", "prod", "exp", "sin"),
}


@dataclass(frozen=True)
class Sequence:
    kit: Kit = field(repr=False)
    tensors: dict[str, Shape]  # the variables that a next step can take
    inputs: dict[str, str]
    wrap: tuple[str, ...] = ("x",)
    lines: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    promises: tuple[str, ...] = ()
    has_views: bool = False
    cause: str | None = None
    last: Program | None = None  # the last step alone

    @classmethod
    def of(cls, kit: Kit, shape: Shape, source: str | None = None) -> "Sequence":
        return cls(kit, {"x": shape}, {"x": source or kit.dense(shape)})

    @property
    def newest(self) -> str:
        return next(reversed(self.tensors))

    def then(self, line: str, target: str) -> "Sequence | None":
        """With one more step, or None if plain torch rejects it at the target's shape."""
        kit, number = self.kit, len(self.ops) + 1
        call = build(line, self.tensors[target], kit.dtype)
        result = result_of(call)
        if result is REJECTED or (self.ops and call.op in _ABRUPT):
            return None
        names = {name: target if name == "x" else f"{name}{number}" for name in call.inputs}
        text = NAME.sub(lambda name: names[name[0]], call.text)
        inputs = {names[name]: str(source) for name, source in call.inputs.items() if name != "x"}
        # The operands that the call needs wrapped when it stands alone.
        wrap = [names[name] for name in kit.working_wrap(call) or () if name != "x"]
        tensors, promises = dict(self.tensors), set(self.promises)
        cause = f"{call.op} in a sequence"
        if line in _WRITES:
            if self.ops:  # the layout laws give these faults the same names
                cause = "aliasing" if self.has_views else f"{self.ops[-1]}, then a write"
            lines = [text, f"yield {target}"]
            promises |= {"in-place", "aliasing"} if self.has_views else {"in-place"}
        else:
            if isinstance(result, tuple) and line in _VIEWS:
                text, result = f"{text}[{len(result) - 1}]", result[-1]
            lines = [f"v{number} = {text}", f"yield v{number}"]
            if isinstance(result, Tensor) and result.dtype == kit.dtype:
                tensors[f"v{number}"] = tuple(result.shape)
        if self.ops and call.op in ("view", "view_as"):
            promises.add("strides")
        return replace(
            self,
            tensors=tensors,
            inputs={**self.inputs, **inputs},
            wrap=(*self.wrap, *wrap),
            lines=(*self.lines, *lines),
            ops=(*self.ops, call.op),
            promises=tuple(sorted(promises)),
            has_views=self.has_views or line in _VIEWS,
            cause=cause,
            last=kit.basic(call, kit.working_wrap(call) or kit.positions(call)[-1])
            if kit.accepts(call.inputs["x"])
            else None,
        )

    def program(self, op: str | None) -> Program:
        """It yields each result, and then every tensor again, to see what later steps did to it."""
        body = "\n".join([*self.lines, *(f"yield {name}" for name in self.tensors)])
        return Program(
            body,
            self.inputs,
            self.wrap,
            op,
            promises=self.promises,
            cause=self.cause,
            ops=self.ops,
            basis=self.last,
        )
