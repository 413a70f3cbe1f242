"""The machine for tensor subjects. It runs each step on plain torch, to know what can follow."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.case import Case, Eager, Rules
from tensorlaws._core.compare import Same
from tensorlaws._core.trial import Trial
from tensorlaws._explore.choices import Choices, Menu
from tensorlaws._explore.machine import Listing, Machine
from tensorlaws._explore.steering import Steering
from tensorlaws._explore.tensors import operands, ops, rounding
from tensorlaws._explore.tensors.arguments import Arguments, Invalid
from tensorlaws._explore.tensors.ops import Op, Sort
from tensorlaws._explore.tensors.settings import PROGRAM_NAMES, SETTINGS, Setting, inside
from tensorlaws._inputs import calls
from tensorlaws._inputs.operands import Shape, overlaps
from tensorlaws._kinds.tensor.builder import wrapping_of
from tensorlaws._kinds.tensor.laws.wrapping import round_trip
from tensorlaws._kinds.tensor.subject import TensorSubject
from tensorlaws._kinds.tensor.traits import traits_of
from tensorlaws._private.tensor import has_torch_dispatch

_CPU = torch.device("cpu")
_NAMES = {**PROGRAM_NAMES, "Same": Same}
# Whether these give a view, a copy or an error depends on the strides.
_DEPEND_ON_STRIDES = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "unflatten", "to"}
_NEED_STRIDES = {"view", "view_as", "as_strided"}
_NEED_VALUES = {"item", "tolist", "bool", "equal", "allclose", "repr", "cpu"}
_NOT_ON_AN_OP = {"deepcopy", "copy", "pickle", "save", "parameter", "iter", "data", "T", "mT", "mH"}
# What runs eagerly must not be refused in these settings.
_MUST_RUN = {"no_grad": "no_grad", "inference_mode": "inference_mode", "compile": "the compiler"}
_WITHOUT_GRAD = {"no_grad", "inference_mode", "checkpoint", "custom_function"}
_KEEP_STATE = {"clone", "detach", "deepcopy", "copy", "pickle", "save"}


@dataclass(frozen=True)
class Step:
    op: Op
    source: str  # with its yields
    eager: str  # the same without its settings
    writes: bool = False
    form: tuple[torch.dtype, Shape] | None = None  # of the variable that it took


@dataclass(frozen=True, eq=False)
class Program(Listing):
    operands: tuple[str, ...] = ()
    sorts: tuple[Sort, ...] = ()  # of each step
    modules: tuple[tuple[str, Any], ...] = ()  # those that the adapter's own calls use

    @property
    def parameters(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*self.operands, "subject")

    @property
    def names(self) -> Any:  # type: ignore[override]
        return _NAMES | dict(self.modules)


class Limits:
    """What the adapter says that programs may do with its subject."""

    def __init__(self, trial: Trial[TensorSubject]) -> None:
        self.adapter = adapter = trial.adapter
        self.device = _CPU if trial.lane.name == "meta" else trial.device
        self.traits = traits = traits_of(trial)
        self.shapes, self.dtype = adapter._fitting(trial.device)
        self.has_data = adapter.unwrap is not None
        self.is_lossy = traits.rounding > 0
        self.has_strides = "strides" not in adapter.waives
        self.backend = "aot_eager" if has_torch_dispatch(traits.kind) else "eager"
        self.absent = self._absent_settings(trial)
        self._accepted: dict[tuple[Shape, torch.dtype], bool] = {}
        weights = {ops.parse(Sort.SUMS, ops.PACKED): 1.0} if adapter.module else ops.weighted_ops()
        self.own_calls = {Op(calls.op_of(line), Sort.SUMS, line, None) for line in adapter.calls}
        weights |= dict.fromkeys(sorted(self.own_calls, key=lambda op: op.text), 2.0)
        self.menu = Menu(((op.name, op, w) for op, w in weights.items()), ops.words_for)

    def _absent_settings(self, trial: Trial[TensorSubject]) -> set[str]:
        absent = set()
        if self.adapter._has_context:  # modes belong to one thread, and the compiler has its own
            absent |= {"thread", "compile"}
        if not self.has_data or trial.lane.name == "meta":
            absent |= {"autocast", "compile"}
        if trial.lane.name == "sim" or self.adapter.module:
            absent.add("compile")
        return absent

    def accepts(self, shape: Shape, dtype: torch.dtype) -> bool:
        if (shape, dtype) not in self._accepted:
            fits = math.prod(shape) <= operands.MAX_ELEMENTS
            ones = torch.ones(shape if fits else (), dtype=dtype, device=self.device)
            self._accepted[shape, dtype] = fits and self.adapter._takes(ones)
        return self._accepted[shape, dtype]

    def proposed_shape(self, steering: Steering) -> Shape:
        for _ in range(6):
            own = steering.chance.choice(self.shapes)
            is_near = steering.random() < (0.5 if self.adapter.shapes else 0.05)
            shape = (
                operands.shape_near(steering, own) if is_near else operands.proposed_shape(steering)
            )
            if self.accepts(shape, self.dtype):
                return shape
        return own


class _PlainSubject:
    """What a step finds as ``subject`` while it is tried. None of the subject's code runs."""

    device = _CPU

    def wrap(self, tensor: Tensor) -> Tensor:
        return tensor

    wrap_variant = wrap

    def compile(self, function: Any, **options: Any) -> Any:
        return function

    def linear(self, weight: Tensor) -> Any:
        return functools.partial(torch.nn.functional.linear, weight=weight)


