"""A bug in a library of holders or recorders has one cause, and a script that shows the mend."""

import inspect
import os
import runpy
import sys

import pytest

import plain_holders
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor

WHOLE = inspect.getsource(plain_holders)
SOUND = WHOLE[: WHOLE.index("deep_copier =")].replace("from tensorlaws import", "#")
ADAPTER = f"""\
from scratch import DeepCopier, Slot
from tensorlaws import RecorderSubject, StateSubject

{WHOLE[WHOLE.index("deep_copier =") :]}
"""

# Each bug is a law and op that find it, a part of the sound library, and what takes its place.
BUGS = {
    "flattens": ("state.reset_payload", "", 'tensor, "idle"', 'tensor.flatten(), "idle"'),
    "leaves_free": ("state.transitions", "from_free", " or self.tensor is None:", ":"),
    "moves_in_use": ("state.compute_stays", "", 'self.phase != "idle"', 'self.phase == "empty"'),
    "wrong_error": ("state.bad_arguments", "trans_state", 'TypeError("expected a s', 'KeyError("'),
    "never_frees": (
        *("state.releases_memory", "trans_state", "        self.tensor, self.phase = None if"),
        "        self.last = self.tensor\n        self.tensor, self.phase = None if",
    ),
    "frees_first": (
        *("state.refusal_changes_nothing", "reset_payload", "def replace(self, tensor):"),
        "def replace(self, tensor):\n        self.tensor, self.phase = None, 'empty'",
    ),
    "no_conj": ("recorder.flags", "bits", "tensor.conj() if self.conj else tensor", "tensor"),
    "no_copy": ("recorder.snapshot", "tensors", '"cpu", copy=True', '"cpu"'),
    "zeros": ("recorder.placeholders", "dense", "-1 if view.neg else 1", "0"),
    "never_clears": (
        *("recorder.put_get_clear", "once", "clear(self):\n        self.recorded = []"),
        "clear(self):\n        pass",
    ),
    "overflows": ("recorder.deep_nesting", "deep", "except RecursionError:", "except KeyError:"),
}


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Writes the library with some bugs, and gives a function that runs a law on it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "adapter.py").write_text(ADAPTER)

    def write(*bugs):
        source = SOUND
        for *_, sound, planted in map(BUGS.get, bugs):
            assert source.count(sound) == 1
            source = source.replace(sound, planted)
        (tmp_path / "scratch.py").write_text(source)
        os.utime(tmp_path / "scratch.py", (len(bugs), len(bugs)))  # or Python may use its cache
        sys.modules.pop("scratch", None)

    def failures(law, *ops):
        name = "slot" if law.startswith("state") else "deep_copier"
        job = Job(f"{tmp_path / 'adapter.py'}:{name}", name, law, "cpu", ops=ops)
        return [result for result in supervisor.run(job) if result.fails]

    yield write, failures
    sys.modules.pop("scratch", None)


def exit_status(script):
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)  # a new process's. Inductor raises it, in whichever test runs first
    try:
        runpy.run_path(str(script))
    except SystemExit as ending:
        return ending.code or 0
    except Exception:
        return 1
    finally:
        sys.setrecursionlimit(limit)
    return 0


@pytest.mark.parametrize("bug", BUGS)
def test_a_script_stands_alone_and_fails_until_the_bug_is_mended(bug, library, tmp_path):
    write, failures = library
    write(bug)
    [result] = failures(*BUGS[bug][:2])
    code = [line for line in result.script.splitlines() if line and not line.startswith("#")]
    assert "stand alone" not in result.script
    assert not any("tensorlaws" in line or "adapter" in line for line in code[2:])
    assert len(code) <= 25, result.script
    script = tmp_path / "script.py"
    script.write_text(result.script)
    assert exit_status(script) == 1
    write()
    assert exit_status(script) == 0, result.script


@pytest.mark.parametrize(
    ("bugs", "laws"),
    [
        (["leaves_free", "flattens"], "transitions free_iff_empty reset_payload"),
        (["no_copy", "no_conj"], "snapshot releases_inputs keeps_span flags"),
    ],
)
def test_each_bug_has_one_cause_whatever_laws_it_breaks(bugs, laws, library):
    write, failures = library
    write(*bugs)
    family = BUGS[bugs[0]][0].partition(".")[0]
    found = [failures(f"{family}.{law}") for law in laws.split()]
    assert all(found)
    assert len({result.cause for results in found for result in results}) == 2


def test_a_wrong_result_is_told_in_the_holders_own_names_and_blamed_on_its_method(library):
    write, failures = library
    write("leaves_free")
    [result] = failures("state.transitions", "from_free")
    assert "a.enter(FREE); with raises(Exception): a.enter(HOLD) was accepted" in result.message
    line = SOUND.splitlines().index("    def enter(self, phase):") + 1
    assert result.blame.endswith(f"scratch.py:{line}")
