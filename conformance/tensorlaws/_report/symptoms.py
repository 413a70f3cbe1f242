"""Whether a case that failed before, and fails now, has got worse or better."""

from tensorlaws._core.result import Symptom

# Each of these keeps the rest of a result, or of a case, from being compared.
_HIDING = {"death", "error", "refusal", "check", "count", "type", "keys", "length", "shape"}
# What is wrong in one of these ways changes no value, and so does less harm than an error.
_METADATA = {"strides", "storage offset", "requires_grad", "layout"}
_MUCH_FURTHER = 1.499  # half as far again, whichever way floats round
_CLOSER = 0.85  # a distance is stored with two digits, so a smaller change may be rounding


def how_worse(old: Symptom, new: Symptom) -> str | None:
    """Words that follow "1 case went", if it has got worse."""
    before, now = set(old.aspects), set(new.aspects)
    if "death" in now - before:
        return "on to hang or to kill the process"
    if (before - now) & _HIDING:  # what is new may have been there all along
        return None
    if now == {"error"} and not before <= _METADATA | {"error"}:  # it is no longer silent
        return None
    if added := sorted(now - before):
        return f"wrong in a new way ({', '.join(added)})"
    if new.places > old.places:
        return "wrong in more of its results"
    is_further = old.distance and new.distance and new.distance > _MUCH_FURTHER * old.distance
    return "much further off" if is_further else None


def is_better(old: Symptom, new: Symptom) -> bool:
    """For a case that ``how_worse`` has nothing to say about."""
    is_closer = old.distance and new.distance and new.distance < _CLOSER * old.distance
    return bool(is_closer or new.places < old.places or set(old.aspects) - set(new.aspects))
