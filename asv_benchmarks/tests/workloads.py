"""The workloads, found as asv finds them."""

import importlib
import inspect
import pkgutil

import asv_benchmarks
import pytest
from asv_benchmarks._workload import Workload


def all_workloads():
    for module in pkgutil.iter_modules(asv_benchmarks.__path__):
        if not module.name.startswith("_"):
            names = vars(importlib.import_module(f"asv_benchmarks.{module.name}"))
            for name, kind in names.items():
                is_workload = Workload in getattr(kind, "__mro__", ())
                if is_workload and not name.startswith("_") and not inspect.isabstract(kind):
                    yield f"{module.name}.{name}", kind


def set_up_or_skip(workload, case):
    try:
        workload.setup(*case)
    except NotImplementedError as error:
        pytest.skip(str(error))
