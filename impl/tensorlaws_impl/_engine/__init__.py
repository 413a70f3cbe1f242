"""The offload engine.

Who owns which memory:

- A `Chunk` owns host memory for good, and borrows a device buffer from the `BufferStore` while it
  is resident. Only the `ChunkFetcher` moves chunks, under its lock, in the order that its
  `Schedule` suggests and by way of the chunk's `Mover`. Sharding is one more mover.
- A `Segment` is a range of a chunk that stands for one storage. It is "loose" if it has a storage
  of its own and no chunk.
- A `ChunkTensor` (a `HookParam`, a view of one, a gradient, a buffer) owns no memory: it is a
  layout over a segment. Plain tensors over a device buffer exist only while an op runs, so no
  eviction can leave one dangling. `_direct.py` holds the one exception, and says why it is safe.

References run from tensors to segments to the fetcher to chunks and never back, so dropping a model
frees its memory without the garbage collector.

To read it, follow an op: `_dispatch.py`, `_hooks.py`, `_fetcher.py`. Then read `_offload.py`.
"""
