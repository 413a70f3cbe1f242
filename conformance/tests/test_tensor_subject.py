"""Each option of the adapter changes the verdicts as documented."""

import pytest
import torch

from tensorlaws import TensorSubject
from tensorlaws._core.errors import UsageError
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor


class Patchy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        errors = {
            "sin": NotImplementedError(),
            "exp": AssertionError("only supports 2-D input"),
            "tanh": KeyError("tanh"),
        }
        if func.__name__ in errors:
            raise errors[func.__name__]
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 1.01 if func.__name__ == "sigmoid" else result


def adapt(name, **options):
    adapter = {
        "wrap": lambda t: t.as_subclass(Patchy),
        "unwrap": lambda t: t.as_subclass(torch.Tensor),
    }
    return TensorSubject(name=name, **{**adapter, **options})


SUBJECTS = [
    adapt("bare"),
    adapt("requiring", requires=["sin"]),
    adapt("refusing", refusals=[KeyError]),
    adapt("tolerant", tolerance={"sigmoid": 0.02}),
    adapt("admitting", known={"dispatch.own_shapes[tanh]": "reported"}),
    adapt("admitting_elsewhere", known={"dispatch.own_shapes[tanh]@cuda": "reported"}),
    adapt("waiving", waives={"in-place": "it is immutable"}),
    adapt("lossy", wrap=lambda t: (t * 8).round().div(8).as_subclass(Patchy)),
    adapt("careless", accepts=lambda t: t.shape[1] > 1),
]


def run(name, op, law="dispatch.own_shapes"):
    [result] = supervisor.run(Job(f"{__file__}:{name}", name, law, "cpu", ops=(op,) if op else ()))
    return result.verdict, result.fails


@pytest.mark.parametrize(
    ("name", "op", "verdict", "fails"),
    [
        ("bare", "sin", "unsupported", False),
        ("bare", "exp", "unsupported", False),
        ("bare", "tanh", "crash", True),
        ("bare", "sigmoid", "wrong", True),
        ("requiring", "sin", "unsupported", True),
        ("refusing", "tanh", "unsupported", False),
        ("tolerant", "sigmoid", "pass", False),
        ("admitting", "tanh", "known", False),
        ("admitting_elsewhere", "tanh", "crash", True),
        ("lossy", "matmul", "pass", False),
    ],
)
def test_verdict(name, op, verdict, fails):
    assert run(name, op) == (verdict, fails)


def test_a_waived_promise_is_unsupported():
    assert run("waiving", None, "dispatch.in_place") == ("unsupported", False)


def test_an_accepts_that_raises_is_the_adapters_fault():
    with pytest.raises(UsageError, match=r"accepts must answer for any tensor.*IndexError"):
        run("careless", "sin")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrap": None}, "wrap must be a function"),
        ({"waives": {"speed": "slow"}}, "no promise to waive"),
        ({"waives": ["strides"]}, "must map each name to its reason"),
        ({"known": {"a law": "bug"}}, "write law, law"),
        ({"requires": "linear"}, "requires must be a list"),
        ({"refusals": [3]}, "exception types and message parts"),
        ({"shapes": (64, 64)}, "shapes must be a list such as"),
        ({"tolerance": 0.1}, "tolerance must map ops"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        adapt("bad", **options)
