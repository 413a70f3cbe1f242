"""The offload engine. Each layer imports only from those below it.

    offload, handle   what users call
    optimizer/        steps any optimizer on the host
    model/            packs a model's tensors into chunks, and gives them back
    tensors/          HookParam and its views; runs their ops
    residency/        decides which chunks are on the device, and moves them
    backing/          where a chunk rests: in host memory, in shards on several ranks, or in files

Who owns which memory:

- A `Backing` owns the bytes of one chunk while they are off the device.
- The `BufferStore` owns all device buffers. A `Chunk` borrows one while it is resident. Only the
  `Residency` moves chunks, under its lock, and `ChunkState` says whose bytes are current.
- A `Segment` is a range of a chunk that stands for one storage. A "loose" one has a storage of its
  own instead, and a "lazy" one has only a way to compute its bytes.
- A `ChunkTensor` (a `HookParam`, a view of one, a gradient, a buffer) owns no memory: it is a
  layout over a segment. Plain tensors over a device buffer are handed only to an op that is
  running, so no eviction can leave one dangling. The two fast paths bend this rule, and each says
  why it is safe.

References run from tensors to segments to the residency to chunks and never back, so dropping a
model frees its memory without the garbage collector.

After any exception, an interrupt included, no weight is lost. State changes in an order that never
calls old values current, and work that must not stop halfway is written so that it can run twice.

To read the code, follow an op: `tensors/dispatch.py`, `tensors/compute.py`,
`residency/residency.py`. Then read `offload.py`.
"""
