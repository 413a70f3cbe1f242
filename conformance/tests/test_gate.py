"""A baseline from one version of a subclass, against a real run of the next."""

from pathlib import Path

import pytest

from tensorlaws import _cli


@pytest.fixture
def gate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, traits, *options):
        Path(name).write_text(f"from gated_subject import subject\n\nq = subject(*{traits!r})\n")
        return _cli.main(["check", name, *options]), capsys.readouterr().out

    def gate(old, added, *options):
        assert run("old.py", [old], *options, "--save-baseline=baseline")[0] == 1
        return run("new.py", [old, added], *options, "--baseline=baseline", "--strict-baseline")

    return gate


def test_a_second_bug_in_an_op_that_already_fails_is_new(gate):
    status, out = gate(
        "copy_ forgets the scale", "copy_ zeroes", "--law=programs.op_then_op", "--op=copy"
    )
    assert (status, "NEW FAULTS: 1 cause" in out) == (1, True)
    assert "went from pass to wrong" in out


def test_a_new_op_that_is_right_is_no_fault_and_mends_nothing(gate):
    status, out = gate(
        "clone doubles", "has neg", "--law=programs.op_then_op", "--op=clone", "--op=neg"
    )
    assert (status, "MENDED" in out) == (0, False)
    assert "reached an old bug" in out
