"""The subjects and laws of a target: ``file.py`` or ``package.module``, and maybe ``:name``."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import summary
from tensorlaws._core.law import Law, laws_for
from tensorlaws._core.subject import Subject

# Subjects given to parametrize_with_laws, by module: they need not have a variable.
declared: defaultdict[str, list[Subject]] = defaultdict(list)


def split(target: str) -> tuple[str, str | None]:
    """A target's place and name. A name may hold anything, even a colon or ``.py``."""
    place, colon, name = target.partition(":")
    after_a_module = (
        all(map(str.isidentifier, place.split(".")))
        and not os.path.splitdrive(target)[0]  # as in C:\subjects.py
        and not os.path.isfile(target)
    )
    if colon and after_a_module:
        return place, name
    if ".py:" in target:
        stem, _, name = target.partition(".py:")
        return f"{stem}.py", name
    return (place, name) if colon and not target.endswith(".py") else (target, None)


def files_of(targets: Iterable[str]) -> set[str]:
    """The places that are files, as opposed to modules."""
    return {place for place, _ in map(split, targets) if place.endswith(".py")}


def load(target: str) -> dict[str, Subject]:
    """The target's subjects, each under a target that names it alone."""
    place, name = split(target)
    if place.endswith(".py"):
        if not Path(place).is_file():
            raise UsageError(f"target {target}: there is no file {place}")
        place = str(Path(place).resolve())
    elif os.path.dirname(place) or (Path(place).suffix and os.path.isfile(place)):
        raise UsageError(f"target {target}: give a file whose name ends in .py, or a module's name")
    module = _import(place)
    subjects = _subjects_of(module)
    if name is not None:
        chosen = [s for s in subjects if s.name == name] or _held_by(getattr(module, name, None))
        if not chosen:
            names = ", ".join(subject.name for subject in subjects) or "none"
            raise UsageError(f"target {target}: no subject is named {name!r} (it has: {names})")
        subjects = chosen
    if not subjects:
        raise UsageError(f"target {target} has no subject: assign one to a module-level variable")
    found = {f"{place}:{subject.name}": subject for subject in subjects}
    if len(found) < len(subjects):
        raise UsageError(f"target {target}: two subjects have the same name")
    return found


def laws_of(target: str) -> dict[str, Law]:
    """The laws of the target's own module, and the suite's."""
    place = split(target)[0]
    return laws_for(vars(_import(str(Path(place).resolve()) if place.endswith(".py") else place)))


def _subjects_of(module: ModuleType) -> list[Subject]:
    held = [subject for value in vars(module).values() for subject in _held_by(value)]
    return list(dict.fromkeys(held + declared[module.__name__]))


def _held_by(value: object) -> list[Subject]:
    items = value if type(value) in (list, tuple) else [value]
    return [item for item in items if isinstance(item, Subject)]  # type: ignore[attr-defined]


def _import(place: str) -> ModuleType:
    try:
        if place.endswith(".py"):
            return _import_file(Path(place))
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        return importlib.import_module(place)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        where = f" (at {frames[0].filename}:{frames[0].lineno})" if frames else ""
        if "null bytes" in str(error):
            where += ". Python cannot read a file that is saved as UTF-16: save it as UTF-8"
        raise UsageError(f"target {place} cannot be imported: {summary(error)}{where}") from error


def _import_file(path: Path) -> ModuleType:
    """Import under the file's natural name, so that its classes pickle, unless that is taken."""
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.append(str(root))  # last, so that an adapter named torchao.py hides nothing
    if len(parts) > 1:
        return importlib.import_module(".".join(parts))
    name = path.stem.replace(".", "_")
    while (taken := _origin(name)) is not None and taken != path:
        name += "_"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _origin(name: str) -> Path | None:
    """The file that ``import name`` means, if it means anything."""
    if name in sys.modules:
        return Path(getattr(sys.modules[name], "__file__", None) or "").resolve()
    spec = importlib.util.find_spec(name)
    return None if spec is None else Path(spec.origin or "").resolve()
