"""Sim tensors, and the CPU tensors over the same bytes that kernels compute with.

Everything here runs inside a kernel: see ``_registry.kernel``.
"""

import torch

from tensorlaws._private import sim as private
from tensorlaws.sim import _costs, _streams
from tensorlaws.sim._memory import Block, block_at, ledger
from tensorlaws.sim._ordering import Timeline
from tensorlaws.sim._regions import Region

CPU = torch.device("cpu")
_BLOCK = "_sim_block"


def _over(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype).set_(storage, 0, (0,), (1,))


def block_of(storage: torch.UntypedStorage, timeline: Timeline) -> Block:
    block = getattr(storage, _BLOCK, None)
    if block is None:
        # Torch makes storages that borrow a pointer, for slices of a storage and to serialize.
        if storage.nbytes() and not storage.data_ptr():
            raise RuntimeError("this sim tensor has no memory: it is a wrapper that holds no data")
        borrowed = private.storage_at(storage.data_ptr(), CPU, storage.nbytes())
        block = Block(_over(borrowed, torch.uint8), 0, timeline)
        block.owner = block_at(storage.data_ptr())
        setattr(storage, _BLOCK, block)
    return block


def host_alias(tensor: torch.Tensor, block: Block, region: Region) -> torch.Tensor:
    offset, shape, stride, _ = region
    host = block.host
    if host.dtype is not tensor.dtype:
        host = block.host = _over(host.untyped_storage(), tensor.dtype)
    alias = host.as_strided(shape, stride, offset)
    if tensor.is_conj() or tensor.is_neg():
        private.copy_lazy_bits(alias, tensor)
    return alias


def adopt_storage(host: torch.Tensor, timeline: Timeline) -> torch.UntypedStorage:
    """Turn the storage of a CPU tensor that nobody else holds into device memory."""
    memory = host.untyped_storage()
    nbytes = memory.nbytes()
    if host.is_conj() or host.is_neg():
        host = _over(memory, host.dtype)
    ledger.charge(nbytes)
    block = Block(host, nbytes, timeline)
    storage = private.storage_at(memory.data_ptr(), torch.device("sim", 0), nbytes)
    setattr(storage, _BLOCK, block)
    return storage


def sim_alias(host: torch.Tensor, storage: torch.UntypedStorage, region: Region) -> torch.Tensor:
    offset, shape, stride, _ = region
    tensor = private.set_storage(private.blank_tensor(host.dtype), storage, offset, shape, stride)
    if host.is_conj() or host.is_neg():
        private.copy_lazy_bits(tensor, host)
    return tensor


def is_resizable(storage: torch.UntypedStorage) -> bool:
    block = getattr(storage, _BLOCK, None)
    return block is not None and block.host.untyped_storage().resizable()


def resize_storage(storage: torch.UntypedStorage, nbytes: int) -> None:
    """Move a storage to a new allocation, as CUDA does. If that fails, nothing has changed."""
    if not is_resizable(storage):
        raise RuntimeError("Trying to resize storage that is not resizable")
    timeline = _streams.current_timeline()
    old = block_of(storage, timeline)
    memory = old.host.untyped_storage()
    host = torch.empty(nbytes, dtype=torch.uint8)
    ledger.charge(nbytes)
    new = Block(host, nbytes, timeline)
    if kept := min(nbytes, storage.nbytes()):
        access, region = _streams.launch("resize_"), (0, (kept,), (1,), 1)
        old.touch(access, region, writes=False)
        new.touch(access, region, writes=True)
        _streams.charge(access, _costs.of_memory_traffic(2 * kept))
        host[:kept] = _over(memory, torch.uint8).as_strided((kept,), (1,))
    private.repoint(storage, host.untyped_storage().data_ptr(), nbytes)
    setattr(storage, _BLOCK, new)


def follow_resize(tensor: torch.Tensor, alias: torch.Tensor, timeline: Timeline) -> None:
    """Give an ``out=`` tensor the size that the CPU kernel gave its alias."""
    storage, memory = tensor.untyped_storage(), alias.untyped_storage()
    if memory.nbytes() != storage.nbytes():
        try:
            ledger.charge(memory.nbytes())
        except torch.OutOfMemoryError:
            memory.resize_(storage.nbytes())
            raise
        else:
            setattr(storage, _BLOCK, Block(_over(memory, alias.dtype), memory.nbytes(), timeline))
        finally:
            private.repoint(storage, memory.data_ptr(), memory.nbytes())
    private.set_storage(tensor, storage, int(alias.storage_offset()), alias.shape, alias.stride())
