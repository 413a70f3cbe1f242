"""A snapshot of nested inputs with the tensors taken out.

pickle does the walking: it already knows how to rebuild every kind of container, with shared and
circular references. Its persistent IDs stand for the tensors and for all that is kept by
reference, classes included, so local classes and lambdas need not be picklable.
"""

import io
import pickle
import types
from collections.abc import Sequence
from typing import Any

import torch

from tensorlaws_impl._inputs.objects import Survey


def split(inputs: Any) -> tuple[bytes, list[Any], list[torch.Tensor]]:
    """The containers of `inputs`, what they hold by reference, and their distinct tensors."""
    file = io.BytesIO()
    survey = Survey()
    splitter = _Splitter(file, survey)
    try:
        splitter.dump(inputs)
        survey.check_depth()
    except RecursionError:
        raise ValueError(
            "the inputs are nested too deeply: the limit is pickle's recursion limit, "
            "which allows a few hundred levels, or more from Python 3.12 on"
        ) from None
    return file.getvalue(), splitter.references, splitter.tensors


def fill(pickled: bytes, references: list[Any], tensors: Sequence[Any]) -> Any:
    """New containers, with `tensors` in the places of those that `split` took out."""
    return _Filler(pickled, tensors, references).load()


class _Splitter(pickle.Pickler):
    def __init__(self, file: io.BytesIO, survey: Survey) -> None:
        super().__init__(file, protocol=4)  # 5 would lend out an array's buffer, not copy it
        self.tensors: list[torch.Tensor] = []
        self.references: list[Any] = []
        self._ids: dict[int, int] = {}
        self._survey = survey

    def persistent_id(self, obj: Any) -> int | None:
        """A tensor's index, the complement of a reference's index, or None to look inside."""
        if id(obj) in self._ids:
            return self._ids[id(obj)]
        if isinstance(obj, torch.Tensor):
            index = len(self.tensors)
            self.tensors.append(obj)
        elif self._survey.is_copied(obj):
            return None
        else:
            index = ~len(self.references)
            self.references.append(obj)
        self._ids[id(obj)] = index
        return index

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.MappingProxyType):
            return types.MappingProxyType, (dict(obj),)
        return NotImplemented


class _Filler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: Sequence[Any], references: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors
        self._references = references

    def persistent_load(self, index: int) -> Any:
        return self._tensors[index] if index >= 0 else self._references[~index]
