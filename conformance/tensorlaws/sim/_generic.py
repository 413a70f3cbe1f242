"""Makes ``torch.Stream()`` and ``torch.Event()`` give sim's own.

On a Python device torch's are dummies whose waits do nothing, so correct code would seem to race.
"""

from typing import Any

import torch

from tensorlaws.sim import _streams


def patch() -> None:
    for name, make in (("Stream", _streams.Stream), ("Event", _event)):
        setattr(torch, name, _stand_in(getattr(torch, name), make))


def _event(device: Any = None, **options: bool) -> _streams.Event:
    _streams.check_device(device)
    return _streams.Event(**options)


def _asks_for_sim(device: Any = None, *identity: Any, **options: Any) -> bool:
    if identity or "stream_id" in options:  # names a stream that exists
        return False
    return device is None or torch.device(device).type == "sim"


def _stand_in(original: type, make: Any) -> type:
    """A class that passes for the original, also as a base class and in ``isinstance``."""

    class Factory(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            return (make if _asks_for_sim(*args, **kwargs) else original)(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return issubclass(type(instance), cls)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return type.__subclasscheck__(original if cls is stand_in else cls, subclass)

    stand_in = Factory(original.__name__, (original,), {"__module__": "torch"})
    return stand_in
