"""What a law is, and how laws are found. ``tensorlaws._laws`` has the way to declare one."""

import fnmatch
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from tensorlaws._core.case import Case
from tensorlaws._core.errors import UsageError
from tensorlaws._core.judge import judge as usual_judge
from tensorlaws._core.subject import Subject
from tensorlaws._core.trial import Failure, Trial

# The attribute of a function, and of its module, that lists the laws declared with it or in it.
DECLARED = "__tensorlaws__"
JOB_PREFIX = "works_with."  # of the ID of each law that is a job, such as works_with.peft


@dataclass(frozen=True, eq=False)
class Law:
    id: str
    function: Callable[..., Any]  # the one that was decorated
    build_cases: Callable[[Trial[Any]], Iterable[Case]]
    kind: str = "tensor"  # of subject
    promise: str | None = None  # a subject that waives this does not run the law
    lanes: Sequence[str] = ()
    when: Callable[[Any], bool] = lambda subject: True
    packed: bool = False  # it also suits a weight that means something only through its layer
    on_ranks: bool = False  # it is for engines that run on several ranks
    binds_requires: bool = True  # False if a refusal may be about more than the op itself
    time_factor: float = 1  # multiplies the time that one case may take
    slow: bool = False  # it runs only when it is named, or in the full profile
    imports: Sequence[str] = ()  # other libraries that it loads, in a worker apart from other laws
    judge: Callable[[Trial[Any], Case], Failure | None] = usual_judge

    @property
    def statement(self) -> str:
        return " ".join((inspect.getdoc(self.function) or "").split("\n\n")[0].split())

    @property
    def is_users(self) -> bool:
        return not self.function.__module__.startswith("tensorlaws.")

    @property
    def is_job(self) -> bool:
        """A job works only if all of its cases do, so one refusal outweighs any passes."""
        return self.id.startswith(JOB_PREFIX) and not self.is_users

    def must_work_for(self, subject: Subject) -> bool:
        """Whether this is a job that the subject's ``works_with`` names."""
        return self.is_job and self.id.removeprefix(JOB_PREFIX) in getattr(
            subject, "works_with", ()
        )

    def is_asked_for(self, globs: Iterable[str], profile: str) -> bool:
        """Whether a run has this law. In the quick profile, "*" does not stand for a slow one."""
        needs_naming = self.slow and profile != "full"
        return any(fnmatch.fnmatch(self.id, g) for g in globs if g != "*" or not needs_naming)

    def applies(self, subject: Subject, lane: str) -> bool:
        return (
            subject._kind == self.kind
            and lane in self.lanes
            and subject._suits(packed=self.packed or self.is_users, on_ranks=self.on_ranks)
            and bool(self.when(subject))
        )

    def complete(self, case: Case) -> Case:
        """A case that names no program runs the law's own function."""
        case.program = case.program or self.function
        return case

    def cases(self, trial: Trial[Any]) -> Iterator[Case]:
        return (self.complete(case) for case in self.build_cases(trial) if trial.wants(case.op))


def family(law_id: str) -> str:
    return law_id.partition(".")[0]


@functools.cache
def all_laws() -> dict[str, Law]:
    """The suite's own laws, by family and then in order of definition."""
    package = importlib.import_module("tensorlaws._kinds")
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    modules = [importlib.import_module(name) for name in sorted(each.name for each in found)]
    laws = [law for module in modules for law in vars(module).get(DECLARED, ())]
    return _by_id(sorted(laws, key=lambda law: family(law.id)))


def laws_for(namespace: Mapping[str, Any]) -> dict[str, Law]:
    """The laws that a user's module declares or imports, and then the suite's own."""
    laws = list(namespace.get(DECLARED, ()))
    for value in namespace.values():
        for item in value if type(value) in (list, tuple) else [value]:
            if inspect.isfunction(item) or type(item) is ModuleType:
                laws += vars(item).get(DECLARED, ())
    return _by_id([*(law for law in laws if law.is_users), *all_laws().values()])


def _by_id(laws: Iterable[Law]) -> dict[str, Law]:
    found: dict[str, Law] = {}
    for law in laws:
        if (first := found.setdefault(law.id, law)) is not law:
            names = (
                f"{each.function.__module__}.{each.function.__name__}" for each in (first, law)
            )
            raise UsageError(f"two laws have the ID {law.id}: {' and '.join(names)}")
    return found


def matching(patterns: Sequence[str], law_ids: Iterable[str]) -> list[str]:
    """The IDs that match any of the globs. A glob that matches nothing is an error."""
    ids = list(dict.fromkeys(law_ids))
    for pattern in patterns:
        if not fnmatch.filter(ids, pattern):
            raise UsageError(f"no law matches {pattern!r}: `tensorlaws laws` lists them")
    return [name for name in ids if any(fnmatch.fnmatch(name, p) for p in patterns)]
