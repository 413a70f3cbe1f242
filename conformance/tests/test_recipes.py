"""Each adapter under "Recipes" in the docs is saved as a file, and judged as its page says."""

import re
from pathlib import Path

import pytest

from tensorlaws import _cli

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [DOCS / "tensor-subjects.md", DOCS / "offload-subjects.md"]
PAGE = "".join(page.read_text(encoding="utf-8").partition("## Recipes")[2] for page in PAGES)
RECIPES = dict(re.findall(r"^### ([^\n]+)\n.*?^```python\n(.*?)^```", PAGE, re.M | re.S))

# The laws that make most use of each recipe's options.
LAWS = {
    "A quantized wrapper": ["dispatch.own_shapes", "lifecycle.clone_and_detach", "lifecycle.save"],
    "A subclass with metadata": ["lifecycle.deepcopy", "lifecycle.set_state", "dispatch.keeps"],
    "A mode": ["dispatch.own_shapes"],
    "An engine": ["offload.state_dict"],
}


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_conforms(title, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("subjects.py").write_text(RECIPES[title], encoding="utf-8")
    options = [f"--law={law}" for law in LAWS[title]]
    options += ["--device=sim"] if title == "An engine" else []
    assert _cli.main(["check", "subjects.py", *options]) == 0, capsys.readouterr().out


def test_every_recipe_is_found():
    assert RECIPES.keys() == LAWS.keys()
    assert PAGE.count("```python") == len(RECIPES)
