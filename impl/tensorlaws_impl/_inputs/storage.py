"""InputStorage: record a call's inputs in host memory, and rebuild them later."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tensorlaws_impl._inputs.memory import SharedMemory, TensorMetadata
from tensorlaws_impl._inputs.recipes import Parts, Recipe, build
from tensorlaws_impl._private.tensors import no_torch_function
from tensorlaws_impl._saved import FORMAT, check_format


class _Recording(NamedTuple):
    recipe: Recipe
    memories: list[tuple[list[int], SharedMemory]]  # each with the numbers of its parts

    @classmethod
    def of(cls, inputs: Any, keeps: Callable[[torch.dtype], bool]) -> "_Recording":
        parts = Parts(keeps)
        recipe = parts.add(inputs)
        with no_torch_function():  # a mode that redirects new tensors must not get the copies
            # A storage has one Python object for as long as it lives, on the meta device too.
            by_storage = defaultdict(list)
            for index, tensor in enumerate(parts.tensors):
                by_storage[tensor.untyped_storage(), parts.devices.get(index)].append(index)
            memories = [
                (group, SharedMemory.of([(parts.tensors[i], parts.keep[i]) for i in group], device))
                for (_, device), group in by_storage.items()
            ]
        return cls(recipe, memories)

    def gather(self, items_of: Callable[[SharedMemory], list[Any]]) -> list[Any]:
        """An item for each part, in order."""
        items: dict[int, Any] = {}
        with no_torch_function():
            for group, memory in self.memories:
                items.update(zip(group, items_of(memory), strict=True))
        return [items[index] for index in range(len(items))]


class InputStorage:
    """Records nested inputs, and rebuilds them with the same layouts, sharing and containers.

    Values are kept for all tensors, for those of integer or bool dtype, or for none. Values that
    are not kept come back as ones.
    """

    # Saved files name the class by this path, whichever module defines it.
    __module__ = "tensorlaws_impl"

    def __init__(
        self, keep_int_input_tensors: bool = False, keep_all_input_tensors: bool = False
    ) -> None:
        self._keep_int = keep_int_input_tensors
        self._keep_all = keep_all_input_tensors
        self._recording: _Recording | None = None

    def put(self, real_inputs: Any) -> None:
        """Record `real_inputs` in place of the last recording, which stays if this fails."""
        self._recording = _Recording.of(real_inputs, self._keeps)

    def get(self) -> Any:
        """New inputs that share no memory with the originals, the recording or another `get`."""
        recording = self._recorded()
        return build(recording.recipe, recording.gather(SharedMemory.rebuild))

    def metadata(self) -> list[TensorMetadata]:
        """The distinct strided tensors of the recording, in order of first appearance."""
        return self._recorded().gather(lambda memory: memory.metadata)

    def has_data(self) -> bool:
        return self._recording is not None

    def clear(self) -> None:
        self._recording = None

    def __getstate__(self) -> dict[str, Any]:
        # Every later release must load this, so it names none of this package's own classes.
        state: dict[str, Any] = {"format": FORMAT, "keep": (self._keep_int, self._keep_all)}
        if self._recording is not None:
            state["recipe"] = self._recording.recipe
            state["memories"] = [(group, each.saved()) for group, each in self._recording.memories]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(self, state)
        self._keep_int, self._keep_all = state["keep"]
        self._recording = None
        if "recipe" in state:
            with no_torch_function():
                memories = [(group, SharedMemory.load(*each)) for group, each in state["memories"]]
            self._recording = _Recording(state["recipe"], memories)

    def __deepcopy__(self, memo: dict[int, Any]) -> "InputStorage":
        return copy.copy(self)  # a recording never changes

    def _recorded(self) -> _Recording:
        if self._recording is None:
            raise RuntimeError("No inputs stored in InputStorage: call put() first")
        return self._recording

    def _keeps(self, dtype: torch.dtype) -> bool:
        is_integer = not (dtype.is_floating_point or dtype.is_complex)
        return self._keep_all or (self._keep_int and is_integer)
