from typing import Any


def correct(op: Any, args: Any, kwargs: Any, result: Any) -> Any:
    return result
