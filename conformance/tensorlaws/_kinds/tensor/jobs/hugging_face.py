"""Jobs with Hugging Face's libraries. Plain torch goes through the same library."""

import io
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from tensorlaws._core.case import Case
from tensorlaws._inputs.operands import Shape
from tensorlaws._kinds.tensor.builder import Yields
from tensorlaws._kinds.tensor.jobs.declaring import steps, weight_case, weight_job
from tensorlaws._kinds.tensor.jobs.fit import Weight
from tensorlaws._kinds.tensor.jobs.models import convert, numbers, prompt, tiny_llama, tiny_mlp
from tensorlaws._kinds.tensor.side import TensorSide

_LLAMA = "transformers.models.llama.modeling_llama"


def _llama_case(weight: Weight, program: Any, inputs: Any = None, **fields: Any) -> Case:
    shapes = [shape for shape in (weight.shape, weight.shape[::-1]) if weight.accepts(*shape)]
    return weight_case(weight, program, {"shapes": shapes, **(inputs or {})}, **fields)


@steps("the Llama's forward pass", "generate, with its cache,", "generate")
def llama_generates(subject: TensorSide, shape: Shape, shapes: Any, dtype: torch.dtype) -> Yields:
    model = convert(tiny_llama(shape, dtype, subject.device), subject.wrap, subject.linear, shapes)
    tokens = prompt(subject.device)
    with torch.no_grad():
        yield model(tokens).logits
    # One token always wins, so that rounding cannot send the two runs down different paths.
    bias = torch.eye(shape[0], device=subject.device)[1] * 100
    generated = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=2,
        logits_processor=[lambda _, scores: scores + bias],
        output_logits=True,
        return_dict_in_generate=True,
    )
    yield generated.logits
    yield generated.sequences


@steps("after save_pretrained and from_pretrained, the Llama")
def llama_save_pretrained(
    subject: TensorSide, shape: Shape, shapes: Any, dtype: torch.dtype
) -> Yields:
    model = convert(tiny_llama(shape, dtype, subject.device), subject.wrap, subject.linear, shapes)
    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        # To look for a wrapper around the model, it would import DeepSpeed where that is installed.
        with mock.patch("transformers.modeling_utils.unwrap_model", lambda model, **_: model):
            model.save_pretrained(directory)
        loaded = type(model).from_pretrained(directory, dtype=dtype).to(subject.device)
        yield loaded(prompt(subject.device)).logits


@steps("after torch.save and load_state_dict(assign=True), the Llama")
def llama_state_dict(subject: TensorSide, shape: Shape, shapes: Any, dtype: torch.dtype) -> Yields:
    model = convert(tiny_llama(shape, dtype, subject.device), subject.wrap, subject.linear, shapes)
    other = tiny_llama(shape, dtype, subject.device, seed=1)
    other = convert(other, subject.wrap, subject.linear, shapes)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False), assign=True)
    with torch.no_grad():
        yield other(prompt(subject.device)).logits


@weight_job("transformers", imports=[_LLAMA], builds_on=["transport.safetensors"])
def with_transformers(weight: Weight) -> Iterator[Case]:
    """A tiny Llama runs, generates, and is saved and loaded."""
    yield _llama_case(weight, llama_generates)
    yield _llama_case(weight, llama_state_dict)
    if weight.adapter.module is None:  # from_pretrained would not know of the subject's layers
        note = "but only torch.save can save it: save_pretrained or from_pretrained raises"
        yield _llama_case(weight, llama_save_pretrained, {"if_refused": note})


def with_lora(model: Any, is_packed: bool, targets: list[str], alpha: int) -> Any:
    from peft import LoraConfig, get_peft_model

    # transformers sets these as it loads packed weights, and PEFT picks its layers by them.
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = is_packed
    config = LoraConfig(r=4, lora_alpha=alpha, target_modules=targets, init_lora_weights=False)
    return get_peft_model(model, config)


