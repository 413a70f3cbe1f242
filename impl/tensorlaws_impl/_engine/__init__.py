"""The offload engine. Each layer imports only from those below it.

    offload, handle   what users call
    outside           counts the device memory that the budget does not bound
    optimizer/        steps any optimizer on the host, and offloads the state of an ordinary one
    model/            packs a model's tensors into chunks, and gives them back
    tensors/          HookParam and its views; runs their ops
    residency/        decides which chunks are on the device, and moves them
    backing/          where a chunk rests: in host memory, in shards on several ranks, or in files

To read the code, follow `F.linear(x, weight)` in a model that does not fit:

1. `tensors/param.py`: `HookParam.__torch_function__` finds that the function only reads.
2. `tensors/fast_read.py`: `call` asks for the weight's chunk, and calls the function on a view
   of the chunk's buffer. In training it has autograd save the weight's place, not its values.
3. `residency/residency.py`: `bring` takes the buffer of the chunk that `schedule.py` expects last,
   and `backing/host.py` copies the weight into it.
4. In backward, `_unpack` in `fast_read.py` brings the chunk again, and `tensors/gradients.py`
   moves the new gradient into a chunk.

Any other op arrives below autograd at `tensors/dispatch.py`, and is run by `tensors/compute.py`.
Read `offload.py` last.

Who owns which memory:

- A `Backing` owns the bytes of one chunk while they are off the device.
- The `BufferStore` owns all device buffers. A `Chunk` borrows one while it is resident. Only the
  `Residency` moves chunks, under its lock, and `ChunkState` says whose bytes are current.
- A `Segment` is a range of a chunk that stands for one storage. A `ChunkTensor` (a `HookParam`, a
  view of one, a gradient, a buffer) owns no memory: it is a layout over a segment. Its own storage
  has no bytes, and raises when C++ code asks for them.

The engine is not alone with this memory. The rule: **memory that someone else holds is never reused
or left behind. It stays the tensor's memory until they let go.** Reference counts tell when they
have (`_private/holders.py`). Memory gets a second holder in three ways:

- An op keeps an operand, as a pending collective or a packed layer does, or the caller gives a
  tensor, as in `p.data = t`. The segment then lies in that memory, outside the budget
  (`SharedMemory`), and a chore moves it to a chunk when the engine is the last holder.
- The caller takes a storage, an array or a pointer. That is the backing's memory, and the chunk is
  "exposed": each op uploads it anew, and writes it back at once (`Residency.expose`).
- The caller assigns a buffer or a gradient. It stays the plain tensor that it is, and a chore takes
  it in when the model is the last holder (`model/newcomers.py`, `tensors/gradients.py`).

References run from tensors to segments to the residency to chunks and never back, so dropping a
model frees its memory without the garbage collector.

After any exception, an interrupt included, no weight is lost. State changes in an order that never
calls old values current, and work that must not stop halfway is written so that it can run twice.
"""
