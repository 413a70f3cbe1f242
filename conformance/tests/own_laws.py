"""Laws as users write them, beside their subjects."""

import random
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from scratch.rollinglib import Rolling
from tensorlaws import OffloadSubject, RecorderSubject, TensorSubject, law, strategies
from tensorlaws_impl.subjects import input_storage, stateful_tensor  # noqa: F401

rolling = TensorSubject(name="rolling", wrap=Rolling, unwrap=lambda t: t.inner)
sound = TensorSubject(name="sound", wrap=lambda t: t, unwrap=lambda t: t)
FLOATS = strategies.tensors(dtype=torch.float32)


@law("own.rolls", x=FLOATS, k=st.integers(0, 50))
def rolls(x, k):
    """Rolling gives plain torch's result."""
    yield torch.roll(x, k)


@law("own.rolls_back", x=FLOATS, k=st.integers(0, 50), examples=60)
def rolls_back(x, k):
    assert torch.equal(x.roll(k).roll(-k), x), "rolling back is not supported"


@st.composite
def with_a_dim(draw):
    x = draw(FLOATS.filter(lambda t: t.dim() > 0).map(torch.abs))
    return {"tensors": [x, x + 1], "dim": draw(st.integers(0, x.dim() - 1))}


@law("own.nested", given=with_a_dim(), examples=20)
@torch.no_grad()
def nested(given, *, shift=40):
    given["tensors"].reverse()  # each run has its own list
    shift += 1
    return torch.cat(given["tensors"], given["dim"]).roll(shift)


Pair = namedtuple("Pair", "tensor shift")


@dataclass
class Box:
    content: object


BOXES = st.builds(Pair, FLOATS, st.just(41)).map(lambda pair: Box(OrderedDict(pair=pair)))


@law("own.structures", box=BOXES, examples=20)
def structures(box):
    pair = box.content["pair"]
    yield Box(pair.tensor.roll(pair.shift))


@law("own.gradients", x=FLOATS.map(torch.Tensor.requires_grad_), examples=20)
def gradients(x):
    (x * x).sum().backward()
    assert x.is_leaf
    yield x.grad.roll(41)


@law("own.unsteady", x=FLOATS, examples=3)
def unsteady(x):
    yield x.sum(), random.random()


@law("own.no_tensor", k=st.integers(), examples=3)
def no_tensor(k):
    yield torch.full((2,), k % 5)


@law("own.aliases", x=FLOATS, view=strategies.views(), write=strategies.writes(), examples=60)
def aliases(x, view, write):
    write(view(x))
    yield x


@law("own.calls", call=strategies.calls(), examples=600)
def calls(call):
    yield call()


@law("own.models", model=strategies.models(), examples=20)
def models(subject, model):
    yield model(subject.batch())


@law("own.unbounded", x=strategies.tensors(shape=3), k=st.integers(), examples=20)
def unbounded(x, k):
    yield x.roll(k % 50 if abs(k) < 100 else 0)


@law("own.misspelt", x=FLOATS, examples=5)
def misspelt(x):
    yield x.rol(1)


def _doubling(module, device, budget):
    module.register_forward_hook(lambda module, inputs, output: 2 * output)
    return module


class Forgetful:
    def __init__(self, **keeps):
        self.clear = self.has_data = bool

    def put(self, inputs):
        self.inputs = inputs

    def get(self):
        return self.inputs.clamp(max=2)


doubling = OffloadSubject(name="doubling", manage=_doubling)
moving = OffloadSubject(name="moving", manage=lambda module, device, budget: module.to(device))
forgetful = RecorderSubject(name="forgetful", make=Forgetful)


@law("own.infers", kind="offload", model=strategies.models(), examples=3)
def infers(subject, model):
    yield model(subject.batch())


@law("own.replays", kind="recorder", x=FLOATS, examples=30)
def replays(subject, x):
    recorder = subject.make_recorder(keep_int_input_tensors=True, keep_all_input_tensors=True)
    recorder.put(x)
    yield recorder.get(), x


@law("own.holds", kind="state", x=FLOATS, examples=10)
def holds(subject, x):
    a = subject.make(x.clone())
    assert a.state == subject.hold
    yield a.payload, x


@law("own.no_pair", kind="recorder", x=FLOATS, examples=1)
def no_pair(x):
    yield x
