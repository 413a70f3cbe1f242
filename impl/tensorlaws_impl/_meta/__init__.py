"""MetaTensor. A call passes down this list, and each module imports only those below it.

mode                makes new tensors MetaTensors; `absent_gpu` explains calls that need a real one
tensor              the class, its saved form and its two hooks
calls               `__torch_function__`: picks one of the next five, or lets torch run the call
  attributes        device, gradient and attempts to read values
  moves             `to`, `cuda` and the like
  backward          `backward` and `autograd.grad`
  replacements      functions that fail on meta tensors; `attention` is one of them
  autocast          casts the operands, where autocast would
value_checks        keeps transformers from looking at values
dispatch            `__torch_dispatch__`: gives each op's results their device
kernels             computes their layouts, and caches them
corrected_kernels   for ops where torch's meta kernel is missing or wrong
small_operands      lets the CPU's kernel decide a layout, on tiny tensors
base                the base class, and how to make an instance
layouts, devices    a tensor's layout; torch's rules for naming and mixing devices
"""

from tensorlaws_impl._meta.mode import MetaTensorMode
from tensorlaws_impl._meta.tensor import MetaTensor

__all__ = ["MetaTensor", "MetaTensorMode"]
