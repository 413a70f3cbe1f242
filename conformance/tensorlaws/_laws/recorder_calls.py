"""The law on the order of calls to a recorder."""

from collections.abc import Iterator
from typing import Any

from hypothesis import strategies as st

from tensorlaws._core.findings import Wrong
from tensorlaws._law import Cases, Trial, law
from tensorlaws._recorder.cases import GRID, X
from tensorlaws._recorder.notes import FORM, Note, difference, notes
from tensorlaws._recorder.recording import Inputs
from tensorlaws._subjects.recorder import RecorderSubject

Call = tuple[str, str, str]  # the recorder's variable, the method, and its argument's source

# Inputs that are falsy must still count as data.
_PUTS = [("put", source) for source in (X, f"{{'a': {GRID}}}", "None", "()", "0")]


def _sequences(trial: Trial[RecorderSubject]) -> Iterator[Cases]:
    endings = [("a", "get", ""), ("a", "get", ""), ("a", "clear", ""), ("a", "get", "")]
    yield Cases("once", [[("a", "get", "")], *([("a", *put), *endings] for put in _PUTS)])
    methods = st.sampled_from([("get", ""), ("clear", "")]) | st.sampled_from(_PUTS)
    calls = st.builds(lambda on, method: (on, *method), st.sampled_from("ab"), methods)
    yield Cases("drawn", st.lists(calls, min_size=1, max_size=12), examples=50)


@law("recorder.put_get_clear", RecorderSubject, _sequences, lanes=("cpu",))
def put_get_clear(trial: Trial[RecorderSubject], calls: list[Call]) -> None:
    """`get` gives the last `put` until `clear`, then raises RuntimeError, and `has_data` agrees."""
    recorders = {variable: trial.subject._make("all") for variable in "ab"}
    recorded: dict[str, list[Note]] = {}
    lines = []
    for variable, method, source in calls:
        lines.append(f"{variable}.{method}({source})")
        story, recorder = "; ".join(lines), recorders[variable]
        try:
            if method == "put":
                inputs = Inputs(source).build(trial.device)
                recorded[variable] = notes(inputs)
                recorder.put(inputs)
            elif method == "clear":
                recorded.pop(variable, None)
                recorder.clear()
            elif problem := _problem_of_get(recorder, recorded.get(variable)):
                raise Wrong(f"{story}: {problem}", "get is not the last put")
            answers = {name: bool(each.has_data()) for name, each in recorders.items()}
        except Wrong:
            raise
        except Exception as error:
            raise trial.subject._judge_error(error, story) from error
        for name, answer in answers.items():
            if answer != (name in recorded):
                problem = f"{name}.has_data() is {answer}; it should be {not answer}"
                raise Wrong(f"after {story}: {problem}", "has_data is wrong")


def _problem_of_get(recorder: Any, right: list[Note] | None) -> str | None:
    if right is not None:
        found = difference(notes(recorder.get()), right, (*FORM, "values"))
        return found.tell("get()") if found else None
    try:
        return f"get() gives {recorder.get()!r}; it should raise RuntimeError"
    except RuntimeError:
        return None
