"""The result of a ``works_with`` law, which works only if all of its cases do."""

from dataclasses import replace

from tensorlaws._core.result import Result
from tensorlaws._kinds.tensor.jobs.verdict import all_that_blocks
from tensorlaws._run.examples import Example

_PRECEDENCE = ("wrong", "crash", "inherited", "unsupported", "not_exercised", "pass")


def summed_up(result: Result, examples: dict[str, list[Example]]) -> tuple[Result, list[Example]]:
    """``examples`` has, by verdict, the cases that failed or that pass with a caveat."""
    verdict = next(verdict for verdict in _PRECEDENCE if verdict in result.outcomes.values())
    result = replace(result, verdict=verdict)
    if refused := examples.pop("unsupported", None):
        blocked = all_that_blocks([example.failure.finding for example in refused])
        result = replace(result, missing_ops=dict.fromkeys(blocked.ops, 1))
        failure = replace(refused[0].failure, finding=blocked)
        examples["unsupported"] = [replace(refused[0], failure=failure)]
    if verdict == "pass":
        caveats = dict.fromkeys(each.failure.finding.message for each in examples.get("pass", []))
        result = replace(result, message="; ".join(caveats))
    return result, [example for alike in examples.values() for example in alike]
