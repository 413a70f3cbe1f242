"""Recorders that are right except in one way."""

import copy
import dataclasses
import time
from collections import deque

import torch

from mutation import Mutant, listed
from plain_holders import DeepCopier, tensors
from tensorlaws import RecorderSubject
from tensorlaws_impl import InputStorage


def is_dense(value):
    return torch.is_tensor(value) and value.layout == torch.strided and not value.is_nested


def altering(applies, change):
    """A recorder that changes the replays to which the fault applies."""

    class Alters(InputStorage):
        def get(self):
            replay = super().get()
            return change(replay) if applies(replay) else replay

    return Alters


def of_type(kind):
    return lambda value: isinstance(value, kind)


def of_dtype(dtype):
    return lambda value: is_dense(value) and value.dtype == dtype and value.is_contiguous()


def is_flat(kind):
    return lambda value: type(value) is kind and all(map(is_dense, value))


def keeps_no_bools(**options):
    if options["keep_all_input_tensors"]:
        return InputStorage(**options)
    return altering(of_dtype(torch.bool), lambda t: t.fill_(True))(**options)


def keeps_everything(**options):
    return InputStorage(keep_all_input_tensors=True)


class NotesContiguous(DeepCopier):
    def put(self, inputs):
        super().put(inputs)
        self.memory_format = torch.contiguous_format


class KeepsDataclasses(InputStorage):
    kept = None

    def put(self, inputs):
        self.kept = inputs if dataclasses.is_dataclass(inputs) else None
        super().put(inputs)

    def get(self):
        return self.kept or super().get()


class Recurses(InputStorage):
    def put(self, inputs):
        self.depth = self.depth_of(inputs)
        super().put(inputs)

    def depth_of(self, value):
        return 1 + max(map(self.depth_of, value), default=0) if type(value) is list else 0


class AsksForStrides(InputStorage):
    def put(self, inputs):
        self.strides = [tensor.stride() for tensor in tensors(inputs)]
        super().put(inputs)


class RecordsLate(InputStorage):
    """Refers to a lone tensor, and copies it only when it is asked for."""

    late = None

    def put(self, inputs):
        super().put(inputs)
        self.late = inputs if is_dense(inputs) else None

    def get(self):
        if self.late is not None:
            super().put(self.late)
        return super().get()

    def clear(self):
        super().clear()
        self.late = None


class ReplaysOnce(InputStorage):
    replay = None

    def put(self, inputs):
        super().put(inputs)
        self.replay = None

    def get(self):
        if self.replay is None or not self.has_data():
            self.replay = super().get()
        return self.replay

    def clear(self):
        super().clear()
        self.replay = None


class DetachesInputs(InputStorage):
    def put(self, inputs):
        super().put(inputs)
        if is_dense(inputs) and inputs.is_leaf:
            inputs.requires_grad_(False)


def also_holding(extra, after_clear=False):
    class Holds(InputStorage):
        def put(self, inputs):
            held = [extra(t) for t in tensors(inputs) if is_dense(t) and t.dtype == torch.float32]
            super().put(inputs)
            self.extra = held

        def clear(self):
            super().clear()
            self.extra = self.extra if after_clear and hasattr(self, "extra") else []

    return Holds


class HidesFailedGet(InputStorage):
    def put(self, inputs):
        super().put(inputs)
        self.blank = InputStorage()
        self.blank.put(inputs)

    def get(self):
        try:
            return super().get()
        except torch.OutOfMemoryError:
            return self.blank.get()


class HidesFailedPut(InputStorage):
    def put(self, inputs):
        try:
            super().put(inputs)
        except torch.OutOfMemoryError:
            super().put(torch.ones_like(inputs) if is_dense(inputs) else inputs)


class ClearsFirst(InputStorage):
    def put(self, inputs):
        self.clear()
        super().put(inputs)


class TakesNoneForEmpty(InputStorage):
    def has_data(self):
        return super().has_data() and self.get() is not None


class GivesNoneWhenEmpty(InputStorage):
    def get(self):
        return super().get() if self.has_data() else None


class KeepsObjects(InputStorage):
    """Keeps a cache by reference if ``by_reference`` says so, as a value that it does not know."""

    def put(self, inputs):
        super().put(inputs)
        is_cache = hasattr(inputs, "update") and not hasattr(inputs, "items")
        self.kept = [inputs] if is_cache and self.by_reference(inputs) else []

    def get(self):
        replay = super().get()
        return self.kept[0] if self.kept else replay

    def clear(self):
        super().clear()
        self.kept = []

    def by_reference(self, cache):
        return True


class KeepsEmptyObjects(KeepsObjects):
    def by_reference(self, cache):
        return not tensors(cache)


