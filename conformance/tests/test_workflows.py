"""What actionlint cannot know about the workflows."""

import re
from pathlib import Path

from tensorlaws._core.subject import Subject
from tensorlaws_impl import subjects

GPU = Path(__file__).parents[2] / ".github" / "workflows" / "gpu.yml"


def test_the_gpu_rows_name_every_reference_subject():
    named = " ".join(re.findall(r"subjects=\((.*?)\)", GPU.read_text())).split()
    defined = [value.name for value in vars(subjects).values() if isinstance(value, Subject)]
    assert sorted(named) == sorted(defined)


def test_no_pull_request_starts_the_gpu_workflow():
    triggers = re.search(r"^on:\n(.*?)\n\n", GPU.read_text(), re.MULTILINE | re.DOTALL)[1]
    assert re.findall(r"^  (\w+):", triggers, re.MULTILINE) == ["push", "workflow_dispatch"]
