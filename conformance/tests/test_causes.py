"""From a failure to its cause: one entry for a bug, the line to blame, and a script to mend by."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tensorlaws import _cli, sim
from tensorlaws._core.findings import crash_from

LIBRARY = Path(__file__).with_name("scratch").joinpath("int8lib.py").read_text()
ADAPTER = """\
from int8lib import Q
from tensorlaws import TensorSubject

q = TensorSubject(
    name={name!r},
    wrap=Q.from_float,
    unwrap=lambda q: q.dequantize(),
    accepts=lambda t: t.ndim == 2 and t.is_floating_point() and t.numel() > 0,
    state=lambda q: {{"scale": q.scale}},
    waives={waives!r},
)
"""
BUGS = {
    "scale": ("    target.scale.copy_(source.scale)\n", ""),
    "plain source": ("not isinstance(source, Q) or ", ""),
    "slice": ("if q.scale.shape[dim] > 1 else", "if False else"),
    "alpha": ("op(*map(values, args), **kwargs)", "op(*map(values, args))"),
    "cast": ("q.scale.to(device, dtype, copy=True)", "q.scale.to(device, copy=True)"),
    "exit": (
        "    return op(*map(values",
        "    __import__('os')._exit(0)\n    return op(*map(values",
    ),
    "encoding": (
        "    return op(*map(values",
        "    {}['encoding: nf4\\n']\n    return op(*map(values",
    ),
    "shares": (
        "op(args[0].scale))",
        "op(args[0].scale) if op is aten.t.default else args[0].scale)",
    ),
    "loops": ("return op(*map(values, args), **kwargs)", "return op(*args, **kwargs)"),
    "unwrap": ("* self.scale\n", "* self.scale.flatten()[0] * 2\n"),
    "numpy": (
        "    target.codes.copy_",
        "    __import__('numpy').stack([])\n    target.codes.copy_",
    ),
    "cast shares": ("q.codes.to(device, copy=True)", "q.codes.to(device)"),
    "no return": ("    return target\n", ""),  # no bug: torch gives the operand back by itself
    "lazy": (
        "    if not isinstance(source, Q) or",
        "    if not isinstance(source, Q) and source.is_floating_point():\n"
        "        source = Q.from_float(source.expand(target.shape))\n"
        "    if not isinstance(source, Q) or",
    ),
    "resolved": ("source.expand(", "source.clone().expand("),  # no bug: it mends "lazy"
    "signature": (
        "    def __repr__",
        "    def clone(self, one):\n        pass\n\n    def __repr__",
    ),
    "long statement": (
        "    return op(*map(values, args), **kwargs)",
        "    return op(\n        args[0].no_codes,\n        args[1].no_codes,\n    )",
    ),
    "long decorator": (
        "@implements(aten.mm.default, aten.addmm.default)\ndef product",
        "@implements(\n    aten.mm.default,\n    aten.addmm.default,\n)\ndef _",
    ),
}
DENSE = {"strides": "it is stored densely"}
SOME_LAWS = ["dispatch.own_shapes", "lifecycle.state_dict", "lifecycle.to_dtype", "*.op_twice"]


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Plant bugs, run the command, and give its status and the simplest result of each cause."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def check(*bugs, laws=SOME_LAWS, options=(), name="q", waives=DENSE):
        plant(*bugs)
        Path("subjects.py").write_text(ADAPTER.format(name=name, waives=waives))
        chosen = [word for law in laws for word in ("--law", law)]
        status = _cli.main(["check", "subjects.py", "--json", "report.json", *chosen, *options])
        failing = [r for r in json.loads(Path("report.json").read_text())["results"] if r["fails"]]
        failing.sort(key=lambda result: -result["complexity"])
        return status, list({result["cause"]: result for result in failing}.values())

    return check


def plant(*bugs):
    text = LIBRARY
    for old, new in map(BUGS.get, bugs):
        assert old in text
        text = text.replace(old, new)
    Path("int8lib.py").write_text(text)


def blamed_function(result):
    file, _, line = result["blame"].rpartition(":")
    before = Path(file).read_text().splitlines()[: int(line)]
    return next(text for text in reversed(before) if text.startswith("def ")).split("(")[0][4:]


def status_of(result):
    return subprocess.run([sys.executable, result["repro"]], capture_output=True).returncode


def test_unrelated_bugs_give_one_entry_each_at_their_handlers(check):
    status, heads = check("scale", "slice", "alpha", "cast", laws=[*SOME_LAWS, "dispatch.in_place"])
    assert status == 1
    assert sorted(map(blamed_function, heads)) == ["cast", "copy", "cut", "product"]
    [sliced] = [head for head in heads if blamed_function(head) == "cut"]
    assert "returned, then unwrap raised RuntimeError" in sliced["message"]
    for head in heads:
        code = [line for line in head["script"].splitlines() if line and line[0] != "#"]
        assert len(code) <= 25, head["script"]
        assert not any(word in line for line in code for word in ("tensorlaws", "subjects", "/"))


def test_the_sound_library_conforms(check):
    assert check() == (0, [])


@pytest.mark.sweep
def test_a_script_fails_until_the_bug_is_mended(check):
    _, [head] = check("scale", laws=["dispatch.in_place"], options=["--op", "copy"])
    assert status_of(head) == 1
    plant()
    assert status_of(head) == 0


def test_a_crash_in_a_shared_op_is_headed_by_that_op(check):
    _, [head] = check("plain source", laws=["dispatch.in_place", "dispatch.out", "*.state_dict"])
    assert (head["op"], head["verdict"], blamed_function(head)) == ("copy", "crash", "copy")


def test_a_shared_scale_is_blamed_on_the_handler_that_shares_it(check):
    _, [head] = check("shares", laws=["layout.copies_do_not_alias"], options=["--op", "clone"])
    assert blamed_function(head) == "on_both"


def test_a_recursion_is_blamed_on_the_line_that_starts_it_over(check):
    _, [head] = check("loops", laws=["dispatch.own_shapes"], options=["--op=*mm", "--op=linear"])
    assert "RecursionError" in head["message"]
    assert blamed_function(head) == "product"


def test_an_unwrap_that_garbles_values_is_told_once(check):
    laws = ["dispatch.round_trip", "dispatch.own_shapes"]
    _, [head] = check("unwrap", laws=laws, options=["--op=random", "--op=__getitem__"])
    assert head["law"] == "dispatch.round_trip"


def test_an_error_inside_another_library_is_blamed_on_the_line_that_called_it(check):
    _, [head] = check("numpy", laws=["dispatch.in_place"], options=["--op", "copy"])
    assert blamed_function(head) == "copy"


def test_a_job_shares_the_cause_of_the_op_that_it_builds_on(check):
    options = ["--op=copy", "--op=", "--no-scripts"]
    _, [head] = check("scale", laws=["dispatch.in_place", "works_with.reload"], options=options)
    results = json.loads(Path("report.json").read_text())["results"]
    assert [result["fails"] for result in results] == [True, True]
    assert blamed_function(head) == "copy"


def test_a_handler_that_writes_need_not_return(check):
    options = ["--op=to", "--no-scripts"]
    _, [head] = check("cast shares", "no return", laws=["*.copies_do_not_alias"], options=options)
    assert blamed_function(head) == "cast"


def test_a_plain_operands_lazy_bit_is_blamed_on_the_handler_and_the_advice_mends_it(check, capsys):
    laws, options = ["layout.computed_values"], ["--op=copy", "--no-scripts"]
    _, heads = check("lazy", laws=laws, options=options)
    [head] = [head for head in heads if head["cause"] == "a plain operand's conj or neg bit"]
    assert blamed_function(head) == "copy"
    assert "compute with its clone()" in capsys.readouterr().out
    _, rest = check("lazy", "resolved", laws=laws, options=options)
    assert len(rest) == len(heads) - 1


def test_a_class_that_torch_load_does_not_know_is_told_how_to_be_known(check, capsys):
    _, [head] = check(laws=["lifecycle.save"], options=["--no-scripts"])
    assert head["blame"] == f"int8lib.py:{LIBRARY.splitlines().index('class Q(torch.Tensor):') + 1}"
    assert "what to do: pass what the error names to" in capsys.readouterr().out


def test_a_method_that_takes_other_arguments_than_torchs_gets_the_blame(check):
    _, [head] = check("signature", laws=["lifecycle.clone_and_detach"], options=["--no-scripts"])
    line = int(head["blame"].removeprefix("int8lib.py:"))
    assert Path("int8lib.py").read_text().splitlines()[line - 1] == "    def clone(self, one):"


def test_the_lines_of_one_statement_are_one_cause(check):
    options = ["--op=mm", "--op=matmul", "--no-scripts"]
    _, [head] = check("long statement", laws=["dispatch.own_shapes"], options=options)
    assert head["cause"].endswith("return op(args[0].no_codes, args[1].no_codes)")


def test_a_handler_without_a_name_is_known_by_its_whole_decorator(check):
    options = ["--op=addmm", "--no-scripts"]
    _, [head] = check("alpha", "long decorator", laws=["dispatch.own_shapes"], options=options)
    assert "@implements(aten.mm.default, aten.addmm.default)" in head["cause"]


def test_a_layout_that_the_class_cannot_have_is_one_cause(check):
    laws = ["layout.wrap_*", "layout.view_strides"]
    options = ["--op=", "--op=t", "--op=narrow", "--op=__getitem__", "--no-scripts"]
    _, [head] = check(laws=laws, options=options, waives={})
    results = json.loads(Path("report.json").read_text())["results"]
    assert len({result["law"] for result in results if result["fails"]}) > 1
    assert head["cause"] == "wrap"


@pytest.mark.lanes("sim")
def test_a_race_has_one_cause_whichever_op_meets_it(device):
    def cause(op):
        with pytest.raises(sim.RaceError) as race:
            with torch.Stream(device):
                weight = torch.ones(2, 2).pin_memory().to(device, non_blocking=True)
            op(weight)
        torch.accelerator.synchronize()
        return crash_from(race.value).cause

    assert cause(torch.sin) == cause(torch.relu) != cause(torch.Tensor.zero_)


@pytest.mark.sweep
def test_the_script_for_a_silent_exit_fails(check):
    _, [head] = check("exit", laws=["dispatch.own_shapes"], options=["--op", "mm"])
    assert "killed the process (exit status 0)" in head["message"]
    assert "tensorlaws" not in head["script"].partition("import")[2]
    assert status_of(head) == 1


def test_names_and_messages_stay_text_in_a_script(check):
    name = "coding: nf4\nraise SystemExit(0)"
    _, [head] = check("encoding", laws=["dispatch.own_shapes"], options=["--op", "mm"], name=name)
    ended = subprocess.run([sys.executable, head["repro"]], capture_output=True, text=True)
    assert ended.stderr.splitlines()[-1] == "KeyError: 'encoding: nf4\\n'"


@pytest.mark.parametrize(
    ("subject", "laws", "cause"),
    [
        ("passing", ["layout.computed_values", "dispatch.opinfo"], "conj and neg bits"),
        ("loses_nan", ["dispatch.special_values"], "NaN and infinities in __torch_dispatch__"),
    ],
)
def test_a_bug_in_the_path_of_every_op_is_told_once(subject, laws, cause, tmp_path):
    target = f"{Path(__file__).with_name('scratch') / 'passinglib.py'}:{subject}"
    options = [f"--op={op}" for op in ("sin", "sum", "cat", "f*")]
    options += [*(f"--law={law}" for law in laws), "--no-scripts"]
    assert _cli.main(["check", target, "--json", str(tmp_path / "report.json"), *options]) == 1
    failing = [
        r for r in json.loads((tmp_path / "report.json").read_text())["results"] if r["fails"]
    ]
    assert len(failing) >= 3
    assert {result["cause"].removesuffix(" in passinglib.py") for result in failing} == {cause}
