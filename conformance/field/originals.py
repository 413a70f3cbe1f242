"""Single files of installed libraries, loaded without the heavy packages around them."""

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

# For packages that must not be on the path: others import torchvision wherever they find it, and
# its compiled ops load only beside the very build of torch that it was made for.
APART = Path(sys.prefix, "apart")


def load_original(name: str) -> ModuleType:
    """Import the module ``name``, without running the ``__init__.py`` of any package above it.

    Those packages are left empty, so the module's relative imports work and its classes pickle.
    """
    parts = name.split(".")
    parent = None
    for depth in range(1, len(parts)):
        package = ".".join(parts[:depth])
        if package not in sys.modules:
            path = [*sys.path, str(APART)] if parent is None else parent.__path__
            spec = importlib.machinery.PathFinder.find_spec(package, path)
            if spec is None:
                raise ModuleNotFoundError(f"{package} is not installed", name=package)
            sys.modules[package] = importlib.util.module_from_spec(spec)
            if parent is not None:
                setattr(parent, parts[depth - 1], sys.modules[package])
        parent = sys.modules[package]
    return importlib.import_module(name)
