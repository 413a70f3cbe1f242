"""Finding subjects from what a user types."""

import sys
from pathlib import Path

import pytest

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError

ADAPTER = "from tensorlaws import RecorderSubject\ns = RecorderSubject(name={!r}, make=dict)\n"


@pytest.fixture
def module(tmp_path, monkeypatch):
    """The name for an adapter in the working folder, which is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield "my_adapter"
    sys.modules.pop("my_adapter", None)


@pytest.mark.parametrize("name", ["quant.py", "a.py:b.py", "lib/quant.py", "a:b", "a\nb"])
@pytest.mark.parametrize("ending", [".py", ""], ids=["file", "module"])
def test_a_subject_of_any_name_is_found_again_by_its_own_target(module, name, ending):
    Path(f"{module}.py").write_text(ADAPTER.format(name))
    [(target, subject)] = _targets.load(module + ending).items()
    assert subject.name == name
    assert _targets.load(target) == _targets.load(f"{module}{ending}:{name}") == {target: subject}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", [".py", ""], ids=["file", "module"])
def test_an_adapter_saved_as_utf_16_is_named_as_such(module, encoding, ending):
    Path(f"{module}.py").write_text(ADAPTER.format("s"), encoding=encoding)
    with pytest.raises(UsageError, match="saved as UTF-16: save it as UTF-8"):
        _targets.load(module + ending)


@pytest.mark.parametrize("target", ["ADAPTER.PY", "tests/subjects", "./"])
def test_a_path_that_is_no_python_file_is_named_as_such(module, target):
    Path("ADAPTER.PY").touch()
    with pytest.raises(UsageError, match=r"give a file whose name ends in \.py"):
        _targets.load(target)
