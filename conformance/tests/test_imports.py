"""What each package may import."""

import ast
import re
from pathlib import Path

import pytest

import tensorlaws
import tensorlaws_impl
from tensorlaws._private import torch_name

SUITE, REFERENCE = (Path(package.__file__).parent for package in (tensorlaws, tensorlaws_impl))


def names_used(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_the_suite_never_names_the_reference():
    files = list(SUITE.rglob("*.py"))
    assert files
    assert [(f, n) for f in files for n in names_used(f) if n.startswith("tensorlaws_impl")] == []


@pytest.mark.parametrize("package", [SUITE, REFERENCE], ids=lambda path: path.name)
def test_private_torch_names_stay_in_one_place(package):
    private = re.compile(r"torch(\.(?!ops\b)\w+)*\._(?!_)")
    files = [path for path in package.rglob("*.py") if "_private" not in path.parts]
    assert [(f.name, n) for f in files for n in names_used(f) if private.match(n)] == []


def test_a_missing_private_name_is_explained():
    with pytest.raises(ImportError, match=r"needs torch\._C:_gone.*tested torch versions"):
        torch_name("torch._C:_gone")
