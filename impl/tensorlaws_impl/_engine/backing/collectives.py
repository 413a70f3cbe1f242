"""Collectives that make sure that all ranks are doing the same thing.

A collective cannot tell whose bytes it carries, and gloo aborts the process if the sizes differ.
So each message has a header with a hash of what its sender wants, and all ranks always send the
size that their common history predicts. A rank that wants another size first sends the predicted
one with nothing but its header in it. When training repeats itself, checking costs no message.

Headers always travel between hosts, by gloo. NCCL's collectives do not raise when a rank is late:
they hang until its watchdog ends the process. So one starts only when all ranks have asked for it.
"""

import contextlib
import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tensorlaws_impl._engine.layout import HOST, WIDEST
from tensorlaws_impl._private import engine as private
from tensorlaws_impl._private.ranks import gloo_beside

_HEADER = WIDEST  # bytes, so that what follows is aligned for any dtype
_MOST_PREDICTIONS = 1 << 16


class _Size(NamedTuple):
    nbytes: int = 0
    differs_by_rank: bool = False  # each rank is sent other bytes


class _History:
    """What a group's models share. It predicts the size of the next message from the last two."""

    def __init__(self, own_hosts: Any) -> None:
        self.own_hosts = own_hosts  # a gloo backend, if the group has none for the cpu
        self.model_numbers = itertools.count()
        self._recent = (b"", b"")
        # What came next last time, and whether that was no surprise.
        self._followed: dict[tuple[bytes, bytes], tuple[_Size, bool]] = {}

    def predict(self) -> _Size:
        size, is_steady = self._followed.get(self._recent, (_Size(), False))
        return size if is_steady else _Size()

    def note(self, header: bytes, size: _Size) -> None:
        if len(self._followed) > _MOST_PREDICTIONS:
            self._followed.clear()
        last_time, _ = self._followed.get(self._recent, (size, True))
        self._followed[self._recent] = size, size == last_time
        self._recent = self._recent[1], header


_histories = weakref.WeakKeyDictionary[dist.ProcessGroup, _History]()


class Ranks:
    """One model's view of a process group. Each method raises on all ranks unless all call it."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.size, self.rank = group.size(), group.rank()
        self._group = group
        served = {pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")}
        if not served & {device.type, "cpu"}:
            raise ValueError(f"the group's backend serves neither {device.type} nor the cpu")
        # Chunks travel between devices if they can, and small messages between hosts.
        self.sends_from_device = device.type != "cpu" and device.type in served
        if group not in _histories:
            with self._explained("connect to the other hosts"):
                _histories[group] = _History(
                    None if "cpu" in served else gloo_beside(group, device)
                )
        self._history = _histories[group]
        self._hosts: Any = self._history.own_hosts or group
        self._model_number = next(self._history.model_numbers)
        self.open_backward_passes: set[int] = set()  # those whose end is being waited for
        self.after_backward: Callable[[Any], None]  # gets `compare`; offload() sets it

    def agree(self, action: str, details: Any = None) -> None:
        self._exchange(action, details, torch.empty(0, dtype=torch.uint8, device=HOST))

    def gather(self, action: str, whole: Tensor, own: Tensor, non_blocking: bool) -> None:
        """Fill the bytes `whole` with every rank's `own`, which is on the host."""
        rows = whole.view(self.size, -1)
        if self.sends_from_device:
            # Reading a header from the device would make the host wait, so the check goes apart.
            rows[self.rank].copy_(own, non_blocking)
            with self._together(action):
                private.all_gather(whole, rows[self.rank], group=self._group)
        else:
            rows.copy_(self._exchange(action, None, own), non_blocking)

    def mean_share(self, action: str, details: Any, whole: Tensor) -> Tensor:
        """This rank's slice of the mean of every rank's `whole`."""
        if self.sends_from_device:
            total = whole.new_empty(len(whole) // self.size)
            with self._together(action, details):
                private.reduce_scatter(total, whole, group=self._group)
        else:
            rows = whole.to(HOST).view(torch.uint8).view(self.size, -1)
            shares = (row.view(whole.dtype) for row in self._exchange(action, details, rows))
            total = functools.reduce(Tensor.add_, shares)
        return total.div_(self.size)

    def from_first_rank(self, action: str, whole: Tensor) -> Tensor:
        """The first rank's bytes, on the host. If `whole` is there, they replace its own."""
        sent = whole.to(HOST)
        with self._together(action, len(sent)):
            self._hosts.broadcast(sent, 0).wait()
        return sent

    def join(self, start: int, name: str, part: Tensor, numel: int) -> Tensor:
        """A flat tensor on the host, of which each rank brings the `part` from `start`."""
        whole = part.new_zeros(numel, device=HOST)
        whole[start : start + len(part)] = part
        with self._together(f"gather {name}", numel):
            self._hosts.allreduce([whole.view(torch.uint8)]).wait()  # bytes add exactly
        return whole

    def compare(self, details: Any, action: str, own: float) -> Tensor:
        """Every rank's number, on the host."""
        sent = torch.tensor([own], dtype=torch.float64, device=HOST).view(torch.uint8)
        return self._exchange(action, details, sent).view(torch.float64).flatten()

    def _exchange(self, action: str, details: Any, sent: Tensor) -> Tensor:
        """Send bytes to all ranks, or else a row of bytes to each. Returns a row from each."""
        wish = repr((self._model_number, action, details, tuple(sent.shape))).encode()
        header = hashlib.blake2b(wish, digest_size=_HEADER).digest()
        size, predicted = _Size(sent.shape[-1], sent.dim() == 2), self._history.predict()
        if size != predicted:
            received = self._send(action, header, predicted, None)
        if size == predicted or size.nbytes:
            received = self._send(action, header, size, sent)
        self._history.note(header, size)
        return received

    def _send(self, action: str, header: bytes, size: _Size, sent: Tensor | None) -> Tensor:
        options: dict[str, Any] = {"dtype": torch.uint8, "device": HOST}
        outgoing = torch.empty(self.size, _HEADER + size.nbytes, **options)
        outgoing[:, :_HEADER] = torch.tensor(list(header), **options)
        outgoing[:, _HEADER:] = 0 if sent is None else sent
        incoming = torch.empty_like(outgoing)
        with self._explained(action):  # gloo's gather and reduce-scatter are slower than this
            self._hosts.alltoall_base(incoming, outgoing, [], []).wait()
        headers = incoming[:, :_HEADER].tolist()
        if others := [rank for rank, each in enumerate(headers) if bytes(each) != header]:
            raise RuntimeError(
                f"the ranks have diverged: rank {self.rank} wants to {action}, but ranks {others} "
                "want something else. All ranks must use the same parameters in the same order, "
                "and all must call state_dict()."
            )
        return incoming[:, _HEADER:]

    @contextlib.contextmanager
    def _together(self, action: str, details: Any = None) -> Iterator[None]:
        self.agree(action, details)
        with self._explained(action):
            yield

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.rank} could not {action}: another rank has died, or did not join in "
                f"within the process group's time-out ({error})"
            ) from error
