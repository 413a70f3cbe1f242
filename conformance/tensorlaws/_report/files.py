"""Reports as JSON files."""

import dataclasses
import json
from pathlib import Path

from tensorlaws._report.model import Report

FORMAT = 1


def write_json(report: Report, path: Path) -> None:
    path.write_text(json.dumps({"format": FORMAT, **dataclasses.asdict(report)}), encoding="utf-8")