@steps(
    "the backward pass to the adapter",
    "after a step, the model",
    "with a second adapter, the model",
    "after delete_adapter, the model",
    "after unload, the model",
)
def lora_trains(subject: TensorSide, shape: Shape, shapes: Any, dtype: torch.dtype) -> Yields:
    model = convert(tiny_llama(shape, dtype, subject.device), subject.wrap, subject.linear, shapes)
    model = with_lora(model, subject.module is not None, ["v_proj", "up_proj"], alpha=4)
    tokens = prompt(subject.device)
    trained = [p for p in model.parameters() if p.requires_grad]
    model(tokens, labels=tokens).loss.backward()
    yield [p.grad for p in trained]
    torch.optim.SGD(trained, lr=0.05).step()
    with torch.no_grad():
        yield model(tokens).logits
        model.add_adapter("second", model.peft_config["default"])
        model.set_adapter("second")
        yield model(tokens).logits
        model.set_adapter("default")
        model.delete_adapter("second")
        yield model(tokens).logits
        yield model.unload()(tokens).logits


@weight_job("peft", imports=["peft", _LLAMA])
def with_peft(weight: Weight) -> Iterator[Case]:
    """LoRA trains over the frozen weights, and adapters are added and deleted."""
    yield _llama_case(weight, lora_trains)


@steps("after merge_and_unload, the layer")
def lora_merges(subject: TensorSide, shape: Shape, shapes: Any, dtype: torch.dtype) -> Yields:
    model = convert(tiny_llama(shape, dtype, subject.device), subject.wrap, subject.linear, shapes)
    # The adapter is twice as large as the weight, so that no rounding hides its loss.
    model = with_lora(model, subject.module is not None, ["up_proj"], alpha=24)
    merged = model.merge_and_unload().model.layers[0].mlp.up_proj
    with torch.no_grad():
        yield merged(numbers((4, shape[1]), dtype, subject.device, seed=1))


@weight_job(
    "peft_merge",
    imports=["peft", _LLAMA],
    builds_on=["dispatch.in_place[add]", "lifecycle.set_data"],
)
def with_peft_merge(weight: Weight) -> Iterator[Case]:
    """After ``merge_and_unload``, a layer computes with its weight and the adapter's together."""
    yield _llama_case(weight, lora_merges, ops=("linear", "add"))


@steps("under cpu_offload, the first pass", "under cpu_offload, the second pass")
def accelerate_offloads(subject: TensorSide, shape: Shape, dtype: torch.dtype) -> Yields:
    from accelerate import cpu_offload

    model = convert(tiny_mlp(shape, dtype, subject.device), subject.wrap, subject.linear, [shape])
    cpu_offload(model.cpu(), execution_device=subject.device)
    with torch.no_grad():
        yield model(numbers((4, shape[1]), dtype, subject.device, seed=1))
        yield model(numbers((4, shape[1]), dtype, subject.device, seed=2))


@weight_job("accelerate", imports=["accelerate"])
def with_accelerate(weight: Weight) -> Iterator[Case]:
    """Under accelerate's ``cpu_offload``, a model gives the same results, pass after pass."""
    yield weight_case(weight, accelerate_offloads)


@steps("under group offloading, the first pass", "under group offloading, the second pass")
def diffusers_offloads(
    subject: TensorSide, shape: Shape, dtype: torch.dtype, use_stream: bool
) -> Yields:
    from diffusers.hooks import apply_group_offloading

    model = convert(tiny_mlp(shape, dtype, subject.device), subject.wrap, subject.linear, [shape])
    apply_group_offloading(
        model.cpu(), subject.device, offload_type="leaf_level", use_stream=use_stream
    )
    with torch.no_grad():  # the first pass learns the order of the layers, and the next prefetches
        yield model(numbers((4, shape[1]), dtype, subject.device, seed=1))
        yield model(numbers((4, shape[1]), dtype, subject.device, seed=2))


@weight_job("diffusers", imports=["diffusers.hooks"])
def with_diffusers(weight: Weight) -> Iterator[Case]:
    """Under diffusers' group offloading, with streams too, a model gives the same results."""
    for use_stream in [False] if weight.device.type == "cpu" else [False, True]:
        yield weight_case(weight, diffusers_offloads, {"use_stream": use_stream})
