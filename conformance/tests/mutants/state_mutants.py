"""Holders that are right except in one way."""

import weakref
from typing import ClassVar

import torch

from mutation import Mutant, listed
from tensorlaws import StateSubject
from tensorlaws_impl import StatefulTensor, TensorState

FREE, HOLD, COMPUTE = TensorState.FREE, TensorState.HOLD, TensorState.COMPUTE


class LeavesFree(StatefulTensor):
    pretended = None

    @property
    def state(self):
        return (self.is_null() and self.pretended) or super().state

    def trans_state(self, state):
        if self.is_null():
            self.pretended = state
        else:
            super().trans_state(state)


class HoldsNothing(LeavesFree):
    def __init__(self, tensor):
        super().__init__(tensor)
        self.pretended = HOLD if tensor is None else None


class KeepsPayload(StatefulTensor):
    def set_null(self):
        self.last = self.payload
        super().set_null()


class KeepsHostCopy(StatefulTensor):
    def move_to(self, device):
        self.last = self.payload
        super().move_to(device)


class NullRaises(StatefulTensor):
    def is_null(self):
        return self.payload.numel() < 0


class StaleShape(StatefulTensor):
    def __init__(self, tensor):
        super().__init__(tensor)
        self.first_shape = getattr(tensor, "shape", None)

    shape = property(lambda self: self.first_shape)


class IgnoresBadStates(StatefulTensor):
    def trans_state(self, state):
        if isinstance(state, TensorState):
            super().trans_state(state)


class FreesBeforeChecking(StatefulTensor):
    def reset_payload(self, tensor):
        self.set_null()
        super().reset_payload(tensor)


class ForgetsEmpty(StatefulTensor):
    def reset_payload(self, tensor):
        is_empty = torch.is_tensor(tensor) and not tensor.numel()
        super().reset_payload(torch.empty(0) if is_empty else tensor)


class ResetKeepsState(StatefulTensor):
    def reset_payload(self, tensor):
        state = HOLD if self.is_null() else self.state
        super().reset_payload(tensor)
        self.trans_state(state)


def check_copy(holder, tensor):
    """Raise what a sound holder would."""
    StatefulTensor(None if holder.is_null() else holder.payload.clone()).copy_payload(tensor)


class CopiesFlatViews(StatefulTensor):
    def copy_payload(self, tensor):
        check_copy(self, tensor)
        self.payload.detach().view(-1).copy_(tensor.view(-1))


class CopiesIntoATemporary(StatefulTensor):
    def copy_payload(self, tensor):
        check_copy(self, tensor)
        self.payload.detach().reshape(-1).copy_(tensor.reshape(-1))


class Broadcasts(StatefulTensor):
    def copy_payload(self, tensor):
        is_single = torch.is_tensor(tensor) and tensor.numel() == 1 and not self.is_null()
        super().copy_payload(tensor.expand(self.payload.numel()) if is_single else tensor)


class AdoptsTheSource(StatefulTensor):
    def copy_payload(self, tensor):
        self.reset_payload(tensor)


class MovesAnyway(StatefulTensor):
    def move_to(self, device):
        state = self.state
        self.trans_state(HOLD)
        try:
            super().move_to(device)
        finally:
            self.trans_state(state)


class MoveResetsState(StatefulTensor):
    def move_to(self, device):
        super().move_to(device)
        self.trans_state(HOLD)


class FreesWhenFull(StatefulTensor):
    def move_to(self, device):
        try:
            super().move_to(device)
        except torch.OutOfMemoryError:
            self.set_null()
            raise


class StaysWhenFull(StatefulTensor):
    def move_to(self, device):
        try:
            super().move_to(device)
        except torch.OutOfMemoryError:
            return


class CountsFreedBytes(StatefulTensor):
    freed = 0

    def set_null(self):
        CountsFreedBytes.freed += 0 if self.is_null() else self.payload.nbytes
        super().set_null()

    def live_bytes(self, device, state):
        return super().live_bytes(device, state) + self.freed


class StaleAfterCompute(StatefulTensor):
    """Wrong only in a sequence: a new payload is ignored once the old has been in use."""

    used = False

    def trans_state(self, state):
        super().trans_state(state)
        self.used = self.used or state is COMPUTE

    def reset_payload(self, tensor):
        super().reset_payload(self.payload if self.used and not self.is_null() else tensor)


class SharesState(StatefulTensor):
    """Wrong only beside another holder, whose state follows this one's."""

    holders: ClassVar = weakref.WeakSet()

    def __init__(self, tensor):
        super().__init__(tensor)
        self.holders.add(self)

    def trans_state(self, state):
        super().trans_state(state)
        for holder in list(self.holders):
            if state is not FREE and not holder.is_null():
                StatefulTensor.trans_state(holder, state)


def mutant(law, name, make, op=None, **options):
    return Mutant(f"state.{law}", StateSubject(name=f"state_{name}", make=make), op=op, **options)


MUTANTS, SUBJECTS = listed(
    mutant("free_iff_empty", "computes_on_nothing", LeavesFree, "trans_state"),
    mutant("transitions", "leaves_free", LeavesFree, "from_free"),
    mutant("construct", "holds_nothing", HoldsNothing, "none"),
    mutant("releases_memory", "keeps_payload", KeepsPayload, "sequences"),
    mutant("releases_memory", "keeps_copy", KeepsHostCopy, "move_to", lane="sim"),
    mutant("queries", "null_raises", NullRaises, verdict="crash"),
    mutant("queries", "stale_shape", StaleShape),
    mutant("bad_arguments", "ignores_bad_states", IgnoresBadStates, "trans_state"),
    mutant("refusal_changes_nothing", "frees_first", FreesBeforeChecking, "reset_payload"),
    mutant("reset_payload", "forgets_empty", ForgetsEmpty),
    mutant("reset_holds", "reset_keeps_state", ResetKeepsState),
    mutant("copy_payload", "flat_views", CopiesFlatViews, "strided_source", verdict="crash"),
    mutant("copy_payload", "temporary", CopiesIntoATemporary, "strided_payload"),
    mutant("copy_payload", "broadcasts", Broadcasts, "wrong_size"),
    mutant("copy_payload", "adopts", AdoptsTheSource, "dense"),
    mutant("compute_stays", "moves_anyway", MovesAnyway),
    mutant("move", "move_resets_state", MoveResetsState, "to_host", lane="sim"),
    mutant("out_of_memory", "frees_when_full", FreesWhenFull, "to_device", lane="sim"),
    mutant("out_of_memory", "stays_when_full", StaysWhenFull, "to_device", lane="sim"),
    mutant("byte_counts", "counts_freed_bytes", CountsFreedBytes, "set_null"),
    mutant("sequences", "stale_after_compute", StaleAfterCompute, "short"),
    mutant("sequences", "shares_state", SharesState, "drawn"),
)
