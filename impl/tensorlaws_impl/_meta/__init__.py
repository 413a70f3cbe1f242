"""The machinery behind MetaTensor, in the order that a call passes through it.

mode        makes MetaTensors of new tensors
calls       sends a Python call to `attributes`, `moves`, `backward`, `functions` or on to torch
autocast    casts the operands first, if autocast would
dispatch    gives each op's results their device, by the rules in `devices`
kernels     computes their layouts, with the corrections in `real_kernels`
"""
