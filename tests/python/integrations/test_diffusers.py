"""Packing, saving and loading through diffusers' own methods."""

import accelerate
import diffusers
import fly_torch
import peft
import pytest
import torch
from fly_torch.__main__ import _main
from fly_torch._integrations.disguises import packed_layers
from support.diffusion import assert_same_prediction, flux, prediction
from support.kernels import run_python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Flux = diffusers.FluxTransformer2DModel
FORMAT = "nf4"


def packed():
    return fly_torch.quantize_(flux(), FORMAT)


def decoded():
    dense = flux()
    for name, layer in packed_layers(packed()).items():
        dense.get_submodule(name).weight.data = layer.weight
    return dense


def pipeline(transformer):
    absent = ("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, transformer=transformer, **dict.fromkeys(absent))


def test_a_packed_transformer_is_the_decoded_one():
    model = packed()
    assert not any(type(each) is torch.nn.Linear for each in model.modules())
    assert_same_prediction(model, decoded())


@pytest.mark.parametrize(("size", "variant"), [("1GB", None), ("40KB", None), ("40KB", "small")])
def test_it_is_saved_and_opened(size, variant, tmp_path):
    model = packed()
    if variant:
        fly_torch.quantize_(flux(), FORMAT, skip="proj_out").save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size=size, variant=variant)
    for load in (Flux, diffusers.AutoModel, fly_torch):
        loaded = load.from_pretrained(str(tmp_path), variant=variant)
        assert packed_layers(loaded).keys() == packed_layers(model).keys()
        assert torch.equal(prediction(loaded), prediction(model))


def test_activations_are_asked_for_and_stored(tmp_path):
    expected = prediction(fly_torch.quantize_(flux(), FORMAT, activations="int8"))
    assert not torch.equal(expected, prediction(packed()))
    packed().save_pretrained(tmp_path / "plain")
    model = fly_torch.from_pretrained(tmp_path / "plain", activations="int8")
    model.save_pretrained(tmp_path / "narrow")
    for each in (model, Flux.from_pretrained(tmp_path / "narrow")):
        assert torch.equal(prediction(each), expected)


def test_a_pipeline_is_saved_and_opened(tmp_path):
    saved = pipeline(packed())
    saved.save_pretrained(tmp_path)
    absent = {name: None for name, each in saved.components.items() if each is None}
    loaded = diffusers.FluxPipeline.from_pretrained(tmp_path, **absent)
    assert torch.equal(prediction(loaded.transformer), prediction(packed()))
    part = fly_torch.from_pretrained(tmp_path, subfolder="transformer")
    assert torch.equal(prediction(part), prediction(packed()))
    with pytest.raises(ValueError, match="subfolder"):
        fly_torch.from_pretrained(tmp_path)


def test_a_dense_folder_is_packed_by_a_config_or_the_command(tmp_path):
    flux().save_pretrained(tmp_path / "dense")
    assert torch.equal(prediction(Flux.from_pretrained(tmp_path / "dense")), prediction(flux()))
    model = Flux.from_pretrained(
        tmp_path / "dense", quantization_config=fly_torch.FlyConfig(FORMAT)
    )
    assert torch.equal(prediction(model), prediction(packed()))
    options = ["--format", FORMAT, "--output", str(tmp_path / "packed"), "--device", "cpu"]
    assert _main(["quantize", str(tmp_path / "dense"), *options]) == 0
    assert torch.equal(prediction(Flux.from_pretrained(tmp_path / "packed")), prediction(packed()))


def test_a_pipeline_loads_and_fuses_a_lora(tmp_path):
    trained = decoded()
    trained.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    assert not torch.allclose(prediction(trained), prediction(packed()), atol=1e-3)
    diffusers.FluxPipeline.save_lora_weights(tmp_path, peft.get_peft_model_state_dict(trained))
    loaded = pipeline(packed())
    loaded.load_lora_weights(tmp_path)
    assert_same_prediction(loaded.transformer, trained)
    loaded.fuse_lora()
    loaded.unload_lora_weights()
    assert_same_prediction(loaded.transformer, trained)
    loaded.transformer.save_pretrained(tmp_path / "fused")
    assert_same_prediction(Flux.from_pretrained(tmp_path / "fused"), trained)


def test_a_pipeline_packs_the_models_that_it_is_told_to(tmp_path):
    saved = pipeline(flux())
    saved.save_pretrained(tmp_path)
    absent = {name: None for name, each in saved.components.items() if each is None}
    mapping = {"transformer": fly_torch.FlyConfig(FORMAT)}
    settings = diffusers.PipelineQuantizationConfig(quant_mapping=mapping)
    loaded = type(saved).from_pretrained(tmp_path, quantization_config=settings, **absent)
    assert torch.equal(prediction(loaded.transformer), prediction(packed()))


@pytest.mark.long
def test_the_command_keeps_the_models_dtype(tmp_path):
    flux().to(torch.bfloat16).save_pretrained(tmp_path / "transformer")
    options = ["--format", FORMAT, "--output", str(tmp_path / "packed"), "--device", "cpu"]
    assert _main(["quantize", str(tmp_path), "--subfolder", "transformer", *options]) == 0
    assert Flux.from_pretrained(tmp_path / "packed", dtype="auto").dtype == torch.bfloat16


OTHER_MODELS = {
    "WanTransformer3DModel": (
        {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 1, "ffn_dim": 64}
        | {"text_dim": 64, "in_channels": 4, "out_channels": 4, "rope_max_seq_len": 8},
        (1, 4, 1, 4, 4),
    ),
    "UNet2DConditionModel": (
        {"block_out_channels": (64,), "layers_per_block": 1, "cross_attention_dim": 64}
        | {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]},
        (1, 4, 4, 4),
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OTHER_MODELS)
def test_other_models_load_as_diffusers_would_and_offload(name, dtype, tmp_path):
    kind, (settings, shape) = getattr(diffusers, name), OTHER_MODELS[name]
    kind(**settings).save_pretrained(tmp_path / "dense")
    model = kind.from_pretrained(tmp_path / "dense", torch_dtype=dtype)
    fly_torch.quantize_(model, FORMAT).save_pretrained(tmp_path / "packed")
    loaded = kind.from_pretrained(tmp_path / "packed", torch_dtype=dtype)
    inputs = torch.randn(shape).to(dtype), torch.tensor([3]), torch.randn(1, 4, 64).to(dtype)
    assert packed_layers(loaded) and torch.equal(loaded(*inputs).sample, model(*inputs).sample)
    accelerate.cpu_offload(loaded, torch.device("cpu"), offload_buffers=bool(loaded._parameters))
    assert torch.equal(loaded(*inputs).sample, model(*inputs).sample)


@pytest.mark.long
def test_plain_diffusers_refuses_what_we_save(tmp_path):
    packed().save_pretrained(tmp_path)
    run_python(f"""
        import diffusers, pytest
        with pytest.raises(ValueError, match="fly"):
            diffusers.FluxTransformer2DModel.from_pretrained("{tmp_path}")
        import fly_torch
        model = diffusers.FluxTransformer2DModel.from_pretrained("{tmp_path}")
        assert isinstance(model.proj_out, fly_torch.PackedLinear)
    """)