class Programs(Machine):
    """Any program of views, writes, copies and ops, in any settings, gives plain torch's values."""

    law = "explore.programs"
    usual_steps, most_steps = 1.4, 300
    doubt = staticmethod(rounding.doubt)  # type: ignore[assignment]

    def __init__(self, trial: Trial[TensorSubject], choices: Choices) -> None:
        super().__init__(trial, choices)
        if Limits not in trial.cache:
            trial.cache[Limits] = Limits(trial)
        self.limits: Limits = trial.cache[Limits]
        self.waives = trial.adapter.waives
        self.tensors: dict[str, Tensor] = {}
        self.inputs: dict[str, operands.Drawn] = {}
        self.wrapped: list[str] = []
        self.raw: list[str] = []
        self.held = ["x"]  # wrapped operands, with their views and copies
        self.tags = {"x": 1}  # of the variables that a step can take; from 256 up for operands
        self.tag = 0  # of the step that is being taken
        self.whole = {"x"}  # those that must have all the state of the class
        self.modes: set[str] = set()  # the names of all settings so far
        self.steps: list[Step] = []
        self.settings: list[Setting] = []
        self.opening: list[str] = []
        self.modules: dict[str, Any] = {}
        self.may_write = not ("in-place" in self.waives or trial.adapter.module)
        self._start(choices)

    def _start(self, choices: Choices) -> None:
        limits, adapter = self.limits, self.trial.adapter
        self.looks_at_all, self.looks_at_strides = choices.chance(0.2), choices.chance(0.3)
        self.trains = (
            choices.chance(0.12, "requires_grad", "grad")
            and "gradients" not in self.waives
            and not adapter.module
        )
        self.compares_flags = self.trains
        variants = len(adapter.variants)
        self.variant = choices.below(variants) if variants and choices.chance(0.3) else None
        self.form_at = len(choices.taken)
        dtype = choices.pick(operands.DTYPES) if choices.chance(0.55) else limits.dtype
        shape = operands.draw_shape(choices, limits.proposed_shape)
        forms = [(shape, dtype), (shape, limits.dtype), (limits.shapes[0], limits.dtype)]
        shape, dtype = next(form for form in forms if limits.accepts(*form))
        x = self._drawn(choices, shape, dtype)
        self._add("x", x)
        if not self._takes("x"):
            self._add("x", operands.Drawn(shape, dtype))
        if self.variant is not None and choices.chance(0.5):
            self.raw.append("x")
            self.opening.append("x = subject.wrap_variant(x)")
        else:
            self.wrapped.append("x")
        if self.trains and (dtype.is_floating_point or dtype.is_complex) and choices.chance(0.75):
            self.tensors["x"].requires_grad_()
            self.opening.append("x.requires_grad_()")
        if math.prod(shape) > max(20_000, *(4 * math.prod(own) for own in limits.shapes)):
            self.costly = "large"

    # Operands

    def _drawn(self, choices: Choices, shape: Shape, dtype: torch.dtype) -> operands.Drawn:
        limits = self.limits
        return operands.draw_operand(choices, shape, dtype, limits.has_strides, not limits.is_lossy)

    def _add(self, name: str, operand: operands.Drawn) -> str:
        self.inputs[name], self.tensors[name] = operand, operand.make(_CPU)
        return name

    def _takes(self, name: str) -> bool:
        tensor = self.tensors[name]
        if self.limits.device != _CPU:
            tensor = self.inputs[name].make(self.limits.device)
        return bool(self.trial.adapter._takes(tensor))

    def _add_another(self, choices: Choices, operand: operands.Drawn, share: float) -> str:
        name = self._add(f"t{len(self.inputs)}", operand)
        wanted = choices.chance(share) or not self.limits.has_data
        if wanted and not self.trial.adapter.module and self._takes(name):
            self.wrapped.append(name)
            self.held.append(name)
            self.tags[name] = 256 + self.tag
        return name

    def new_operand(self, choices: Choices, shape: Shape, dtype: torch.dtype) -> str:
        name = self._add_another(choices, self._drawn(choices, shape, dtype), 0.4)
        if self.trains and dtype.is_floating_point and choices.chance(0.5):
            self.tensors[name].requires_grad_()
            self.opening.append(f"{name}.requires_grad_()")
        return name

    def new_indices(self, choices: Choices, shape: Shape, values: tuple[int, ...]) -> str:
        operand = operands.Drawn(shape, torch.int64, pattern=values)
        return self._add_another(choices, operand, 0 if self.limits.is_lossy else 0.1)

    def wrapping(self, choices: Choices, like: Tensor) -> str:
        name = self._add(f"t{len(self.inputs)}", self._drawn(choices, (*like.shape,), like.dtype))
        if self.trial.adapter._has_context or not self._takes(name):
            raise Invalid
        self.raw.append(name)
        return f"subject.wrap{'' if self.variant is None else '_variant'}({name}.clone())"

    def backward(self, name: str) -> str:
        """Of half the squared norm, which needs no op of the subject's but ``detach``."""
        return f"torch.autograd.backward({name}, {name}.detach(), retain_graph=True)"

    # Steps

    def step(self, choices: Choices) -> bool:
        before = len(self.inputs), len(self.opening)
        try:
            self._step(choices)
        except (Invalid, RuntimeError):  # plain torch has no such result, or no such operand
            self._forget(list(self.inputs)[before[0] :])
            del self.opening[before[1] :]
            return False
        self.ops.append(self.steps[-1].op.name)
        return True

    def _forget(self, names: list[str]) -> None:
        for name in names:
            self.inputs.pop(name, None)
            self.tensors.pop(name, None)
            self.tags.pop(name, None)
        for listed in (self.wrapped, self.raw, self.held):
            listed[:] = [name for name in listed if name not in names]

    def _step(self, choices: Choices) -> None:
        op = choices.pick(self.limits.menu)
        if not self.trial.wants(op.name) or (op.name in _NEED_VALUES and not self.limits.has_data):
            raise Invalid
        self.tag, wanted = choices.below(256), choices.below(512, self._proposed_tag)
        # By a tag and not by its position, so that it stays the same if other steps are left out.
        named = (name for name in reversed(self.tags) if wanted and self.tags[name] == wanted)
        x = next(named, next(name for name in reversed(self.tags) if self.tags[name] < 256))
        arguments, form = (
            Arguments(self, choices, x),
            (self.tensors[x].dtype, (*self.tensors[x].shape,)),
        )
        code, written = self._code(op, choices, arguments)
        settings = self._settings(choices, op)
        self._demand_defined(op, code, written, arguments.used)
        is_statement = written is not None or (op.sort is Sort.GRADIENT and op.name != "parameter")
        result = None if is_statement else f"v{len(self.steps) + 1}"
        source = inside(settings, code, result, list(dict.fromkeys(arguments.used)))
        source = source.replace("subject_backend", repr(self.limits.backend))
        looks = self._looks(op, choices, x, result, self._try(source, result), written)
        if any(setting.name == "compile" for setting in settings):
            self.costly = "compile"
        self.settings = settings
        if op.sort in (Sort.VIEW, Sort.COPY) and _WITHOUT_GRAD & {each.name for each in settings}:
            # Whether such a view requires grad, or may be written to, is an accident of torch's.
            self.compares_flags, self.may_write = False, self.may_write and not self.trains
        self.modes.update(setting.name for setting in settings)
        source, eager = (
            "\n".join([call, *looks]) for call in (source, inside([], code, result, []))
        )
        self.steps.append(Step(op, source, eager, writes=written is not None, form=form))

    def _proposed_tag(self, steering: Steering) -> int:
        """Most often of a recent result. What a lossy subject has computed is of less interest."""
        results = [name for name, tag in self.tags.items() if tag < 256]
        pool = results if steering.random() < (0.15 if self.limits.is_lossy else 0.7) else self.held
        return self.tags[pool[-1 - steering.chance.choice((0, 0, 0, 0, 1, 2, -1)) % len(pool)]]

    def _code(self, op: Op, choices: Choices, arguments: Arguments) -> tuple[str, str | None]:
        """The call in one of its spellings, and the variable that it writes to."""
        x = arguments.x()
        written = x if op.sort in (Sort.WRITE, Sort.RESHAPE) else None
        if op in self.limits.own_calls:
            return self._own_call(op, choices, arguments)
        if op.arguments is None:
            return arguments.fill_in(op.text), written
        given, positional = [], op.positional
        for position, (keyword, kind, is_optional) in enumerate(op.arguments):
            if is_optional and not choices.chance(0.6, keyword):
                positional = min(positional, position)
            else:
                given.append((keyword, arguments[kind]))
        space, _, name = op.text.rpartition(".")
        can_be_method = space in ("torch", "x") and op.arguments[0][1] == "x"
        spelling = choices.among(("function",) * 8 + ("method",) * 7 + ("in place",) * 4 + ("out",))
        if spelling == "in place" and op.sort is not Sort.VIEW and hasattr(Tensor, f"{name}_"):
            name, written = (f"{name}_", x) if can_be_method else (name, written)
        elif spelling == "out" and op.sort is Sort.ELEMENTWISE and space == "torch":
            written = arguments.like()
            given.append(("out", written))
        is_method = can_be_method and hasattr(Tensor, name) and given[-1][0] != "out"
        is_method = is_method and (space == "x" or spelling != "function")
        if choices.chance(0.3):
            positional = max(is_method, choices.below(positional + 1))
        parts = [v if n < positional else f"{keyword}={v}" for n, (keyword, v) in enumerate(given)]
        function = f"{x}.{name}" if is_method else op.text
        return f"{function}({', '.join(parts[is_method:])})", written

    def _own_call(self, op: Op, choices: Choices, arguments: Arguments) -> tuple[str, str | None]:
        x = self.tensors[arguments.x()]
        call = calls.build(op.text, tuple(x.shape), x.dtype)
        if set(call.writes) - {"x"}:
            raise Invalid
        aliases = {"x": arguments.x()}
        given: dict[str, Any] = {**call.inputs}
        for name, form in given.items():
            if name != "x" and form.pattern:
                aliases[name] = self.new_indices(choices, form.shape, form.pattern)
            elif name != "x":
                aliases[name] = self.new_operand(choices, form.shape, form.dtype)
        arguments.used = list(aliases.values())
        self.modules |= call.names
        return replace(call, aliases=aliases).written_out, aliases["x"] if call.writes else None

    def _settings(self, choices: Choices, op: Op) -> list[Setting]:
        """Often those of the step before, so that a history stays inside them."""
        # It is always read, so that a row means the same once the step before it is left out.
        if choices.chance(0.5 if self.settings else 0) and self.settings:
            settings = self.settings
        else:
            count = choices.below(4, _proposed_depth)
            settings = list(
                {
                    each.name: each for each in (choices.pick(SETTINGS) for _ in range(count))
                }.values()
            )
        settings = [setting for setting in settings if setting.name not in self.limits.absent]
        names = [setting.name for setting in settings]
        if "compile" in names:
            # The compiler cannot follow these, so it would only run them eagerly, and slowly.
            inner = set(names[names.index("compile") :])
            is_traced = op.name not in _NEED_VALUES | _NOT_ON_AN_OP and "thread" not in inner
            if not is_traced or op.sort in (Sort.GRADIENT, Sort.RESHAPE):
                raise Invalid
        return settings

    def _demand_defined(self, op: Op, code: str, written: str | None, used: list[str]) -> None:
        """Raise unless plain torch defines the result, and the subject promises it."""
        x = self.tensors[used[0]]
        if op.sort is (Sort.RESHAPE if self.trains else Sort.GRADIENT):
            raise Invalid
        if "subject.device" in code and self.trial.adapter.lift and not self.limits.has_data:
            raise Invalid  # its tensors name another device than the lane's
        if not self.limits.has_strides and (op.name in _NEED_STRIDES or "memory_format" in code):
            is_fresh = used[0] in self.inputs and x.is_contiguous() and op.name != "as_strided"
            if not is_fresh or "channels_last" in code:
                raise Invalid
        if written is None:
            return
        target = self.tensors[written]
        sharing = [
            name for name, t in self.tensors.items() if name != written and _share(t, target)
        ]
        reads_itself = used.count(written) > 1 and op.sort is not Sort.ELEMENTWISE
        if not self.may_write or overlaps(target) or reads_itself or set(sharing) & set(used):
            raise Invalid
        if sharing and "aliasing" in self.waives:
            raise Invalid

    def _try(self, source: str, result: str | None) -> Any:
        names = {**_NAMES, **self.modules, **self.tensors, "subject": _PlainSubject()}
        shapes = [t.shape for t in self.tensors.values()] if "out=" in source else None
        try:
            exec(source, names)
        except Exception as error:  # plain torch rejects the step
            raise Invalid from error
        if shapes and shapes != [t.shape for t in self.tensors.values()]:
            self.may_write = False  # plain torch resized ``out``, which it has deprecated
            raise Invalid
        return names.get(result or "")

    def _looks(
        self, op: Op, choices: Choices, x: str, result: str | None, value: Any, written: str | None
    ) -> list[str]:
        """The statements that show what a step did. Its result becomes a variable."""
        if result is None:
            return [f"yield {written or (self._gradients() if op.name == 'backward' else x)}"]
        lines = [f"yield {result}"]
        if isinstance(value, tuple | list) and value and isinstance(value[0], Tensor):
            part = choices.below(len(value))
            lines.append(f"{result} = {result}[{part}]")
            value = value[part]
        if not isinstance(value, Tensor):
            return lines
        if value.numel() > operands.MAX_ELEMENTS or value.dtype == torch.complex32:
            raise Invalid
        self.tensors[result], self.tags[result] = value, self.tag
        if op.name == "wrap" or (x in self.held and op.sort in (Sort.VIEW, Sort.COPY)):
            self.held.append(result)
        if not self.limits.has_strides and op.name in _DEPEND_ON_STRIDES and x not in self.inputs:
            self.may_write = False
        return lines + self._looks_at_state(op, x, result)

    def _looks_at_state(self, op: Op, x: str, result: str) -> list[str]:
        """A copy has the state of its source, whatever has happened to that."""
        if not (self.trial.adapter.state and x in self.whole and "class" not in self.waives):
            return []
        if op.name not in _KEEP_STATE:
            return []
        self.whole.add(result)
        return [f"yield Same(subject.state({result}), subject.state({x}))"]

    def _gradients(self) -> str:
        leaves = [name for name, t in self.tensors.items() if t.requires_grad and _is_leaf(t)]
        return f"[{', '.join(f'{name}.grad' for name in leaves)}]"

    # The case

    def case(self) -> Case:
        if not self.steps:
            return self._wrapping_alone()
        steps = [*self.steps, *self._last_backward()]
        writes = any(step.writes for step in steps)
        seen = [name for name in self.tensors if name == "x" or name not in self.raw]
        closing = [f"yield {name}" for name in (seen if writes or self.looks_at_all else ["x"])]
        sources, sorts = zip(*((step.source, step.op.sort) for step in steps), strict=True)
        program = Program(
            (*self.opening,), sources, (*closing,), (*self.inputs,), sorts, (*self.modules.items(),)
        )
        only_views = all(step.op.sort is Sort.VIEW for step in steps)
        strides = self.looks_at_strides and only_views and self.limits.has_strides
        strides = strides and "aliasing" not in self.waives
        case = Case(
            self.inputs,
            tuple(self.wrapped),
            steps[-1].op.name,
            program,
            {} if self.variant is None else {"variant": self.variant},
            Rules(strides=strides, flags=self.compares_flags),
            tuple(self.raw),
            ops=(*self.ops, *(op.removesuffix("_") for op in self.ops)),
            cause=steps[-1].op.name,
            simpler=lambda: [
                wrapping_of({"x": self.inputs[n]}, ("x",), Rules(strides=strides))
                for n in self.wrapped
            ],
        )
        if len(self.modes) == 1 and (mode := _MUST_RUN.get(*self.modes)) and not self.trains:
            eager = replace(program, steps=tuple(step.eager for step in steps))
            case.eager = Eager(lambda: replace(case, program=eager, eager=None), mode)
        return case

    def short_cuts(self, rows: list[list[int]]) -> Iterator[list[list[int]]]:
        """Start from a new tensor that is like the one that a later step takes."""
        for position in reversed(range(1, len(self.steps))):
            dtype, shape = self.steps[position].form or (None, ())
            if dtype in operands.DTYPES.items and len(shape) <= operands.MAX_RANK:
                form = [1, operands.DTYPES.items.index(dtype), *operands.as_choices(shape)]
                normal_values = 1
                yield [[*rows[0][: self.form_at], *form, normal_values], *rows[position + 1 :]]

    def _last_backward(self) -> list[Step]:
        results = [n for n, t in self.tensors.items() if t.requires_grad and not _is_leaf(t)]
        if not results or self.ops[-1] == "backward":
            return []
        source = self.backward(results[-1])
        try:
            self._try(source, None)
        except Invalid:
            return []
        op = Op(self.ops[-1], Sort.GRADIENT, source, None)
        source += f"\nyield {self._gradients()}"
        return [Step(op, source, eager=source)]

    def _wrapping_alone(self) -> Case:
        """The other cases give plain torch what ``wrap`` made, so only this one can fault that."""
        x, limits = self.inputs["x"], self.limits
        # The bound is for typical values at the subject's own shapes. Others can lose more.
        is_typical = x.values == "normal" and not x.pattern and math.prod(x.shape) >= 64
        is_judged = is_typical if limits.is_lossy else bool(self.tensors["x"].isfinite().all())
        if limits.has_data and self.trial.lane.name != "meta" and is_judged and not x.pattern:
            inputs = {"x": x, "bound": self.trial.adapter._round_trip_bound * (1 + limits.is_lossy)}
            rules = Rules(oracle=False, inheritable=False)
            return Case(inputs, (), "wrap", round_trip, rules=rules, raw=("x",), cause="wrap")
        return Case({"x": x}, ("x",), "wrap", Program((), (), ("yield x",), ("x",)), cause="wrap")


def _proposed_depth(steering: Steering) -> int:
    """How many settings meet in a step."""
    has_any = steering.happens(0.3, SETTINGS.all_words)
    return steering.chance.choice((1, 1, 1, 2, 2, 2, 3)) if has_any else 0


def _is_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view whose base has changed in a way that autograd forbids
        return False


def _share(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()
