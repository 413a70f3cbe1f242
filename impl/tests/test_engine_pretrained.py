"""Checkpoints of transformers, as `save_pretrained` and the hub give them."""

import pytest
import torch
from engine_models import assert_same
from safetensors.torch import load_file, save_file

from tensorlaws_impl import offload
from tensorlaws_impl._engine.backing.stored import ScratchFile
from tensorlaws_impl._engine.model.conversions import convert

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.lanes("cpu", "sim", "cuda")

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**SIZES, "intermediate_size": 16, "num_key_value_heads": 1}
CONFIGS = {
    "gpt2": {**SIZES, "n_positions": 16, "bos_token_id": 1, "eos_token_id": 2},
    "llama": {**DECODER, "tie_word_embeddings": True},
    "mixtral": {**DECODER, "num_local_experts": 12},  # so that expert 10 sorts before expert 2
    "t5": {**SIZES, "d_kv": 8, "d_ff": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0},
}


@pytest.fixture(autouse=True)
def quick_saving(monkeypatch):
    """Or saving would import every training framework that is installed."""
    monkeypatch.setattr("transformers.modeling_utils.unwrap_model", lambda model: model)


def auto_class(config):
    is_seq2seq = config.is_encoder_decoder
    return transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM


def save(kind, folder, dtype=torch.float32, change=None, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    model = auto_class(config).from_config(config, dtype=dtype)
    model.generation_config.repetition_penalty = 3.0
    model.save_pretrained(folder, **options)
    if change is not None:
        file = folder / "model.safetensors"
        save_file(change(load_file(file)), file, {"format": "pt"})


def on_meta(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return auto_class(config).from_config(config).eval()


def check_like_from_pretrained(folder, device):
    model = on_meta(folder)
    handle = offload(model, device, "96KiB", weights=folder)
    plain = type(model).from_pretrained(folder).to(device)
    for name, want in [*plain.state_dict().items(), *plain.named_buffers()]:
        assert_same(model.get_parameter_or_buffer(name).detach().clone(), want)
    assert model.generation_config == plain.generation_config
    prompt = torch.tensor([[1, 5, 9]], device=device)
    assert_same(*(each.generate(prompt, max_new_tokens=3) for each in (model, plain)))
    assert handle.stats.host_bytes < 1024
    return model


@pytest.mark.parametrize(
    ("kind", "dtype", "shard_size"),
    [
        ("llama", torch.bfloat16, "1GB"),  # its rotary frequencies are in no file
        ("mixtral", torch.float32, "20KB"),  # its experts are fused, from several shards
        ("t5", torch.float16, "1GB"),  # some of its weights are kept in float32
    ],
)
def test_as_save_pretrained_writes_it(device, tmp_path, kind, dtype, shard_size):
    save(kind, tmp_path, dtype, max_shard_size=shard_size)
    check_like_from_pretrained(tmp_path, device)


@pytest.mark.filterwarnings("error:.*does not use")
def test_names_as_on_the_hub(device, tmp_path):
    def as_of_old(state):
        renamed = {name.removeprefix("transformer."): value for name, value in state.items()}
        return {**renamed, "h.0.attn.bias": torch.ones(1, 1, 16, 16)}

    save("gpt2", tmp_path, change=as_of_old)
    model = check_like_from_pretrained(tmp_path, device)
    assert model.lm_head.weight is model.transformer.wte.weight


@pytest.mark.lanes("cpu")
@pytest.mark.parametrize("factor", [1, 2])
def test_a_tied_pair_with_other_values_is_untied(device, tmp_path, factor):
    def with_head(state):
        return {**state, "lm_head.weight": state["model.embed_tokens.weight"] * factor}

    save("llama", tmp_path, change=with_head)
    model = check_like_from_pretrained(tmp_path, device)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (factor == 1)


@pytest.mark.lanes("cpu")
@pytest.mark.parametrize(
    ("lost", "words"),
    [
        ("1.self_attn.o_proj", r"no values for model\.layers\.1\.self_attn\.o_proj"),
        ("experts.3.w1", "gate_up_proj cannot be made from"),
        ("experts.3.w2", r"down_proj has the shape \(11,"),
    ],
)
def test_missing_weights_raise(device, tmp_path, lost, words):
    save("mixtral", tmp_path, change=lambda state: {k: state[k] for k in state if lost not in k})
    with pytest.raises(ValueError, match=words):
        offload(on_meta(tmp_path), device, "96KiB", weights=tmp_path)


@pytest.mark.lanes("cpu")
def test_unused_weights_warn_unless_they_may_be_scales(device, tmp_path):
    save("llama", tmp_path, change=lambda state: {**state, "lm_head.scale": torch.ones(1)})
    model, quantized = on_meta(tmp_path), on_meta(tmp_path)
    model.generation_config.pad_token_id = 7
    with pytest.warns(UserWarning, match=r"does not use the saved lm_head\.scale"):
        offload(model, device, "96KiB", weights=tmp_path)
    settings = model.generation_config
    assert (settings.pad_token_id, settings.repetition_penalty) == (7, 3.0)
    quantized.config.quantization_config = {"quant_method": "fp8"}
    with pytest.raises(ValueError, match="the checkpoint is quantized"):
        offload(quantized, device, "96KiB", weights=tmp_path)


@pytest.mark.lanes("cpu")
@pytest.mark.parametrize(
    ("conversion", "stays_in_place"),
    [
        (lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=1), True),
        (lambda a, b: torch.stack([a, b], -1), True),
        (lambda a, b: torch.chunk(torch.cat([a, b], 1), 5, dim=1)[2].contiguous(), True),
        (lambda a, b: torch.split(a, [1, a.shape[0] - 1])[1], True),
        (lambda a, b: torch.cat([a.T, b.T]), False),
        (lambda a, b: a * b.max().item(), False),
    ],
)
def test_only_a_conversion_that_computes_needs_a_temporary_file(conversion, stays_in_place):
    checkpoint, scratch, values = ScratchFile(), ScratchFile(), torch.randn(2, 4, 6)
    sources = [checkpoint.keep(each) for each in values]
    results = convert(lambda t: {"x": conversion(*t)}, sources, torch.float32, lambda: scratch)
    assert_same(results["x"].load(), conversion(*values))
    assert (scratch.size == 0) == stays_in_place