class SharesEmptyObjects(KeepsEmptyObjects):
    def put(self, inputs):
        super().put(inputs)
        self.kept = copy.deepcopy(self.kept)


class DropsLocks(InputStorage):
    def get(self):
        replay = super().get()
        if type(replay) is list and len(replay) == 2 and hasattr(replay[1], "acquire"):
            replay[1] = None
        return replay


class SearchesAtEachLevel(InputStorage):
    def put(self, inputs):
        level, deadline = inputs, time.process_time() + 2.1  # it would go on for minutes
        while hasattr(level, "__dict__") and "item" in vars(level):
            if not tensors(level) or time.process_time() > deadline:
                break
            level = level.item
        super().put(inputs)


def mutant(law, name, make, op=None, **options):
    if "<locals>" in make.__qualname__:  # a script must be able to import it
        make.__name__ = make.__qualname__ = name.title().replace("_", "")
        globals()[make.__name__] = make
    subject = RecorderSubject(name=f"recorder_{name}", make=make)
    return Mutant(f"recorder.{law}", subject, op=op, **options)


MUTANTS, SUBJECTS = listed(
    mutant(
        "values",
        "through_float",
        altering(of_dtype(torch.long), lambda t: t.copy_(t.float())),
        "dense",
    ),
    mutant("values", "bool_is_no_integer", keeps_no_bools, "integers"),
    mutant("placeholders", "keeps_everything", keeps_everything, "not_integers"),
    mutant("strides", "makes_contiguous", altering(is_dense, torch.Tensor.contiguous), "not_kept"),
    mutant("flags", "detaches", altering(is_dense, torch.detach), "requires_grad"),
    mutant("flags", "resolves_conj", altering(is_dense, torch.resolve_conj), "bits", lane="meta"),
    mutant("memory_format", "notes_contiguous", NotesContiguous),
    mutant(
        "aliasing",
        "separates",
        altering(is_flat(list), lambda ts: [*map(copy.deepcopy, ts)]),
        "drawn",
    ),
    mutant("identity", "rewraps", altering(is_flat(tuple), lambda ts: tuple(t[...] for t in ts))),
    mutant("containers", "plain_tuple", altering(of_type(tuple), tuple), "namedtuple"),
    mutant("containers", "unbounded_deque", altering(of_type(deque), deque), "deque"),
    mutant("containers", "keeps_dataclasses", KeepsDataclasses, "dataclass"),
    mutant(
        "sparse_and_nested",
        "densifies",
        altering(lambda t: torch.is_tensor(t) and t.is_sparse, torch.Tensor.to_dense),
        "sparse_coo",
    ),
    mutant("sparse_and_nested", "trips", AsksForStrides, "nested", verdict="crash"),
    mutant("deep_nesting", "recurses", Recurses, "cycle", verdict="crash"),
    mutant("deep_nesting", "searches_at_each_level", SearchesAtEachLevel, "deep_objects"),
    mutant("objects", "keeps_caches", KeepsObjects, "cache"),
    mutant("objects", "keeps_empty_caches", KeepsEmptyObjects, "filled_by_call"),
    mutant("objects", "shares_empty_caches", SharesEmptyObjects, "filled_by_replay"),
    mutant("objects", "drops_locks", DropsLocks, "not_copyable"),
    mutant("snapshot", "records_late", RecordsLate, "tensors"),
    mutant("independent_replays", "replays_once", ReplaysOnce, "tensors"),
    mutant("inputs_untouched", "detaches_inputs", DetachesInputs, "tensors"),
    mutant("keeps_span", "whole", also_holding(lambda t: t.untyped_storage().clone()), "slice"),
    mutant(
        "keeps_span", "as_numpy", also_holding(lambda t: t.numpy(force=True).copy()), "expanded"
    ),
    mutant("copies_nothing", "copies_and_drops", also_holding(lambda t: t.clone().shape), "none"),
    mutant("copies_nothing", "holds_ones", also_holding(torch.ones_like), "integers"),
    mutant("releases_inputs", "holds_graph", also_holding(lambda t: t.grad_fn), "graph"),
    mutant(
        "releases_recording",
        "clear_keeps_data",
        also_holding(lambda t: t.detach().clone(), after_clear=True),
    ),
    mutant(
        "host_memory", "stays_on_device", also_holding(lambda t: t.detach().clone()), lane="sim"
    ),
    mutant("failed_get", "hides_failed_get", HidesFailedGet),
    mutant("failed_put", "hides_failed_put", HidesFailedPut),
    mutant("failed_put", "clears_first", ClearsFirst),
    mutant("put_get_clear", "none_is_empty", TakesNoneForEmpty, "drawn"),
    mutant("put_get_clear", "none_when_empty", GivesNoneWhenEmpty, "once"),
)
