"""The law on the order of calls to a recorder."""

from collections.abc import Iterator
from dataclasses import dataclass

from hypothesis import strategies as st

from tensorlaws._core.case import NAMES, Case, Fragment
from tensorlaws._core.compare import Same
from tensorlaws._kinds.recorder.cases import VALUES, making, simplest
from tensorlaws._kinds.recorder.inputs import GRID, X
from tensorlaws._kinds.recorder.side import RecorderTrial
from tensorlaws._laws import law

Call = tuple[str, str, str]  # the recorder's variable, the method, and the source of its argument
_INPUTS = (X, f"{{'a': {GRID}}}", "None", "()", "0")  # those that are falsy must count as data too


@dataclass(frozen=True)
class Calls(Fragment):
    """Calls on recorders, each followed by what must then be so."""

    calls: tuple[Call, ...]

    names = {**NAMES, "Same": Same}  # noqa: RUF012
    parameters, is_expression = ("subject",), False

    @property
    def source(self) -> str:
        held: dict[str, str | None] = dict.fromkeys(sorted({on for on, *_ in self.calls}))
        lines = [f"{on} = {making('all')}" for on in held]
        for on, method, argument in self.calls:
            if method != "get":
                lines.append(f"{on}.{method}({argument})")
                held[on] = argument or None
            elif held[on] is None:
                lines += ["with subject.raises(RuntimeError):", f"    {on}.get()"]
            else:
                lines += [f"replay = {on}.get()", f"yield Same(replay, {held[on]})"]
            lines += [f"yield Same(bool({v}.has_data()), {held[v] is not None})" for v in held]
        return "\n".join(lines)


@law("recorder.put_get_clear", lanes=("cpu",), kind="recorder")
def put_get_clear(trial: RecorderTrial) -> Iterator[Case]:
    """`get` gives the last `put` until `clear`, then raises RuntimeError, and `has_data` agrees."""

    def case(op: str, *calls: Call) -> Case:
        cause = "put, get, clear and has_data disagree"
        # With a put at the end, a recorder cannot pass by refusing every call.
        program = Calls((*calls, ("a", "put", X)))
        return Case(
            {}, (), op, program, rules=VALUES, cause=cause, simpler=lambda: [simplest(trial)]
        )

    puts = st.sampled_from([("put", source) for source in _INPUTS])
    calls = st.tuples(st.sampled_from("ab"), st.sampled_from([("get", ""), ("clear", "")]) | puts)
    sequences = st.lists(calls.map(lambda pair: (pair[0], *pair[1])), min_size=1, max_size=12)

    get, clear = ("a", "get", ""), ("a", "clear", "")
    yield case("once", get)
    for source in _INPUTS:
        yield case("once", ("a", "put", source), get, get, clear, get)
    yield from trial.drawn(sequences.map(lambda drawn: case("drawn", *drawn)), 60)
