"""What tensor laws build their cases from: the calls that fit a subject, and the operands to wrap.

Only the adapter and the definition of its class are consulted here. None of the subject's ops runs.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from tensorlaws._core.case import Case, Evaluated, Group, Program, Rules, Value
from tensorlaws._core.findings import NotExercised
from tensorlaws._core.trial import Trial
from tensorlaws._inputs import catalog, drawn_tensors
from tensorlaws._inputs.calls import Call, build, by_op, plain_result
from tensorlaws._inputs.operands import LAZY_BITS, Device, Operand, Shape
from tensorlaws._kinds.tensor import opinfo
from tensorlaws._kinds.tensor.overrides import overridden_ops
from tensorlaws._kinds.tensor.subject import TensorSubject
from tensorlaws._kinds.tensor.traits import traits_of

Op = Callable[..., Any]  # a Call, as a program gets it
Yields = Iterator[Any]

_CPU = torch.device("cpu")
_CASTS = {"bool", "byte", "char", "short", "int", "long", "half", "bfloat16", "float", "double"}
_CASTS |= {"chalf", "cfloat", "cdouble"}
_MAX_ALONE = 4  # operands of one call that are wrapped alone in the quick profile


def has_data(subject: TensorSubject) -> bool:
    return subject.unwrap is not None


def has_no_data(subject: TensorSubject) -> bool:
    return subject.unwrap is None


def call_alone(call: Op) -> Yields:
    yield call()


def write_alone(call: Op, written: list[Tensor]) -> Yields:
    call()
    yield written


def write_to_x(call: Op, x: Tensor) -> Yields:
    call()
    yield x


def wrap_alone(operands: list[Tensor]) -> Yields:
    yield operands


def bit_counts(call: Op) -> Yields:
    y = call()
    yield y
    yield y * 1
    yield y.resolve_conj().resolve_neg()
    yield y.clone()


def wrapping_of(
    operands: Mapping[str, Any], wrap: tuple[str, ...], rules: Rules | None = None
) -> Case:
    """The operands, with no op at all."""
    inputs = {**operands, "operands": Group(wrap)}
    raw = ("device",) if "device" in inputs else ()
    return Case(inputs, wrap, program=wrap_alone, rules=rules or Rules(), raw=raw, cause="wrap")


def nothing_fits() -> None:
    raise NotExercised("no sample fits the subject")


class CaseBuilder:
    def __init__(self, trial: Trial[TensorSubject]) -> None:
        self.trial = trial
        self.adapter = subject = trial.adapter
        self.shapes, self.dtype = subject._fitting(trial.device)
        self.shape = self.shapes[0]
        self.x = Operand(self.shape, self.dtype)
        # The catalog's lists, with the subject's own calls.
        own = {line: build(line, self.shape, self.dtype).writes for line in subject.calls}
        self.computing = [*catalog.COMPUTING, *(line for line in own if not own[line])]
        self.writes = [*catalog.WRITES, *(line for line in own if own[line])]
        self.pure = [*self.computing, *catalog.COPIES, *catalog.VIEWS]
        self.everything = [*self.pure, *self.writes]

    def operand(self, shape: Shape) -> Operand:
        return Operand(shape, self.dtype)

    def accepts(self, value: Value) -> bool:
        if isinstance(value, Device):
            return False
        known = self.trial.cache.setdefault("accepted", {})
        if value.identity not in known:
            torch.default_generator.manual_seed(self.trial.torch_seed)
            tensor = value.make(_CPU if isinstance(value, opinfo.Sample) else self.trial.device)
            known[value.identity] = tensor.layout == torch.strided and self.adapter._takes(tensor)
        return bool(known[value.identity])

    # Calls

    def wanted(self, lines: Iterable[str]) -> dict[str, list[str]]:
        """The lines of each op that is asked for."""
        return {op: own for op, own in by_op(list(lines)).items() if self.trial.wants(op)}

    def at_each_shape(
        self, lines: Iterable[str], dtype: torch.dtype | None = None
    ) -> Iterator[Call]:
        """Lines of the catalog, at each of the subject's shapes that plain torch allows."""
        for line in itertools.chain(*self.wanted(lines).values()):
            yield from self.fitting(line, self.shapes, dtype)

    def each(self, lines: Iterable[str], dtype: torch.dtype | None = None) -> Iterator[Call]:
        """As ``at_each_shape``, but the quick profile takes one shape for each line."""
        for line in itertools.chain(*self.wanted(lines).values()):
            calls = self.fitting(line, self.shapes, dtype)
            yield from itertools.islice(calls, 1 if self.trial.is_quick else None)

    def fitting(
        self, line: str, shapes: Sequence[Shape], dtype: torch.dtype | None = None
    ) -> Iterator[Call]:
        for shape in shapes:
            call = build(line, shape, dtype or self.dtype)
            if plain_result(call) is not None:
                yield call

    def opinfo_ops(self) -> dict[str, list[Any]]:
        """OpInfo's entries for each op that is asked for."""
        return {op: own for op, own in opinfo.entries().items() if self.trial.wants(op)}

    def sampled(self, entry: Any, count: int | None = 1) -> Iterator[Call]:
        """OpInfo's samples, in the subject's dtype if the op takes that. ``full`` takes all."""
        dtype = self._dtype_for(entry)
        calls = opinfo.samples(self.trial, entry, dtype) if dtype else iter(())
        return itertools.islice(calls, count if self.trial.is_quick else None)

    def extra_samples(self, entry: Any) -> Iterator[Call]:
        """Every sample of an op that the class overrides, since its bugs are likeliest there."""
        overridden = overridden_ops(traits_of(self.trial).kind)
        names = {entry.name.removeprefix("nn.functional."), *(a.name for a in entry.aliases)}
        if self.trial.is_quick and names & overridden and (dtype := self._dtype_for(entry)):
            calls = opinfo.samples(self.trial, entry, dtype, first=None)
            yield from (replace(call, is_extra=True) for call in calls)

    def _dtype_for(self, entry: Any) -> torch.dtype | None:
        dtypes = opinfo.dtypes_of(self.trial, entry)
        return self.dtype if self.dtype in dtypes else min(dtypes, key=str, default=None)

    def each_and_sampled(
        self, lines: Iterable[str], where: Callable[[Any], bool] = lambda entry: True
    ) -> Iterator[Call]:
        """The lines, a sample of each OpInfo entry that they do not cover, and the extra ones."""
        yield from self.each(lines)
        yield from self.samples_beside(lines, where)

    def samples_beside(
        self, lines: Iterable[str], where: Callable[[Any], bool] = lambda entry: True
    ) -> Iterator[Call]:
        covered = by_op(list(lines))
        for op, entries in self.opinfo_ops().items():
            for entry in filter(where, entries):
                if op not in covered:
                    yield from self.sampled(entry)
                yield from self.extra_samples(entry)

    # Strategies

    def operands_in_any_layout(self) -> st.SearchStrategy[Operand]:
        """At one of the subject's shapes, or at any other that it accepts."""

        def laid_out(shape: Shape) -> st.SearchStrategy[Operand]:
            dense = self.operand(shape if self.accepts(self.operand(shape)) else self.shape)
            layouts = drawn_tensors.layouts(dense.shape)
            return layouts.map(lambda each: dense.laid_out(each, drawn_tensors.remark_on(each)))

        return drawn_tensors.shapes_near(tuple(self.shapes)).flatmap(laid_out)

    def models(self) -> st.SearchStrategy[Evaluated]:
        """One to three linear layers whose weights are the subject, with activations between."""
        shape = next((shape for shape in self.shapes if len(shape) == 2), None)
        if shape is None or not self.dtype.is_floating_point:
            return st.nothing()
        weights = [self.operand(shape), self.operand(shape[::-1]), self.operand(shape)]

        def model(activations: list[str]) -> Evaluated:
            operands = {f"w{n}": weights[n] for n in range(len(activations) + 1)}
            layers = ["subject.linear(w0)"]
            for n, activation in enumerate(activations, 1):
                layers += [f"torch.nn.{activation}()", f"subject.linear(w{n})"]
            source = f"torch.nn.Sequential({', '.join(layers)})"
            return Evaluated(source, (*operands, "subject"), operands)

        activations = st.sampled_from(["Identity", "Tanh", "SiLU", "GELU"])
        return st.lists(activations, max_size=2 if self.accepts(weights[1]) else 0).map(model)

    # The operands to wrap

    def positions(self, call: Call) -> list[tuple[str, ...]]:
        """All operands that the subject accepts, and then each of them alone.

        Nothing can be written to a plain tensor from a subject without data, so that gets all.
        """
        names = [name for name, value in call.operands.items() if self.accepts(value)]
        if not names:
            return []
        alone = self.adapter.unwrap is not None and len(names) > 1
        singles = names[: _MAX_ALONE if self.trial.is_quick else None] if alone else []
        return [tuple(names), *((name,) for name in singles)]

    def main_positions(self, call: Call) -> list[tuple[str, ...]]:
        """All operands, and the first alone: for laws that vary something else."""
        return self.positions(call)[:2]

    def as_weight(self, call: Call) -> tuple[str, ...]:
        """The first operand alone, as a weight is among plain activations, if that is possible."""
        return (self.main_positions(call) or [()])[-1]

    # Cases

    def case(self, call: Call, wrap: tuple[str, ...], **fields: Any) -> Case:
        """A case whose program gets ``call``, its operands by name and as a list, and ``inputs``.

        By default, a fault is put down to the call alone if that fails too.
        """
        inputs = {**call.operands, "call": call, **fields.pop("inputs", {})}
        if not call.values:
            fields["rules"] = replace(fields.get("rules", Rules()), values=False)
        fields["promises"] = (*call.promises, *fields.get("promises", ()))
        fields.setdefault("op", call.op)
        fields.setdefault("simpler", lambda: [self.alone(call, wrap)])
        if "device" in call.inputs:
            fields["raw"] = (*fields.get("raw", ()), "device")
        return Case(inputs, wrap, is_extra=call.is_extra, **fields)

    def unless_refused(self, call: Call, wrap: tuple[str, ...], **fields: Any) -> Case:
        """As ``case``, for a program in which the call is refused if it is refused alone."""
        return self.case(call, wrap, first_call=lambda: self.alone(call, wrap), **fields)

    def alone(self, call: Call, wrap: tuple[str, ...], **fields: Any) -> Case:
        """The call itself: its result, or what it writes."""
        program: Program = call_alone
        if call.writes == ("x",) and not call.aliases:
            program = write_to_x
        elif call.writes:
            written = Group(call.aliases.get(name, name) for name in call.writes)
            program, fields["inputs"] = write_alone, {"written": written}
        fields.setdefault("cause", f"{call.op} in place" if call.writes else _cause_of(call.op))
        fields.setdefault("simpler", lambda: [wrapping_of(call.operands, wrap)])
        return self.case(call, wrap, program=program, **fields)

    def varied(self, call: Call, usual: Call, wrap: tuple[str, ...], **fields: Any) -> Case:
        """A call alone that differs from a usual one, which explains its fault if it fails too."""
        usual_wrap = tuple(
            name for name in wrap if self.accepts(usual.operands.get(name, Device()))
        )

        def simpler() -> Iterator[Case]:
            if usual_wrap:
                yield self.alone(usual, usual_wrap)
            yield wrapping_of(call.operands, wrap, fields.get("rules"))
            for x in (call.operands[name] for name in wrap):
                if isinstance(x, Operand) and x.layout.is_lazy:
                    yield self.using_lazy_bit(Call(call.op, "x", None, {"x": x}))

        return self.alone(call, wrap, simpler=simpler, **fields)

    def using_lazy_bit(self, call: Call) -> Case:
        """The simplest uses of the call's result, which is lazily conjugated or negated."""
        return self.case(call, ("x",), program=bit_counts, simpler=None, cause=LAZY_BITS)

    def of_x(self, program: Program | None, op: str | None = None, **fields: Any) -> Case:
        """A case whose program gets a wrapped ``x`` of the subject's own shape."""
        inputs = {"x": self.x, **fields.pop("inputs", {})}
        wrap = fields.pop("wrap", ("x",))
        if "x" in wrap:
            fields.setdefault("simpler", lambda: [wrapping_of({"x": inputs["x"]}, ("x",))])
        return Case(inputs, wrap, op, program, **fields)


def _cause_of(op: str) -> str:
    """Ops that are thin layers over the same code stand and fall together."""
    if op in _CASTS:
        return "casts"
    if op.startswith("resize"):
        return "reshape"
    return "torch.masked" if op.startswith("masked.") else op
