"""Recorders that are right except in one way."""

import copy
import dataclasses
from collections import deque

import torch

from mutation import Mutant, listed
from tensorlaws import RecorderSubject
from tensorlaws._recorder.notes import tensors
from tensorlaws_impl import InputStorage


def mapped(change, value):
    """Apply ``change`` to the tensors in plain containers."""
    if type(value) in (list, tuple):
        return type(value)(mapped(change, item) for item in value)
    if type(value) is dict:
        return {key: mapped(change, item) for key, item in value.items()}
    return change(value) if isinstance(value, torch.Tensor) else value


def altering(change):
    class Alters(InputStorage):
        def get(self):
            return change(super().get())

    return Alters


def each_tensor(change):
    return altering(lambda inputs: mapped(change, inputs))


def keeps_no_bools(**options):
    return each_tensor(lambda t: t.fill_(True) if t.dtype == torch.bool else t)(**options)


def keeps_everything(**options):
    return InputStorage(keep_all_input_tensors=True)


class NotesContiguous(InputStorage):
    def put(self, inputs):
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
        super().put(mapped(torch.clone, inputs))


class AsksForStrides(InputStorage):
    def put(self, inputs):
        self.strides = [tensor.stride() for tensor in tensors(inputs)]
        super().put(inputs)


class RecordsLate(InputStorage):
    def put(self, inputs):
        self.inputs = inputs
        super().put(inputs)

    def get(self):
        super().put(self.inputs)
        return super().get()


class ReplaysOnce(InputStorage):
    def put(self, inputs):
        super().put(inputs)
        self.replay = super().get()

    def get(self):
        return self.replay


class DetachesInputs(InputStorage):
    def put(self, inputs):
        super().put(inputs)
        mapped(lambda t: t.requires_grad_(False) if t.is_leaf else t, inputs)


def also_holding(extra):
    class Holds(InputStorage):
        def put(self, inputs):
            super().put(inputs)
            self.extra = [extra(tensor) for tensor in tensors(inputs)]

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
            super().put(mapped(torch.ones_like, inputs))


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


def mutant(law, name, make, op=None, **options):
    subject = RecorderSubject(name=f"recorder_{name}", make=make)
    return Mutant(f"recorder.{law}", subject, op=op, **options)


MUTANTS, SUBJECTS = listed(
    mutant("values", "through_float", each_tensor(lambda t: t.float().to(t.dtype)), "dense"),
    mutant("values", "bool_is_no_integer", keeps_no_bools, "integers"),
    mutant("placeholders", "keeps_everything", keeps_everything, "not_integers"),
    mutant("strides", "clones", each_tensor(torch.clone), "not_kept"),
    mutant("flags", "detaches", each_tensor(torch.detach), "requires_grad"),
    mutant("flags", "resolves_conj", each_tensor(torch.resolve_conj), "bits", lane="meta"),
    mutant("memory_format", "notes_contiguous", NotesContiguous),
    mutant("aliasing", "separates", each_tensor(copy.deepcopy), "drawn"),
    mutant("identity", "rewraps", each_tensor(torch.detach)),
    mutant("containers", "plain_tuple", altering(tuple), "namedtuple"),
    mutant("containers", "unbounded_deque", altering(deque), "deque"),
    mutant("containers", "keeps_dataclasses", KeepsDataclasses, "dataclass"),
    mutant("sparse_and_nested", "densifies", altering(torch.Tensor.to_dense), "sparse_coo"),
    mutant("sparse_and_nested", "trips", AsksForStrides, "nested", verdict="crash"),
    mutant("deep_nesting", "recurses", Recurses, "cycle", verdict="crash"),
    mutant("snapshot", "records_late", RecordsLate, "tensors"),
    mutant("independent_replays", "replays_once", ReplaysOnce, "tensors"),
    mutant("inputs_untouched", "detaches_inputs", DetachesInputs, "tensors"),
    mutant("keeps_span", "whole", also_holding(lambda t: t.untyped_storage().clone()), "slice"),
    mutant("keeps_span", "as_numpy", also_holding(lambda t: t.numpy().copy()), "expanded"),
    mutant("copies_nothing", "copies_and_drops", also_holding(lambda t: t.clone().shape), "none"),
    mutant("copies_nothing", "holds_ones", also_holding(torch.ones_like), "integers"),
    mutant("releases_inputs", "holds_graph", also_holding(lambda t: t.grad_fn), "graph"),
    mutant("releases_recording", "clear_keeps_data", also_holding(torch.clone)),
    mutant("host_memory", "stays_on_device", also_holding(torch.clone), lane="sim"),
    mutant("failed_get", "hides_failed_get", HidesFailedGet),
    mutant("failed_put", "hides_failed_put", HidesFailedPut),
    mutant("failed_put", "clears_first", ClearsFirst),
    mutant("put_get_clear", "none_is_empty", TakesNoneForEmpty, "drawn"),
    mutant("put_get_clear", "none_when_empty", GivesNoneWhenEmpty, "once"),
)
