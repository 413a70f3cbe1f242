"""Every private torch name that these benchmarks add to the suite's."""

from tensorlaws._private import torch_name

FakeTensorMode = torch_name("torch._subclasses.fake_tensor:FakeTensorMode")
no_subclass_torch_function = torch_name("torch._C:DisableTorchFunctionSubclass")
