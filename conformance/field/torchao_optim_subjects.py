"""torchao's low-bit optimizer states."""

from torchao.optim.subclass_4bit import OptimState4bit
from torchao.optim.subclass_8bit import OptimState8bit
from torchao.optim.subclass_fp8 import OptimStateFp8
from torchao_subjects import OPTIONS, inner_tensors

from tensorlaws import TensorSubject


def adapt(name, kind):
    def wrap(plain, block_size=64):
        options = {"block_size": block_size, "device": plain.device, "dtype": plain.dtype}
        return kind.zeros(plain.shape, **options).copy_(plain.detach().float().contiguous())

    return TensorSubject(
        name=name,
        wrap=wrap,
        unwrap=lambda state: state.dequantize(state.dtype),
        state=inner_tensors,
        **OPTIONS,
    )


SUBJECTS = [
    adapt("torchao_state_8bit", OptimState8bit),
    adapt("torchao_state_4bit", OptimState4bit),
    adapt("torchao_state_fp8", OptimStateFp8),
]
